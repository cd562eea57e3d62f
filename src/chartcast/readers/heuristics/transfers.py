"""Evidence that a table of visits records transfers as separate visits."""

from typing import NamedTuple

import polars as pl

from chartcast.core.precision import get_earliest_time
from chartcast.core.time import DAY, HOUR, parse_duration

_MIN_TRANSFERS = 5
_MIN_FRACTION_OF_VISITS = 0.02
_MIN_FRACTION_OF_RETURNS = 0.1
_RETURN_WINDOW = 30 * DAY
_BASELINE_START = 36 * HOUR
_BASELINE_LENGTH = 7 * DAY
_MIN_EXCESS_RATIO = 4


class Transfers(NamedTuple):
    """The visits that start at most `merge_gap` after the previous one ends: `transfer_count` of `visit_count`."""

    merge_gap: str
    transfer_count: int
    visit_count: int


def find_transfers(visits: pl.DataFrame) -> Transfers | None:
    """Find an excess of very short gaps between visits, compared with the rate of returns in the following week.

    Args:
        visits: `patient`, and `start` and `end` in microseconds. Visits that overlap or touch count as one. If
            all start at local midnight, a transfer can only appear as a gap of one day.

    Returns:
        The transfers, or None if they are no material share of the visits or of the returns within 30 days.
    """
    # Local midnight is one whole hour of the day in UTC, or two with daylight saving.
    has_timestamps = (visits["start"] % HOUR != 0).any() or (visits["start"] % DAY).n_unique() > 2
    previous_end = pl.coalesce("end", "start").cum_max().shift().over("patient")
    gaps = visits.sort("patient", "start").select(
        is_new_visit=(pl.col("start") > previous_end).fill_null(True),
        gap=pl.col("start") - get_earliest_time(previous_end),
        previous_length=previous_end - pl.col("start").shift().over("patient"),
    )
    gaps = gaps.filter("is_new_visit")
    visit_count = len(gaps)
    if not has_timestamps:  # day cases on consecutive days are a course of treatment, not transfers
        gaps = gaps.filter(pl.col("previous_length") >= DAY)

    def count_gaps(lower_bound: int, upper_bound: int) -> int:
        return int(gaps["gap"].is_between(lower_bound, upper_bound, closed="right").sum())

    baseline_rate = count_gaps(_BASELINE_START, _BASELINE_START + _BASELINE_LENGTH) / _BASELINE_LENGTH
    material_count = min(
        _MIN_FRACTION_OF_VISITS * visit_count, _MIN_FRACTION_OF_RETURNS * count_gaps(0, _RETURN_WINDOW)
    )
    transfers, lower_bound = None, 0
    for merge_gap in ("6h", "12h") if has_timestamps else ("1d",):
        upper_bound = parse_duration(merge_gap)
        excess_count = _MIN_EXCESS_RATIO * baseline_rate * (upper_bound - lower_bound)
        if count_gaps(lower_bound, upper_bound) >= max(_MIN_TRANSFERS, material_count, excess_count):
            transfers = Transfers(merge_gap, count_gaps(0, upper_bound), visit_count)
        lower_bound = upper_bound
    return transfers
