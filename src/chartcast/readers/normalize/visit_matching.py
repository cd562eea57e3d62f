"""Match rows that have no visit id to visits by their time."""

import polars as pl


def join_visits_by_time(rows: pl.DataFrame, visits: pl.DataFrame) -> pl.DataFrame:
    """Join each row to the visit that contains it. Where a date fits several visits, the one that ends last is used.

    Args:
        rows: `patient`, `time` and `known_at`, which is the end of the day for a date-only value among timestamps.
        visits: `patient`, `start`, and `end`, which is null for an open visit.

    Returns:
        `rows` in their order, with the `start` and `end` of the visit. Both are null for a row outside all visits.
    """
    last_end = pl.when(pl.col("end").is_not_null()).then(pl.col("end").cum_max().over("patient"))
    visits = visits.sort("start", "end", nulls_last=True).select("patient", "start", end=last_end)
    times = rows.select("patient", "time", "known_at").with_row_index().sort("known_at")
    matches = times.join_asof(visits, left_on="known_at", right_on="start", by="patient", check_sortedness=False)
    is_within_visit = pl.col("time").is_not_null() & (pl.col("time") <= pl.col("end")).fill_null(True)
    return rows.hstack(matches.sort("index").select(pl.when(is_within_visit).then(pl.col("start", "end")).name.keep()))
