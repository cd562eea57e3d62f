"""The recorded occurrences of an outcome, and the rows of a visits table as merged visits."""

from dataclasses import replace

import polars as pl

from chartcast.core.precision import get_earliest_time, get_latest_time
from chartcast.core.records import Records
from chartcast.core.study import OutcomeConfig, Study
from chartcast.core.time import NEVER, parse_duration
from chartcast.tasks.joins import join_nearest, select_coded_events
from chartcast.tasks.visit_merging import merge_intervals


def is_visit_end(study: Study, outcome: OutcomeConfig) -> bool:
    """Return whether the time of `outcome` is the `end` column of its table in `study`, as for a discharge."""
    return outcome.time is not None and outcome.time == study.tables[outcome.table].end


def denotes_discharge(study: Study, name: str) -> bool:
    """Return whether the outcome `name` of `study` is a discharge, by its definition or its name."""
    outcome = study.task.named_outcomes[name]
    return is_visit_end(study, outcome) or "disch" in " ".join([name, outcome.time or "", *outcome.codes]).lower()


def select_occurrences(study: Study, records: Records, visits: pl.DataFrame, outcome: OutcomeConfig) -> pl.DataFrame:
    """Select the timed occurrences of an outcome.

    Args:
        study: The study.
        records: The parsed tables.
        visits: The visits from `merge_visits`.
        outcome: An outcome with times.

    Returns:
        `patient`, `known_at`, and the interval from `earliest_time` to `time` in which the event occurred.
    """
    if outcome.codes:
        events = select_coded_events(records, outcome.table, outcome.codes).drop_nulls("time")
        return events.select("patient", "known_at", earliest_time="time", time=get_latest_time())
    earliest_time = get_earliest_time(pl.col("time"))
    occurrences = _select_row_times(study, records, visits, outcome).drop_nulls()
    return occurrences.with_columns(earliest_time=earliest_time, known_at=earliest_time)


def merge_index_rows(study: Study, records: Records, visits: pl.DataFrame) -> Records:
    """Return `records` with one row for each of `visits`, if index dates are the starts or ends of merged visits.

    The row that ends last is kept, because it has the final disposition. `records` is unchanged without a `merge_gap`.
    """
    role = study.task.index_column
    if not role or role.table != study.visits_table:
        return records
    config, rows = study.tables[role.table], records.tables[role.table]
    if not config.merge_gap or role.column not in (config.time, config.end):
        return records
    visit_start = join_nearest(rows.select("patient", predict_at="time"), visits, "start", "backward")
    rows = rows.with_columns(visit_start=visit_start).sort("known_at", "time", pl.col("visit").cast(pl.String))
    rows = rows.unique(["patient", "visit_start"], keep="last", maintain_order=True)
    if role.column == config.time:
        rows = rows.with_columns(pl.col("visit_start").alias(role.key))
    return replace(records, tables=records.tables | {role.table: rows})


def _select_row_times(study: Study, records: Records, visits: pl.DataFrame, outcome: OutcomeConfig) -> pl.DataFrame:
    """Return `patient` and `time` for an outcome that is defined by a time column or by the next row."""
    if outcome.table == study.visits_table and not outcome.event and (outcome.next_row or is_visit_end(study, outcome)):
        return visits.select("patient", time="start" if outcome.next_row else "end")
    if outcome.table not in records.tables:
        return visits.select("patient", time="start").clear()
    rows, merge_gap = records.tables[outcome.table], study.tables[outcome.table].merge_gap
    if outcome.next_row and merge_gap:
        intervals = rows.select("patient", "visit", start="time", end=pl.col("known_at").replace(NEVER, None))
        return merge_intervals(intervals, parse_duration(merge_gap))[0].select("patient", time="start")
    if outcome.event_column:
        rows = rows.filter(rows[outcome.event_column.key])
    return rows.select("patient", time=outcome.time_column.key if outcome.time_column else "time")
