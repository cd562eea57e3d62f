"""Consistency checks on a loaded model, so that an invalid file is rejected before any patient is scored."""

from dataclasses import fields
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from chartcast.core.cohort import Cohort, Outcomes
from chartcast.core.features import Examples, FeatureSet
from chartcast.core.history import EventArrays, History
from chartcast.core.records import ReadSchema
from chartcast.core.sharded_dataset import ShardedDataset
from chartcast.core.time import MAX_DURATION, TimeAxis
from chartcast.features.cohort_statistics import QUANTILE_LEVELS, CohortStatistics, take_snapshot
from chartcast.models.attribution import BackgroundMeans
from chartcast.predictor.ensemble import Ensemble
from chartcast.predictor.explanations.feature_groups import FeatureGroups
from chartcast.predictor.scoring import predict_risks
from chartcast.tasks import Task


def validate_loaded_predictor(
    *,
    task: Task,
    ensemble: Ensemble,
    statistics: CohortStatistics,
    backgrounds: dict[FeatureSet, BackgroundMeans],
    feature_groups: FeatureGroups,
    read_schema: ReadSchema,
    max_gap: int | None,
) -> None:
    """Score a patient without records, and check the shape of each stored array.

    Args:
        task: The task of the stored study.
        ensemble: The restored ensemble.
        statistics: Quantiles and coverage of the training cohort.
        backgrounds: Background means of each feature set.
        feature_groups: The feature groups of `ensemble`.
        read_schema: The parsing rules of training.
        max_gap: Longest permitted time since the previous visit, in microseconds.

    Raises:
        ValueError: If a shape or a value is inconsistent. The components may also raise errors of their own.
    """
    cohort = _create_blank_cohort(task, read_schema.time_axis)
    features, targets = ensemble.build_features(cohort), task.build_targets(cohort)
    _check_shape("calibration.slope", ensemble.calibration.slope, targets.group_index.shape)
    _check_shape("calibration.intercept", ensemble.calibration.intercept, targets.group_index.shape)
    _check_shape("risks", predict_risks(ensemble, task, features), (1, len(task.outputs)))
    _check_statistics(statistics, cohort)
    for index, (feature_set, blank_features) in enumerate(features.items()):
        examples = Examples(blank_features, targets, cohort["group"])
        _check_background(f"backgrounds[{index}]", backgrounds[feature_set], examples)
        group_index = feature_groups.group_indices[feature_set]
        _check_shape(f"feature_groups[{index}].table", group_index.table, (blank_features.table.width,))
        _check_shape(f"feature_groups[{index}].steps", group_index.steps, (blank_features.steps.width,))
    if not 0 <= (max_gap or 0) <= MAX_DURATION:
        raise ValueError(f"'longest_gap' must be between 0 and {MAX_DURATION} microseconds, got {max_gap}")
    ZoneInfo(read_schema.time_zone or "UTC")  # raises for an unknown time zone


def _check_statistics(statistics: CohortStatistics, cohort: Cohort) -> None:
    number_count, code_count = len(statistics.numbers), len(statistics.vocabulary.codes)
    _check_shape("statistics.quantiles", statistics.quantiles, (number_count, len(QUANTILE_LEVELS)))
    _check_shape("statistics.coverage", statistics.coverage, (number_count + code_count,))
    is_outlier = statistics.flag_outliers(take_snapshot(cohort, statistics.vocabulary))
    _check_shape("outlier flags", is_outlier, (1, number_count))


def _check_background(name: str, background: BackgroundMeans, examples: Examples) -> None:
    expected = BackgroundMeans.fit(ShardedDataset.from_examples(examples))
    for field in fields(BackgroundMeans):
        _check_shape(f"{name}.{field.name}", getattr(background, field.name), getattr(expected, field.name).shape)


def _check_shape(name: str, array: np.ndarray, expected_shape: tuple[int, ...]) -> None:
    if array.shape != expected_shape:
        raise ValueError(f"array '{name}' has shape {array.shape}, expected {expected_shape}")


def _create_blank_cohort(task: Task, time_axis: TimeAxis) -> Cohort:
    """Return a cohort of one patient without events."""
    zero, empty = np.zeros(1, np.int64), np.zeros(0, np.int64)
    rows = pl.DataFrame(dict.fromkeys(("patient", "predict_at", "elapsed", "position", "group"), zero) | {"id": [""]})
    events = EventArrays(np.zeros(3, np.int64), empty, empty, empty.astype(np.int32), empty.astype(np.float64))
    history = History([], events, np.full((1, 2), np.nan))
    outcomes = Outcomes.create_unknown(1, len(task.outcomes))
    return Cohort(rows, history, time_axis, None, outcomes, task.create_blank_visits())
