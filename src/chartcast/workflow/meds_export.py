"""Export of a study's events, labels and predictions in the Medical Event Data Standard (MEDS)."""

import re
from pathlib import Path

import numpy as np
import polars as pl

from chartcast.core.cohort import Status
from chartcast.core.diagnostics import Count, Diagnostic, Location, Parameter, log_diagnostics
from chartcast.core.errors import DataError, ParameterError
from chartcast.core.reason_codes import Code
from chartcast.core.storage.atomic_write import write_directory_atomically, write_table
from chartcast.readers.data_models.meds_writer import build_label_table, build_prediction_table, write_events
from chartcast.readers.sources.base import translate_read_errors
from chartcast.tasks.death_times import find_death_times
from chartcast.workflow.dataset import Dataset
from chartcast.workflow.validation_splits import make_validation_scheme

MEDS_ENTRIES = ("data", "labels", "metadata")
"""The subdirectories of a MEDS export."""


def write_meds(dataset: Dataset, directory: Path, *, seed: int = 0, force: bool = False) -> None:
    """Write the events, and one file of labels for each outcome and horizon.

    Args:
        dataset: The data and the cohort. The test patients of the study's first fold form the `held_out` split.
        directory: The output directory.
        seed: The seed of the split.
        force: Whether to replace an earlier export.

    Raises:
        DataError: The visits have an order but no times.
    """
    records, cohort = dataset.records, dataset.cohort
    if records.read_schema.time_axis == "order":
        message = "MEDS requires times, and this study's visits have only an order."
        raise DataError(message, code=Code.TIME_AXIS_MISMATCH)
    splits = np.full(records.patients.height, "train", dtype=object)
    if folds := make_validation_scheme(dataset, None, seed).folds:
        is_test = np.isin(cohort["group"], cohort["group"][folds[0].test])
        splits[cohort["patient"][is_test]] = "held_out"
    with write_directory_atomically(directory, MEDS_ENTRIES, force) as temp_directory:
        write_events(records, find_death_times(dataset.study, records), pl.Series(splits.tolist()), temp_directory)
        (temp_directory / "labels").mkdir()
        for output in dataset.task.outputs:
            outcomes = dataset.get_outcomes(output)
            labels = build_label_table(cohort.rows["id"], cohort.rows["predict_at"], pl.Series(outcomes.event))
            is_observed = ~outcomes.is_censored & (outcomes.status != Status.UNKNOWN)
            file_stem = re.sub(r"[^\w.]+", "-", " ".join(filter(None, output)))
            path = temp_directory / "labels" / f"{file_stem}.parquet"
            labels.filter(is_observed).sort("subject_id", "prediction_time").write_parquet(path)
        for subdirectory in MEDS_ENTRIES:
            (temp_directory / subdirectory).chmod(0o700)


def write_meds_predictions(
    predictions: pl.DataFrame | Path,
    out: Path,
    threshold: float = 0.5,
    *,
    outcome: str | None = None,
    horizon: str | None = None,
    model: str | None = None,
) -> None:
    """Write held-out predictions in the format of meds-evaluation. Rows whose outcome is unknown are omitted.

    Args:
        predictions: A result's `predictions`, or the path of its private/predictions.csv.
        out: The Parquet file to write.
        threshold: The risk from which the predicted label is true.
        outcome: The outcome to export. Required if `predictions` has several.
        horizon: The horizon to export. Required if the outcome has several.
        model: The model to export. Required if `predictions` has several.

    Raises:
        ParameterError: `out` is not a Parquet file, or `outcome`, `horizon` or `model` does not select one value.
        DataError: `predictions` is unreadable or lacks a column.
    """
    if out.suffix.lower() != ".parquet":
        raise ParameterError(t"{Parameter('out')} must end in .parquet, as MEDS requires, got '{out.name}'.")
    source = predictions.name if isinstance(predictions, Path) else "The table of predictions"
    with translate_read_errors(source):
        scores = _read_predictions(predictions) if isinstance(predictions, Path) else predictions
        for column in ("patient", "predict_at", "risk", "observed"):
            if column not in scores:
                message = f"{source} has no column '{column}'. Use the private/predictions.csv of a result."
                raise DataError(message, code=Code.MISSING_COLUMN, location=Location(source=source, column=column))
        for column, value in {"model": model, "outcome": outcome, "horizon": horizon}.items():
            if column in scores:
                scores = _select_single_value(scores, column, value, source)
        table = build_prediction_table(scores, threshold)
    if omitted_count := scores.height - table.height:
        rows = Count("rows", omitted_count)
        warning = t"{rows} rows are omitted because their outcome is unknown. That can bias a metric."
        log_diagnostics([Diagnostic(Code.UNKNOWN_OUTCOMES_OMITTED, warning)])
    write_table(table, out, private=True)


def _read_predictions(path: Path) -> pl.DataFrame:
    return pl.read_parquet(path) if path.suffix == ".parquet" else pl.read_csv(path, infer_schema=False)


def _select_single_value(scores: pl.DataFrame, column: str, value: str | None, source: str) -> pl.DataFrame:
    choices = scores[column].drop_nulls().unique(maintain_order=True).to_list()
    if value not in choices and (value or len(choices) > 1):
        problem = f"is '{value}', which is not in the data" if value else f"is required: MEDS takes one {column}"
        raise ParameterError(t"{Parameter(column)} {problem}. {source} has: {', '.join(choices)}.")
    return scores.filter(pl.col(column) == value) if value else scores
