"""The response of `POST /chart`: the data that the page shows for one patient."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from chartcast.core.glm import sigmoid
from chartcast.core.history import Variable, VariableKind
from chartcast.core.reason_codes import ExclusionReason
from chartcast.core.records import ReadSchema
from chartcast.core.time import DAY
from chartcast.predictor import Predictor
from chartcast.predictor.explanations.value_formatting import format_datetime
from chartcast.predictor.scoring import ScoringRun
from chartcast.serve import limits
from chartcast.serve.errors import RequestError
from chartcast.serve.model_card import get_training_ranges
from chartcast.serve.schemas import PatientRecords
from chartcast.serve.scoring import read_request, render_diagnostics

_REASON_COUNT = 6


def build_patient_view(predictor: Predictor, request: PatientRecords) -> dict[str, Any]:
    """Score one patient at each prediction time up to the export date.

    Args:
        predictor: The served model.
        request: The records of exactly one patient.

    Returns:
        The `patient` id, the `time_axis`, the `prediction_times`, and the fields of `render_diagnostics`. Each
        prediction time has a `day`, a `label`, its `risks` with reasons, cumulative incidence `curves`,
        `range_warnings` and test `results`. Times are in days, counted from the Unix epoch if the data has dates.

    Raises:
        RequestError: If the records are invalid, or do not contain exactly one patient.
    """
    run = read_request(predictor, request, limits.MAX_SCORED_ROWS)
    if (patient_count := run.records.patients.height) != 1:
        detail = f"The records contain {patient_count:,} patients, expected 1. Check the patient ids."
        raise RequestError(422, request.main_field, detail)
    run = _keep_latest_rows(run)
    scores = run.build_scores(_REASON_COUNT)
    details_by_candidate = dict(zip(run.cohort["candidate"].tolist(), _build_row_details(run), strict=True))
    candidates = zip(run.selection.frame["predict_at"], scores.iter_slices(len(run.task.outputs)), strict=True)
    prediction_times = [
        {
            "day": None if time is None else time / DAY,
            "label": _format_time_label(run.read_schema, time, candidate_scores["predict_at"][0]),
            "risks": candidate_scores.to_dicts(),
            **details_by_candidate.get(index, {"curves": {}, "range_warnings": [], "results": {}}),
        }
        for index, (time, candidate_scores) in enumerate(candidates)
    ]
    elapsed_times = [
        prediction_time
        for prediction_time, reason in zip(prediction_times, run.selection.list_reasons(), strict=True)
        if reason is not ExclusionReason.AFTER_EXPORT
    ]
    return {
        "patient": scores["patient"][0],
        "time_axis": run.read_schema.time_axis,
        "prediction_times": elapsed_times or prediction_times[:1],
        **render_diagnostics(run),
    }


def _keep_latest_rows(run: ScoringRun) -> ScoringRun:
    """Exclude the oldest prediction times until the page's limits hold."""
    cohort, event_count = run.cohort, len(run.cohort.history.events.time)
    max_rows = int(np.clip(limits.MAX_PAGE_EVENTS // max(event_count, 1), 1, limits.MAX_PAGE_ROWS))
    if len(cohort) <= max_rows:
        return run
    cohort = cohort.take(np.arange(len(cohort) - max_rows, len(cohort)))
    is_older = pl.col("candidate") < cohort["candidate"][0]
    selection = run.selection.exclude(ExclusionReason.PAGE_LIMIT.describe(count=max_rows), is_older)
    return replace(run, selection=selection, cohort=cohort)


def _format_time_label(read_schema: ReadSchema, time: int | None, visit_number: Any) -> str:
    if time is None:
        return "no prediction time"
    if read_schema.time_axis == "dates":
        return format_datetime(time, read_schema)
    return f"visit {visit_number}" if read_schema.time_axis == "order" else f"day {time / DAY:g}"


def _build_row_details(run: ScoringRun) -> list[dict[str, Any]]:
    training_ranges = get_training_ranges(run.statistics)
    return [
        {
            "curves": curves,
            "range_warnings": _list_range_warnings(run, row),
            "results": _build_timelines(run, row, training_ranges),
        }
        for row, curves in enumerate(_compute_incidence_curves(run))
    ]


def _compute_incidence_curves(run: ScoringRun) -> list[dict[str, list[tuple[float, float]]]]:
    """Return, for each row and outcome, the points (days after the prediction time, cumulative incidence)."""
    task, row_count = run.task, len(run.cohort)
    if not (len(task.edges) and row_count):
        return [{}] * row_count
    curves = task.compute_incidence_curves(sigmoid(run.ensemble.predict_logits(run.features)))
    days = (task.edges / DAY).tolist()
    return [
        {outcome: list(zip(days, [0, *curve[row].tolist()], strict=True)) for outcome, curve in curves.items()}
        for row in range(row_count)
    ]


def _list_range_warnings(run: ScoringRun, row: int) -> list[str]:
    latest_values = zip(run.statistics.numbers, run.snapshot.numbers[row], run.statistics.quantiles, strict=True)
    return [
        f"{run.read_schema.describe_variable(variable.name)} is {value:.4g}. "
        f"Nearly all training patients had values between {low:g} and {high:g}."
        for variable, value, (low, *_, high) in latest_values
        if value < low or value > high
    ]


def _build_timelines(
    run: ScoringRun, row: int, training_ranges: dict[Variable, tuple[float, float]]
) -> dict[str, dict[str, Any]]:
    """Return the measurements of each test that are visible at `row`, with the test's unit and training range."""
    timelines = {}
    for group, entries in sorted(run.value_formatter.get_entries(row).items()):
        if measurements := [entry for entry in entries if entry.variable.kind == VariableKind.MEASUREMENT]:
            timelines[run.read_schema.describe_variable(group)] = {
                "unit": run.read_schema.units.get(group, ""),
                "training_range": training_ranges.get(measurements[0].variable),
                "points": [(entry.time / DAY, entry.number) for entry in measurements],
            }
    return timelines
