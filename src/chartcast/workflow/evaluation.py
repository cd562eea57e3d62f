"""The out-of-fold predictions of one or more models on one dataset."""

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from chartcast.core.diagnostics import Diagnostic
from chartcast.models.base import MAX_NEGATIVES, LearningCurve
from chartcast.workflow.dataset import Dataset
from chartcast.workflow.model_config import ModelConfig
from chartcast.workflow.validation_splits import ValidationScheme


class RunKind(Enum):
    """The role of a run in an evaluation. Code selects runs by kind, never by display name."""

    MODEL = auto()
    SIMPLE_BASELINE = auto()
    PREVALENCE = auto()
    CARRIED_FORWARD = auto()
    BIN_WIDTH_ABLATION = auto()
    DOWNSAMPLING_ABLATION = auto()

    @property
    def is_baseline(self) -> bool:
        """Whether runs of this kind are reported beside the model as a reference."""
        return self in (RunKind.SIMPLE_BASELINE, RunKind.PREVALENCE, RunKind.CARRIED_FORWARD)


class RunConfig(NamedTuple):
    """A model `config` to cross-validate, and the `kind` of the resulting run."""

    config: ModelConfig
    kind: RunKind = RunKind.MODEL


@dataclass(frozen=True, eq=False)
class OutOfFoldPredictions:
    """One model's predictions for held-out rows, called a run.

    Attributes:
        name: Display name, unique within an evaluation.
        risks: Predicted risks, shape (row_count, output_count). NaN for rows that are in no test set.
        kind: The role of the run.
        seconds: Time spent fitting and predicting, summed over folds.
        config: What was fitted. None for a naive baseline or a saved model.
        curves: Learning curves of the first member in the first fold.
        importance: Permutation importance by variable, averaged over folds. Empty except in the first run.
    """

    name: str
    risks: np.ndarray
    kind: RunKind = RunKind.MODEL
    seconds: float = 0
    config: ModelConfig | None = None
    curves: list[LearningCurve] = field(default_factory=list)
    importance: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluation:
    """Runs that share a dataset and its folds.

    Attributes:
        dataset: The data and the cohort.
        scheme: The folds.
        runs: One for each model. The first is the main model, and the reference of paired differences.
        seed: The seed of the splits and the fits.
        diagnostics: Warnings that arose while the models were applied: skipped models, or drift in external data.
    """

    dataset: Dataset
    scheme: ValidationScheme
    runs: list[OutOfFoldPredictions]
    seed: int
    diagnostics: list[Diagnostic] = field(default_factory=list)

    @cached_property
    def fold(self) -> np.ndarray:
        """The index of the fold that tests each row, or -1 for none, shape (row_count,)."""
        fold_index = np.full(len(self.dataset.cohort), -1)
        for index, fold in enumerate(self.scheme.folds):
            fold_index[fold.test] = index
        return fold_index

    @cached_property
    def site(self) -> pl.Series | None:
        """Each cohort row's value in the `validation.site` column, or None if the data has no such column."""
        column = self.dataset.study.validation.site
        if not (column and self.dataset.records.has_column(column.with_role("text"))):
            return None
        return self.dataset.get_column(column.with_role("text"))

    @property
    def test_rows(self) -> np.ndarray:
        """The indices of the cohort rows that are in a test set."""
        return np.flatnonzero(self.fold >= 0)

    @property
    def is_validated(self) -> bool:
        """Whether any rows were held out."""
        return bool(self.scheme.folds)

    def find_negative_limit(self) -> int | None:
        """Return the row count to which boosted trees downsample negatives, or None if the training set is smaller."""
        targets = self.dataset.task.build_targets(self.scheme.training)
        max_observed_count = max(targets.is_observed[:, group].sum() for group in targets.groups)
        return MAX_NEGATIVES if max_observed_count > MAX_NEGATIVES else None
