"""Stream a source into the spill store. Used text is dictionary-encoded, in four bytes a cell; the rest is hashed."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import polars as pl

from chartcast.core.storage.spill_store import SpillStore, StoredFrame
from chartcast.readers.raw import timestamp_encoding
from chartcast.readers.sources.base import (
    FILE_COLUMN,
    HIDDEN_PREFIX,
    REJECT_REASON_COLUMN,
    SURPLUS_COLUMN,
    BatchedFrame,
    TableSource,
)

CELL_PREFIX = "cell:"
"""Precedes each header among the loaded columns, so that none collides with another column or reads as a pattern."""
RESIDUAL_PREFIX = HIDDEN_PREFIX + "residual:"
"""Follows CELL_PREFIX in the name of a column of residuals. See `timestamp_encoding`."""
ROW_NUMBER = "row"
UNUSED_HASH = "unused_hash"
"""The column that holds a hash of the row's unused cells."""
MIN_ROWS_TO_ENCODE = 500
"""With fewer rows, finding the distinct values costs more than it saves."""
ROW_BATCH_SIZE = 1 << 18

_HIDDEN_ROW_NUMBER = HIDDEN_PREFIX + ROW_NUMBER
_HIDDEN_UNUSED_HASH = HIDDEN_PREFIX + UNUSED_HASH
_TEXT_TYPES = (pl.String, pl.Categorical, pl.Enum, pl.Null)

type CellPredicate = Callable[[str], bool]


@dataclass(frozen=True)
class ColumnRequest:
    """The columns to load, named by their headers in the source.

    Attributes:
        headers: Every column that is used.
        timestamp_headers: Columns that are read only as dates, and so may be encoded as hour buckets.
        filters: For each column in the table's `where`, the predicate that a row's text must satisfy.
        inspected_headers: Unused columns that are loaded for a check. They remain part of UNUSED_HASH.
    """

    headers: set[str]
    timestamp_headers: set[str]
    filters: Mapping[str, CellPredicate]
    inspected_headers: set[str]


@dataclass
class LoadedTable:
    """The rows of a source in the spill store.

    Attributes:
        parts: At least one frame, in source order, with ROW_NUMBER, the used columns and UNUSED_HASH. Rows whose
            text fails a filter may already be omitted.
        row_count: Number of rows in the source, before any filter.
        first_rows: The number of each file's first row, if the source has several files.
        first_overlong_row: The number of the first row that has more cells than the header, if any.
    """

    parts: list[StoredFrame] = field(default_factory=list)
    row_count: int = 0
    first_rows: dict[str, int] = field(default_factory=dict)
    first_overlong_row: int | None = None

    def record_batch(self, batch: pl.DataFrame) -> None:
        """Update the row count, the first rows and the first overlong row with the next `batch` of the source."""
        self.row_count += len(batch)
        if FILE_COLUMN in batch:
            first_rows = batch.select(FILE_COLUMN, _HIDDEN_ROW_NUMBER).unique(FILE_COLUMN, keep="first")
            self.first_rows = dict(first_rows.iter_rows()) | self.first_rows
        if self.first_overlong_row is None and SURPLUS_COLUMN in batch and batch[SURPLUS_COLUMN].count():
            overlong_rows = batch[_HIDDEN_ROW_NUMBER].filter(batch[SURPLUS_COLUMN].str.strip_chars() != "")
            self.first_overlong_row = next(iter(overlong_rows), None)


def load_table(source: TableSource, schema: pl.Schema, request: ColumnRequest, store: SpillStore) -> LoadedTable:
    """Load a source one batch at a time.

    Args:
        source: The table to read.
        schema: The schema of `source`, already collected.
        request: The columns to keep, and the filters on them.
        store: Receives the parts.

    Returns:
        The stored parts, with the row numbers that error messages need.
    """
    frame = source.frame
    is_small = isinstance(frame, pl.DataFrame) and frame.height < MIN_ROWS_TO_ENCODE
    # A table in several parts is parsed by its distinct values. Typed numbers and times avoid that cost in one part,
    # so a table that has any is split only when the store spills to disk.
    is_all_text = all(schema[header].base_type() in _TEXT_TYPES for header in request.headers)
    table, encoder = LoadedTable(), _BatchEncoder(schema, request, is_small)
    pending_batches, pending_cell_count = list[pl.DataFrame](), 0
    for rows in [frame] if isinstance(frame, pl.DataFrame) and is_small else _iterate_batches(frame):
        if pending_cell_count >= store.part_cells and (is_all_text or store.temp_directory):
            table.parts.append(store.store_frame(pl.concat(pending_batches, how="diagonal")))
            pending_batches, pending_cell_count = [], 0
        batch = rows.with_row_index(_HIDDEN_ROW_NUMBER, offset=source.first_row + table.row_count)
        table.record_batch(batch)
        encoded_batch = encoder.encode_batch(_filter_rows(batch, request.filters))
        pending_batches.append(encoded_batch)
        store.reserve_cells(encoded_batch.height * encoded_batch.width)
        pending_cell_count += encoded_batch.height * encoded_batch.width
    last_part = store.store_frame(pl.concat(pending_batches, how="diagonal"))
    table.parts = [*(_align_schema(part, last_part.schema) for part in table.parts), last_part]
    return table


def to_categorical(column: pl.Expr) -> pl.Expr:
    """Return `column` dictionary-encoded with its own categories, which keep indices dense and are freed with it."""
    return column.cast(pl.String).cast(pl.Categorical(pl.Categories.random()))


class _BatchEncoder:
    """Reduces each batch to its used columns, encoded. A column switches to hour buckets once it has many values."""

    def __init__(self, schema: pl.Schema, request: ColumnRequest, is_small: bool):
        used_headers = [*request.headers, *([REJECT_REASON_COLUMN] if REJECT_REASON_COLUMN in schema else [])]
        headers = [*used_headers, *request.inspected_headers]
        self._encodings = _build_encodings(schema, headers, used_headers, is_small)
        self._output_names = {_HIDDEN_ROW_NUMBER: ROW_NUMBER} | {header: CELL_PREFIX + header for header in headers}
        if _HIDDEN_UNUSED_HASH in self._encodings:
            self._output_names[_HIDDEN_UNUSED_HASH] = UNUSED_HASH
        self._unbucketed_headers = set() if is_small else request.timestamp_headers & self._encodings.keys()

    def encode_batch(self, batch: pl.DataFrame) -> pl.DataFrame:
        if self._encodings:
            batch = batch.lazy().with_columns(**self._encodings).collect(engine="in-memory")
        encoded_batch = pl.DataFrame({name: batch[header] for header, name in self._output_names.items()})
        for header in list(self._unbucketed_headers):
            if (batch[header].to_physical() >= timestamp_encoding.MIN_DISTINCT_TIMESTAMPS).any():
                hour_bucket, residual = timestamp_encoding.encode_text(_select_column(header))
                self._encodings |= {header: hour_bucket.cast(batch[header].dtype), RESIDUAL_PREFIX + header: residual}
                self._output_names[RESIDUAL_PREFIX + header] = CELL_PREFIX + RESIDUAL_PREFIX + header
                self._unbucketed_headers.remove(header)
        return encoded_batch


def _align_schema(part: StoredFrame, schema: pl.Schema) -> StoredFrame:
    """Add null residual columns to a part that was stored before its timestamps were bucketed."""
    if len(part.schema) == len(schema):
        return part
    return part.store.store_frame(pl.concat([schema.to_frame(), part.load_frame()], how="diagonal"))


def _iterate_batches(frame: pl.DataFrame | pl.LazyFrame | BatchedFrame) -> Iterator[pl.DataFrame]:
    yield frame.collect_schema().to_frame()  # so that an empty table still has its columns
    for batch in frame.iterate_batches() if isinstance(frame, BatchedFrame) else frame.lazy().collect_batches():
        yield from batch.iter_slices(ROW_BATCH_SIZE)


def _build_encodings(
    schema: pl.Schema, headers: list[str], used_headers: list[str], is_small: bool
) -> dict[str, pl.Expr]:
    text_headers = [header for header in headers if schema[header].base_type() in _TEXT_TYPES]
    if is_small:
        non_string_headers = [header for header in text_headers if schema[header] != pl.String]
        encodings = {header: _select_column(header).cast(pl.String) for header in non_string_headers}
    else:
        encodings = {header: to_categorical(_select_column(header)) for header in text_headers}
    unused_headers = [
        header
        for header, dtype in schema.items()
        if header not in used_headers and not header.startswith(HIDDEN_PREFIX) and dtype != pl.Object
    ]
    if unused_headers:
        encodings[_HIDDEN_UNUSED_HASH] = pl.struct(map(_select_column, unused_headers)).hash()
    return encodings


def _filter_rows(batch: pl.DataFrame, filters: Mapping[str, CellPredicate]) -> pl.DataFrame:
    for header, predicate in filters.items():
        if batch[header].dtype == pl.String:
            excluded_texts = [text for text in batch[header].drop_nulls().unique() if not predicate(text)]
            is_excluded = batch[header].is_in(pl.Series(excluded_texts, dtype=pl.String).implode())
            batch = batch.filter(~is_excluded.fill_null(False))
    return batch


def _select_column(header: str) -> pl.Expr:
    """Select by literal name: `pl.col` would read a header such as `*` as a pattern."""
    is_literal = header != "*" and not header.startswith("^")
    return pl.col(header if is_literal else f"^{pl.escape_regex(header)}$")
