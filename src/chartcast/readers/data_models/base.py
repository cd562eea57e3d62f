"""The interface of a data model, and helpers to derive its columns."""

from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path

import polars as pl

from chartcast.core.codes import normalize_header
from chartcast.core.diagnostics import Location
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code
from chartcast.core.study.table import TableLocation
from chartcast.readers.sources import open_source
from chartcast.readers.sources.base import MissingTableError, TableSource, translate_read_errors
from chartcast.readers.sources.files import find_table_file

UNDATED_DEATH = "no date"
"""Time of a death without a date. It fails date parsing, whereas an empty cell would be read as survival."""

_NULL_MARKERS = ["", "NA", "NULL", "NaN", "\\N"]


class DataModel(ABC):
    """Maps an export in a common data model to the tables of a study.

    Args:
        root: A directory or file as a `Path`, or a database address as a string.
        database_schema: Schema that holds the tables in a database.
    """

    def __init__(self, root: Path | str, database_schema: str | None = None):
        self.root, self.database_schema = root, database_schema

    @abstractmethod
    def matches_root(self) -> bool:
        """Return whether the root looks like an export in this data model."""

    @abstractmethod
    def open_table(self, name: str) -> TableSource:
        """Return the stored rows of the study table `name`, without derived columns."""

    def derive_columns(self, name: str, source: TableSource) -> TableSource:
        """Return `source` with the columns that the keys of the study table `name` refer to."""
        return source

    @abstractmethod
    def open_dictionary(self, name: str) -> TableSource | None:
        """Return the code descriptions of the study table `name` as columns `code` and `title`, or None."""

    def _open_export_table(self, table: str, subdirectory: str = "") -> TableSource:
        """Open `table`, as the export names it, from a database or from a file in `subdirectory` or the root."""
        if isinstance(self.root, str) or self.root.is_file():
            location = TableLocation(table=f"{self.database_schema}.{table}" if self.database_schema else table)
            return open_source(self.root, Path(), table, location, is_data_model_table=True)
        if path := self._find_export_file(table, subdirectory):
            return open_source(path.name, path.parent, table, TableLocation(), is_data_model_table=True)
        raise self._make_absent_error(f"file for the table '{table}'")

    def _find_export_file(self, table: str, subdirectory: str = "") -> Path | None:
        if isinstance(self.root, str):
            return None
        return find_table_file(self.root / subdirectory, table) or find_table_file(self.root, table)

    def _open_optional_table(self, table: str, subdirectory: str = "", **aliases: str) -> TableSource | None:
        """Open `table` if it exists, and add each key of `aliases` as a text copy of the column that it names."""
        try:
            source = self._open_export_table(table, subdirectory)
        except MissingTableError:
            return None
        columns = TextColumns(source)
        return columns.with_columns(**{alias: columns[column] for alias, column in aliases.items()})

    def _make_absent_error(self, description: str) -> MissingTableError:
        return MissingTableError(f"{self.root} has no {description}. Check 'path' under [data].", key="data.path")


class TextColumns:
    """Case-insensitive access to the columns of a source as text, so that derived columns are parsed like any other.

    Indexing returns a required column, and raises `DataError` if the source lacks it.

    Attributes:
        source: The table.
        schema: Its column names and types. Empty if the source is an empty list of rows.
    """

    def __init__(self, source: TableSource):
        self.source = source
        with translate_read_errors(source.name):
            self.schema = source.frame.collect_schema()
        self._names = {normalize_header(name): name for name in self.schema}

    def __getitem__(self, column: str) -> pl.Expr:
        if self.schema and normalize_header(column) not in self._names:
            raise DataError(
                f"{self.source.name} has no column '{column}', which its data model requires.",
                code=Code.MISSING_COLUMN,
                location=Location(source=self.source.name, column=column),
            )
        return self.get(column)

    def get(self, column: str) -> pl.Expr:
        """Return the optional `column` as text, with nulls for missing values or if the source lacks it."""
        name = self._names.get(normalize_header(column))
        if name is None:
            return pl.lit(None, pl.String)
        text = pl.col(name).cast(pl.String)
        text = text.str.strip_suffix(".0") if self.schema[name].is_float() else text.str.strip_chars()
        return pl.when(~text.is_in(_NULL_MARKERS)).then(text)

    def with_columns(self, **columns: pl.Expr) -> TableSource:
        """Return the source with `columns` added, replacing any that have the same normalized name."""
        if not self.schema:
            return self.source
        shadowed = [self._names[key] for key in map(normalize_header, columns) if key in self._names]
        frame = self.source.frame.lazy().with_columns(**columns).drop(set(shadowed) - set(columns))
        return replace(self.source, frame=frame)
