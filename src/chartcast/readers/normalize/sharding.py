"""Repartition rows from source order into shards of whole patients."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import polars as pl

from chartcast.core.storage.spill_store import SpillStore, StoredFrame
from chartcast.readers.normalize.parsed_rows import ParsedRows, RowCounter
from chartcast.readers.parsers.table_parser import TableParser
from chartcast.readers.raw.raw_table import RawTable

_SHARD_INDEX = "shard"


def compute_patient_ranges(
    raw_tables: Sequence[RawTable], patient_indices: Sequence[pl.Expr], patient_count: int, shard_count: int
) -> list[range]:
    """Divide the patients into shards with about equal numbers of cells.

    Args:
        raw_tables: All loaded tables.
        patient_indices: For each table, the patient index of its rows.
        patient_count: Number of patients in all tables.
        shard_count: Maximum number of shards.

    Returns:
        Consecutive ranges of patient indices.
    """
    if shard_count == 1 or not patient_count:
        return [range(patient_count)]
    cell_counts = np.zeros(patient_count, np.int64)
    for raw_table, patient_index in zip(raw_tables, patient_indices, strict=True):
        for part in raw_table.parts:
            row_counts = np.bincount(part.select(patient_index).to_series().to_numpy(), minlength=patient_count)
            cell_counts += len(part.schema) * row_counts
    starts = np.searchsorted(np.cumsum(cell_counts), np.arange(shard_count) * cell_counts.sum() / shard_count)
    return [range(start, stop) for start, stop in pairwise([*np.unique(starts).tolist(), patient_count])]


class PartitionedTable:
    """The parsed rows of one table, partitioned by shard.

    Args:
        parser: Supplies the rows. Its raw table is emptied.
        patient_index: The patient index of each raw row.
        patient_ranges: The patients of each shard.
        store: Holds the partitions.

    Attributes:
        counter: Row accounting over all shards.
    """

    def __init__(self, parser: TableParser, patient_index: pl.Expr, patient_ranges: Sequence[range], store: SpillStore):
        raw_table = parser.raw_table
        self._name, self._config, self._role_columns = raw_table.name, raw_table.config, parser.columns.role_columns
        self._usage = parser.usage
        self.counter = RowCounter(raw_table.origin, raw_table.rejected)
        self._partitions: dict[range, list[StoredFrame]] = {patient_range: [] for patient_range in patient_ranges}
        for part in parser.drain_parsed_parts(patient_index):
            self._empty_frame = part.clear()
            for patient_range, rows in _partition_rows(part, patient_ranges):
                self._partitions[patient_range].append(store.store_frame(rows))

    def pop_shard(self, patient_range: range) -> ParsedRows:
        """Remove and return the rows of the shard `patient_range`, without duplicates."""
        frame = pl.concat([part.load_frame() for part in self._partitions.pop(patient_range)] or [self._empty_frame])
        rows = ParsedRows(self._name, self._config, self._role_columns, self._usage, self.counter, frame)
        rows.drop_duplicates()
        if "time" in frame and "known_at" not in frame:
            rows.frame = rows.frame.hstack([rows.frame["time"].alias("known_at")])
        return rows


def _partition_rows(rows: pl.DataFrame, patient_ranges: Sequence[range]) -> Iterator[tuple[range, pl.DataFrame]]:
    if len(patient_ranges) == 1:
        yield patient_ranges[0], rows
        return
    shard_indices = np.repeat(np.arange(len(patient_ranges), dtype=np.uint32), list(map(len, patient_ranges)))
    rows = rows.with_columns(pl.Series(_SHARD_INDEX, shard_indices).gather(rows["patient"]))
    for (shard_index,), partition in rows.partition_by(_SHARD_INDEX, as_dict=True, include_key=False).items():
        yield patient_ranges[shard_index], partition
