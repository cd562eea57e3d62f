"""Times as intervals: the earliest and the latest instant that a recorded time can denote."""

import polars as pl

from chartcast.core.time import DAY, MINUTE


def get_latest_time() -> pl.Expr:
    """Return an expression for the latest time at which an event can have occurred.

    That is `time`, except for a date-only value in data with timestamps, where it is `known_at`, the end of the day.
    """
    return pl.when(get_earliest_time(pl.col("known_at")) == pl.col("time")).then("known_at").otherwise("time")


def get_earliest_time(time: pl.Expr) -> pl.Expr:
    """Return an expression for the earliest instant that the end time `time` can denote.

    A date-only end time is parsed as the last microsecond of its day, but can mean any time in that day.
    """
    return pl.when((time + 1) % MINUTE == 0).then(time + 1 - DAY).otherwise(time)
