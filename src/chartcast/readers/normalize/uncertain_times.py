"""Collect the rows whose times are too imprecise to be ordered against every prediction time."""

import polars as pl

from chartcast.core.records import IMPRECISE_TIME_SCHEMA, UNDATED_OUTCOME_SCHEMA
from chartcast.core.time import ALWAYS, DAY, HOUR, MINUTE, NEVER
from chartcast.readers.normalize.parsed_rows import DAY_START_PREFIX, EARLIEST_PREFIX, LATEST_PREFIX, ParsedRows

_MAX_DAY_LENGTH = DAY + HOUR  # when daylight saving time ends


def list_imprecise_times(rows: ParsedRows, visits_table: str | None) -> list[pl.DataFrame]:
    """Return the parts of `Records.imprecise_times` that come from `rows`. Other tables depend on `visits_table`."""
    parts, affects_inputs = [], bool(rows.config.input_columns) or rows.name == visits_table
    for name in rows.frame.columns:
        if not name.startswith(DAY_START_PREFIX):
            continue
        day_start, known_at = pl.col(name), pl.col("known_at") if "known_at" in rows.frame else pl.lit(ALWAYS)
        # A row that has a precise `known_at`, or that waits for the end of its visit, does not depend on this day.
        is_known_at_day_end = ((known_at + 1) % MINUTE == 0) & (known_at - day_start).is_between(0, _MAX_DAY_LENGTH)
        part = rows.frame.filter(day_start.is_not_null()).select(
            "patient",
            table=pl.lit(rows.name),
            key=pl.lit(name.removeprefix(DAY_START_PREFIX)),
            visit=pl.col("visit") if "visit" in rows.frame else None,
            earliest=pl.max_horizontal(day_start, "time") if "time" in rows.frame else day_start,
            latest=pl.when(is_known_at_day_end & affects_inputs).then(known_at),
            day_start=day_start,
        )
        parts.append(part.cast(IMPRECISE_TIME_SCHEMA).unique(maintain_order=True))
    return parts


def list_undated_outcomes(rows: ParsedRows) -> list[pl.DataFrame]:
    """Return the parts of `Records.undated_outcomes` that come from `rows`."""
    usage, frame = rows.usage, rows.frame
    if not usage.has_outcomes:
        return []
    row_intervals = [undated.with_columns(earliest=pl.lit(ALWAYS), latest=pl.lit(NEVER)) for undated in rows.undated]
    if f"{EARLIEST_PREFIX}time" in frame:
        row_intervals.append(_select_intervals(frame, "time"))
    parts = []
    for intervals in row_intervals:
        has_visit = pl.col("visit").is_not_null() if "visit" in intervals else pl.lit(False)
        intervals = intervals.with_columns(has_visit=has_visit)
        if usage.outcome_patterns:
            parts.append(usage.select_codes(intervals, "patient", "earliest", "latest", "has_visit"))
        if usage.has_next_row_outcome:
            parts.append(intervals.select("patient", "earliest", "latest", key=pl.lit("time")))
    if usage.outcome_patterns and rows.config.end and frame["end"].has_nulls():
        open_rows = frame.filter(pl.col("end").is_null()).with_columns(earliest="time", latest=pl.lit(NEVER))
        parts.append(usage.select_codes(open_rows, "patient", "earliest", "latest"))
    for key in usage.outcome_keys:
        if EARLIEST_PREFIX + key in frame:
            parts.append(_select_intervals(frame, key).select("patient", "earliest", "latest", key=pl.lit(key)))
    return [_conform_to_schema(part.with_columns(table=pl.lit(rows.name))) for part in parts if part.height]


def _select_intervals(frame: pl.DataFrame, key: str) -> pl.DataFrame:
    return frame.drop_nulls(EARLIEST_PREFIX + key).rename(
        {EARLIEST_PREFIX + key: "earliest", LATEST_PREFIX + key: "latest"}
    )


def _conform_to_schema(part: pl.DataFrame) -> pl.DataFrame:
    return part.select(
        (pl.col(name) if name in part else pl.lit(None)).cast(dtype).alias(name)
        for name, dtype in UNDATED_OUTCOME_SCHEMA.items()
    )
