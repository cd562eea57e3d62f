"""Detect source files that change while they are read, from their metadata alone."""

import stat
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import polars as pl

from chartcast.core.diagnostics import Location, PatientValue
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code


class _FileVersion(NamedTuple):
    device: int
    inode: int
    size: int
    modified_ns: int


class _WatchedFile(NamedTuple):
    version: _FileVersion
    source_name: str | None


_WATCHED_FILES = ContextVar[dict[Path, _WatchedFile] | None]("watched_files", default=None)


@contextmanager
def detect_file_changes() -> Iterator[None]:
    """Check, at the end of the block, every file that was passed to `watch_file` within it.

    Raises:
        DataError: A file was modified, replaced or removed. This replaces any other error of the block, since a
            partly written file can cause any of them.
    """
    files: dict[Path, _WatchedFile] = {}
    token = _WATCHED_FILES.set(files)
    try:
        yield
    except Exception, pl.exceptions.PanicException:
        _check_files(files)
        raise
    else:
        _check_files(files)
    finally:
        _WATCHED_FILES.reset(token)


def watch_file(path: Path, source_name: str | None = None) -> None:
    """Record the version of a file before it is first opened. Outside `detect_file_changes`, do nothing.

    Args:
        path: The file.
        source_name: Name or pattern by which the study refers to it. The file's own name may be a patient id.
    """
    files = _WATCHED_FILES.get()
    if files is not None and path not in files and (version := _read_version(path)):
        files[path] = _WatchedFile(version, source_name)


def _read_version(path: Path) -> _FileVersion | None:
    try:
        status = path.stat()
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return _FileVersion(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


def _check_files(files: dict[Path, _WatchedFile]) -> None:
    for path, (version, source_name) in files.items():
        if (current_version := _read_version(path)) != version:
            name = PatientValue(path.name, placeholder=source_name or "A source file")
            change = "changed" if current_version else "was removed"
            raise DataError(
                t"{name} {change} while the data was being read, so rows may be missing. Run again when the export "
                t"is complete, or read a copy of it.",
                code=Code.FILE_CHANGED,
                location=Location(source=source_name),
            ) from None
