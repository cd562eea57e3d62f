"""The parsed rows of a table, with counts of the rows that were used and rejected."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from chartcast.core.errors import DataError
from chartcast.core.reason_codes import ParseNote, RejectReason
from chartcast.core.records import RowCounts
from chartcast.core.study import RoleColumn, TableConfig
from chartcast.readers.normalize.task_usage import TaskUsage
from chartcast.readers.raw.batch_loader import ROW_BATCH_SIZE, ROW_NUMBER, UNUSED_HASH
from chartcast.readers.raw.row_origin import RowOrigin

NOTE_PREFIX = "note:"
"""Precedes a `ParseNote` in the name of the Boolean column that marks the rows it applies to."""
DAY_START_PREFIX = "day_start:"
EARLIEST_PREFIX, LATEST_PREFIX = "earliest:", "latest:"
HAS_INVALID_TIMES, HAS_UNREADABLE_TIME = "has_invalid_times", "has_unreadable_time"


@dataclass
class RowCounter:
    """Row accounting for one table, over all shards. The totals do not depend on how the table is sharded.

    Attributes:
        origin: Where the rows were read from.
        rejected: Number of dropped rows, by reason.
        used: Number of rows that were kept.
        parse_notes: Number of used rows, by note.
        conflicts: The row number and the error of each contradiction found so far.
    """

    origin: RowOrigin
    rejected: Counter[RejectReason]
    used: int = 0
    parse_notes: Counter[ParseNote] = field(default_factory=Counter)
    conflicts: list[tuple[int, DataError]] = field(default_factory=list)

    def raise_first_conflict(self) -> None:
        """Raise the error of the conflict with the lowest row number, if there is one."""
        if self.conflicts:
            self.conflicts.sort(key=lambda conflict: conflict[0])
            raise self.conflicts.pop(0)[1]  # if it stayed in the list, a reference cycle would keep spill files alive

    def to_row_counts(self) -> RowCounts:
        """Return the totals, sorted by reason and without zero counts."""
        rejected, parse_notes = dict(sorted((+self.rejected).items())), dict(sorted((+self.parse_notes).items()))
        origin = self.origin
        return RowCounts(origin.table_name, origin.source_name, origin.row_count, self.used, rejected, parse_notes)


@dataclass(repr=False)
class ParsedRows:
    """The rows that the patients of one shard have in one table, in source order.

    Attributes:
        name: Name of the table in the study.
        config: The table's keys in the study.
        role_columns: The role columns that are present.
        usage: What the task reads from the table.
        counter: Shared by all shards of the table.
        frame: `patient`, `row`, and those of these columns that the table has:

            - `time`, `known_at`, `end`, `order`, `visit` and `version`; `birth`, or `age` and `age_at`;
            - `code:COLUMN`, `number:COLUMN`, `text:COLUMN`, `unit:COLUMN` and `role:KEY`;
            - `note:CODE`, which marks the rows that a parse note applies to;
            - `day_start:KEY`, for a date-only value in a column that had timestamps in training;
            - `earliest:KEY` and `latest:KEY`, for the time of a possible outcome that spans over a day;
            - HAS_INVALID_TIMES, which marks rows that are kept only because they can be outcomes, and
              HAS_UNREADABLE_TIME.
        undated: Rejected rows that can be outcomes and have no time, with the columns of `frame`.
    """

    name: str
    config: TableConfig
    role_columns: list[RoleColumn]
    usage: TaskUsage
    counter: RowCounter
    frame: pl.DataFrame
    undated: list[pl.DataFrame] = field(default_factory=list)

    def drop_rows(self, is_rejected: pl.Series, reason: RejectReason) -> None:
        """Drop the rows where `is_rejected` is true, and count them under `reason`."""
        if row_count := is_rejected.sum():
            self.counter.rejected[reason] += int(row_count)
            self.frame = self.frame.filter(~is_rejected.fill_null(False))

    def drop_undated_rows(self, is_undated: pl.Series, reason: RejectReason) -> None:
        """Drop rows as `drop_rows` does, and add those that can be outcomes to `undated`."""
        if not is_undated.any():
            return
        if self.usage.has_outcomes:
            self.undated.append(self.frame.filter(self.usage.mark_outcome_rows(self.frame, is_undated)))
        if HAS_UNREADABLE_TIME in self.frame:
            is_unreadable = (is_undated & self.frame[HAS_UNREADABLE_TIME]).fill_null(False)
            self.drop_rows(is_unreadable, RejectReason.UNREADABLE_TIME)
            is_undated = is_undated.filter(~is_unreadable)
        self.drop_rows(is_undated, reason)

    def add_note(self, note: ParseNote, is_noted: pl.Series) -> None:
        """Mark the rows where `is_noted` is true with `note`."""
        name = NOTE_PREFIX + note
        is_noted = is_noted | self.frame[name] if name in self.frame else is_noted
        self.frame = self.frame.with_columns(is_noted.alias(name))

    def drop_duplicates(self) -> None:
        """Drop duplicate rows, and then UNUSED_HASH, which serves only to tell them from repeated results."""
        content_columns = [
            column for column in self.frame if column.name != ROW_NUMBER and not column.name.startswith(NOTE_PREFIX)
        ]
        if len(self.frame) > 1:
            self.drop_rows(_mark_duplicates(content_columns), RejectReason.DUPLICATE_ROW)
        if UNUSED_HASH in self.frame:
            self.frame.drop_in_place(UNUSED_HASH)

    def count_as_used(self) -> None:
        """Add the remaining rows, and their parse notes, to the counter."""
        self.counter.used += self.frame.height
        for name in self.frame.columns:
            if name.startswith(NOTE_PREFIX):
                self.counter.parse_notes[ParseNote(name.removeprefix(NOTE_PREFIX))] += int(self.frame[name].sum())


def _mark_duplicates(columns: list[pl.Series]) -> pl.Series:
    """Sorting finds the few repeated row hashes in much less time and memory than a hash table of all of them."""
    frame = pl.DataFrame([column if column.dtype.is_numeric() else column.to_physical() for column in columns])
    sorted_hashes = np.empty(len(frame), np.uint64)
    for start in range(0, len(frame), ROW_BATCH_SIZE):
        sorted_hashes[start : start + ROW_BATCH_SIZE] = frame.slice(start, ROW_BATCH_SIZE).hash_rows().to_numpy()
    sorted_hashes.sort()
    repeated_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
    is_duplicate = np.zeros(len(frame), dtype=bool)
    if len(repeated_hashes):
        hashes = frame.hash_rows()
        candidate_indices = hashes.is_in(pl.Series(repeated_hashes).implode()).arg_true()
        is_duplicate[candidate_indices.to_numpy()] = ~hashes.gather(candidate_indices).is_first_distinct().to_numpy()
    return pl.Series(is_duplicate)
