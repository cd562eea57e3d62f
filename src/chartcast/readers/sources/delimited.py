"""Delimited text. Polars scans a standard file directly; any other is first rewritten as standard CSV."""

import csv
import io
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import IO

import polars as pl

from chartcast.readers import limits
from chartcast.readers.sources.base import (
    FILE_COLUMN,
    SURPLUS_COLUMN,
    BatchedFrame,
    TableSource,
    make_empty_source_error,
    translate_read_errors,
)
from chartcast.readers.sources.compression import is_compressed, open_bytes, read_blocks
from chartcast.readers.sources.dialect import Dialect, detect_dialect
from chartcast.readers.sources.read_options import MAX_HEADER_SEARCH_ROWS, ReadOptions, make_column_names

type _Rows = list[list[str]]

_MIN_FILES_TO_CONCATENATE = 20
_BLOCK_BATCH_SIZE = 8
_ROW_BATCH_SIZE = 10_000
_FIELD_SIZE_LOCK = threading.Lock()


def open_delimited(paths: Sequence[Path], options: ReadOptions) -> list[TableSource]:
    """Open delimited text files that have the same first line.

    Args:
        paths: The files.
        options: Requested columns, and any configured encoding or separator.

    Returns:
        One source for each file, or a single source for all if they are many, since each scan has a fixed cost.
    """
    if 1 < len(paths) < _MIN_FILES_TO_CONCATENATE:
        return _open_separately(paths, options)
    source_name, dialect = paths[0].name, detect_dialect(paths, options)
    advice = f"Check its quotes. {options.format_advice('encoding', 'separator', verb='If they are balanced, set')}"
    with translate_read_errors(source_name, UnicodeError, csv.Error, advice=advice):
        first_rows = next(_read_row_batches(paths[0], dialect, MAX_HEADER_SEARCH_ROWS), [])
        if not any(first_rows):
            raise make_empty_source_error(source_name)
        header_index = options.find_header_index(first_rows)
        columns = make_column_names(first_rows[header_index], source_name)
        if len(paths) == 1:
            frame = _scan_file(paths[0], dialect, first_rows[: header_index + 1], columns)
        elif header_index or not dialect.is_standard or dialect.has_quotes:
            return _open_separately(paths, options)
        else:
            frame = _scan_concatenated_files(paths, dialect.separator, columns)
    return [TableSource(source_name, frame, header_index + 2, dialect.separator == ";", advice)]


def _open_separately(paths: Sequence[Path], options: ReadOptions) -> list[TableSource]:
    return [source for path in paths for source in open_delimited([path], options)]


def _scan_file(path: Path, dialect: Dialect, leading_rows: _Rows, columns: list[str]) -> pl.LazyFrame | BatchedFrame:
    """Scan the rows after `leading_rows`, which are the header and any rows above it."""
    separator, skip_count = dialect.separator, len(leading_rows)
    if not dialect.is_standard or any('"' in cell for row in leading_rows for cell in row):
        return _scan_csv(_write_temp_file(_convert_to_standard(path, dialect)), columns, separator, skip_count)
    frame = _scan_csv(_open_for_streaming(path), columns, separator, skip_count)
    if dialect.has_quotes or is_compressed(path):
        return frame
    return BatchedFrame(frame, lambda: _read_unquoted_batches(path, columns, separator, skip_count))


def _scan_concatenated_files(paths: Sequence[Path], separator: str, columns: list[str]) -> pl.LazyFrame:
    frame = _scan_csv(_write_temp_file(_concatenate_files(paths, separator)), [FILE_COLUMN, *columns], separator, 0)
    file_indices = list(map(str, range(len(paths))))
    return frame.with_columns(pl.col(FILE_COLUMN).replace_strict(file_indices, list(map(str, paths))))


def _scan_csv(file: Path | IO[bytes] | bytes, columns: list[str], separator: str, skip_count: int) -> pl.LazyFrame:
    # All columns are text, since type inference would merge patients "007" and "7".
    return pl.scan_csv(
        file,
        has_header=False,
        skip_rows=skip_count,
        schema=dict.fromkeys([*columns, SURPLUS_COLUMN], pl.String),
        separator=separator,
        missing_columns="insert",
        raise_if_empty=False,
        glob=False,
    )


def _read_unquoted_batches(path: Path, columns: list[str], separator: str, skip_count: int) -> Iterator[pl.DataFrame]:
    """Parse a file in which each line is a row. Polars' own streaming reads hundreds of megabytes ahead."""
    blocks = _skip_lines(read_blocks(path), skip_count)
    while batch := list(islice(blocks, _BLOCK_BATCH_SIZE)):
        # The dummy first line stops Polars from mistaking the first bytes for a compression signature.
        yield _scan_csv(b"".join([b"-\n", *batch]), columns, separator, 1).collect(engine="in-memory")


def _skip_lines(blocks: Iterator[bytes], line_count: int) -> Iterator[bytes]:
    for block in blocks:
        *skipped, remainder = block.split(b"\n", line_count)
        line_count -= len(skipped)
        if not line_count:
            yield remainder


def _read_row_batches(path: Path, dialect: Dialect, batch_size: int) -> Iterator[_Rows]:
    """Parse `path` with the csv module, whose field size limit is raised only if the file fails under it."""
    batch_count = 0
    try:
        for batch in _parse_row_batches(path, dialect, batch_size, nullcontext):
            yield batch
            batch_count += 1
    except csv.Error:
        # The reader cannot resume after an error, so the file is parsed again. Any other fault is raised again.
        yield from islice(_parse_row_batches(path, dialect, batch_size, _allow_long_fields), batch_count, None)


def _parse_row_batches(
    path: Path, dialect: Dialect, batch_size: int, batch_context: Callable[[], AbstractContextManager[None]]
) -> Iterator[_Rows]:
    encoding = "utf-8-sig" if dialect.encoding == "utf-8" else dialect.encoding
    with open_bytes(path) as stream:
        rows = csv.reader(
            io.TextIOWrapper(stream, encoding, newline=""),
            delimiter=dialect.separator,
            escapechar=dialect.escape_character,
            skipinitialspace=dialect.separator != " ",
            strict=True,
        )
        while True:
            with batch_context():  # exited before the yield, so that a suspended generator holds no global state
                batch = list(islice(rows, batch_size))
            if not batch:
                return
            yield batch


@contextmanager
def _allow_long_fields() -> Iterator[None]:
    """Raise the csv module's field size limit, which is process-wide and has no per-reader form, and restore it."""
    with _FIELD_SIZE_LOCK:
        previous_limit = csv.field_size_limit()
        raised_limit = max(previous_limit, limits.MAX_LINE_BYTES)
        csv.field_size_limit(raised_limit)
        try:
            yield
        finally:
            if csv.field_size_limit() == raised_limit:  # otherwise another thread has set its own limit
                csv.field_size_limit(previous_limit)


def _open_for_streaming(path: Path) -> Path | IO[bytes]:
    """Decompress to a temporary file, unless the compression is gzip, the only one that Polars streams."""
    return _write_temp_file(read_blocks(path)) if is_compressed(path) and path.suffix.lower() != ".gz" else path


def _convert_to_standard(path: Path, dialect: Dialect) -> Iterator[bytes]:
    for batch in _read_row_batches(path, dialect, _ROW_BATCH_SIZE):
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=dialect.separator).writerows(batch)
        yield buffer.getvalue().encode()


def _concatenate_files(paths: Sequence[Path], separator: str) -> Iterator[bytes]:
    """Yield the data lines of files without quotes, each prefixed with the index of its file."""
    for file_index, path in enumerate(paths):
        prefix = f"{file_index}{separator}".encode()
        for block_index, block in enumerate(read_blocks(path)):
            if lines := block.partition(b"\n")[2] if block_index == 0 else block:
                yield prefix + lines.removesuffix(b"\n").replace(b"\n", b"\n" + prefix) + b"\n"


def _write_temp_file(blocks: Iterator[bytes]) -> IO[bytes]:
    # The file is unnamed and readable only by its owner, so no copy of the records outlives the process.
    file = tempfile.TemporaryFile()  # noqa: SIM115 (it must stay open as long as the scan)
    file.writelines(blocks)
    file.seek(0)
    return file
