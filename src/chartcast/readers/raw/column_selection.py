"""Open a table: select its rows and columns, and infer the formats of its numbers and times."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from chartcast.core.codes import format_column_variable, normalize_header
from chartcast.core.reason_codes import RejectReason
from chartcast.core.records import ReadSchema
from chartcast.core.study import RoleColumn, Study, TableConfig
from chartcast.core.study.table import DecimalMark
from chartcast.core.time import TimeUnit
from chartcast.readers.heuristics.id_reuse import is_identity_column
from chartcast.readers.parsers.categorical import make_value_filter
from chartcast.readers.parsers.identifiers import parse_patient_ids
from chartcast.readers.parsers.numbers import infer_decimal_mark
from chartcast.readers.parsers.times import ParsedTimes, TimeRole, parse_times, with_time_of_day
from chartcast.readers.raw.batch_loader import ROW_NUMBER
from chartcast.readers.raw.raw_column import RawColumn
from chartcast.readers.raw.raw_table import RawTable
from chartcast.readers.raw.unattributed_outcomes import check_outcome_ids
from chartcast.readers.table_resolver import TableResolver

_MAX_ROWS_WITHOUT_ID = 50
"""More non-empty rows without a patient id are an error, if they also outnumber the rows with one."""


@dataclass(frozen=True, repr=False)
class SelectedColumns:
    """An opened table. Its formats are inferred on first use.

    Attributes:
        study: The study that the table belongs to.
        raw_table: The loaded rows, all of which have a patient id.
        role_columns: The role columns that are present.
        read_schema: The schema that training inferred, or None in training.
        patient_column: The column whose values are the parsed patient ids.
    """

    study: Study
    raw_table: RawTable
    role_columns: list[RoleColumn]
    read_schema: ReadSchema | None
    patient_column: RawColumn

    @property
    def patient_ids(self) -> pl.Series:
        """The values of `patient_column`."""
        return self.patient_column.values

    @property
    def may_show_id_reuse(self) -> bool:
        """Whether the columns that can show ids to be reused across sites were loaded, if the table has any."""
        return _may_show_id_reuse(self.study, self.raw_table.name, self.role_columns)

    @cached_property
    def decimal_mark(self) -> DecimalMark | None:
        """The decimal mark that the study states or the numeric columns show, or None if it is undetermined."""
        config = self.raw_table.config
        names = [name for name in config.columns if name not in config.categories]
        names += [name for name in (config.value, config.age) if name]
        names += [name for name in (config.time, config.known_at, config.end) if name and config.time_unit]
        names += [role.column for role in self.role_columns if role.kind == "number" or role.time_unit]
        trained_mark = self.read_schema.decimal_marks.get(self.raw_table.name) if self.read_schema else None
        return config.decimal or infer_decimal_mark([self.raw_table[name] for name in names], trained_mark)

    @cached_property
    def times(self) -> dict[str, ParsedTimes]:
        """The parsed time columns, by the table's key (`time`, `known_at` or `end`) or by `RoleColumn.key`."""
        config = self.raw_table.config
        table_times: list[tuple[str, str | None, TimeRole]] = [
            ("time", config.time, "start"),
            ("known_at", config.known_at, "start"),
            ("end", config.end, "end"),
        ]
        times = {key: self._parse_times(name, kind, config.time_unit) for key, name, kind in table_times if name}
        for role in self.role_columns:
            if role.kind == "start" or role.kind == "end":
                times[role.key] = self._parse_times(role.column, role.kind, role.time_unit or config.time_unit)
        return times

    @cached_property
    def birth_times(self) -> ParsedTimes | None:
        """The parsed `birth` column, or the `age_at` column of the times at which ages were recorded."""
        config = self.raw_table.config
        name = config.birth or config.age_at
        return self._parse_times(name, "birth" if config.birth else "year", config.time_unit) if name else None

    def _parse_times(self, name: str, role: TimeRole, unit: TimeUnit | None) -> ParsedTimes:
        raw_table = self.raw_table
        trained_formats = self.read_schema.date_formats if self.read_schema else {}
        trained_format = trained_formats.get(format_column_variable(raw_table.name, name))
        column, time_of_day_name = raw_table[name], raw_table.config.time_of_day.get(name)
        if time_of_day_name and time_of_day_name in raw_table:
            column = with_time_of_day(column, raw_table[time_of_day_name])
        return parse_times(column, role, unit, self.decimal_mark if unit else None, trained_format)


def list_column_names(
    config: TableConfig, required_roles: list[RoleColumn], optional_roles: list[RoleColumn]
) -> tuple[list[str], list[str]]:
    """Return the required and the optional column names of a table.

    Args:
        config: The table's keys, which name required columns.
        required_roles: Role columns that the table must have.
        optional_roles: Role columns that are read if the table has them.
    """
    required_names = config.with_times_of_day(role.column for role in required_roles)
    optional_names = config.with_times_of_day(role.column for role in optional_roles)
    required_columns = list(dict.fromkeys([*config.required_columns, *required_names]))
    return required_columns, [name for name in dict.fromkeys(optional_names) if name not in required_columns]


def open_columns(
    resolver: TableResolver,
    name: str,
    required_roles: list[RoleColumn],
    optional_roles: list[RoleColumn],
    read_schema: ReadSchema | None,
) -> SelectedColumns:
    """Load one table, without the rows that fail its `where` or have no patient id.

    Args:
        resolver: Locates the study's tables.
        name: Name of the table in the study.
        required_roles: Role columns that the table must have.
        optional_roles: Role columns that are read if the table has them.
        read_schema: The schema that training inferred, or None in training.

    Returns:
        The table with its patient ids parsed.

    Raises:
        DataError: The table or a column is missing or unreadable, or most rows have no patient id.
    """
    config, roles = resolver.study.tables[name], [*required_roles, *optional_roles]
    required_columns, optional_columns = list_column_names(config, required_roles, optional_roles)
    raw_table = RawTable(
        name,
        config,
        resolver.open_table(name, required_columns),
        resolver.store,
        required_columns,
        optional_columns,
        filters={column: make_value_filter(values) for column, values in config.where.items()},
        timestamp_columns=_list_timestamp_columns(config, roles),
        should_inspect=is_identity_column if _may_show_id_reuse(resolver.study, name, roles) else None,
    )
    patient_column = _parse_patient_column(raw_table)
    if patient_column.has_nulls or patient_column.values.has_nulls():
        has_no_id = _mark_missing_ids(patient_column)
        _check_missing_ids(raw_table, has_no_id, required_columns)
        if read_schema is None:
            check_outcome_ids(resolver.study, raw_table, has_no_id)
        has_content = _mark_content(raw_table, required_columns)
        raw_table.drop_rows({RejectReason.EMPTY_ROW: ~has_content, RejectReason.NO_PATIENT_ID: has_no_id})
        patient_column = _parse_patient_column(raw_table)
    present_roles = [role for role in dict.fromkeys(roles) if role.column in raw_table]
    return SelectedColumns(resolver.study, raw_table, present_roles, read_schema, patient_column)


def _may_show_id_reuse(study: Study, name: str, roles: list[RoleColumn]) -> bool:
    """Return whether a table describes patients or visits, as opposed to results, which may be far more numerous."""
    config = study.tables[name]
    describes_patients = bool(config.is_static or config.end or config.order or roles)
    return describes_patients and len(config.patient_columns) == 1 and not (study.data and study.data.has_table(name))


def _parse_patient_column(raw_table: RawTable) -> RawColumn:
    return parse_patient_ids([raw_table[column] for column in raw_table.config.patient_columns])


def _mark_missing_ids(ids: RawColumn) -> pl.Expr:
    return ids.expand_to_rows(ids.values.is_null()).fill_null(True)


def _list_timestamp_columns(config: TableConfig, roles: list[RoleColumn]) -> list[str]:
    """Return the table's `time`, `known_at` and `end` columns that are read as dates and as nothing else."""
    if config.time_unit or config.time_of_day:
        return []
    time_names = [name for name in (config.time, config.known_at, config.end) if name]
    non_date_names = [role.column for role in roles if role.kind not in ("start", "end") or role.time_unit]
    use_counts = Counter(map(normalize_header, [*config.required_columns, *non_date_names]))
    other_use_counts = use_counts - Counter(map(normalize_header, time_names))
    return [name for name in time_names if not other_use_counts[normalize_header(name)]]


def _mark_content(raw_table: RawTable, columns: list[str]) -> pl.Expr:
    return pl.any_horizontal(raw_table[column].cells.is_not_null() for column in columns)


def _check_missing_ids(raw_table: RawTable, has_no_id: pl.Expr, columns: list[str]) -> None:
    """Tolerate the empty rows and added rows of units or totals, but not a table that mostly lacks ids."""
    loses_content = has_no_id & _mark_content(raw_table, columns)
    if raw_table.count_rows(loses_content) > max(_MAX_ROWS_WITHOUT_ID, raw_table.count_rows(~has_no_id)):
        parts = (parse_patient_ids([raw_table[column]]) for column in raw_table.config.patient_columns)
        raise raw_table.origin.make_cell_error(
            raw_table.find_first(loses_content, pl.col(ROW_NUMBER)),
            max(parts, key=lambda part: raw_table.count_rows(_mark_missing_ids(part))).name,
            f"the patient id is missing, as it is in most rows. Check 'patient' under [tables.{raw_table.name}]. "
            "If the ids were in merged cells, use the workbook itself.",
            key=raw_table.format_key("patient"),
        )
