"""Match keys for record linkage: hashes of the parts of a patient's record that a later export repeats.

No `KeyKind` depends on an id or on the outcome. Fingerprint files store the hashes, so changing one needs a new
file format.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
import polars as pl

from chartcast.core.cohort import Cohort
from chartcast.core.time import DAY, MINUTE, NEVER
from chartcast.tasks.joins import join_patient_column
from chartcast.workflow.dataset import Dataset

_WINDOW_LENGTH = 8
_STRATUM_BITS = 8
_MAX_STRATUM = 6
_DUPLICATE_BITS = 64
"""Two persons whose whole baselines are equal, with more information than this, are duplicates rather than chance."""
_WINDOW_INFORMATION_FRACTION = 0.5
"""Allows for the correlation of a patient's consecutive values."""


OUTCOME_KIND = 100
"""The `kind` of the keys from `build_outcome_keys`, which only show whether equal ids denote the same patients."""


class KeyKind(IntEnum):
    """The part of a record that a key covers."""

    BASELINE = 0  # the first prediction time, and everything that was known at it
    TIMED_WINDOW = 1  # consecutive events with their times, which a longer or a shorter history repeats
    VALUE_WINDOW = 2  # the same events without their times, which de-identification may shift
    STATIC = 3  # the birth and the static facts
    BIRTH = 4


@dataclass(frozen=True, repr=False)
class CohortFingerprints:
    """The match keys of one cohort.

    Attributes:
        variables: Hashes of the cohort's variable names. Keys of other data are computed from these variables only.
        keys: A few rows for each patient. Columns: the hashes `id` and `person` (of the `validation.group` value, or
            else of the id), `kind`, `key`, and `probability`, the chance that another person's key is equal.
    """

    variables: np.ndarray
    keys: pl.DataFrame

    @classmethod
    def compute(cls, dataset: Dataset, cohort: Cohort) -> CohortFingerprints:
        """Return the fingerprints of `cohort`, which is the cohort of `dataset` or a part of it."""
        variables = _hash_texts(variable.name for variable in cohort.history.variables)
        keys = pl.concat(shard.build_stored_keys() for shard in iterate_key_shards(dataset, cohort, variables))
        keys = keys.unique(["id", "kind", "key"], maintain_order=True)
        keys = keys.with_columns(other_count=pl.col("person").n_unique().over("kind", "key") - 1)
        # Information is summed as if values were independent. Collisions within the cohort correct for correlation.
        bits = pl.col("bits")
        stratum = (bits // _STRATUM_BITS).clip(0, _MAX_STRATUM)
        is_duplicate = (pl.col("kind") == KeyKind.BASELINE.value) & (bits > _DUPLICATE_BITS)
        collision_rate = ((pl.col("other_count") > 0) & ~is_duplicate).mean().over("kind", stratum)
        collision_count = pl.max_horizontal("other_count", collision_rate)
        probability = pl.max_horizontal(0.5 ** bits.clip(0, 100), collision_count / pl.len().over("kind"))
        keys = keys.select("id", "person", "kind", "key", probability=probability.cast(pl.Float32))
        outcome_keys = build_outcome_keys(cohort).with_columns(
            person="id",
            kind=pl.lit(OUTCOME_KIND, pl.UInt8),
            probability=(pl.len().over("key") / pl.len()).cast(pl.Float32),
        )
        return cls(variables, pl.concat([keys, outcome_keys.select(keys.columns)]))


def build_outcome_keys(cohort: Cohort) -> pl.DataFrame:
    """Return each patient's `group`, the hash `id`, and a `key` of their first prediction time and its outcomes."""
    _, first_rows = np.unique(cohort["patient"], return_index=True)
    resolution = DAY if cohort.time_axis == "dates" else MINUTE
    predict_at = cohort["predict_at"][first_rows]
    key = (predict_at // resolution).astype(np.uint64)
    for status, time in zip(*(array[first_rows].T for array in cohort.outcomes), strict=True):
        key = combine_hashes(combine_hashes(key, status), (predict_at + time) // resolution)
    ids = _hash_texts(cohort.rows["id"].gather(first_rows))
    return pl.DataFrame({"group": cohort["group"][first_rows], "id": ids, "key": key})


def iterate_key_shards(dataset: Dataset, cohort: Cohort, variables: np.ndarray) -> Iterator[KeyShard]:
    """Yield the shards of `cohort` in `dataset`, with only the events of the variables hashed in `variables`."""
    group, persons = dataset.study.validation.group, cohort.rows["id"]
    if group and dataset.records.has_column(role := group.with_role("text")):
        persons = join_patient_column(cohort.rows, dataset.records, role).fill_null(persons)
    variable_hashes = _hash_texts(variable.name for variable in cohort.history.variables)
    is_selected = np.isin(variable_hashes, variables)
    for rows in cohort.split_shards():
        yield KeyShard(cohort.load_shard(rows), persons.gather(rows), variable_hashes, is_selected)


class KeyShard:
    """The hashed events of one shard.

    Args:
        shard: Rows of a cohort, with their events in memory.
        persons: The person identifier of each row.
        variable_hashes: The hash of each variable of the history.
        is_selected: Whether each variable of the history is used.

    Attributes:
        patients: One row per patient, with the person index `group` and the hashes `id` and `person`.
    """

    def __init__(self, shard: Cohort, persons: pl.Series, variable_hashes: np.ndarray, is_selected: np.ndarray):
        patients, first_rows = np.unique(shard["patient"].astype(np.int64), return_index=True)
        ids, persons = shard.rows["id"].gather(first_rows), persons.gather(first_rows)
        id_hashes = _hash_texts(ids)
        person_hashes = id_hashes if persons.equals(ids) else _hash_texts(persons)
        self.patients = pl.DataFrame({"group": shard["group"][first_rows], "id": id_hashes, "person": person_hashes})

        # Dates are compared by day, so that an export with times of day matches one without.
        resolution = DAY if shard.time_axis == "dates" else MINUTE
        events, predict_at = shard.history.events.select_patients(patients), shard["predict_at"][first_rows]
        is_used = is_selected[events.variable]
        segment = np.repeat(np.arange(2 * len(patients)), np.diff(events.bounds))[is_used]
        self._bounds = np.append(0, np.cumsum(np.bincount(segment, minlength=2 * len(patients))))
        self._patient, self._is_timed = segment // 2, segment % 2 == 1
        self._is_baseline = events.known_at[is_used] <= predict_at[self._patient]
        self._predict_at, self._time = predict_at // resolution, events.time[is_used] // resolution
        birth = shard.history.birth[patients, 0]
        self._has_birth, self._birth = ~np.isnan(birth), np.nan_to_num(birth, nan=NEVER).astype(np.int64) // resolution
        self._variable, self._is_code = events.variable[is_used], np.isnan(events.number[is_used])
        # Single precision is what every file format preserves. Adding zero turns -0.0 into 0.0.
        with np.errstate(over="ignore"):
            number = np.nan_to_num(events.number[is_used]).astype(np.float32) + np.float32(0)
        self._number = number.view(np.uint32)
        self._value_hash = combine_hashes(variable_hashes[self._variable], self._number)

    def build_search_keys(self) -> Iterator[tuple[KeyKind, pl.DataFrame]]:
        """Yield each kind with all of its keys, including every window, as the columns of `patients` and `key`."""
        for kind, (patient, key) in self._compute_keys(np.flatnonzero(self._is_timed)).items():
            yield kind, self.patients[patient].with_columns(key=key)

    def build_stored_keys(self) -> pl.DataFrame:
        """Return the keys with only each patient's first and last window, and their information content in `bits`."""
        starts, stops = self._bounds[1::2], self._bounds[2::2]
        window_ends = np.append(np.minimum(starts + _WINDOW_LENGTH, stops), stops)[np.tile(stops > starts, 2)] - 1
        bits = self._compute_bits(window_ends)
        return pl.concat(
            self.patients[patient].with_columns(kind=pl.lit(kind.value, pl.UInt8), key=key, bits=bits[kind])
            for kind, (patient, key) in self._compute_keys(window_ends).items()
        )

    def _compute_keys(self, window_ends: np.ndarray) -> dict[KeyKind, tuple[np.ndarray, np.ndarray]]:
        """Return the patient indices and the keys of each kind, with the windows that end at these events."""
        event_hash, patients = combine_hashes(self._value_hash, self._time), np.arange(self.patients.height)
        static = combine_hashes(self._sum_by_patient(self._value_hash * ~self._is_timed), self._birth)
        baseline = combine_hashes(self._sum_by_patient(event_hash * self._is_baseline), self._birth)
        return {
            KeyKind.BASELINE: (patients, combine_hashes(baseline, self._predict_at)),
            KeyKind.TIMED_WINDOW: (self._patient[window_ends], self._sum_windows(event_hash, window_ends)),
            KeyKind.VALUE_WINDOW: (self._patient[window_ends], self._sum_windows(self._value_hash, window_ends)),
            KeyKind.STATIC: (patients, static),
            KeyKind.BIRTH: (patients[self._has_birth], self._birth[self._has_birth].astype(np.uint64)),
        }

    def _compute_bits(self, window_ends: np.ndarray) -> dict[KeyKind, np.ndarray]:
        """Return the information content of each key. Only one time counts, since a patient's times are correlated."""
        birth_bits = _compute_information(self._birth)
        window_bits = _WINDOW_INFORMATION_FRACTION * self._sum_windows(self._value_bits, window_ends)
        age = np.where(self._has_birth, self._predict_at - self._birth, NEVER)
        index_bits = _compute_information(self._predict_at) + _compute_information(age)
        time_bits = -np.log2(_count_equal(self._time)[window_ends] / max(self._is_timed.sum(), 1))
        return {
            KeyKind.BASELINE: self._sum_by_patient(self._value_bits * self._is_baseline) + index_bits,
            KeyKind.TIMED_WINDOW: window_bits + time_bits,
            KeyKind.VALUE_WINDOW: window_bits,
            KeyKind.STATIC: self._sum_by_patient(self._value_bits * ~self._is_timed) + birth_bits,
            KeyKind.BIRTH: birth_bits[self._has_birth],
        }

    @cached_property
    def _value_bits(self) -> np.ndarray:
        """The information in each event's value. A repeated value has none, nor has a further code of the same time."""
        draw_count = np.maximum(np.bincount(self._variable)[self._variable], self.patients.height)
        bits = -np.log2(_count_equal(self._value_hash) / draw_count)
        # An export may list one result under two names.
        value = np.where(self._is_timed & ~self._is_code, self._number, self._value_hash)
        patient_value = combine_hashes(value, self._patient)
        for lag in range(1, _WINDOW_LENGTH):
            bits[lag:][patient_value[lag:] == patient_value[:-lag]] = 0
        # The words of one text, and the codes of one visit, come in fixed combinations.
        codes = np.flatnonzero(self._is_code & self._is_timed)
        is_first = pl.Series(
            combine_hashes(self._patient[codes].astype(np.uint64), self._time[codes])
        ).is_first_distinct()
        bits[codes] *= is_first.to_numpy()
        return bits

    def _sum_by_patient(self, values: np.ndarray) -> np.ndarray:
        return _sum_ranges(values, self._bounds[:-1:2], self._bounds[2::2])

    def _sum_windows(self, values: np.ndarray, window_ends: np.ndarray) -> np.ndarray:
        starts = np.maximum(window_ends + 1 - _WINDOW_LENGTH, self._bounds[2 * self._patient[window_ends] + 1])
        return _sum_ranges(values, starts, window_ends + 1)


def combine_hashes(hashes: np.ndarray, integers: np.ndarray) -> np.ndarray:
    """Return the 64-bit hash of each pair of `hashes` and `integers`. Unlike Polars' hash, it is stable."""
    return _mix_bits(hashes + _mix_bits(integers.astype(np.uint64)))


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """Apply the output function of SplitMix64 (Steele et al., 2014)."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def _hash_texts(texts: Iterable[str]) -> np.ndarray:
    digests = b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return np.frombuffer(digests, "<u8").astype(np.uint64)


def _sum_ranges(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Sum each range of `values`. Sums of hashes wrap around, and do not depend on the order within a range."""
    totals = np.cumulative_sum(values, include_initial=True)
    return totals[stops] - totals[starts]


def _count_equal(values: np.ndarray) -> np.ndarray:
    """Return how often each element occurs in `values`."""
    return pl.DataFrame({"value": values}).select(pl.len().over("value")).to_series().to_numpy()


def _compute_information(values: np.ndarray) -> np.ndarray:
    return -np.log2(_count_equal(values) / len(values))
