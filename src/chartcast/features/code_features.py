"""Aggregates of codes. Each is zero where the code is absent, so the matrix is sparse."""

from enum import IntEnum

import numpy as np
from scipy import sparse

from chartcast.core.history import EventArrays
from chartcast.core.jit import compile_kernel
from chartcast.features.cutoffs import Cutoffs, allocate_event_buffer, select_visible_events


class CodeStatistic(IntEnum):
    """An aggregate of a code's occurrences. The values are stored in model files."""

    IS_PRESENT = 0
    LOG_COUNT = 1  # log(1 + count) / 2
    RECENCY = 2  # 1 at the cutoff, decaying with the time since the last occurrence
    DURATION = 3  # 0 at the cutoff, rising towards 1 with the time since the first occurrence
    IS_NEW = 4  # became known after the previous step


def build_code_matrix(
    events: EventArrays, cutoffs: Cutoffs, code_indices: np.ndarray, column_specs: np.ndarray, time_constant: int
) -> sparse.csr_array:
    """Aggregate the coded events that are visible at each cutoff.

    Args:
        events: Events of all patients in `cutoffs`.
        cutoffs: Patient and cutoff time of each row.
        code_indices: Vocabulary indices of each variable and of its ICD category, or -1, shape (variable_count, 2).
        column_specs: Vocabulary index and `CodeStatistic` of each column, sorted by index, shape (column_count, 2).
        time_constant: Time in microseconds at which recency and duration equal 0.5.

    Returns:
        A sparse matrix of shape (row_count, column_count).
    """
    code_count = max(code_indices.max(initial=0), column_specs[:, 0].max(initial=0)) + 1
    column_bounds = np.searchsorted(column_specs[:, 0], np.arange(code_count + 1))
    statistics = column_specs[:, 1].copy()
    csr_arrays = _aggregate_codes(events, cutoffs, code_indices, column_bounds, statistics, time_constant)
    return sparse.csr_array(csr_arrays, shape=(len(cutoffs.time), len(column_specs)))


@compile_kernel
def _aggregate_codes(
    events: EventArrays,
    cutoffs: Cutoffs,
    code_indices: np.ndarray,
    column_bounds: np.ndarray,
    statistics: np.ndarray,
    time_constant: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `data`, `indices` and `indptr` arrays of a CSR matrix."""
    code_count = len(column_bounds) - 1
    counts, first_time, last_time, last_known_at = np.zeros((4, code_count), np.int64)
    row_codes, event_buffer = np.empty(code_count, np.int64), allocate_event_buffer(events, cutoffs)
    values, columns = np.empty(len(statistics), np.float32), np.empty(len(statistics), np.int32)
    row_bounds, nonzero_count = np.zeros(len(cutoffs.time) + 1, np.int32), 0
    for row, cutoff_time in enumerate(cutoffs.time):
        distinct_count = 0
        for event in select_visible_events(events, cutoffs, row, event_buffer):
            for level in range(2):
                code, time = code_indices[events.variable[event], level], events.time[event]
                if code < 0:
                    continue
                if counts[code] == 0:
                    row_codes[distinct_count], first_time[code], last_time[code] = code, time, time
                    distinct_count += 1
                counts[code] += 1
                first_time[code], last_time[code] = min(first_time[code], time), max(last_time[code], time)
                last_known_at[code] = events.known_at[event]
        if nonzero_count + len(statistics) > len(values):
            values, columns = np.concatenate((values, values)), np.concatenate((columns, columns))
        for code in np.sort(row_codes[:distinct_count]):
            aggregates = (  # indexed by CodeStatistic
                1.0,
                np.log1p(counts[code]) / 2,
                time_constant / (time_constant + cutoff_time - last_time[code]),
                1 - time_constant / (time_constant + cutoff_time - first_time[code]),
                1.0 if last_known_at[code] > cutoffs.previous_time[row] else 0.0,
            )
            for column in range(column_bounds[code], column_bounds[code + 1]):
                values[nonzero_count], columns[nonzero_count] = aggregates[statistics[column]], column
                nonzero_count += aggregates[statistics[column]] != 0
            counts[code] = 0
        row_bounds[row + 1] = nonzero_count
    return values[:nonzero_count].copy(), columns[:nonzero_count].copy(), row_bounds
