"""Gradient-boosted trees and the random forest, both on LightGBM.

Each target group has one booster. If a group has several intervals, a row is repeated for each observed interval,
with the interval index as one more feature.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, Self, override

import lightgbm
import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt
from scipy import sparse

from chartcast.core.cancellation import raise_if_cancelled
from chartcast.core.features import Examples, Features, FeatureSet
from chartcast.core.glm import logit, sigmoid
from chartcast.core.parallel import count_available_cores
from chartcast.core.privacy import MIN_PATIENTS
from chartcast.core.sharded_dataset import ShardedDataset
from chartcast.core.state import State
from chartcast.models.attribution import Attribution, BackgroundMeans, FeatureGroupIndex
from chartcast.models.base import LearningCurve, Model, ModelSettings, SearchRange
from chartcast.models.lightgbm_dataset import (
    build_dataset,
    collect_rare_values,
    count_cells_per_person,
    downsample_negatives,
    fit_bin_edges,
    iterate_expanded_batches,
    select_observed_cells,
    winsorize_features,
)
from chartcast.models.lightgbm_validation import MAX_LEAVES, validate_model_text

DEFAULT_COLUMNS_PER_TREE = 80
DEFAULT_LEARNING_RATE = 0.05
REFERENCE_CELL_COUNT = 50_000
"""Above this many training cells, the default learning rate increases."""

type PositiveFraction = Annotated[float, Field(gt=0, le=1)]


class _LightGBMSettings(ModelSettings):
    inputs: Literal["summaries", "grid", "I", "II", "III"] = "summaries"

    @override
    def get_feature_set(self) -> FeatureSet:
        return self._make_feature_set(table=self.inputs)


class TreesSettings(_LightGBMSettings):
    """Hyperparameters of `trees`.

    Attributes:
        inputs: The kind of feature table.
        rounds: Maximum number of boosting rounds. Early stopping usually ends training sooner.
        learning_rate: Shrinkage of each tree. The default depends on the size of the training set.
        leaves: Maximum number of leaves per tree.
        min_leaf: Minimum size of a leaf, in persons with an average weight and number of cells.
        penalty: L2 penalty on leaf values.
        column_share: Fraction of the columns sampled for each tree. The default depends on their number.
    """

    rounds: PositiveInt = 2000
    learning_rate: PositiveFraction | None = None
    leaves: Annotated[int, Field(ge=2, le=MAX_LEAVES)] = 12
    min_leaf: Annotated[int, Field(ge=MIN_PATIENTS)] = MIN_PATIENTS
    penalty: PositiveFloat = 10
    column_share: PositiveFraction | None = None


class ForestSettings(_LightGBMSettings):
    """Hyperparameters of `forest`.

    Attributes:
        inputs: The kind of feature table.
        rounds: Number of trees.
        min_leaf: Minimum size of a leaf, in persons with an average weight and number of cells.
    """

    rounds: PositiveInt = 100
    min_leaf: Annotated[int, Field(ge=MIN_PATIENTS)] = MIN_PATIENTS


@dataclass(frozen=True)
class Trees(Model):
    """Gradient-boosted trees with early stopping.

    Attributes:
        boosters: One booster per target group.
        base_logits: The initial scores of boosting, shape (target_count,).
        group_index: The target group of each target, shape (target_count,).
    """

    Settings = TreesSettings
    description = "gradient-boosted trees"
    grid_settings = {"inputs": "grid"}
    search_space = {
        "leaves": SearchRange(4, 64),
        "min_leaf": SearchRange(11, 200),
        "penalty": SearchRange(0.1, 100.0),
        "column_share": SearchRange(0.05, 1.0),
    }
    member_row_budget = 10_000
    is_boosted: ClassVar[bool] = True

    boosters: list[lightgbm.Booster]
    base_logits: np.ndarray
    group_index: np.ndarray

    @classmethod
    @override
    def fit(cls, settings: Any, train_set: ShardedDataset, validation_set: Examples, seed: int) -> Self:
        base_logits = train_logits = train_set.targets.compute_base_logits()
        train_set, validation_shards = winsorize_features(train_set), ShardedDataset.from_examples(validation_set)
        parameters = {"verbosity": -1, "deterministic": True, "force_col_wise": True, "seed": seed}
        parameters |= {"num_threads": count_available_cores()}
        if cls.is_boosted:
            train_set, sampling_rate = downsample_negatives(train_set, seed)
            # Prior correction: starting from the sample's log odds, the trees learn the same effects as without it.
            train_logits = base_logits - np.log(sampling_rate)

        boosters, curves = [], []
        for target_group, train_data, validation_data in _iterate_datasets(train_set, validation_shards, parameters):
            cls._set_targets(train_data, train_set, target_group, train_logits)
            if validation_data is not None:
                cls._set_targets(validation_data, validation_shards, target_group, base_logits)
            group_parameters = parameters | cls._compute_leaf_limits(settings, train_set, target_group, train_logits)
            booster, losses = cls._train_booster(settings, group_parameters, train_data, validation_data)
            boosters.append(_reload_booster(booster))
            curves += [LearningCurve("boosting", losses)] if losses else []
        return cls(boosters, base_logits, train_set.targets.group_index, curves=curves)

    @classmethod
    def _set_targets(
        cls, data: lightgbm.Dataset, source: ShardedDataset, target_group: np.ndarray, initial_logits: np.ndarray
    ) -> None:
        data.set_label(select_observed_cells(source, source.targets.values, target_group))
        # Target groups share `data`, and `set_weight` keeps the previous group's weights if the new ones are all 1.
        weight = select_observed_cells(source, source.targets.weight, target_group)
        data.set_field("weight", None if (weight == 1).all() else weight.astype(np.float32))
        data.set_init_score(select_observed_cells(source, initial_logits, target_group) if cls.is_boosted else None)

    @classmethod
    def _compute_leaf_limits(
        cls, settings: Any, train_set: ShardedDataset, target_group: np.ndarray, initial_logits: np.ndarray
    ) -> dict[str, float]:
        """Return the LightGBM parameters that give a leaf the cells and the information of `min_leaf` persons."""
        min_cell_count = round(settings.min_leaf * count_cells_per_person(train_set, target_group))
        # A cell count alone would let the many low-weight cells of one person fill a leaf.
        targets, logits = train_set.targets, initial_logits[target_group]
        variance = sigmoid(logits) * sigmoid(-logits) if cls.is_boosted else 1
        total_hessian = (targets.weight[:, target_group] * variance).sum(dtype=np.float64)
        mean_hessian = total_hessian / max(targets.is_observed[:, target_group].sum(), 1)
        return {"min_data_in_leaf": min_cell_count, "min_sum_hessian_in_leaf": (min_cell_count - 0.5) * mean_hessian}

    @staticmethod
    def _train_booster(
        settings: TreesSettings,
        parameters: dict[str, Any],
        train_data: lightgbm.Dataset,
        validation_data: lightgbm.Dataset | None,
    ) -> tuple[lightgbm.Booster, list[float]]:
        """Return the booster and its validation loss after each round."""
        # The best number of rounds grows with the cohort. A higher learning rate keeps the time linear in its size.
        size_factor = max(train_data.num_data() / REFERENCE_CELL_COUNT, 1) ** 0.4
        learning_rate = settings.learning_rate or min(DEFAULT_LEARNING_RATE * size_factor, 0.3)
        default_fraction = min(max(DEFAULT_COLUMNS_PER_TREE / train_data.num_feature(), 0.1), 0.6)
        parameters = parameters | {
            "objective": "binary",
            "learning_rate": learning_rate,
            "num_leaves": settings.leaves,
            "lambda_l2": settings.penalty,
            "feature_fraction": settings.column_share or default_fraction,
            "extra_trees": True,
        }
        if validation_data is None:
            return lightgbm.train(parameters, train_data, 1), []
        history: dict[str, Any] = {}
        callbacks: list[Any] = [
            lightgbm.early_stopping(round(2 / learning_rate), verbose=False),
            lightgbm.record_evaluation(history),
            lambda _: raise_if_cancelled(),
        ]
        booster = lightgbm.train(parameters, train_data, settings.rounds, [validation_data], callbacks=callbacks)
        return booster, list(map(float, history["valid_0"]["binary_logloss"]))

    @override
    def predict(self, features: Features) -> np.ndarray:
        logits = np.empty((len(features), len(self.group_index)))
        thread_count = count_available_cores() if len(features) > 100 else 1
        for index, booster in enumerate(self.boosters):
            target_group = np.flatnonzero(self.group_index == index)
            batches = iterate_expanded_batches(features.table, len(target_group))
            outputs = np.concatenate([booster.predict(batch, num_threads=thread_count) for batch in batches])
            probabilities = np.reshape(outputs, (len(features), -1))
            logits[:, target_group] = self._to_logits(probabilities, self.base_logits[target_group])
        return logits

    @staticmethod
    def _to_logits(probabilities: np.ndarray, base_logits: np.ndarray) -> np.ndarray:
        return logit(probabilities, 1e-15) + base_logits

    @override
    def compute_attributions(
        self, features: Features, background: BackgroundMeans, groups: FeatureGroupIndex
    ) -> Attribution:
        """Compute TreeSHAP values. Their background is the training set, so `background` is not used."""
        row_count, target_count = len(features), len(self.group_index)
        base_value = np.empty((row_count, target_count))
        contributions = np.empty((groups.group_count, row_count, target_count))
        for index, booster in enumerate(self.boosters):
            target_group = np.flatnonzero(self.group_index == index)
            tree_shap = _compute_tree_shap(booster, features, len(target_group), groups)
            attribution = self._to_logit_attribution(tree_shap, booster, self.base_logits[target_group])
            base_value[:, target_group], contributions[..., target_group] = attribution
        return Attribution(base_value, contributions)

    @staticmethod
    def _to_logit_attribution(
        tree_shap: Attribution, booster: lightgbm.Booster, base_logits: np.ndarray
    ) -> Attribution:
        return Attribution(tree_shap.base_value + base_logits, tree_shap.contributions)

    @override
    def state(self) -> State:
        texts = {f"{index}.txt": booster.model_to_string() for index, booster in enumerate(self.boosters)}
        return State(arrays={"base": self.base_logits, "family": self.group_index}, texts=texts)

    @classmethod
    @override
    def restore(cls, settings: Any, state: State) -> Self:
        group_index = state.arrays["family"]
        texts = [validate_model_text(state.texts[f"{index}.txt"]) for index in range(group_index.max() + 1)]
        return cls([lightgbm.Booster(model_str=text) for text in texts], state.arrays["base"], group_index)


@dataclass(frozen=True)
class Forest(Trees):
    """A random forest. On 0/1 labels, regression trees split as by Gini impurity, and a leaf holds the event rate."""

    Settings = ForestSettings  # type: ignore[assignment]
    description = "a random forest"
    search_space = {"min_leaf": SearchRange(11, 200)}
    member_row_budget = 0
    is_boosted = False

    @staticmethod
    @override
    def _train_booster(
        settings: Any,
        parameters: dict[str, Any],
        train_data: lightgbm.Dataset,
        validation_data: lightgbm.Dataset | None,
    ) -> tuple[lightgbm.Booster, list[float]]:
        parameters = parameters | {
            "objective": "regression",
            "boosting": "rf",
            "num_leaves": 128,
            "bagging_freq": 1,
            "bagging_fraction": 0.632,  # the expected fraction of distinct rows in a bootstrap sample
            "feature_fraction_bynode": train_data.num_feature() ** -0.5,
        }
        return lightgbm.train(parameters, train_data, settings.rounds), []

    @staticmethod
    @override
    def _to_logits(probabilities: np.ndarray, base_logits: np.ndarray) -> np.ndarray:
        return logit(probabilities, 1e-4)

    @staticmethod
    @override
    def _to_logit_attribution(
        tree_shap: Attribution, booster: lightgbm.Booster, base_logits: np.ndarray
    ) -> Attribution:
        # TreeSHAP explains the sum of the trees' probabilities. The secant slope of the logit rescales it to logits.
        base_probability, contributions = (values / booster.num_trees() for values in tree_shap)
        probability_change = contributions.sum(axis=0)
        probability_change[np.abs(probability_change) < 1e-12] = 1e-12
        base_value = Forest._to_logits(base_probability, base_logits)
        logit_change = Forest._to_logits(base_probability + probability_change, base_logits) - base_value
        return Attribution(base_value, contributions * logit_change / probability_change)


def _compute_tree_shap(
    booster: lightgbm.Booster, features: Features, interval_count: int, groups: FeatureGroupIndex
) -> Attribution:
    """Return the TreeSHAP values of one booster's raw output, summed by feature group."""
    batch_values = (
        booster.predict(batch, pred_contrib=True, num_threads=count_available_cores())
        for batch in iterate_expanded_batches(features.table, interval_count)
    )
    shap_values = sparse.vstack(list(map(sparse.csr_array, batch_values)), format="csr")
    # The last two columns are the interval index and the expected value. Both belong to the base value.
    base_value = shap_values[:, -2:].sum(axis=1).reshape(len(features), -1)
    contributions = (shap_values[:, :-2] @ groups.build_table_indicator()).toarray()
    return Attribution(base_value, contributions.T.reshape(-1, *base_value.shape))


def _reload_booster(booster: lightgbm.Booster) -> lightgbm.Booster:
    """Drop the training data and the rounds after the best one, so that the booster equals its saved form."""
    return lightgbm.Booster(model_str=booster.model_to_string().partition("\nfeature_importances:")[0])


def _iterate_datasets(
    train_set: ShardedDataset, validation_set: ShardedDataset, parameters: dict[str, Any]
) -> Iterator[tuple[np.ndarray, lightgbm.Dataset, lightgbm.Dataset | None]]:
    """Yield each target group with its training data, and its validation data if any is observed."""

    def serialize_masks(target_group: np.ndarray) -> list[bytes]:
        return [dataset.targets.is_observed[:, target_group].tobytes() for dataset in (train_set, validation_set)]

    rare_values = collect_rare_values(train_set)
    # Consecutive groups that are observed for the same rows, as labels usually are, share their datasets.
    for _, matching_groups in groupby(train_set.targets.groups, serialize_masks):
        first_group, *_ = target_groups = list(matching_groups)
        train_data = build_dataset(
            train_set, first_group, fit_bin_edges(train_set, rare_values, first_group, parameters)
        )
        has_validation_cells = validation_set.targets.is_observed[:, first_group].any()
        validation_data = build_dataset(validation_set, first_group, train_data) if has_validation_cells else None
        yield from ((target_group, train_data, validation_data) for target_group in target_groups)
