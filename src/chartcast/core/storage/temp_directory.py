"""Private temporary directories for data that does not fit in memory."""

import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from chartcast.core.errors import StorageError

_temp_root: ContextVar[Path | None] = ContextVar("temp_root", default=None)
_owners: weakref.WeakValueDictionary[Path, TempDirectory] = weakref.WeakValueDictionary()


@contextmanager
def use_temp_root(directory: Path | str) -> Iterator[None]:
    """Create each TempDirectory in `directory` inside the block, for example one that cluster workers share.

    The setting applies to the current context and to the jobs that it starts, not to other threads.
    """
    with _temp_root.set(Path(directory).absolute()):
        yield


class TempDirectory:
    """A directory that only its user can access, removed when this object is garbage collected or the process exits.

    An object that refers to a file in the directory must therefore also hold this object. A pickled copy in another
    process holds only the path and never removes the directory. Unpickling in the creating process, as for a job's
    result, returns the original object.

    Attributes:
        path: Path of the directory.

    Raises:
        StorageError: If the directory cannot be created.
    """

    def __init__(self) -> None:
        root = _temp_root.get() or Path(tempfile.gettempdir())
        with _translate_write_errors(root):
            self.path = Path(tempfile.mkdtemp(prefix="chartcast-", dir=root))
        weakref.finalize(self, _remove_directory, self.path, os.getpid())
        _owners[self.path] = self

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle_directory, (self.path,)

    @contextmanager
    def create_file(self, suffix: str = "") -> Iterator[Path]:
        """Yield a unique path that ends in `suffix`, and convert write errors inside the block to StorageError."""
        with _translate_write_errors(self.path.parent):
            yield self.path / f"{secrets.token_hex(8)}{suffix}"

    @contextmanager
    def translate_read_errors(self) -> Iterator[None]:
        """Convert OSError and EOFError inside the block to a StorageError that names this directory."""
        try:
            yield
        except (OSError, EOFError) as error:
            raise StorageError(
                f"Cannot read a temporary file in {self.path}: {getattr(error, 'strerror', None) or error}. Temporary "
                "files must remain until the run ends, in a directory that every cluster worker can access."
            ) from None


@contextmanager
def _translate_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write temporary files in {directory}: {error.strerror or error}. Data that does not fit in memory "
            "is stored there. Free disk space, or set the environment variable TMPDIR to a directory on a larger disk."
        ) from None


def _unpickle_directory(path: Path) -> TempDirectory:
    temp_directory = _owners.get(path) or TempDirectory.__new__(TempDirectory)
    temp_directory.path = path
    return temp_directory


def _remove_directory(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked process inherits the finalizer
        shutil.rmtree(path, ignore_errors=True)
