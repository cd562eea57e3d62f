"""Convert parsed rows to events, in long format."""

from collections.abc import Sequence
from functools import reduce
from operator import and_

import polars as pl

from chartcast.core.codes import format_column_variable, match_code_patterns
from chartcast.core.reason_codes import ParseNote, RejectReason
from chartcast.core.records import EVENT_SCHEMA
from chartcast.core.time import ALWAYS, NEVER
from chartcast.readers.normalize.parsed_rows import ParsedRows
from chartcast.readers.normalize.patients import record_static_conflict
from chartcast.readers.parsers.codes import build_versioned_code

_KEY_COLUMNS = ("patient", "row", "time", "known_at", "visit")
_EMPTY_EVENTS = EVENT_SCHEMA.to_frame()
_EMPTY_EVENTS_WITH_UNITS = pl.DataFrame(
    schema=EVENT_SCHEMA | {"unit": pl.Categorical(), "table": pl.Categorical(), "row": pl.UInt32()}
)
_EMPTY_KEYS = _EMPTY_EVENTS_WITH_UNITS.select(_KEY_COLUMNS)


def drop_rows_without_content(rows: ParsedRows) -> None:
    """Drop from `rows` those that would give no event, unless the table also has role columns, births or ages."""
    config = rows.config
    if rows.role_columns or config.birth or config.age or not config.input_columns:
        return
    if config.columns:
        if not config.is_static:
            _drop_null_rows(rows, ("number:", "text:", "code:"), RejectReason.NO_VALUE)
        return
    _drop_null_rows(rows, ("code:",), RejectReason.NO_TEXT if config.text else RejectReason.NO_CODE)
    if config.value and not config.value_optional:
        _drop_null_rows(rows, ("number:", "text:"), RejectReason.NO_VALUE)


def drop_ignored_codes(rows: ParsedRows, *, is_read_by_row: bool) -> None:
    """Drop from `rows` those whose one code is in `ignore`, unless the task reads them.

    Args:
        rows: A table's rows. A row with several inputs stays, and loses only events.
        is_read_by_row: Whether the task reads every row: as a visit, as an outcome or for its role columns.
    """
    config, usage = rows.config, rows.usage
    if config.ignore and len(config.input_columns) == 1 + bool(config.value) and not config.code_separator:
        is_ignored = match_code_patterns(rows.frame[f"code:{config.code[0]}"], rows.name, config.ignore)
        is_read = is_ignored if is_read_by_row else usage.mark_coded_rows(rows.frame, is_ignored, usage.read_patterns)
        rows.add_note(ParseNote.OUTCOME_ONLY, is_read)
        rows.drop_rows(is_ignored & ~is_read, RejectReason.IGNORED_CODE)


def build_events(tables: Sequence[ParsedRows], *, with_units: bool) -> tuple[pl.DataFrame, pl.DataFrame | None]:
    """Return `EventShard.events` and `non_inputs` from `tables`. `with_units` adds `unit`, `table` and `row`."""
    inputs, non_inputs = [], []
    for rows in tables:
        inputs += [_with_table_name(_build_column_events(rows, column), rows) for column in rows.config.columns]
        for column in rows.config.code_columns:
            code_inputs, code_non_inputs = _build_code_events(rows, column)
            inputs.append(_with_table_name(code_inputs, rows))
            non_inputs += [_with_table_name(events, rows) for events in code_non_inputs if events.height]
    empty_frame = _EMPTY_EVENTS_WITH_UNITS if with_units else _EMPTY_EVENTS
    return _concatenate_parts(inputs, empty_frame), _concatenate_parts(non_inputs, empty_frame) if non_inputs else None


def build_role_table(rows: ParsedRows) -> pl.DataFrame:
    """Return the key columns and the role columns of `rows`, as in `Records.tables`."""
    keys = _concatenate_parts([pl.DataFrame(_get_key_columns(rows))], _EMPTY_KEYS)
    table = keys.hstack([rows.frame[f"role:{role.key}"].alias(role.key) for role in rows.role_columns])
    outcome_columns = {key: f"role:{key}" for key in rows.usage.outcome_keys if key in table}
    if not (rows.undated and outcome_columns):
        return table
    # An outcome column does not depend on the time of its row.
    key_names = [name for name in ("patient", "row", "visit") if name in rows.undated[0]]
    undated = [part.select(*key_names, known_at=pl.lit(NEVER, pl.Int64), **outcome_columns) for part in rows.undated]
    return pl.concat([table, *undated], how="diagonal").sort("row")


def _with_table_name(events: pl.DataFrame, rows: ParsedRows) -> pl.DataFrame:
    return events.with_columns(table=pl.lit(rows.name, pl.Categorical)) if "unit" in events else events


def _drop_null_rows(rows: ParsedRows, prefixes: tuple[str, ...], reason: RejectReason) -> None:
    """Drop the rows that are null in every column that starts with one of `prefixes`, unless they are outcomes."""
    names = [name for name in rows.frame.columns if name.startswith(prefixes)]
    if all(rows.frame[name].has_nulls() for name in names):
        is_null = rows.frame.select(pl.all_horizontal(pl.col(names).is_null())).to_series()
        rows.drop_rows(is_null & ~rows.usage.mark_outcome_rows(rows.frame, is_null), reason)


def _concatenate_parts(parts: list[pl.DataFrame], empty_frame: pl.DataFrame) -> pl.DataFrame:
    """Concatenate with the columns of `empty_frame`. A column that a part lacks is null, which takes no memory."""
    return pl.concat([empty_frame, *parts], how="diagonal")[:, : empty_frame.width]


def _get_key_columns(rows: ParsedRows) -> dict[str, pl.Series]:
    frame = rows.frame
    columns = {name: frame[name] for name in _KEY_COLUMNS if name in frame}
    if "known_at" not in columns:
        columns["known_at"] = _repeat_value(ALWAYS, "known_at", len(frame))
    return columns


def _repeat_value(value: object, event_column: str, length: int) -> pl.Series:
    return pl.Series([value], dtype=EVENT_SCHEMA[event_column]).new_from_index(0, length)


def _build_column_events(rows: ParsedRows, column: str) -> pl.DataFrame:
    code = _repeat_value(format_column_variable(rows.name, column), "code", rows.frame.height)
    events, conditions = _assemble_events(rows, code, column, is_known_at_start=column in rows.config.known_at_start)
    return events.filter(*conditions) if conditions else events


def _build_code_events(rows: ParsedRows, column: str) -> tuple[pl.DataFrame, list[pl.DataFrame]]:
    """Return the inputs from the code `column`, and the other events from it that the task reads."""
    config, usage = rows.config, rows.usage
    events, conditions = _assemble_events(rows, rows.frame[f"code:{column}"], config.value)
    non_inputs = []
    if conditions and usage.outcome_patterns:
        incomplete_events = _expand_codes(rows, events.filter(~reduce(and_, conditions)))
        non_inputs.append(_select_codes(rows, incomplete_events, usage.outcome_patterns))
    events = _expand_codes(rows, events.filter(*conditions) if conditions else events)
    if config.ignore:
        is_ignored = match_code_patterns(events["code"], rows.name, config.ignore)
        if usage.read_patterns:
            non_inputs.append(_select_codes(rows, events.filter(is_ignored), usage.read_patterns))
        events = events.filter(~is_ignored)
    has_static_codes = (config.value and not config.known_at) if config.is_static else config.static
    return _mark_static_codes(rows, events) if has_static_codes else events, non_inputs


def _expand_codes(rows: ParsedRows, events: pl.DataFrame) -> pl.DataFrame:
    """Return one event for each code of a cell, with its version."""
    config = rows.config
    if config.code_separator or config.text:
        events = events.explode("code")
    return events.with_columns(build_versioned_code(rows.name)) if config.code_version else events


def _select_codes(rows: ParsedRows, events: pl.DataFrame, patterns: Sequence[str]) -> pl.DataFrame:
    return events.filter(match_code_patterns(events["code"], rows.name, patterns)) if events.height else events


def _assemble_events(
    rows: ParsedRows, code: pl.Series, value_column: str | None, *, is_known_at_start: bool = False
) -> tuple[pl.DataFrame, list[pl.Series]]:
    """Return an event for each row, and the conditions of an input: a code, any required value, and a `known_at`."""
    frame, config = rows.frame, rows.config
    columns = _get_key_columns(rows) | {"code": code}
    for field in ("number", "text", "unit"):
        if f"{field}:{value_column}" in frame:
            columns[field] = frame[f"{field}:{value_column}"]
    if "version" in frame:
        columns["version"] = frame["version"]
    conditions = [code.is_not_null()] if code.has_nulls() else []
    results = [columns[field] for field in ("number", "text") if field in columns]
    is_value_optional = config.value_optional and value_column == config.value
    if results and not is_value_optional and all(result.has_nulls() for result in results):
        conditions.append(results[0].is_not_null() | results[-1].is_not_null())
    if is_known_at_start and config.end:
        columns["known_at"] = columns["time"]
        return pl.DataFrame(columns), conditions
    if (config.end or rows.usage.has_outcomes) and columns["known_at"].max() == NEVER:
        conditions.append(columns["known_at"] != NEVER)
    if is_known_at_start and "time" in frame:
        columns["known_at"] = columns["time"]
    elif config.end:
        columns["time"] = frame["end"].fill_null(frame["time"]) if frame["end"].has_nulls() else frame["end"]
    return pl.DataFrame(columns), conditions


def _mark_static_codes(rows: ParsedRows, events: pl.DataFrame) -> pl.DataFrame:
    """Make the events of static codes timeless and always known, and record any conflict between their values."""
    config = rows.config
    is_static = match_code_patterns(events["code"], rows.name, ["*"] if config.is_static else config.static)
    if config.value:
        value_names = [name for name in ("number", "text") if name in events]
        record_static_conflict(rows, events.filter(is_static), ["patient", "code"], value_names, config.value)
    if "time" not in events:
        return events
    return events.with_columns(
        time=pl.when(~is_static).then("time"), known_at=pl.when(is_static).then(ALWAYS).otherwise("known_at")
    )
