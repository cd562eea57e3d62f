"""Checks for data whose meaning is ambiguous in a way that changes inputs or labels."""

import re

import polars as pl

from chartcast.core.codes import match_code_patterns
from chartcast.core.cohort import Cohort
from chartcast.core.diagnostics import Count, Location
from chartcast.core.errors import DataError
from chartcast.core.precision import get_earliest_time, get_latest_time
from chartcast.core.reason_codes import Code
from chartcast.core.records import Records
from chartcast.core.study import Study, TableConfig
from chartcast.core.time import NEVER
from chartcast.readers.heuristics.discharge_codes import (
    MAX_ASSUMED_VISIT_LENGTH,
    CodeTiming,
    may_hold_discharge_codes,
    measure_code_timing,
)
from chartcast.readers.heuristics.transfers import find_transfers
from chartcast.tasks.joins import join_row_column

_ADMISSION_NAME = re.compile(r"(?<![a-z])h?adm|hospitali[sz]|stay|spell", re.IGNORECASE)
_DISCHARGE_NAME = re.compile(r"disch|(?<![a-z])(end|out)", re.IGNORECASE)
_MIN_LEAKED_FRACTION = 0.01


def check_ambiguities(study: Study, records: Records, cohort: Cohort) -> None:
    """Raise an error that names the resolving key if `records` are ambiguous for `cohort` under `study`."""
    if len(cohort) and records.read_schema.time_axis != "order":
        _check_transfers(study, records, cohort)
        _check_discharge_codes(study, records, cohort)


def _check_transfers(study: Study, records: Records, cohort: Cohort) -> None:
    """Raise if rows or labels depend on whether visits that are minutes or hours apart are one visit."""
    name, task = study.visits_table, study.task
    if not name or not study.tables[name].end or study.tables[name].merge_gap:
        return
    is_next_visit_outcome = any(outcome.next_row and outcome.table == name for outcome in task.list_outcomes())
    if not (task.needs_visits or task.diagnoses_table or is_next_visit_outcome):
        return
    transfers = find_transfers(records.visits.join(cohort.rows, on="patient", how="semi"))
    if transfers:
        source, transfer_count = records.get_source_name(name), Count("transfers", transfers.transfer_count)
        raise DataError(
            t"{source}: {transfer_count} of {Count('visits', transfers.visit_count)} visits start "
            t"within {transfers.merge_gap} of the end of the previous one, as transfers do. Each would count as a new "
            t'visit. Under [tables.{name}], set merge_gap = "{transfers.merge_gap}" to merge them, or merge_gap = "0h" '
            t"if they are separate visits.",
            code=Code.AMBIGUOUS_STUDY,
            location=Location(name, source),
            key=f"tables.{name}.merge_gap",
        )


def _check_discharge_codes(study: Study, records: Records, cohort: Cohort) -> None:
    """Raise if codes that carry the time of an admission are inputs to a prediction during that admission."""
    if study.task.diagnoses_table:  # that task never shows a visit's codes before the visit ends
        return
    for name, table in study.tables.items():
        is_dated_code_table = table.code and table.time and not (table.value or table.known_at or table.end)
        if not (is_dated_code_table and may_hold_discharge_codes(name, table.code)):
            continue
        visits = _find_open_visits(study, records, cohort, table)
        if visits is None or visits.is_empty():
            continue
        timing = CodeTiming()
        for shard in records.shards:
            events = shard.events.load_frame()
            events = events.filter(match_code_patterns(events["code"], name, ["*"])).drop_nulls("time")
            codes = events.select("patient", "time", "known_at", latest_time=get_latest_time())
            has_dates = records.read_schema.time_axis == "dates"
            timing += measure_code_timing(codes, shard.slice_rows(visits), has_dates=has_dates)
        if timing.is_backdated and timing.leaked_visit_count >= _MIN_LEAKED_FRACTION * len(visits):
            raise _make_discharge_codes_error(study, records, name, timing)


def _find_open_visits(study: Study, records: Records, cohort: Cohort, table: TableConfig) -> pl.DataFrame | None:
    """Return the visits that are open at a prediction time, or None if nothing shows that there are admissions."""
    rows, index_column = cohort.rows.select("patient", "predict_at"), study.task.index_column
    if study.visits_table and study.tables[study.visits_table].end:
        visits = records.visits.select("patient", "start", "end").sort("start", "end")
        rows = rows.sort("predict_at").join_asof(
            visits, left_on="predict_at", right_on="start", by="patient", check_sortedness=False
        )
    elif index_column and _DISCHARGE_NAME.search(index_column.column):
        return None
    else:
        exits = [outcome.time_column for outcome in study.task.list_outcomes() if outcome.at_risk_until]
        exit_column = next((column for column in exits if column and records.has_column(column)), None)
        names = index_column and f"{index_column.table} {index_column.column} {table.visit}"
        if not (exit_column or (names and _ADMISSION_NAME.search(names))):
            return None
        end = join_row_column(cohort.rows, records, exit_column) if exit_column else pl.lit(None, pl.Int64)
        rows = rows.with_columns(start=cohort.rows["index_date"], end=end)
    end = pl.when(pl.col("end") != NEVER).then("end").otherwise(pl.col("start") + MAX_ASSUMED_VISIT_LENGTH)
    is_open = pl.col("predict_at").is_between("start", get_earliest_time(pl.col("end")), closed="left")
    if not study.task.predicts_at_visit_end(study.tables):  # a same-day visit is open at its admission
        is_open |= (pl.col("predict_at") == pl.col("start")) & (pl.col("start") == pl.col("end"))
    rows = rows.with_columns(end=end).filter(is_open)
    return rows.group_by("patient", "start").agg(pl.col("end", "predict_at").max()).sort("patient")


def _make_discharge_codes_error(study: Study, records: Records, name: str, timing: CodeTiming) -> DataError:
    table, source, index_column = study.tables[name], records.get_source_name(name), study.task.index_column
    key, remedy = f"tables.{name}.known_at_visit_end", f"set known_at_visit_end = true under [tables.{name}]"
    if study.visits_table and study.tables[study.visits_table].end:
        if table.known_at_visit_end:
            key = f"tables.{name}.visit"
            remedy = f"remove 'visit' under [tables.{name}], or correct it: its ids are not in the table of visits"
    elif index_column and index_column.table == name:
        key, remedy = f"tables.{name}.end", f"set 'end' under [tables.{name}] to the column of discharge times"
    else:
        visits_table = study.visits_table or (index_column.table if index_column else None)
        section = f"[tables.{visits_table}]" if visits_table else "the table of admissions"
        visit_key = " and 'visit'" if table.visit else ""
        visit_keys = f"'time', 'end'{visit_key} under {section}, with its columns in 'known_at_start'"
        remedy = f"set {visit_keys}" if table.known_at_visit_end else f"{remedy}, and {visit_keys}"
        key = f"tables.{visits_table}.end" if table.known_at_visit_end and visits_table else key
    return DataError(
        t"{source}: {Count('codes_at_start', timing.start_count)} of {Count('codes', timing.code_count)} codes carry "
        t"the date of their admission, and are inputs before discharge in "
        t"{Count('visits', timing.leaked_visit_count)} visits. If they were assigned at discharge, they leak the "
        t'outcome: {remedy}. If they were known on admission, set known_at = "{table.time}" under [tables.{name}].',
        code=Code.AMBIGUOUS_TIME,
        location=Location(name, source, column=table.time),
        key=key,
    )
