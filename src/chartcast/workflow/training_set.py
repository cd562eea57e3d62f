"""A training set with its feature cache and inner folds, and the fitting of one model's ensemble members."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from chartcast.core.cohort import Cohort
from chartcast.core.effective_weights import apply_effective_weights
from chartcast.core.errors import CohortError
from chartcast.core.features import FeatureSet
from chartcast.core.parallel import limit_blas_threads, map_jobs
from chartcast.core.privacy import MIN_PATIENTS
from chartcast.core.reason_codes import Code
from chartcast.core.records import ReadSchema
from chartcast.core.sharded_dataset import ShardedDataset
from chartcast.core.splits import assign_folds, spawn_seed
from chartcast.core.storage.spill_store import trim_heap
from chartcast.core.storage.temp_directory import TempDirectory
from chartcast.core.targets import Targets
from chartcast.features import Featurizer
from chartcast.models import Model, get_model_class
from chartcast.models.base import INNER_FOLD_COUNT
from chartcast.predictor import ModelSpec
from chartcast.predictor.calibration import Calibration
from chartcast.tasks import Task

VALIDATION_SAMPLE_SIZE = 20_000
"""Rows used for early stopping. More would slow every iteration and hardly change the stopping point."""


class NoInputsError(CohortError):
    """A model's feature set has no column that varies among enough training patients."""

    default_code = Code.NO_INPUTS


class FittedMembers(NamedTuple):
    """The ensemble members of one base model.

    Attributes:
        spec: The model and its hyperparameters.
        models: The fitted members, whose logits are averaged.
        logits: Out-of-fold logits, shape (row_count, target_count). NaN for rows that no member held out.
    """

    spec: ModelSpec
    models: list[Model]
    logits: np.ndarray


class Gain(NamedTuple):
    """The reduction in out-of-fold loss that a change achieves.

    Attributes:
        fraction: Reduction relative to the loss before the change.
        z_score: Reduction in standard errors, paired by person.
    """

    fraction: float
    z_score: float


@dataclass(frozen=True, repr=False)
class TrainingSet:
    """The training patients of one cross-validation fold or of the final model.

    Attributes:
        task: What is predicted.
        read_schema: How the tables were read, which the predictor stores.
        cohort: The training rows.
        seed: Seed of the inner folds and of the members.
        feature_cache: Features by feature set, so that each is built once for all models that need it.
    """

    task: Task
    read_schema: ReadSchema
    cohort: Cohort
    seed: int
    feature_cache: dict[FeatureSet, tuple[Featurizer, ShardedDataset]] = field(default_factory=dict)

    @cached_property
    def targets(self) -> Targets:
        """The targets of each row, with the effective weights that every model and selection step uses."""
        return apply_effective_weights(self.task.build_targets(self.cohort), self.cohort["group"], self.cohort.weight)

    @cached_property
    def inner_fold(self) -> np.ndarray:
        """The inner fold of each row, grouped by person and stratified by event, shape (row_count,)."""
        return assign_folds(self.cohort["group"], self.targets.has_event, INNER_FOLD_COUNT, self.seed)

    def get_features(self, feature_set: FeatureSet) -> tuple[Featurizer, ShardedDataset]:
        """Return the fitted featurizer and the training examples for `feature_set`, building them on first use."""
        if feature_set not in self.feature_cache:
            featurizer = Featurizer.fit(self.cohort, feature_set)
            shards = featurizer.build_shards(self.cohort, None if self.cohort.is_small else TempDirectory())
            self.feature_cache[feature_set] = featurizer, ShardedDataset(shards, self.targets, self.cohort["group"])
            trim_heap()  # the threads that fit members cannot reuse this freed memory
        return self.feature_cache[feature_set]

    def fit_members(self, spec: ModelSpec) -> FittedMembers:
        """Return the ensemble members of `spec`, each fitted with a different inner fold as its validation set.

        Raises:
            NoInputsError: If the feature set of `spec` has no columns.
        """
        model_class = get_model_class(spec.name)
        featurizer, dataset = self.get_features(spec.settings.get_feature_set())
        if not any(featurizer.columns):
            raise NoInputsError(
                f"Model '{spec.name}' has nothing to learn from: none of its input variables varies among "
                f"{MIN_PATIENTS} or more training patients before their prediction time. Check the input columns and "
                "the time columns under [tables].",
                key="tables",
            )

        def fit_member(fold: int) -> tuple[Model, np.ndarray]:
            is_held_out = self.inner_fold == fold
            train_set, validation_set = dataset[np.flatnonzero(~is_held_out)], dataset[np.flatnonzero(is_held_out)]
            _, validation_sample = validation_set.load_sample(VALIDATION_SAMPLE_SIZE)
            model = model_class.fit(spec.settings, train_set, validation_sample, spawn_seed(self.seed, fold))
            del validation_sample  # prediction loads the rows again
            return model, validation_set.predict(model.predict)

        # The benefit of averaging, and of more out-of-fold rows, falls as the cohort grows, but the cost does not.
        member_count = spec.settings.members or min(
            max(model_class.member_row_budget // len(dataset), 2), INNER_FOLD_COUNT
        )
        is_parallel = model_class.is_single_threaded or self.cohort.is_small
        with limit_blas_threads():
            results = map_jobs(fit_member, range(member_count), f"Fitting {spec.name}", parallel=is_parallel)
        trim_heap()
        logits = np.full(self.targets.values.shape, np.nan)
        for fold, (_, fold_logits) in enumerate(results):
            logits[self.inner_fold == fold] = fold_logits
        return FittedMembers(spec, model_class.merge_members([model for model, _ in results]), logits)

    def fit_calibration(self, logits: np.ndarray) -> Calibration:
        """Return the calibration (Platt scaling) of the out-of-fold `logits`, fitted on the rows that are not NaN."""
        rows = np.flatnonzero(np.isfinite(logits[:, 0]))
        return Calibration.fit(logits[rows], self.targets[rows])

    def compute_losses(self, logits: np.ndarray) -> np.ndarray:
        """Return each row's cross-entropy after calibrating the out-of-fold `logits`, NaN where they are NaN.

        Calibrating first prevents an error that calibration corrects from deciding model selection.
        """
        with np.errstate(invalid="ignore"):
            return self.targets.compute_row_losses(self.fit_calibration(logits)(logits))

    def compute_gain(self, baseline_logits: np.ndarray, candidate_logits: np.ndarray) -> Gain:
        """Return the loss reduction from `baseline_logits` to `candidate_logits`, on the rows that both predict."""
        baseline_losses = self.compute_losses(baseline_logits)
        row_reductions = baseline_losses - self.compute_losses(candidate_logits)
        is_common = np.isfinite(row_reductions)
        _, person_index = np.unique(self.cohort["group"][is_common], return_inverse=True)
        reductions = np.bincount(person_index, row_reductions[is_common])
        total_reduction, standard_error = reductions.sum(), reductions.std() * len(reductions) ** 0.5 + 1e-12
        return Gain(float(total_reduction / baseline_losses[is_common].sum()), float(total_reduction / standard_error))
