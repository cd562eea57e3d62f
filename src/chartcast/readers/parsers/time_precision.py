"""Infer, in training, whether each time column holds days or times of day, and what its midnights mean."""

from dataclasses import dataclass
from math import sqrt

import numpy as np
import polars as pl

from chartcast.core.diagnostics import Count
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code
from chartcast.core.time import DAY, MINUTE, UNITS
from chartcast.readers.parsers.times import ParsedTimes

MAX_STRAY_FRACTION = 0.05
"""Up to this fraction of a column's rows, values of another precision do not change the precision of the column."""

_MINUTES_PER_DAY = DAY // MINUTE
# Two histogram bins follow those of the whole minutes of a day.
_SUBMINUTE_BIN, _DATE_BIN = _MINUTES_PER_DAY, _MINUTES_PER_DAY + 1
_MIN_PLACEHOLDER_RATIO = 5
"""With this many times the expected number of midnights, at least 80% of them are placeholders."""
_MIN_PLACEHOLDER_DAYS = 5


@dataclass(frozen=True)
class ColumnPrecision:
    """The precision of one column's values.

    Attributes:
        date_fraction: Fraction of the rows whose value stands for a whole day.
        is_midnight_date: Whether a time of 00:00 stands for a whole day.
        has_stray_fractions: Whether the values are offsets in whole days, apart from a few fractions.
    """

    date_fraction: float
    is_midnight_date: bool = False
    has_stray_fractions: bool = False


def infer_precision(times: ParsedTimes, time_zone: str | None, *, is_index: bool) -> ColumnPrecision | None:
    """Infer the precision of a column that has at least one time.

    Args:
        times: The parsed column.
        time_zone: The study's time zone. Midnight in it is also recognized in times that state another UTC offset.
        is_index: Whether the column holds index dates. These start at 00:00 under both meanings of midnight.

    Returns:
        The precision, or None for offsets that are neither whole days nor in a unit shorter than a day.

    Raises:
        DataError: Midnight is too frequent for a time of day, and too rare to be clearly a placeholder.
    """
    declared = times.column.raw_table.config.midnight
    is_midnight = times.local_time % DAY == 0
    if times.is_date_only is None:
        if times.unit and UNITS[times.unit] < DAY:
            return ColumnPrecision(0)
        return _infer_day_precision(times, is_midnight) if times.unit == "days" and declared != "time" else None
    # Some systems write an unknown time of day as 00:00:01 or 00:01.
    is_near_midnight = (times.local_time % DAY <= MINUTE).all() and times.local_time.n_unique() >= _MIN_PLACEHOLDER_DAYS
    if (is_midnight.all() or is_near_midnight) and declared != "time":
        return ColumnPrecision(1, is_midnight_date=True)
    has_two_clocks = time_zone is not None and times.utc_offset is not None
    if not (has_two_clocks or is_midnight.any()):
        return ColumnPrecision(0)

    histograms = [_count_times_of_day(times, zone) for zone in ([None, time_zone] if has_two_clocks else [None])]
    counts = max(histograms, key=lambda histogram: histogram[0])
    is_midnight_date = declared == "date" if declared else _has_placeholders(times, counts, is_index=is_index)
    return ColumnPrecision((counts[_DATE_BIN] + is_midnight_date * counts[0]) / counts.sum(), is_midnight_date)


def check_new_midnights(times: ParsedTimes) -> None:
    """Check that `times`, whose column had real times of day in training, has not become midnight placeholders.

    Raises:
        DataError: Most times are 00:00, on several days, and the table does not set `midnight`.
    """
    if times.column.raw_table.config.midnight or times.is_date_only is None:
        return
    midnights = times.local_time.filter((times.local_time % DAY == 0) & ~times.is_date_only)
    if midnights.n_unique() < _MIN_PLACEHOLDER_DAYS:
        return
    counts = _count_times_of_day(times, None)
    is_majority = 2 * counts[0] > counts[:_DATE_BIN].sum()
    if is_majority and counts[0] >= _MIN_PLACEHOLDER_RATIO * _estimate_midnight_count(counts):
        raise _make_midnight_error(times, counts)


def convert_to_zone(local_time: pl.Expr, utc_offset: pl.Expr, time_zone: str) -> pl.Expr:
    """Return the wall-clock time in `time_zone` of `local_time` at `utc_offset`. Without an offset it is unchanged."""
    instant = (local_time - utc_offset).cast(pl.Datetime("us", "UTC"))
    return instant.dt.convert_time_zone(time_zone).dt.replace_time_zone(None).dt.epoch("us").fill_null(local_time)


def _infer_day_precision(times: ParsedTimes, is_whole: pl.Series) -> ColumnPrecision | None:
    if is_whole.all():
        return ColumnPrecision(1)
    raw_table, is_whole_row = times.column.raw_table, times.column.expand_to_rows(is_whole)
    is_stray = raw_table.count_rows(~is_whole_row) <= MAX_STRAY_FRACTION * raw_table.count_rows(is_whole_row)
    return ColumnPrecision(1, has_stray_fractions=True) if is_stray else None


def _count_times_of_day(times: ParsedTimes, time_zone: str | None) -> np.ndarray:
    """Return the row count of each histogram bin, by the time as written or else in `time_zone`."""

    def build_bin(local_time: pl.Expr, utc_offset: pl.Expr, is_date_only: pl.Expr) -> pl.Expr:
        time_of_day = (convert_to_zone(local_time, utc_offset, time_zone) if time_zone else local_time) % DAY
        minute = pl.when(time_of_day % MINUTE == 0).then(time_of_day // MINUTE).otherwise(_SUBMINUTE_BIN)
        return pl.when(local_time.is_not_null()).then(pl.when(is_date_only).then(_DATE_BIN).otherwise(minute))

    if times.column.residual is None:
        row_bin = times.column.expand_to_rows(pl.select(build_bin(*times.select_values()).cast(pl.UInt16)).to_series())
    else:
        row_bin = build_bin(*times.select_rows())
    counts = np.zeros(_DATE_BIN + 1, np.int64)
    for part in times.column.raw_table.parts:
        counts += np.bincount(part.select(row_bin.drop_nulls()).to_series().to_numpy(), minlength=len(counts))
    return counts


def _has_placeholders(times: ParsedTimes, counts: np.ndarray, *, is_index: bool) -> bool:
    """Return whether the histogram `counts` has more midnights than its other times of day explain."""
    midnight_count, timed_count = int(counts[0]), int(counts[:_DATE_BIN].sum())
    expected_count = _estimate_midnight_count(counts)
    if midnight_count == timed_count:
        return midnight_count > 0
    if midnight_count <= 2 * expected_count + 3 * sqrt(expected_count):  # a margin of three Poisson deviations
        return False
    is_material = midnight_count > MAX_STRAY_FRACTION * timed_count and not is_index
    if is_material and midnight_count < _MIN_PLACEHOLDER_RATIO * expected_count:
        raise _make_midnight_error(times, counts)
    return True


def _make_midnight_error(times: ParsedTimes, counts: np.ndarray) -> DataError:
    midnight_count, timed_count = int(counts[0]), int(counts[:_DATE_BIN].sum())
    raw_table = times.column.raw_table
    location = raw_table.origin.locate_column(times.column.name)
    return DataError(
        t"{location}: {Count('midnights', midnight_count)} of {Count('times', timed_count)} times are 00:00. The "
        t"other times of day do not explain so many, so they may be placeholders for an unknown time. "
        t'Under [tables.{raw_table.name}], set midnight = "date" to read 00:00 as a whole day, known when it '
        t'ends, or midnight = "time" to read it as a time.',
        code=Code.AMBIGUOUS_TIME,
        location=location,
        key=raw_table.format_key("midnight"),
    )


def _estimate_midnight_count(counts: np.ndarray) -> float:
    """Return the number of true midnights to expect, from their neighbours on any regular schedule such as 4-hourly."""
    other_count = counts[1:_DATE_BIN].sum()
    # Any daytime service has rows at 08:00, 12:00 and 16:00, so those schedules must account for most rows.
    steps = [60 * hours for hours in (1, 2, 3, 4, 6)]
    steps += [step for step in (8 * 60, 12 * 60) if 2 * counts[step:_MINUTES_PER_DAY:step].sum() > other_count]
    neighbour_count = max(min(counts[step], counts[_MINUTES_PER_DAY - step]) for step in steps)
    return float(max(neighbour_count, counts[1:_MINUTES_PER_DAY].mean(), 1))
