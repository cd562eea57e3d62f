"""The index dates and prediction times of a risk task."""

import polars as pl

from chartcast.core.errors import StudyError
from chartcast.core.reason_codes import Code, ExclusionReason
from chartcast.core.records import INDEX_KEY, Records
from chartcast.core.study import PredictionTimeConfig, RiskTaskConfig
from chartcast.core.time import DAY, NEVER, format_duration, parse_duration
from chartcast.tasks.attrition import Selection
from chartcast.tasks.joins import format_source_row_column, select_coded_events
from chartcast.tasks.uncertain_times import exclude_imprecise_rows, exclude_undated_outcomes


def build_prediction_times(task: RiskTaskConfig, records: Records, visits: pl.DataFrame, at: int | None) -> Selection:
    """Build the candidate rows of a risk task.

    Args:
        task: The task, whose `predict_at` defines the index date and the offsets from it.
        records: The parsed tables.
        visits: The visits from `merge_visits`.
        at: One prediction time for all patients that overrides the offsets, or None.

    Returns:
        One row for each patient and prediction time, with `index_date`, `elapsed` and `predict_at`. A patient
        without an index date has one excluded row. Rows that depend on a missing or imprecise time are excluded.

    Raises:
        StudyError: The index date is time zero, but the data has calendar dates.
        DataError: An outcome is undated for a material fraction of its patients.
    """
    if at is not None and not any(parse_duration(offset) % DAY for offset in task.predict_at.after):
        at = records.read_schema.truncate_time(at)
    patients = pl.DataFrame({"patient": pl.int_range(records.patients.height, dtype=pl.UInt32, eager=True)})
    index_dates = _find_index_dates(task.predict_at, records, visits, patients, at)
    rows = patients.join(index_dates, on="patient", how="left", maintain_order="left")
    selection = _select_at_offsets(task.predict_at, rows) if at is None else _select_at_time(task, rows, at)
    index_source = (task.index_column.table, INDEX_KEY) if task.index_column and at is None else None
    selection = exclude_imprecise_rows(selection, records, index_source, task.lookback)
    return exclude_undated_outcomes(selection, task, records)


def _select_at_offsets(config: PredictionTimeConfig, rows: pl.DataFrame) -> Selection:
    first_offset, *later_offsets = sorted(set(map(parse_duration, config.after)))
    rows = rows.with_columns(elapsed=pl.lit(first_offset, pl.Int64))
    if later_offsets:
        dated_rows = rows.drop_nulls("index_date")
        later_rows = (dated_rows.with_columns(elapsed=pl.lit(offset, pl.Int64)) for offset in later_offsets)
        rows = pl.concat([rows, *later_rows])
    rows = rows.with_columns(predict_at=pl.col("index_date") + pl.col("elapsed"))
    if later_offsets:
        # Two index dates can give the same prediction time. The later one is kept, as in `_select_at_time`.
        rows = rows.unique(["patient", "predict_at"], keep="first")
    no_index_date = ExclusionReason.NO_INDEX_DATE.describe(index=_describe_index_date(config))
    return Selection.from_candidates(rows).exclude(no_index_date, pl.col("index_date").is_null())


def _select_at_time(task: RiskTaskConfig, rows: pl.DataFrame, at: int) -> Selection:
    config, (min_elapsed, max_elapsed) = task.predict_at, _compute_valid_range(task)
    # A future index date is treated as missing, so that the note does not reveal it.
    rows = rows.with_columns(index_date=pl.when(at - pl.col("index_date") >= min(min_elapsed, 0)).then("index_date"))
    rows = rows.sort("index_date", maintain_order=True).unique("patient", keep="last")
    rows = rows.with_columns(predict_at=pl.lit(at, pl.Int64), elapsed=at - pl.col("index_date"))

    offsets = list(map(parse_duration, config.after))
    trained_range = " to ".join(dict.fromkeys(map(format_duration, (min(offsets), max(offsets)))))
    no_index_date = ExclusionReason.NO_INDEX_DATE.describe(index=f"{_describe_index_date(config)} by then")
    outside_range = ExclusionReason.OUTSIDE_TRAINED_RANGE.describe(offsets=trained_range)
    return (
        Selection.from_candidates(rows)
        .exclude(no_index_date, pl.col("index_date").is_null())
        .exclude(outside_range, ~pl.col("elapsed").is_between(min_elapsed, max_elapsed))
    )


def _compute_valid_range(task: RiskTaskConfig) -> tuple[int, int]:
    """Return the range of times since the index date in which a model is valid: its training offsets, with margins."""
    offsets = list(map(parse_duration, task.predict_at.after))
    min_offset, max_offset = min(offsets), max(offsets)
    min_margin = min(map(parse_duration, task.horizons), default=0) // 20
    lower_margin, upper_margin = (max(abs(offset) // 4, min_margin) for offset in (min_offset, max_offset))
    return max(min_offset - lower_margin, min(min_offset, 0)), max_offset + upper_margin


def _find_index_dates(
    config: PredictionTimeConfig, records: Records, visits: pl.DataFrame, patients: pl.DataFrame, at: int | None
) -> pl.DataFrame:
    """Return `patient`, `visit` and `index_date`, and the source row where the date is read from a column."""
    visit, no_visit = pl.col("visit").cast(pl.String), pl.lit(None, pl.String).alias("visit")
    if config.each_visit:
        return visits.select("patient", "visit", index_date="end").drop_nulls("index_date")
    if role := config.index_column:
        source_row = pl.col("row").alias(format_source_row_column(role.table))
        # Of visits that start at the same time, as in a transfer, the last to end has the final disposition.
        table = records.tables[role.table].sort("known_at", visit, maintain_order=True)
        rows = table.select("patient", source_row, visit, index_date=pl.col(role.key)).drop_nulls("index_date")
        return rows.unique(["patient", "index_date"], keep="last", maintain_order=True)
    if config.table:
        events = select_coded_events(records, config.table, config.first).drop_nulls("time")
        # No prediction can be made for a diagnosis before it is known.
        rows = events.select("patient", visit, index_date=pl.max_horizontal("time", "known_at"))
        rows = rows.filter(pl.col("index_date") != NEVER)
        return rows.sort("index_date", "visit").unique("patient", keep="first")
    if config.on:
        dates = [records.parse_time(date, "task.predict_at") for date in config.on] if at is None else [at]
        return patients.join(pl.DataFrame({"index_date": sorted(set(dates))}), how="cross").with_columns(no_visit)
    if records.read_schema.time_axis == "dates":
        offset = config.after[0]
        raise StudyError(
            f"predict_at is the offset {offset}, but the data has dates, so there is no time zero. Name the index "
            f'date: predict_at = {{ table = "patients", column = "index_date", after = "{offset}" }}.',
            code=Code.TIME_AXIS_MISMATCH,
            key="task.predict_at",
        )
    return patients.with_columns(no_visit, index_date=pl.lit(0, pl.Int64))


def _describe_index_date(config: PredictionTimeConfig) -> str:
    if config.first:
        return f"record of {', '.join(config.first)}"
    return "finished visit" if config.each_visit else config.column or "prediction time"
