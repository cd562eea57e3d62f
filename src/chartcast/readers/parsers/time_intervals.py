"""Convert a parsed time column to intervals on the time axis, at the precision that training inferred."""

from dataclasses import dataclass, field

import polars as pl

from chartcast.core.reason_codes import ParseNote
from chartcast.core.records import ReadSchema, TimePrecision
from chartcast.core.time import DAY
from chartcast.readers.parsers.time_axis import build_exact_times, format_column_key, to_axis_time
from chartcast.readers.parsers.time_precision import convert_to_zone
from chartcast.readers.parsers.times import ParsedTimes


@dataclass(frozen=True)
class TimeIntervals:
    """Expressions for the interval that each row's time denotes.

    Attributes:
        start: The time, or the start of its day.
        end: The time, or the last microsecond of its day. In data without timestamps it equals `start`.
        is_date: Whether the value stands for a whole day among timestamps, or None if no value does.
        notes: The rows that each parse note applies to.
    """

    start: pl.Expr
    end: pl.Expr
    is_date: pl.Expr | None = None
    notes: dict[ParseNote, pl.Expr] = field(default_factory=dict)


def build_intervals(
    times: ParsedTimes, read_schema: ReadSchema, precision: TimePrecision | None, time_zone: str | None
) -> TimeIntervals:
    """Build the intervals of a column. Each depends only on its own value, never on the other rows.

    Args:
        times: The parsed column.
        read_schema: Holds the time axis, and the columns in which midnight is a placeholder.
        precision: The column's precision in training. With "date", any time of day is dropped.
        time_zone: The study's time zone, which determines the calendar day of a time with a UTC offset.

    Returns:
        The intervals.
    """
    drops_time_of_day = precision == "date" or (times.time_axis == "dates" and not read_schema.has_timestamps)
    is_midnight_date = drops_time_of_day or _is_midnight_date(times, read_schema, precision)
    time_zone = time_zone if times.utc_offset is not None else None
    if read_schema.has_timestamps:
        is_exact = not is_midnight_date and (times.is_date_only is None or not times.is_date_only.any())
    else:
        is_exact = not (drops_time_of_day and (times.local_time % DAY).max())
    if is_exact:
        exact_time = build_exact_times(times, read_schema)
        return TimeIntervals(exact_time, exact_time)

    def build_columns(local_time: pl.Expr, utc_offset: pl.Expr, is_date_only: pl.Expr) -> dict[str, pl.Expr]:
        zone_time = local_time
        if time_zone:
            zone_time = convert_to_zone(local_time, utc_offset, time_zone)
            zone_time = pl.when(local_time % DAY == 0).then(local_time).otherwise(zone_time)
        time_of_day = zone_time % DAY
        is_date = local_time.is_not_null() & (is_date_only | drops_time_of_day | (time_of_day == 0) & is_midnight_date)
        start = pl.when(is_date).then(zone_time - time_of_day).otherwise(local_time)
        # A day is a calendar day of the study's zone, whatever UTC offset the export gave its midnight.
        offset = pl.when(~is_date).then(utc_offset) if time_zone else None if times.utc_offset is None else utc_offset
        return {
            "start": to_axis_time(start, offset, read_schema),
            "end": to_axis_time(start + is_date.cast(pl.Int64) * (DAY - 1), offset, read_schema),
            "is_date": is_date,
            ParseNote.TIME_AS_DATE.value: is_date & (time_of_day != 0),
            ParseNote.MIDNIGHT_AS_DATE.value: is_date & (time_of_day == 0) & ~is_date_only,
        }

    values = pl.select(column.alias(name) for name, column in build_columns(*times.select_values()).items())
    if times.column.residual is None:
        columns = {series.name: times.column.expand_to_rows(series) for series in values}
    else:
        columns = build_columns(*times.select_rows())
    has_midnight_note = read_schema.has_timestamps and times.time_axis == "dates"
    possible_notes = [ParseNote.TIME_AS_DATE, *([ParseNote.MIDNIGHT_AS_DATE] if has_midnight_note else [])]
    notes = {note: columns[note.value] for note in possible_notes if values[note.value].any()}
    if not (read_schema.has_timestamps and values["is_date"].any()):
        return TimeIntervals(columns["start"], columns["start"], notes=notes)
    return TimeIntervals(columns["start"], columns["end"], columns["is_date"], notes)


def _is_midnight_date(times: ParsedTimes, read_schema: ReadSchema, precision: TimePrecision | None) -> bool:
    """Return whether a value that is a whole number of days stands for that whole day."""
    declared = times.column.raw_table.config.midnight
    if times.time_axis == "offsets":
        return precision == "time" and times.unit == "days" and declared != "time"
    return declared == "date" if declared else format_column_key(times) in read_schema.date_only_columns
