"""Checks that involve more than one section of a study."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import TYPE_CHECKING

from chartcast.core.codes import normalize_header
from chartcast.core.errors import suggest_closest
from chartcast.core.study.settings import ColumnRef, InvalidKeyError, RoleColumn
from chartcast.core.study.table import TableConfig
from chartcast.core.time import parse_duration

if TYPE_CHECKING:
    from chartcast.core.study.study import Study


def check_consistency(study: Study) -> None:
    """Check that the task, the validation scheme and the benchmarks of `study` agree with its tables.

    Raises:
        InvalidKeyError: For the first inconsistency.
    """
    _check_table_references(study)  # first, because the other checks look tables up by name
    _check_visits_table(study)
    _check_merge_gaps(study)
    _check_time_of_day_columns(study)
    _check_forbidden_inputs(study)


def _check_table_references(study: Study) -> None:
    for name in study.tables:
        if not name.replace("-", "_").isidentifier():
            message = f"a table name must have only letters, digits, - and _, and start with a letter, got '{name}'"
            raise InvalidKeyError(f"tables.{name}", message)
    for name in study.list_referenced_tables():
        if name not in study.tables:
            message = f"[tables.{name}] is referenced but not defined. {suggest_closest(name, study.tables)}"
            raise InvalidKeyError(f"tables.{name}", message)
    for name in [*(rule.table for rule in study.task.include if rule.codes), *study.task.list_coded_tables()]:
        if not study.tables[name].code_columns:
            message = f"the task matches codes in [tables.{name}], so that table requires 'code'"
            raise InvalidKeyError(f"tables.{name}.code", message)
    for name in study.task.list_timed_tables():
        if study.tables[name].is_static:
            message = f"the task uses the times of rows in [tables.{name}], so that table requires 'time'"
            raise InvalidKeyError(f"tables.{name}.time", message)


def _check_visits_table(study: Study) -> None:
    if name := study.visits_table:
        if not (study.tables[name].time or study.tables[name].order):
            message = f"[tables.{name}] is the visits table, so it requires 'time' or 'order'"
            raise InvalidKeyError(f"tables.{name}.time", message)
        return
    has_rows_timed_by_visit = any(table.visit and not (table.time or table.order) for table in study.tables.values())
    if has_rows_timed_by_visit or study.task.needs_visits:
        raise InvalidKeyError("task.visits", "the study requires a visits table. Name it with 'visits' under [task]")


def _check_merge_gaps(study: Study) -> None:
    for name, table in study.tables.items():
        if table.merge_gap and parse_duration(table.merge_gap) < 0:
            message = f"'merge_gap' under [tables.{name}] must not be negative, got '{table.merge_gap}'"
            raise InvalidKeyError(f"tables.{name}.merge_gap", message)


def _check_time_of_day_columns(study: Study) -> None:
    role_times = [role for role in study.list_role_columns() if role.kind in ("start", "end")]
    for name, table in study.tables.items():
        time_columns = [role.column for role in role_times if role.table == name]
        time_columns += filter(None, (table.time, table.known_at, table.end))
        if unknown_columns := set(table.time_of_day) - set(time_columns):
            column = min(unknown_columns)
            message = f"'time_of_day' under [tables.{name}] names '{column}', which is not a time column of the study"
            suggestion = f". {suggest_closest(column, time_columns)}" if time_columns else ""
            raise InvalidKeyError(f"tables.{name}.time_of_day", message + suggestion)


def _check_forbidden_inputs(study: Study) -> None:
    for name, table in study.tables.items():
        for column, purpose in _list_forbidden_inputs(study, name):
            if normalize_header(column) in map(normalize_header, table.input_columns):
                message = f"'{column}' is {purpose}, so it cannot be an input. Remove it from [tables.{name}]"
                raise InvalidKeyError(f"tables.{name}", message)


def _list_forbidden_inputs(study: Study, table_name: str) -> Iterator[tuple[str, str]]:
    """Yield each column of a table that would leak into the inputs, with its purpose in the study."""
    table = study.tables[table_name]
    columns_by_purpose: dict[str, list[RoleColumn | ColumnRef | None]] = {
        "an outcome or the end of follow-up": [*study.list_outcome_columns(), study.task.follow_up_column],
        "a sampling weight": [study.task.weight_column],
        "a benchmark score": list(study.benchmarks.values()),
        "an id or a split": [study.validation.split, study.validation.group],
        "a time": [role for role in study.list_prediction_columns() if role.kind == "start"],
    }
    for column in (*table.key_columns, *table.time_of_day.values()):
        yield column, "an id or a time"
    for purpose, references in columns_by_purpose.items():
        for reference in filter(None, references):
            # Two tables of a study can read the same file.
            if reference.table == table_name or _has_same_source(study.tables[reference.table], table):
                yield reference.column, purpose


def _has_same_source(first: TableConfig, second: TableConfig) -> bool:
    if (first.sheet, first.table, first.query) != (second.sheet, second.table, second.query):
        return False
    if isinstance(first.path, str) and isinstance(second.path, str):
        return PurePath(first.path) == PurePath(second.path)
    return first.path is second.path and first.path is not None
