"""The cohort: one row per patient and prediction time, with its outcomes and event history."""

import zlib
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from chartcast.core.history import History
from chartcast.core.time import TimeAxis

MAX_SHARD_ROWS = 20_000
"""Approximate maximum number of cohort rows in a shard."""
MAX_SHARD_EVENTS = 4_000_000
"""Approximate maximum number of events in a shard."""
LABEL_PREFIX = "earlier: "
"""Prefix of the variables that hold the labels of earlier visits. Model files store it."""
_MAX_IN_MEMORY_SHARDS = 2


class Status(IntEnum):
    """How the follow-up of one outcome ended."""

    UNKNOWN = -1
    CENSORED = 0  # event-free at last follow-up
    EVENT = 1
    COMPETING_EVENT = 2  # a competing event occurred first


class Outcomes(NamedTuple):
    """Time-to-event outcomes of the cohort's rows.

    Attributes:
        status: Status values, shape (row_count, outcome_count).
        time: Microseconds from the prediction time to the event or to censoring, shape (row_count, outcome_count).
    """

    status: np.ndarray
    time: np.ndarray

    @classmethod
    def create_unknown(cls, row_count: int, outcome_count: int) -> Outcomes:
        """Return outcomes of shape (`row_count`, `outcome_count`) whose status is UNKNOWN."""
        shape = row_count, outcome_count
        return cls(np.full(shape, Status.UNKNOWN, np.int8), np.zeros(shape, np.int64))


class Visits(NamedTuple):
    """All visits, sorted by patient and time, for a task that predicts at each visit.

    Attributes:
        prediction_time: Prediction time of each visit, shape (visit_count,).
        end: End time of each visit, shape (visit_count,).
        gap: Time since the previous visit ended, or 0 for a patient's first, shape (visit_count,).
        number: Index of the visit within its patient, from 0, shape (visit_count,).
        labels: Status of each label, shape (visit_count, label_count).
        at_discharge: Whether predictions are made at discharge rather than at admission.
    """

    prediction_time: np.ndarray
    end: np.ndarray
    gap: np.ndarray
    number: np.ndarray
    labels: np.ndarray
    at_discharge: bool


class AttritionStep(NamedTuple):
    """One row of the attrition table (participant flow).

    Attributes:
        reason: Description of the exclusion.
        rows: Number of rows excluded at this step.
        rows_left: Number of rows that remain after it.
        patients_left: Number of patients that remain after it.
        code: Value of the ExclusionReason, or None for the first step.
    """

    reason: str
    rows: int
    rows_left: int
    patients_left: int
    code: str | None

    def format_line(self) -> str:
        """Return the step as a line of a plain-text attrition table."""
        description = f"{self.rows:,} excluded: {self.reason}" if self.code else self.reason
        return f"{self.rows_left:>9,} rows of {self.patients_left:>9,} patients  {description}"


@dataclass(frozen=True, repr=False)
class Cohort:
    """The rows to train on or to score. `cohort[name]` returns a column of `rows` as an array.

    Attributes:
        rows: One row per patient and prediction time, sorted by both. Columns: `patient` (index into `history`), `id`,
            `predict_at`, `elapsed` (time since the index date), `position` (index into `visits`) and `group` (person
            index). A training cohort may also have `weight` and `entry`.
        history: Events of the patients.
        time_axis: Meaning of the times.
        lookback: Length of the lookback window in microseconds, or None for the whole history.
        outcomes: Outcomes of each row.
        visits: All visits, for a task that predicts at each visit.
        diagnoses_table: Name of the table of earlier diagnoses, if diagnoses are also the prediction target.
    """

    rows: pl.DataFrame
    history: History
    time_axis: TimeAxis
    lookback: int | None
    outcomes: Outcomes
    visits: Visits | None = None
    diagnoses_table: str | None = None

    def __len__(self) -> int:
        return self.rows.height

    def __getitem__(self, column: str) -> np.ndarray:
        return self.rows[column].to_numpy(writable=True)

    @property
    def weight(self) -> np.ndarray:
        """The positive sampling weight of each row, shape (row_count,). The mean over the whole cohort is 1."""
        return self["weight"] if "weight" in self.rows else np.ones(len(self))

    @property
    def entry(self) -> np.ndarray:
        """Microseconds from the prediction time to the start of observation, 0 without delayed entry."""
        return self["entry"] if "entry" in self.rows else np.zeros(len(self), np.int64)

    def take(self, rows: np.ndarray) -> Self:
        """Return the cohort restricted to the ascending indices `rows`. The history is shared, not copied."""
        return replace(self, rows=self.rows[rows], outcomes=Outcomes(*(array[rows] for array in self.outcomes)))

    def load_shard(self, rows: np.ndarray) -> Self:
        """Load a subset of rows with their events in memory, as the feature kernels require.

        Args:
            rows: Ascending row indices, usually one element of `split_shards()`.

        Returns:
            A cohort whose `patient` column may be renumbered, and is therefore valid only for its own history.
        """
        shard = self if len(rows) == len(self) else self.take(rows)
        patients, patient_index = np.unique(shard["patient"].astype(np.int64), return_inverse=True)
        if self.history.is_dominated_by(patients):
            return shard
        renumbered_rows = shard.rows.with_columns(patient=pl.Series(patient_index, dtype=pl.UInt32))
        return replace(shard, rows=renumbered_rows, history=self.history.select_patients(patients))

    def load_sample(self) -> Self:
        """Return an in-memory sample for fitting scalers: all rows of a small cohort, or else its first shard."""
        shards = self.split_shards()
        return self.load_shard(shards[0] if len(shards) > _MAX_IN_MEMORY_SHARDS else np.arange(len(self)))

    @property
    def is_small(self) -> bool:
        """Whether several models can be fitted to this cohort in memory at once."""
        return len(self.split_shards()) <= _MAX_IN_MEMORY_SHARDS

    def find_last_rows(self) -> np.ndarray:
        """Return the index of each person's last row, shape (person_count,)."""
        return self.rows["group"].is_last_distinct().arg_true().to_numpy().astype(np.int64)

    def split_shards(self) -> list[np.ndarray]:
        """Return the ascending row indices of each shard. A person's shard is a stable hash of their first id."""
        event_count = self.history.count_events(self.rows["patient"].unique().to_numpy().astype(np.int64))
        shard_count = max(-(-len(self) // MAX_SHARD_ROWS), -(-event_count // MAX_SHARD_EVENTS))
        if shard_count <= 1:
            return [np.arange(len(self))]
        _, first_rows, person_index = np.unique(self["group"], return_index=True, return_inverse=True)
        ids = self.rows["id"].gather(first_rows).cast(pl.Binary).to_list()
        shard_index = (np.fromiter(map(zlib.crc32, ids), np.int64, len(ids)) % shard_count)[person_index]
        order = np.argsort(shard_index, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(shard_index[order])) + 1)
