"""Patient events as arrays in a total order: the input of the feature kernels."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from chartcast.core.storage.temp_directory import TempDirectory
from chartcast.core.time import YEAR

_EVENT_DTYPE = np.dtype([("time", np.int64), ("known_at", np.int64), ("variable", np.int32), ("number", np.float64)])


class VariableKind(IntEnum):
    """The type of a variable, which determines the features derived from it."""

    MEASUREMENT = 0  # timed and numeric, such as a lab result
    AMOUNT = 1  # timed, numeric and additive, such as a dose
    FACT = 2  # static and numeric
    CODE = 3  # timed and categorical, such as a diagnosis or a text result
    CATEGORY = 4  # static and categorical
    WORD = 5  # a unigram or bigram of timed free text

    @property
    def is_static(self) -> bool:
        """Whether the variable's events have no time."""
        return self in (VariableKind.FACT, VariableKind.CATEGORY)


class Variable(NamedTuple):
    """One input variable. Each level of a categorical input is a separate variable.

    Attributes:
        code: Name in the format of `core.codes`, such as `labs/creatinine`.
        text: Categorical level or term, or "" if there is none.
        kind: Type of the variable.
    """

    code: str
    text: str
    kind: VariableKind

    @property
    def name(self) -> str:
        """The code and its level, such as `patients.sex=f`."""
        return f"{self.code}={self.text}" if self.text else self.code


class EventArrays(NamedTuple):
    """Events in memory, as columns with two segments per patient.

    Patient p's static events are rows `bounds[2p]:bounds[2p+1]`, and the timed events are `bounds[2p+1]:bounds[2p+2]`.
    Each segment is sorted by known_at, variable, time and number, so the events known at any time are a prefix of it.

    Attributes:
        bounds: Segment offsets, shape (2 * patient_count + 1,).
        time: When each event occurred, shape (event_count,).
        known_at: When each event became available, shape (event_count,).
        variable: Index into `History.variables`, shape (event_count,).
        number: Numeric value, shape (event_count,).
    """

    bounds: np.ndarray
    time: np.ndarray
    known_at: np.ndarray
    variable: np.ndarray
    number: np.ndarray

    def select_patients(self, patients: np.ndarray) -> EventArrays:
        """Return a copy of the events of the ascending indices `patients`, who are renumbered from 0."""
        bounds = _select_bounds(self.bounds, patients)
        rows = np.arange(bounds[-1]) + np.repeat(self.bounds[2 * patients] - bounds[:-1:2], np.diff(bounds[::2]))
        return EventArrays(bounds, *(column[rows] for column in self[1:]))


@dataclass(frozen=True)
class EventFile:
    """Events on disk, in the order of EventArrays. The layout is row-major, so one read gets all of a patient's events.

    Attributes:
        bounds: Segment offsets, as in EventArrays.
        variable_indices: Index into `History.variables` for each variable id in the file, shape (variable_count,).
        path: Path of the file.
        temp_directory: Directory that contains the file, held so that it is not removed.
    """

    bounds: np.ndarray
    variable_indices: np.ndarray
    path: Path
    temp_directory: TempDirectory

    @classmethod
    def write(cls, shards: Iterable[tuple[list[Variable], EventArrays]]) -> tuple[list[Variable], EventFile]:
        """Concatenate shards of events in a temporary file.

        Args:
            shards: For each consecutive range of patients, its own list of variables and the events that index it.

        Returns:
            The sorted variables of all shards, and the file.
        """
        temp_directory = TempDirectory()
        variable_ids: dict[Variable, int] = {}
        segment_lengths = [np.zeros(1, np.int64)]
        with temp_directory.create_file() as path, path.open("wb") as file:
            for variables, events in shards:
                shard_ids = [variable_ids.setdefault(variable, len(variable_ids)) for variable in variables]
                events = events._replace(variable=np.array(shard_ids, np.int32)[events.variable])
                file.write(np.rec.fromarrays(events[1:], _EVENT_DTYPE).data)
                segment_lengths.append(np.diff(events.bounds))
        variables, variable_indices = sort_variables(list(variable_ids))
        return variables, cls(np.cumsum(np.concatenate(segment_lengths)), variable_indices, path, temp_directory)

    def select_patients(self, patients: np.ndarray) -> EventArrays:
        """Read and return the events of the ascending indices `patients`, who are renumbered from 0."""
        bounds = _select_bounds(self.bounds, patients)
        events = np.empty(bounds[-1], _EVENT_DTYPE)
        # Not memory-mapped: pages next to those accessed would count toward the resident memory of the process.
        unfilled = events.view(np.uint8).data
        with self.temp_directory.translate_read_errors(), self.path.open("rb") as file:
            for start, stop in _find_contiguous_ranges(self.bounds, patients):
                file.seek(start * _EVENT_DTYPE.itemsize)
                byte_count = file.readinto(unfilled[: (stop - start) * _EVENT_DTYPE.itemsize])
                unfilled = unfilled[byte_count:]
            if len(unfilled):
                raise EOFError("the file is truncated")
        time, known_at, number = (np.ascontiguousarray(events[name]) for name in ("time", "known_at", "number"))
        return EventArrays(bounds, time, known_at, self.variable_indices[events["variable"]], number)


@dataclass(frozen=True, repr=False)
class History:
    """The events and birth times of a set of patients.

    Attributes:
        variables: All variables, sorted so that the order of one patient's events does not depend on other patients.
        store: The events, in memory or on disk.
        birth: Time of birth and the time at which it became known, or NaN, shape (patient_count, 2).
    """

    variables: list[Variable]
    store: EventArrays | EventFile
    birth: np.ndarray

    @property
    def events(self) -> EventArrays:
        """All events in memory. Use this on a shard: a whole cohort's events may be on disk, and would all be read."""
        if isinstance(self.store, EventArrays):
            return self.store
        return self.store.select_patients(np.arange(len(self.birth)))

    def count_events(self, patients: np.ndarray) -> int:
        """Return the total number of events of the patients with indices `patients`."""
        bounds = self.store.bounds
        return int((bounds[2 * patients + 2] - bounds[2 * patients]).sum())

    def is_dominated_by(self, patients: np.ndarray) -> bool:
        """Return whether the events are in memory and `patients` have at least a quarter, so a copy saves little."""
        return isinstance(self.store, EventArrays) and 4 * self.count_events(patients) >= len(self.store.time)

    def select_patients(self, patients: np.ndarray) -> History:
        """Return the in-memory history of the ascending indices `patients`, who are renumbered from 0."""
        return History(self.variables, self.store.select_patients(patients), self.birth[patients])


def get_birth_times(patients: pl.DataFrame) -> np.ndarray:
    """Return the `birth` and `birth_known_at` columns of `patients`, with NaN for null, shape (patient_count, 2)."""
    return np.column_stack([patients[name].cast(pl.Float64).to_numpy() for name in ("birth", "birth_known_at")])


def compute_age(birth: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Compute the age of each row's patient.

    Args:
        birth: Time of birth and the time at which it became known, shape (row_count, 2).
        time: Time at which to compute the age, shape (row_count,).

    Returns:
        Age in years, shape (row_count,). It is NaN where the birth became known after `time`, since its presence would
        leak that a later record exists.
    """
    return np.where(birth[:, 1] <= time, (time - birth[:, 0]) / YEAR, np.nan)


def sort_variables(variables: list[Variable]) -> tuple[list[Variable], np.ndarray]:
    """Return the distinct `variables` in sorted order, and the index in that order of each element of `variables`."""
    sorted_variables = sorted(set(variables))
    indices = {variable: index for index, variable in enumerate(sorted_variables)}
    return sorted_variables, np.array([indices[variable] for variable in variables], np.int32)


def _select_bounds(bounds: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """Return the segment offsets of an array that holds only the events of `patients`."""
    segments = (2 * patients[:, None] + np.arange(2)).ravel()
    return np.append(0, np.cumsum(bounds[segments + 1] - bounds[segments]))


def _find_contiguous_ranges(bounds: np.ndarray, patients: np.ndarray) -> Iterator[tuple[int, int]]:
    """Return the start and stop offsets of the events of `patients`, merging consecutive patients."""
    is_first, is_last = np.diff(patients, prepend=-2) > 1, np.diff(patients, append=len(bounds)) > 1
    return zip(bounds[2 * patients[is_first]].tolist(), bounds[2 * patients[is_last] + 2].tolist(), strict=True)
