"""The reading pipeline: open the sources, load raw columns, parse their values, and normalize each shard."""

from dataclasses import replace
from typing import NamedTuple

import polars as pl

from chartcast.core.reason_codes import ParseNote
from chartcast.core.records import EVENT_SCHEMA, EventShard, ReadSchema, Records
from chartcast.core.study import Study
from chartcast.readers.normalize.code_descriptions import read_code_descriptions
from chartcast.readers.normalize.events import (
    build_events,
    build_role_table,
    drop_ignored_codes,
    drop_rows_without_content,
)
from chartcast.readers.normalize.patients import build_patient_table, index_patients, merge_static_rows
from chartcast.readers.normalize.sharding import PartitionedTable, compute_patient_ranges
from chartcast.readers.normalize.uncertain_times import list_imprecise_times, list_undated_outcomes
from chartcast.readers.normalize.units import infer_default_units, separate_other_units
from chartcast.readers.normalize.visits import assign_visit_times
from chartcast.readers.parsers.table_parser import TableParser, build_table_parser
from chartcast.readers.parsers.time_axis import check_time_axis, check_time_precisions, infer_time_settings
from chartcast.readers.required_columns import find_next_row_tables, open_tables
from chartcast.readers.sources.file_changes import detect_file_changes
from chartcast.readers.table_resolver import DataInput, TableResolver


class _ShardRecords(NamedTuple):
    """One shard's part of the `Records`."""

    shard: EventShard
    patients: pl.DataFrame
    visits: pl.DataFrame
    tables: dict[str, pl.DataFrame]
    imprecise_times: list[pl.DataFrame]
    undated_outcomes: list[pl.DataFrame]


@detect_file_changes()
def read_records(
    study: Study, data: DataInput = None, read_schema: ReadSchema | None = None, *, with_outcomes: bool = False
) -> Records:
    """Read the tables of a study, for training or for scoring.

    Args:
        study: Study that describes the tables.
        data: A directory of files named as in the study, or a mapping from each table name to a path, a frame or a
            list of rows. None reads the paths in the study.
        read_schema: The schema that training inferred, when reading for scoring. None infers it from the data.
        with_outcomes: With a `read_schema`, also require the columns that external validation needs.

    Returns:
        The patients, events, visits and row counts, with the schema by which they were read.

    Raises:
        DataError: A table or a column is missing, unreadable, ambiguous or inconsistent, or a file changed meanwhile.
        StudyError: The study lacks a key that this data needs.
        ParameterError: `data` has an unsupported type or does not exist.
    """
    resolver, is_training = TableResolver(study, data), read_schema is None
    parsers, read_schema = _build_parsers(resolver, read_schema, with_outcomes=with_outcomes)
    patient_ids, patient_indices = index_patients([parser.columns for parser in parsers])
    patient_ranges = compute_patient_ranges(
        [parser.raw_table for parser in parsers], patient_indices, len(patient_ids), resolver.store.shard_count
    )
    with_units = any(parser.has_units for parser in parsers)
    tables = {
        parser.raw_table.name: PartitionedTable(parser, patient_index, patient_ranges, resolver.store)
        for parser, patient_index in zip(parsers, patient_indices, strict=True)
    }
    del parsers, patient_indices  # they hold every distinct value in memory

    parts = [
        _normalize_shard(resolver, read_schema, tables, patient_ids, patient_range, with_units=with_units)
        for patient_range in patient_ranges
    ]
    for table in tables.values():
        table.counter.raise_first_conflict()
    shards, default_units = [part.shard for part in parts], read_schema.units
    if is_training:
        default_units, stored_units = infer_default_units(shards) if with_units else ({}, {})
        descriptions = read_code_descriptions(resolver, tables, shards)
        read_schema = read_schema.model_copy(update={"units": stored_units, "descriptions": descriptions})

    records = Records(
        patients=pl.concat(part.patients for part in parts),
        shards=[_separate_shard_units(shard, default_units, tables) for shard in shards] if with_units else shards,
        visits=pl.concat(part.visits for part in parts),
        tables={name: _concatenate_in_source_order([part.tables[name] for part in parts]) for name in parts[0].tables},
        row_counts=[table.counter.to_row_counts() for table in tables.values()],
        read_schema=read_schema,
        max_undated_fractions={name: config.max_unreadable for name, config in study.tables.items()},
        has_outcomes=is_training or with_outcomes,
    )
    if imprecise_times := [frame for part in parts for frame in part.imprecise_times]:
        records = replace(records, imprecise_times=pl.concat(imprecise_times))
    if undated_outcomes := [frame for part in parts for frame in part.undated_outcomes]:
        records = replace(records, undated_outcomes=pl.concat(undated_outcomes))
    return records


def _build_parsers(
    resolver: TableResolver, read_schema: ReadSchema | None, *, with_outcomes: bool
) -> tuple[list[TableParser], ReadSchema]:
    """Infer the formats of each table from all of its rows, and return its parser."""
    study = resolver.study
    tables, absent_tables = open_tables(resolver, read_schema, with_outcomes=with_outcomes)
    time_columns = [times for columns in tables for times in columns.times.values()]
    birth_columns = [columns.birth_times for columns in tables if columns.birth_times]
    if read_schema is None:
        decimal_marks = {columns.raw_table.name: columns.decimal_mark for columns in tables if columns.decimal_mark}
        time_settings = infer_time_settings(study, tables)
        read_schema = ReadSchema(**time_settings, decimal_marks=decimal_marks, absent_tables=absent_tables)
    elif read_schema.time_axis == "dates" and read_schema.has_timestamps:
        check_time_precisions(study, read_schema, tables)
        if study.time_zone:  # another site may be in another time zone
            read_schema = read_schema.model_copy(update={"time_zone": study.time_zone})
    check_time_axis(study, read_schema, time_columns, birth_columns)
    return [build_table_parser(columns, study, read_schema) for columns in tables], read_schema


def _normalize_shard(
    resolver: TableResolver,
    read_schema: ReadSchema,
    partitioned_tables: dict[str, PartitionedTable],
    patient_ids: pl.Series,
    patient_range: range,
    *,
    with_units: bool,
) -> _ShardRecords:
    """Run the steps that need all rows of a patient, and no rows of other patients."""
    study, next_row_tables = resolver.study, find_next_row_tables(resolver.study)
    tables = [table.pop_shard(patient_range) for table in partitioned_tables.values()]
    for rows in tables:
        is_visit_or_outcome = rows.name == study.visits_table or rows.name in next_row_tables
        drop_ignored_codes(rows, is_read_by_row=is_visit_or_outcome or bool(rows.role_columns))
        merge_static_rows(rows)
        if not is_visit_or_outcome:
            drop_rows_without_content(rows)
    visits = assign_visit_times(tables, study)
    for rows in tables:
        rows.count_as_used()
    events, non_inputs = build_events(tables, with_units=with_units)
    stored_non_inputs = None if non_inputs is None else resolver.store.store_frame(non_inputs)
    return _ShardRecords(
        EventShard(patient_range, resolver.store.store_frame(events), stored_non_inputs),
        build_patient_table(patient_ids, patient_range, tables, read_schema),
        visits,
        {rows.name: build_role_table(rows) for rows in tables if rows.role_columns or rows.name in next_row_tables},
        [part for rows in tables for part in list_imprecise_times(rows, study.visits_table)],
        [part for rows in tables for part in list_undated_outcomes(rows)],
    )


def _separate_shard_units(
    shard: EventShard, default_units: dict[str, str], tables: dict[str, PartitionedTable]
) -> EventShard:
    frames = []
    for stored_events in [shard.events] if shard.non_inputs is None else [shard.events, shard.non_inputs]:
        events, renamed_row_counts = separate_other_units(stored_events.load_frame(), default_units)
        for table_name, row_count in renamed_row_counts.items():
            tables[table_name].counter.parse_notes[ParseNote.OTHER_UNIT] += row_count
        frames.append(events.select(EVENT_SCHEMA.names()))
    return shard.with_events(*frames)


def _concatenate_in_source_order(parts: list[pl.DataFrame]) -> pl.DataFrame:
    return parts[0] if len(parts) == 1 else pl.concat(parts).sort("row")
