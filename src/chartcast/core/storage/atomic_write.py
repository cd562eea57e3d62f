"""Atomic writes of files and result directories, so that partial output is never mistaken for a complete result."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from chartcast.core.diagnostics import Parameter
from chartcast.core.errors import StorageError
from chartcast.core.reason_codes import Code

RESULT_ENTRIES = ("private", "figures", "tables", "model.chartcast", "comparison.csv", "metrics.json", "report.html")
"""Every entry that a command may write to its output directory. The last is the completion marker."""

_FORCE = Parameter("force")


def check_overwrite(path: Path, force: bool) -> None:
    """Raise StorageError if `path` exists and `force` is False."""
    if path.exists() and not force:
        message = t"{path} already exists. Choose another path, or use {_FORCE} to replace it."
        raise StorageError(message, code=Code.OUTPUT_EXISTS)


def check_result_directory(directory: Path, entry_names: tuple[str, ...], force: bool) -> None:
    """Check that a result can be written, before it is computed. An interrupted earlier write is rolled back.

    Args:
        directory: Output directory, which need not exist.
        entry_names: Entries of a result, as in `write_directory_atomically`.
        force: Whether an earlier result may be replaced.

    Raises:
        StorageError: If `directory` is not writable, holds a result and `force` is False, or holds one of
            `entry_names` that is not part of a result.
    """
    with _translate_write_errors(directory):
        ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
        if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
            raise StorageError(f"Cannot write to {directory}: {ancestor} is not a writable directory.")
        transaction = _DirectoryTransaction(directory, entry_names)
        if transaction.staging_directory.exists():
            with _lock_directory(directory):
                transaction.clean_up()
        transaction.check_conflicts(force)


@contextmanager
def write_file_atomically(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Write a file under a temporary name, and rename it when the block succeeds.

    Args:
        path: Final path. An existing file is replaced, and missing parent directories are created.
        private: Whether only the owner may read the file, from its creation onward.

    Yields:
        The temporary path to write to.

    Raises:
        StorageError: If the file cannot be written.
    """
    with _translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        temp_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
        try:
            temp_path.touch(mode=0o600 if private else 0o666, exist_ok=False)
            yield temp_path
            with temp_path.open("r+b") as file:
                os.fsync(file.fileno())
            temp_path.replace(path)
        finally:
            temp_path.unlink(missing_ok=True)


@contextmanager
def write_directory_atomically(directory: Path, entry_names: tuple[str, ...], force: bool) -> Iterator[Path]:
    """Write a result to a staging directory, and move its entries to the output directory when the block succeeds.

    All entries of an earlier result are removed, so that two results never mix. Other files are kept.

    Args:
        directory: Output directory, created if necessary.
        entry_names: Names of the files and subdirectories that a result may have. The last is the completion marker,
            so it must be a name that no data export uses.
        force: Whether an earlier result may be replaced.

    Yields:
        The staging directory to write to.

    Raises:
        StorageError: If `check_result_directory` fails or an entry cannot be written.
    """
    check_result_directory(directory, entry_names, force)
    transaction = _DirectoryTransaction(directory, entry_names)
    with _translate_write_errors(directory), _create_directory_provisionally(directory), _lock_directory(directory):
        transaction.clean_up()
        transaction.check_conflicts(force)  # another run may have committed before the lock was acquired
        try:
            yield transaction.begin()
            transaction.commit()
        finally:
            transaction.clean_up()


def write_table(table: pl.DataFrame, path: Path, *, private: bool = False) -> None:
    """Write a table atomically.

    Args:
        table: Rows to write.
        path: Output file: Parquet if its suffix is `.parquet`, and otherwise CSV with spreadsheet formulas escaped.
        private: Whether only the owner may read the file.

    Raises:
        StorageError: If the file cannot be written.
    """
    with write_file_atomically(path, private=private) as temp_path:
        if path.suffix.lower() == ".parquet":
            table.write_parquet(temp_path)
        else:
            table.with_columns(_escape_formulas(pl.col(pl.String))).write_csv(temp_path)


@dataclass(frozen=True)
class _DirectoryTransaction:
    """Replaces one result with another. The staging subdirectories record its progress, for recovery after a kill."""

    directory: Path
    entry_names: tuple[str, ...]

    @property
    def staging_directory(self) -> Path:
        return self.directory / f".{self.entry_names[-1]}.partial"

    @property
    def has_result(self) -> bool:
        return (self.directory / self.entry_names[-1]).exists()

    def check_conflicts(self, force: bool) -> None:
        """Reject existing entries, unless they belong to an earlier result and `force` is True."""
        existing_names = [name for name in reversed(self.entry_names) if (self.directory / name).exists()]
        if existing_names and not self.has_result:
            raise StorageError(
                f"{self.directory / existing_names[0]} exists and is not part of an earlier result, so it cannot be "
                "replaced. Choose another output directory.",
                code=Code.OUTPUT_EXISTS,
            )
        if existing_names and not force:
            raise StorageError(
                t"{self.directory} already holds a result. Choose another output directory, or use {_FORCE}, which "
                t"deletes: {', '.join(existing_names)}.",
                code=Code.OUTPUT_EXISTS,
            )

    def begin(self) -> Path:
        self.staging_directory.mkdir(mode=0o700)
        for name in ("old", "new"):
            (self.staging_directory / name).mkdir()
        return self.staging_directory / "new"

    def commit(self) -> None:
        staging = self.staging_directory
        _move_entries(reversed(self.entry_names), self.directory, staging / "old")
        _move_entries(self.entry_names, (staging / "new").rename(staging / "arriving"), self.directory)

    def clean_up(self) -> None:
        """Roll back an incomplete commit, and remove the staging directory."""
        staging = self.staging_directory
        if not self.has_result:
            if (arriving := staging / "arriving").exists():
                _move_entries(self.entry_names, self.directory, arriving)
                arriving.rename(staging / "new")
            _move_entries(self.entry_names, staging / "old", self.directory)
        shutil.rmtree(staging, ignore_errors=True)


def _move_entries(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        if (source / name).exists():
            (source / name).rename(target / name)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory`. A killed process loses its lock, so staging files found under the lock are stale."""
    from filelock import FileLock  # slow to import, and not needed for prediction

    lock_path = directory / ".chartcast.lock"
    with FileLock(lock_path):
        try:
            yield
        finally:
            with suppress(OSError):
                lock_path.unlink()


@contextmanager
def _create_directory_provisionally(directory: Path) -> Iterator[None]:
    """Create `directory` if it is missing, and remove it again if the block leaves it empty."""
    is_new = not directory.exists()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        if is_new:
            with suppress(OSError):
                directory.rmdir()


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pl.exceptions.ComputeError) as error:  # Polars reports a full disk as either
        raise StorageError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from None


def _escape_formulas(text: pl.Expr) -> pl.Expr:
    """Prefix a quote to cells that a spreadsheet would evaluate (CSV injection). Signed numbers are safe unchanged."""
    is_formula = text.str.contains(r"^[=+\-@\t\r]") & ~text.str.contains(r"^[+-]?\d+(\.\d+)?$")
    return pl.when(is_formula).then(text.str.replace("^", "'")).otherwise(text)
