"""Storage of data frames between the stages of reading: in memory up to a limit, and spilled to disk beyond it."""

import ctypes
import sys
import weakref
from functools import cached_property
from typing import override

import polars as pl

from chartcast.core.storage.temp_directory import TempDirectory

MAX_IN_MEMORY_CELLS = 25_000_000
"""An export with more cells than this is spilled to disk. A row of a long table has five cells."""
MAX_PART_CELLS = 8_000_000
"""Approximate number of cells processed at once after spilling."""
_MIN_CELLS_TO_TRIM_HEAP = 200_000


class SpillStore:
    """Stores the data frames of one export, and decides from its size whether they go to disk.

    Attributes:
        cell_count: Number of cells reserved so far.
        temp_directory: Directory of the spilled frames, or None while the export fits in memory.
    """

    def __init__(self) -> None:
        self.cell_count = 0
        self.temp_directory: TempDirectory | None = None

    def reserve_cells(self, cell_count: int) -> None:
        """Add `cell_count` to the size of the export. Frames stored once it exceeds MAX_IN_MEMORY_CELLS are spilled."""
        if self.cell_count < _MIN_CELLS_TO_TRIM_HEAP <= self.cell_count + cell_count:
            trim_heap()  # releases memory freed by earlier work, such as the training before this prediction
        self.cell_count += cell_count
        if self.cell_count > MAX_IN_MEMORY_CELLS and not self.temp_directory:
            self.temp_directory = TempDirectory()

    @property
    def part_cells(self) -> int:
        """Cells per part: fewer in memory, so each part reuses the last one's buffers, than on disk, a file each."""
        return MAX_PART_CELLS if self.temp_directory else MAX_PART_CELLS // 8

    @property
    def shard_count(self) -> int:
        """Number of shards to partition the export into: 1 while it fits in memory."""
        return -(-self.cell_count // MAX_PART_CELLS) if self.temp_directory else 1

    def store_frame(self, frame: pl.DataFrame) -> StoredFrame:
        """Store `frame` and return a handle to it. A spilled frame's file is deleted with the handle."""
        return _SpilledFrame(self, frame, self.temp_directory) if self.temp_directory else StoredFrame(self, frame)


class StoredFrame:
    """A handle to a data frame in a SpillStore.

    Args:
        store: The store that the frame belongs to.
        frame: The data.

    Attributes:
        height: Number of rows.
        columns_with_nulls: Names of the columns that contain nulls.
    """

    def __init__(self, store: SpillStore, frame: pl.DataFrame) -> None:
        self.store, self.height, self._frame = store, frame.height, frame
        self.columns_with_nulls = {column.name for column in frame if column.has_nulls()}

    @cached_property
    def schema(self) -> pl.Schema:
        """Column names and types, available without reading from disk."""
        return self._frame.schema

    def select(self, *columns: pl.Expr, **named_columns: pl.Expr) -> pl.DataFrame:
        """Return `columns` and `named_columns` evaluated on the frame, reading only the columns that they use."""
        return self._frame.select(*columns, **named_columns)

    def load_frame(self) -> pl.DataFrame:
        """Return the whole frame in memory."""
        return self._frame


class _SpilledFrame(StoredFrame):
    """A frame in an Arrow IPC file."""

    def __init__(self, store: SpillStore, frame: pl.DataFrame, temp_directory: TempDirectory) -> None:
        super().__init__(store, frame)
        # Categorical columns are written as their physical codes. The empty frame keeps their categories alive.
        self._frame, self._temp_directory = frame.clear(), temp_directory
        columns = [column.to_physical() if isinstance(column.dtype, pl.Categorical) else column for column in frame]
        with temp_directory.create_file(".arrow") as self._path:
            pl.DataFrame(columns).write_ipc(self._path)
        weakref.finalize(self, self._path.unlink, missing_ok=True)

    @override
    def select(self, *columns: pl.Expr, **named_columns: pl.Expr) -> pl.DataFrame:
        dtypes = enumerate(self._frame.dtypes)
        categoricals = [pl.nth(index).cat.to(dtype) for index, dtype in dtypes if isinstance(dtype, pl.Categorical)]
        with self._temp_directory.translate_read_errors():
            frame = pl.scan_ipc(self._path, glob=False).with_columns(categoricals)
            return frame.select(*columns, **named_columns).collect(engine="in-memory")

    @override
    def load_frame(self) -> pl.DataFrame:
        return self.select(pl.all())


def trim_heap() -> None:
    """Return freed heap memory to the operating system.

    glibc retains memory that NumPy has freed, and Polars cannot reuse it because it has its own allocator.
    """
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
