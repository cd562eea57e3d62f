"""Open a table in any supported format. Each format has one module here and one entry in `files.FORMAT_READERS`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from chartcast.core.study.table import TableLocation, is_database
from chartcast.readers.sources.base import TableSource
from chartcast.readers.sources.dataframes import open_in_memory
from chartcast.readers.sources.files import open_files
from chartcast.readers.sources.read_options import ReadOptions
from chartcast.readers.sources.sql import open_postgres


def open_source(
    data: Any,
    directory: Path,
    table_name: str,
    location: TableLocation,
    requested_columns: Sequence[str] = (),
    *,
    is_data_model_table: bool = False,
) -> TableSource:
    """Open one table without parsing its cells.

    Args:
        data: A file path or pattern, a PostgreSQL address, a Polars or pandas frame, or a list of rows.
        directory: Base directory of a relative path.
        table_name: Name of the table. It is the default name of a sheet or database table.
        location: Study keys that select and decode the rows, such as `sheet`, `query` and `encoding`.
        requested_columns: Columns that the study names. They identify the header row and the sheet.
        is_data_model_table: Whether a data model chose the location, so that errors refer to [data].

    Returns:
        The rows as stored.

    Raises:
        MissingTableError: If the file or database table does not exist.
        DataError: If it is unreadable or ambiguous.
    """
    options = ReadOptions(table_name, location, requested_columns, is_data_model_table)
    if is_database(data):
        return open_postgres(data, options)
    if isinstance(data, str | Path):
        return open_files(directory, str(Path(data).expanduser()), options)
    return open_in_memory(data, f"table '{table_name}'")
