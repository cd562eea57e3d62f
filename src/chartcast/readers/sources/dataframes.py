"""In-memory tables: Polars and pandas frames, and rows of Python values."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import polars as pl

from chartcast.core.diagnostics import Location
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code
from chartcast.readers import limits
from chartcast.readers.sources.base import TYPED_SUFFIX, TableSource
from chartcast.readers.sources.read_options import make_column_names

_MAX_EXACT_INTEGER = 2**53  # float64 represents every integer up to this exactly


def open_in_memory(data: Any, source_name: str) -> TableSource:
    """Return `data`, a Polars or pandas frame or a list of rows, as a source that messages call `source_name`."""
    if isinstance(data, pl.DataFrame | pl.LazyFrame):
        return TableSource(source_name, data)
    if isinstance(data, list | tuple):
        return TableSource(source_name, _from_rows(data, source_name))
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        return TableSource(source_name, _from_pandas(data, source_name))
    raise DataError(
        f"{source_name} must be a path, a Polars or pandas frame, or a list of rows, got {type(data).__name__}.",
        code=Code.INVALID_PARAMETER,
        location=Location(source=source_name),
    )


def _from_rows(rows: Sequence[Any], source_name: str) -> pl.DataFrame:
    for row_number, row in enumerate(rows, start=1):
        if not isinstance(row, Mapping) or any(isinstance(cell, list | dict) for cell in row.values()):
            location = Location(source=source_name, row=row_number)
            message = f"{location}: a row must map each column name to a single string or number."
            raise DataError(message, code=Code.INVALID_VALUE, location=location)
    columns = dict.fromkeys(column for row in rows for column in row)
    limits.check_column_count(len(columns), source_name)
    return pl.DataFrame([build_series(_to_text(column), [row.get(column) for row in rows]) for column in columns])


def _from_pandas(frame: Any, source_name: str) -> pl.DataFrame:
    # `pl.from_pandas` needs pyarrow, and fails on the mixed-type columns that pandas allows.
    if all(level is not None and level not in frame.columns for level in frame.index.names):
        frame = frame.reset_index()
    columns = []
    for name, (_, column) in zip(make_column_names(frame.columns, source_name), frame.items(), strict=True):
        if type(column.dtype).__module__.startswith("numpy") and column.dtype.kind in "biufM":
            columns.append(pl.Series(name, column.to_numpy("datetime64[us]" if column.dtype.kind == "M" else None)))
        else:
            columns.append(build_series(name, column.astype(object).where(column.notna(), None).tolist()))
    return pl.DataFrame(columns)


def build_series(name: str, values: Sequence[Any]) -> pl.Series:
    """Return `values` as a series called `name`: typed if all are numbers or all are durations, otherwise text."""
    types = set(map(type, values)) - {type(None)}
    is_numeric = bool(types) and types <= {int, float}
    if is_numeric and all(abs(value) < _MAX_EXACT_INTEGER for value in values if type(value) is int):
        return pl.Series(name, values, dtype=pl.Float64 if float in types else pl.Int64)
    if types and all(issubclass(value_type, timedelta) for value_type in types):
        return pl.Series(name, values, dtype=pl.Duration("us"))
    return pl.Series(name, [None if value is None else _to_text(value) for value in values], dtype=pl.String)


def _to_text(value: Any) -> str:
    text = str(value)
    if isinstance(value, float):
        return text.removesuffix(".0") if text.endswith(".0") else text + TYPED_SUFFIX
    return text if text.isascii() else text.encode(errors="replace").decode()  # JSON can contain lone surrogates


def concatenate_frames[Frame: (pl.DataFrame, pl.LazyFrame)](frames: Sequence[Frame]) -> Frame:
    """Return the rows of all `frames` as one frame. A column whose type differs between them is cast to text."""
    schemas = [frame.collect_schema() for frame in frames]
    dtypes_by_column: dict[str, set[Any]] = {}
    for schema in schemas:
        for name, dtype in schema.items():
            dtypes_by_column.setdefault(name, set()).add(dtype)
    mixed_columns = [name for name, dtypes in dtypes_by_column.items() if len(dtypes) > 1]
    aligned_frames = [
        frame.with_columns(_cast_to_text(name, schema[name]) for name in mixed_columns if name in schema)
        for frame, schema in zip(frames, schemas, strict=True)
    ]
    return pl.concat(aligned_frames, how="diagonal")


def _cast_to_text(name: str, dtype: pl.DataType) -> pl.Expr:
    """Format a column as `_to_text` formats a value."""
    text = pl.col(name).cast(pl.String)
    return (text + TYPED_SUFFIX).str.strip_suffix(".0" + TYPED_SUFFIX) if dtype.is_float() else text
