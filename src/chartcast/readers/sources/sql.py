"""SQLite and PostgreSQL tables and queries, read through read-only connections."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import polars as pl

from chartcast.core.diagnostics import Location
from chartcast.core.errors import make_missing_extra_error
from chartcast.readers.sources.base import MissingTableError, TableSource, translate_read_errors
from chartcast.readers.sources.dataframes import build_series, concatenate_frames
from chartcast.readers.sources.read_options import ReadOptions, make_column_names

_ROW_BATCH_SIZE = 50_000
_CONNECT_TIMEOUT_SECONDS = 10


def open_sqlite(path: Path, options: ReadOptions) -> TableSource:
    """Return the table or query that `options` names in the SQLite file `path`."""
    source_name, table = f"{path.name} ({_describe_selection(options)})", _get_sql_table(options)
    with _connect_sqlite(path, source_name, key=_get_error_key(options)) as connection:
        if not options.location.query and table.lower() not in map(str.lower, list_sqlite_tables(path)):
            raise _make_absent_table_error(path.name, source_name, options)
        return TableSource(source_name, _fetch_rows(connection.execute(_build_select(options, [table])), source_name))


def list_sqlite_tables(path: Path) -> list[str]:
    """Return the sorted names of the tables and views in the SQLite file `path`."""
    query = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite%' ORDER BY 1"
    with _connect_sqlite(path, path.name) as connection:
        return [name for (name,) in connection.execute(query)]


@contextmanager
def _connect_sqlite(path: Path, source_name: str, key: str | None = None) -> Iterator[sqlite3.Connection]:
    uri = f"{path.absolute().as_uri()}?mode=ro"
    with (
        translate_read_errors(source_name, sqlite3.Error, key=key),
        closing(sqlite3.connect(uri, uri=True)) as connection,
    ):
        yield connection


def open_postgres(address: str, options: ReadOptions) -> TableSource:
    """Return the table or query that `options` names in the PostgreSQL database at `address`.

    The password never passes through chartcast: libpq reads it from PGPASSWORD or ~/.pgpass.
    """
    try:
        import psycopg
    except ImportError:
        raise make_missing_extra_error("Reading from PostgreSQL", "postgres") from None
    source_name = f"the database's {_describe_selection(options)}"
    advice = "Check 'path', 'table' and 'query' in the study, and PGPASSWORD in the environment."
    with (
        translate_read_errors(source_name, psycopg.Error, advice=advice, key=options.qualify_key("path")),
        psycopg.connect(address, connect_timeout=_CONNECT_TIMEOUT_SECONDS) as connection,
        translate_read_errors(source_name, psycopg.Error, advice=advice, key=_get_error_key(options)),
    ):
        connection.read_only = True
        with connection.cursor(name="chartcast") as cursor:  # a named cursor is server-side, so rows come in batches
            try:
                cursor.execute(_build_select(options, _get_sql_table(options).split(".", 1)).encode())
            except psycopg.errors.UndefinedTable:
                if options.location.query:
                    raise
                raise _make_absent_table_error("The database", source_name, options) from None
            return TableSource(source_name, _fetch_rows(cursor, source_name))


def _get_sql_table(options: ReadOptions) -> str:
    return options.location.table or options.table_name


def _get_error_key(options: ReadOptions) -> str:
    return options.qualify_key("query" if options.location.query else "path")


def _describe_selection(options: ReadOptions) -> str:
    return f"query for {options.table_name}" if options.location.query else f"table {_get_sql_table(options)}"


def _make_absent_table_error(database_name: str, source_name: str, options: ReadOptions) -> MissingTableError:
    message = f"{database_name} has no table '{_get_sql_table(options)}'. {options.format_advice('table')}"
    return MissingTableError(message, location=Location(source=source_name), key=options.qualify_key("table"))


def _build_select(options: ReadOptions, identifiers: list[str]) -> str:
    """Quote `identifiers` against SQL injection, or wrap the query as a subquery so that it can only return rows."""
    if query := options.location.query:
        return f"SELECT * FROM (\n{query.strip().rstrip(';')}\n) AS study_query"
    return "SELECT * FROM " + ".".join('"' + identifier.replace('"', '""') + '"' for identifier in identifiers)


def _fetch_rows(cursor: Any, source_name: str) -> pl.DataFrame:
    columns = make_column_names([column[0] for column in cursor.description], source_name)
    batches = []
    while rows := cursor.fetchmany(_ROW_BATCH_SIZE):
        batches.append(pl.DataFrame(list(map(build_series, columns, zip(*rows, strict=True), strict=False))))
    return concatenate_frames(batches) if batches else pl.DataFrame(schema=dict.fromkeys(columns, pl.String))
