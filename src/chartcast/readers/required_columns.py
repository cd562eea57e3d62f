"""The tables and columns that training, scoring and external validation each require."""

from collections.abc import Iterator
from typing import NamedTuple

from chartcast.core.errors import attribute_errors_to
from chartcast.core.records import ReadSchema
from chartcast.core.study import RoleColumn, Study
from chartcast.readers.raw.column_selection import SelectedColumns, list_column_names, open_columns
from chartcast.readers.sources.base import MissingTableError
from chartcast.readers.table_resolver import TableResolver


class ExpectedColumns(NamedTuple):
    """What scoring reads from one table.

    Attributes:
        required: Whether the table must be present.
        columns: Columns that the table must have.
        optional_columns: Columns that are read if the table has them.
    """

    required: bool
    columns: list[str]
    optional_columns: list[str]


def open_tables(
    resolver: TableResolver, read_schema: ReadSchema | None, *, with_outcomes: bool
) -> tuple[list[SelectedColumns], tuple[str, ...]]:
    """Open every table that has to be read.

    Args:
        resolver: Locates the study's tables.
        read_schema: The schema that training inferred, or None in training.
        with_outcomes: With a `read_schema`, also require the columns that external validation needs.

    Returns:
        The opened tables, and the names of the optional tables that the data lacks. In training, these are tables of
        a data model that the export does not include.

    Raises:
        DataError: A required table or column is missing or unreadable.
    """
    tables, absent_tables = [], []
    for name, required_roles, optional_roles in _iterate_tables(resolver, read_schema, with_outcomes):
        try:
            with attribute_errors_to(name):
                tables.append(open_columns(resolver, name, required_roles, optional_roles, read_schema))
        except MissingTableError:
            if required_roles or not _is_optional_table(resolver, name, read_schema, with_outcomes):
                raise
            absent_tables.append(name)
    return tables, tuple(absent_tables)


def list_input_columns(study: Study, read_schema: ReadSchema) -> dict[str, ExpectedColumns]:
    """Return, by table name, what scoring reads for a model that was trained with `study` and `read_schema`.

    No columns are listed for a table of a data model, which derives them from those of its standard files.
    """
    resolver, expected_columns = TableResolver(study, {}), {}
    for name, required_roles, optional_roles in _iterate_tables(resolver, read_schema, with_outcomes=False):
        columns, optional_columns = list_column_names(study.tables[name], required_roles, optional_roles)
        if resolver.get_data_model(name):
            columns, optional_columns = [], []
        is_required = bool(required_roles) or not _is_optional_table(resolver, name, read_schema, with_outcomes=False)
        expected_columns[name] = ExpectedColumns(is_required, columns, optional_columns)
    return expected_columns


def find_next_row_tables(study: Study) -> set[str]:
    """Return the names of the tables whose next row is an outcome of `study`."""
    return {outcome.table for outcome in study.task.list_outcomes() if outcome.next_row}


def _iterate_tables(
    resolver: TableResolver, read_schema: ReadSchema | None, with_outcomes: bool
) -> Iterator[tuple[str, list[RoleColumn], list[RoleColumn]]]:
    """Yield the name of each table to read, with its required and its optional role columns."""
    all_required_roles, all_optional_roles = _list_role_columns(resolver.study, read_schema, with_outcomes)
    for name in resolver.study.tables:
        if read_schema and name in read_schema.absent_tables:
            continue
        required_roles = [role for role in all_required_roles if role.table == name]
        optional_roles = [role for role in all_optional_roles if role.table == name]
        if required_roles or optional_roles or _is_used_without_roles(resolver, name):
            yield name, required_roles, optional_roles


def _list_role_columns(
    study: Study, read_schema: ReadSchema | None, with_outcomes: bool
) -> tuple[list[RoleColumn], list[RoleColumn]]:
    """Return the required and the optional role columns of all tables."""
    prediction_columns = study.list_prediction_columns()
    outcome_columns = study.list_outcome_columns()
    validation_columns = study.list_validation_columns()
    if read_schema is None:
        return prediction_columns + outcome_columns + validation_columns, []
    if not with_outcomes:
        return prediction_columns, outcome_columns
    cohort_columns = [study.task.follow_up_column, *(study.get_rule_column(rule) for rule in study.task.include)]
    return prediction_columns + outcome_columns + [column for column in cohort_columns if column], validation_columns


def _is_used_without_roles(resolver: TableResolver, name: str) -> bool:
    """Return whether a table supplies inputs, visits or outcomes or, having no other use, lists the patients."""
    study = resolver.study
    if study.tables[name].input_columns or name == study.visits_table or name in find_next_row_tables(study):
        return True
    return name not in study.list_referenced_tables() and not resolver.get_data_model(name)


def _is_optional_table(resolver: TableResolver, name: str, read_schema: ReadSchema | None, with_outcomes: bool) -> bool:
    study, config = resolver.study, resolver.study.tables[name]
    if read_schema is None:
        is_unreferenced = name != "patients" and name not in study.list_referenced_tables() and config.path is None
        return is_unreferenced and resolver.get_data_model(name) is not None
    is_outcome_table = with_outcomes and name in find_next_row_tables(study)
    return not (config.input_columns or name == study.visits_table or is_outcome_table)
