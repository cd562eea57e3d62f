"""The interface that every model implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field

from chartcast.core.features import Examples, FeatureOptions, Features, FeatureSet
from chartcast.core.sharded_dataset import ShardedDataset
from chartcast.core.state import State
from chartcast.models.attribution import Attribution, BackgroundMeans, FeatureGroupIndex, sample_shapley_values

INNER_FOLD_COUNT = 5
"""The number of folds of the training patients. Each ensemble member holds out one as its validation set."""
MAX_NEGATIVES = 500_000
"""Boosted trees downsample the negative examples of a target group that has more than this many."""


class SearchRange(NamedTuple):
    """The range of one hyperparameter. It is searched over integers if `low` is an int."""

    low: float
    high: float
    is_log_scale: bool = True


type SearchSpace = dict[str, SearchRange]


class ModelSettings(FeatureOptions):
    """The keys under [model] that every model accepts. Each model adds its hyperparameters in a subclass.

    Attributes:
        members: Number of ensemble members to average. Each holds out a different inner fold.
    """

    members: Annotated[int, Field(ge=1, le=INNER_FOLD_COUNT)] | None = None

    def get_feature_set(self) -> FeatureSet:
        """Return the feature set that the model reads under these settings."""
        raise NotImplementedError

    def _make_feature_set(self, **model_options: Any) -> FeatureSet:
        shared_options = {key: getattr(self, key) for key in FeatureOptions.model_fields}
        return FeatureSet(**shared_options, **model_options)


class LearningCurve(NamedTuple):
    """The validation loss during one stage of training.

    Attributes:
        stage: Display name of the stage, such as "boosting".
        losses: Mean cross-entropy at each epoch, boosting round or penalty.
    """

    stage: str
    losses: list[float]


@dataclass(frozen=True)
class Model(ABC):
    """A fitted model. Instances come from `fit` or `restore`, so none is ever unfitted.

    Attributes:
        Settings: The class that validates the model's keys under [model].
        description: A phrase for the methods section of a report, such as "gradient-boosted trees".
        search_space: The hyperparameters that the study key `tune` searches.
        grid_settings: The settings that make the model read the time grid, if it does not by default.
        member_row_budget: The default number of members is this budget divided by the row count, and at least 2.
        is_single_threaded: Whether `fit` uses only one core. If so, members are fitted in parallel even when the
            cohort does not fit in memory.
        curves: One learning curve for each stage of training. Empty after `restore`.
    """

    Settings: ClassVar[type[ModelSettings]]
    description: ClassVar[str]
    search_space: ClassVar[SearchSpace]
    grid_settings: ClassVar[dict[str, str]] = {}
    member_row_budget: ClassVar[int] = 0
    is_single_threaded: ClassVar[bool] = False

    curves: list[LearningCurve] = field(default_factory=list, kw_only=True)

    @classmethod
    @abstractmethod
    def fit(cls, settings: Any, train_set: ShardedDataset, validation_set: Examples, seed: int) -> Self:
        """Fit one ensemble member.

        Args:
            settings: An instance of the class's `Settings`.
            train_set: The examples to learn from.
            validation_set: Examples of other patients. They may only decide early stopping or shrinkage.
            seed: Seed of every random draw.

        Returns:
            The fitted model.
        """

    @classmethod
    def merge_members(cls, models: Sequence[Self]) -> list[Self]:
        """Return the shortest list of models that has the same mean logits as `models`."""
        return list(models)

    @abstractmethod
    def predict(self, features: Features) -> np.ndarray:
        """Return the float64 logits for `features`, shape (row_count, target_count)."""

    def compute_attributions(
        self, features: Features, background: BackgroundMeans, groups: FeatureGroupIndex
    ) -> Attribution:
        """Compute Shapley values of the logits by permutation sampling. A model with an exact method overrides this.

        Args:
            features: The rows to explain.
            background: The inputs that define the base value.
            groups: The feature group of each input.

        Returns:
            The base value and each feature group's contribution, which sum to the logits.
        """
        return sample_shapley_values(self.predict, features, background, groups)

    @abstractmethod
    def state(self) -> State:
        """Return the fitted parameters, under the keys that a model file stores."""

    @classmethod
    @abstractmethod
    def restore(cls, settings: Any, state: State) -> Self:
        """Return the model that was fitted with `settings` and saved as `state`."""
