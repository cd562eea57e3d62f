"""Read the bytes of a file that may be compressed."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, Any

from chartcast.core.diagnostics import Location
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code
from chartcast.readers import limits
from chartcast.readers.sources.base import translate_read_errors
from chartcast.readers.sources.file_changes import watch_file

BLOCK_BYTES = 1 << 18  # small enough to fit in the CPU cache


def _open_zip(path: Path, _mode: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        files = [entry for entry in archive.infolist() if not entry.is_dir()]
        files = [entry for entry in files if not PurePath(entry.filename).name.startswith(".")]
        if len(files) != 1:
            raise DataError(
                f"{path.name} contains {len(files)} files, expected 1. Extract it and set 'path' to the table's file.",
                code=Code.AMBIGUOUS_SOURCE if files else Code.UNREADABLE_FILE,
                location=Location(source=path.name),
            )
        return archive.open(files[0])


_DECOMPRESSORS: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
}


def is_compressed(path: PurePath) -> bool:
    """Return whether `path` has the extension of a supported compression format."""
    return path.suffix.lower() in _DECOMPRESSORS


def split_name(path: PurePath) -> tuple[str, str]:
    """Return the stem and lower-case format extension of `path`: `Labs.CSV.gz` gives `("Labs", ".csv")`."""
    uncompressed = PurePath(path.stem) if is_compressed(path) else path
    return uncompressed.stem, uncompressed.suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Yield a stream of the decompressed bytes of `path`, and convert read failures into `DataError`."""
    watch_file(path)
    open_file = _DECOMPRESSORS.get(path.suffix.lower(), Path.open)
    error_types = (zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError)
    with translate_read_errors(path.name, *error_types), open_file(path, "rb") as stream:
        yield stream


def read_blocks(path: Path, *, limit_line_length: bool = True) -> Iterator[bytes]:
    """Yield the decompressed content of a file in blocks that end at a line boundary.

    Args:
        path: The file.
        limit_line_length: Whether a line longer than `limits.MAX_LINE_BYTES` is an error. If not, it is split.

    Raises:
        DataError: If the file is unreadable, or exceeds the limit on line length or on expansion.
    """
    uncompressed_size = 0
    with open_bytes(path) as stream:
        file_size = path.stat().st_size
        while block := stream.read(BLOCK_BYTES):
            line_remainder = stream.readline(limits.MAX_LINE_BYTES + 1)
            if limit_line_length and b"\r" not in line_remainder:
                advice = "Check that it is a delimited text file."
                limits.check_limit(len(line_remainder), limits.MAX_LINE_BYTES, path.name, "bytes in one line", advice)
            uncompressed_size += len(block) + len(line_remainder)
            limits.check_expansion(file_size, uncompressed_size, path.name)
            yield block + line_remainder
