"""Training and test splits. No person is on both sides of a split."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from chartcast.core.cohort import Cohort, Outcomes, Status
from chartcast.core.splits import assign_folds, spawn_seed
from chartcast.core.study import ColumnRef
from chartcast.tasks.inclusion import normalize_values
from chartcast.workflow.dataset import Dataset

_MAX_LEAVE_ONE_OUT_SITES = 10
_MAX_TEMPORAL_TEST_FRACTION = 0.3


class Fold(NamedTuple):
    """One split.

    Attributes:
        train: The training cohort.
        test: Indices of the test rows in the whole cohort.
    """

    train: Cohort
    test: np.ndarray


@dataclass(frozen=True)
class ValidationScheme:
    """How a model is validated.

    Attributes:
        description: The design in words, for the report.
        folds: The splits. Empty without validation.
        training: The cohort of the final model. If a fold trains on this very object, its model is the final one.
        is_external: Whether the test patients come from another site or a later period.
    """

    description: str
    folds: list[Fold]
    training: Cohort
    is_external: bool = False


def make_validation_scheme(dataset: Dataset, folds: int | None, seed: int) -> ValidationScheme:
    """Split the cohort as the study's `[validation]` section specifies.

    Args:
        dataset: The data and the cohort.
        folds: Overrides `validation.folds`. If the study defines a test set, only its training patients are folded.
        seed: The seed of random assignments.

    Returns:
        The folds, and the cohort of the final model.

    Raises:
        CohortError: The cohort, or one side of the split, is too small.
    """
    cohort, config = dataset.cohort, dataset.study.validation
    fold_count = config.folds if folds is None else folds
    dataset.check_sample_size(fold_count)
    rows, training = np.arange(len(cohort)), cohort
    if test_set := _select_test_set(dataset, folds, seed):
        description, is_test = test_set
        if config.cut:
            cut = dataset.records.parse_time(config.cut, "validation.cut")
            rows, is_test = _split_by_time(cohort, cut, seed)
            cohort = _censor_outcomes(cohort, cut, has_horizons=dataset.task.outputs[0].horizon is not None)
        else:
            rows = _select_training_rows(cohort, is_test)
        rows = rows[(cohort.outcomes.status[rows] != Status.UNKNOWN).any(axis=1)]
        training = cohort.take(rows)
        if not (len(rows) and is_test.any()):
            message = f"{description} leaves no {'test' if len(rows) else 'training'} patients. Check [validation]."
            raise dataset.make_cohort_error(message, "validation")
        replace(dataset, cohort=training).check_sample_size(0, "training")
        if folds is None and fold_count:
            test_rows = np.flatnonzero(is_test)
            replace(dataset, cohort=dataset.cohort.take(test_rows)).check_sample_size(0, "test")
            return ValidationScheme(description, [Fold(training, test_rows)], training, is_external=bool(config.cut))
    if not fold_count:
        return ValidationScheme("No validation", [], training)
    description, fold_index = _assign_row_folds(dataset, rows, fold_count, seed)
    if test_set:
        description += " among the training patients"
    splits = [
        Fold(training.take(_select_training_rows(training, fold_index == index)), rows[fold_index == index])
        for index in np.unique(fold_index[fold_index >= 0])
    ]
    return ValidationScheme(description, splits, training, is_external=bool(config.site))


def _select_test_set(dataset: Dataset, folds: int | None, seed: int) -> tuple[str, np.ndarray] | None:
    """Return the description and the row mask of the study's test set, or None if it defines none."""
    cohort, config = dataset.cohort, dataset.study.validation
    if config.split and config.test:
        split_values = dataset.get_column(config.split.with_role("text")).str.to_lowercase()
        is_test = split_values.is_in(normalize_values(config.test)).fill_null(False)
        return f"A given split (column '{config.split.column}')", is_test.to_numpy()
    if config.cut:
        cut = dataset.records.parse_time(config.cut, "validation.cut")
        return f"A split by time at {config.cut}", cohort["predict_at"] >= cut
    if config.holdout and not folds:
        # Systematic sampling of 100 stratified folds.
        percentile = assign_folds(cohort["group"], _has_event(cohort), 100, spawn_seed(seed, 0))
        is_held_out = np.diff(np.floor(np.arange(101) * config.holdout + 1e-9)) > 0
        return f"A random {config.holdout:.0%} of patients held out", is_held_out[percentile]
    return None


def _split_by_time(cohort: Cohort, cut: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the training rows and the mask of the test rows."""
    # Removing everyone with a later row from training would leave mostly those who died. So persons with a row before
    # the cut are randomly assigned to a side, and those who first appear after it are all tested.
    person, is_later = cohort["group"], cohort["predict_at"] >= cut
    earlier_persons = np.unique(person[~is_later])
    returning_fraction = np.isin(earlier_persons, person[is_later]).mean() if len(earlier_persons) else 0
    test_fraction = min(returning_fraction, _MAX_TEMPORAL_TEST_FRACTION)
    draws = np.random.default_rng(spawn_seed(seed, 0)).random(len(earlier_persons))
    is_training = np.isin(person, earlier_persons[draws >= test_fraction])
    return np.flatnonzero(is_training & ~is_later), is_later & ~is_training


def _assign_row_folds(dataset: Dataset, rows: np.ndarray, fold_count: int, seed: int) -> tuple[str, np.ndarray]:
    """Return the description of the cross-validation, and the fold index of each of `rows`."""
    training, config = dataset.cohort.take(rows), dataset.study.validation
    column = config.site or (None if config.test else config.split)
    if not column:
        fold_index = assign_folds(training["group"], _has_event(training), fold_count, spawn_seed(seed, 0))
        return f"{fold_count}-fold cross-validation by patient", fold_index
    site, name = _encode_column(dataset, column)[rows], column.column
    site_count = len(np.unique(site[site >= 0]))
    if site_count < 2:
        key = "site" if config.site else "split"
        message = f"Column '{name}' has fewer than two values, so none can be left out. Check '{key}' in [validation]."
        raise dataset.make_cohort_error(message, f"validation.{key}")
    if site_count <= max(fold_count, _MAX_LEAVE_ONE_OUT_SITES):
        return f"Cross-validation that leaves out each of {site_count} values of '{name}' in turn", site
    fold_index = np.where(site < 0, -1, assign_folds(site, _has_event(training), fold_count, spawn_seed(seed, 0)))
    description = f"{fold_count}-fold cross-validation that leaves out whole values of '{name}' ({site_count} in all)"
    return description, fold_index


def _encode_column(dataset: Dataset, column: ColumnRef) -> np.ndarray:
    """Number the values of `column` from 0. A row with no value gets -1, and is only used for training."""
    ranks = dataset.get_column(column.with_role("text")).rank("dense")
    return (ranks.cast(pl.Int64).fill_null(0) - 1).to_numpy()


def _select_training_rows(cohort: Cohort, is_test: np.ndarray) -> np.ndarray:
    """Return the indices of the rows of the persons who have no test row."""
    return np.flatnonzero(~np.isin(cohort["group"], cohort["group"][is_test]))


def _has_event(cohort: Cohort) -> np.ndarray:
    return (cohort.outcomes.status == Status.EVENT).any(axis=1)


def _censor_outcomes(cohort: Cohort, cut: int, *, has_horizons: bool) -> Cohort:
    """Apply administrative censoring at `cut`. A label that was determined later, or a later entry, is unknown."""
    status, time = cohort.outcomes
    time_to_cut = (cut - cohort["predict_at"])[:, None]
    is_censorable = has_horizons & (status != Status.UNKNOWN) & (cohort.entry[:, None] < time_to_cut)
    status_at_cut = np.where(is_censorable, Status.CENSORED, Status.UNKNOWN).astype(np.int8)
    outcomes = Outcomes(np.where(time > time_to_cut, status_at_cut, status), np.minimum(time, time_to_cut))
    return replace(cohort, outcomes=outcomes)
