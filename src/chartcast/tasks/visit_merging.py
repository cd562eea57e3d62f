"""Merging the rows of a visits table into visits that do not overlap."""

from functools import cache

import polars as pl

from chartcast.core.precision import get_earliest_time
from chartcast.core.records import Records


def merge_visits(records: Records, merge_gap: int = 0) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Merge rows that overlap, touch or nearly touch, such as transfers and duplicates, into one visit.

    A merged visit takes the id of the row that ends last, which has the final disposition. It is open (its `end` is
    null) if any of its rows is open.

    Args:
        records: The parsed tables.
        merge_gap: Longest time in microseconds from one row's end to the next row's start within one visit.

    Returns:
        The visits, sorted by patient and time: `position`, `patient`, `visit`, `start`, `end`, `number` (from 0
        within a patient) and `gap` (time since the previous visit ended). Then the `position` of the merged visit
        for each `patient` and original `visit` id.
    """
    if records.visits.height:
        return merge_intervals(records.visits, merge_gap)
    return _get_empty_visits(tuple(records.visits.schema.items()))


@cache
def _get_empty_visits(schema: tuple[tuple[str, pl.DataType], ...]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Cached, because many studies have no visits and an empty merge takes 5% of the time to score one patient."""
    return merge_intervals(pl.DataFrame(schema=schema), 0)


def merge_intervals(intervals: pl.DataFrame, merge_gap: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Merge `intervals`, which have the columns of `Records.visits`, as `merge_visits` does with `merge_gap`."""
    # An open interval has zero length here. Otherwise one missing discharge would absorb all later visits.
    previous_end = pl.coalesce("end", "start").cum_max().shift().over("patient")
    is_new_visit = pl.col("start") > previous_end
    if merge_gap:
        # A date-only end is parsed as the end of its day, from which every next-day admission would have no gap.
        is_new_visit &= pl.col("start") > get_earliest_time(previous_end) + merge_gap
    intervals = (
        intervals.with_columns(pl.col("visit").cast(pl.String))
        .sort("patient", "start", "visit")
        .with_columns(position=is_new_visit.fill_null(True).cum_sum().cast(pl.Int64) - 1)
    )
    visits = intervals.group_by("position", maintain_order=True).agg(
        pl.col("patient", "start").first(),
        pl.col("visit").sort_by("end", "start", "visit", nulls_last=True).last(),
        end=pl.when(~pl.col("end").has_nulls()).then(pl.col("end").max()),
    )
    visits = visits.with_columns(
        number=pl.int_range(pl.len()).over("patient"),
        gap=(pl.col("start") - pl.coalesce("end", "start").shift().over("patient")).fill_null(0),
    )
    return visits, intervals.select("patient", "visit", "position").drop_nulls()
