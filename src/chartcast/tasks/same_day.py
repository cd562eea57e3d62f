"""Evidence that orders a date-only event against a prediction time on the same day.

Each function takes `rows` with `patient`, `predict_at`, `elapsed`, and the event's day from `day_start` to `day_end`.
"""

import polars as pl

from chartcast.core.precision import get_earliest_time
from chartcast.core.records import Records
from chartcast.core.study import RiskTaskConfig, Study
from chartcast.core.time import DAY
from chartcast.tasks.joins import join_nearest

_PREDICT_AT, _DAY_START, _DAY_END = pl.col("predict_at"), pl.col("day_start"), pl.col("day_end")


def mark_discharged(study: Study, config: RiskTaskConfig, visits: pl.DataFrame, rows: pl.DataFrame) -> pl.Series:
    """Return whether a visit ended on the day of the event, by the prediction time. The event belongs to that visit."""
    has_ended = pl.lit(join_nearest(rows, visits, "end", "backward")) >= _DAY_START
    return _evaluate(rows, has_ended | _is_at_visit_end(study, config))


def mark_present(
    study: Study,
    config: RiskTaskConfig,
    records: Records,
    visits: pl.DataFrame,
    rows: pl.DataFrame,
    other_events: list[pl.DataFrame],
) -> pl.Series:
    """Test whether the records show the patient alive and in care at the prediction time.

    Args:
        study: The study.
        config: Its task.
        records: The parsed tables.
        visits: The visits from `merge_visits`.
        rows: The rows to test.
        other_events: `patient` and `earliest_time` of other outcomes that cannot follow the event.

    Returns:
        True for a row with an admission from the prediction time on. Unless the patient was discharged earlier that
        day, also for one with a later discharge, a later record on that day, or one of `other_events` soon after.
    """
    is_at_end = _is_at_visit_end(study, config)
    # A one-day visit starts at its end, and its codes are known then, so its start is no evidence for either.
    is_start_included = ~(is_at_end | pl.lit(bool(config.predict_at.first)))
    search_rows = rows.with_columns(predict_at=_PREDICT_AT - is_start_included.cast(pl.Int64))
    is_admitted = pl.lit(join_nearest(search_rows, visits, "start", "forward")) <= _DAY_END
    is_admitted &= ~(is_at_end & (_PREDICT_AT == _DAY_START))

    later_signs = [get_earliest_time(pl.lit(join_nearest(rows, visits, "start", "backward", "end"))) > _PREDICT_AT]
    for events in other_events:
        later_signs.append(pl.lit(join_nearest(rows, events, "earliest_time", "forward")) <= _DAY_END + DAY)
    if records.read_schema.has_timestamps:
        later_signs.append(pl.lit(_join_next_record_time(records, rows)) <= _DAY_END)
        if (role := config.index_column) and role.column == study.tables[role.table].time:
            later_signs.append((pl.col("elapsed") == 0) & (_PREDICT_AT > _DAY_START))
    is_discharged = pl.lit(mark_discharged(study, config, visits, rows))
    return _evaluate(rows, is_admitted | (pl.any_horizontal(later_signs) & ~is_discharged))


def _is_at_visit_end(study: Study, config: RiskTaskConfig) -> pl.Expr:
    role = config.index_column
    is_index_an_end = config.predict_at.each_visit or bool(role and role.column == study.tables[role.table].end)
    return (pl.col("elapsed") == 0) & is_index_an_end


def _join_next_record_time(records: Records, rows: pl.DataFrame) -> pl.Series:
    """Return the first time from the prediction time on at which there is a record. Midnight may be a mere date."""
    search_rows = rows.with_columns(predict_at=pl.max_horizontal(_PREDICT_AT - 1, _DAY_START))
    times = []
    for shard in records.shards:
        if (shard_rows := shard.slice_rows(search_rows)).height:
            events = shard.load_all_events().select("patient", time=get_earliest_time(pl.col("time")))
            events = events.join(shard_rows, on="patient", how="semi")
            times.append(join_nearest(shard_rows, events, "time", "forward"))
    return pl.concat(times)


def _evaluate(rows: pl.DataFrame, condition: pl.Expr) -> pl.Series:
    return rows.with_columns(result=condition.fill_null(False))["result"]
