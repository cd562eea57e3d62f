"""Times of death, from the fatal outcomes of a study."""

import polars as pl

from chartcast.core.precision import get_latest_time
from chartcast.core.records import Records
from chartcast.core.study import RoleColumn, Study
from chartcast.tasks.joins import select_coded_events

_DEATH_SCHEMA = pl.Schema({"patient": pl.UInt32(), "death": pl.Int64()})


def find_death_times(study: Study, records: Records) -> pl.DataFrame:
    """Return `patient` and the earliest time of `death` in `records`, over the fatal outcomes of `study`.

    Patients without a known time of death have no row.
    """
    deaths = [_DEATH_SCHEMA.to_frame()]
    for outcome in study.task.list_fatal_outcomes():
        if outcome.codes:
            events = select_coded_events(records, outcome.table, outcome.codes)
            deaths.append(events.select("patient", death=get_latest_time()))
        elif outcome.time_column:
            deaths.append(_read_death_column(records, outcome.time_column, outcome.event_column))
    return pl.concat(deaths).drop_nulls().group_by("patient").min()


def _read_death_column(records: Records, time_column: RoleColumn, event_column: RoleColumn | None) -> pl.DataFrame:
    rows = records.tables[time_column.table]
    if event_column:
        rows = rows.filter(rows[event_column.key])
    return rows.select("patient", death=time_column.key)
