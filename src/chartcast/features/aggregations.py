"""Window aggregates of numeric variables, computed in one pass over each row's events."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from chartcast.core.history import EventArrays
from chartcast.core.jit import compile_inline, compile_kernel
from chartcast.core.time import ALWAYS, DAY
from chartcast.features.cutoffs import Cutoffs, allocate_event_buffer, select_visible_events


class Statistic(IntEnum):
    """An aggregate of a numeric variable. The values are stored in model files."""

    COUNT = 0
    SUM = 1
    MEAN = 2
    MIN = 3
    MAX = 4
    FIRST = 5
    LAST = 6
    CHANGE = 7  # last minus first
    SD = 8
    SLOPE = 9  # least-squares slope per day
    DAYS_SINCE_LAST = 10


class WindowKind(IntEnum):
    """How a window selects and weights events. The values are stored in model files."""

    WITHIN = 0  # events no older than the window's length
    EXPONENTIAL = 1  # all events, exponentially weighted, with the window's length as the time constant
    NEW = 2  # events that became known after the previous step


class Window(NamedTuple):
    """A time window that ends at the cutoff time.

    Attributes:
        kind: How events are selected and weighted.
        length: Length or time constant in microseconds.
    """

    kind: WindowKind
    length: int


# The accumulators of one variable in one window. X is the value minus the first value encountered (the origin), which
# avoids catastrophic cancellation. T is the time in days relative to the cutoff, and a lag is its negative.
_ACCUMULATOR_COUNT = 13
_WEIGHT, _ORIGIN, _X, _XX, _T, _TT, _XT, _MIN, _MAX, _FIRST, _FIRST_LAG, _LAST, _LAST_LAG = range(_ACCUMULATOR_COUNT)


@compile_kernel
def aggregate_values(
    events: EventArrays, cutoffs: Cutoffs, number_indices: np.ndarray, windows: np.ndarray, column_specs: np.ndarray
) -> np.ndarray:
    """Aggregate the numeric events that are visible at each cutoff.

    Args:
        events: Events of all patients in `cutoffs`.
        cutoffs: Patient and cutoff time of each row.
        number_indices: Vocabulary index of each variable of the history, or -1 to skip it, shape (variable_count,).
        windows: Kind and length of each `Window`, shape (window_count, 2).
        column_specs: Vocabulary index, window index and `Statistic` of each column, shape (column_count, 3).

    Returns:
        Aggregates of shape (row_count, column_count), NaN where undefined.
    """
    aggregates = np.empty((len(cutoffs.time), len(column_specs)))
    max_mapped_index = number_indices.max() if len(number_indices) else 0
    max_requested_index = column_specs[:, 0].max() if len(column_specs) else 0
    totals = np.zeros((max(max_mapped_index, max_requested_index) + 1, len(windows), _ACCUMULATOR_COUNT))
    event_buffer = allocate_event_buffer(events, cutoffs)
    for row in range(len(aggregates)):
        totals[:, :, _WEIGHT] = 0
        for event in select_visible_events(events, cutoffs, row, event_buffer):
            variable = number_indices[events.variable[event]]
            if variable < 0:
                continue
            is_static = events.time[event] == ALWAYS
            lag = 0 if is_static else cutoffs.time[row] - events.time[event]
            is_new = is_static or events.known_at[event] > cutoffs.previous_time[row]
            for window in range(len(windows)):
                kind, length = windows[window, 0], windows[window, 1]
                if kind == WindowKind.EXPONENTIAL:
                    weight = np.exp(-min(lag / length, 300.0))
                    _accumulate_value(totals, variable, window, events.number[event], lag / DAY, weight)
                elif is_new if kind == WindowKind.NEW else lag <= length:
                    _accumulate_value(totals, variable, window, events.number[event], lag / DAY, 1.0)
        for column in range(len(column_specs)):
            aggregates[row, column] = _compute_statistic(
                totals, column_specs[column, 0], column_specs[column, 1], column_specs[column, 2]
            )
    return aggregates


@compile_inline
def _accumulate_value(
    totals: np.ndarray, variable: int, window: int, value: float, lag_days: float, weight: float
) -> None:
    value = min(max(value, -1e30), 1e30)  # so that no square overflows
    if totals[variable, window, _WEIGHT] == 0:
        for accumulator in (_X, _XX, _T, _TT, _XT):
            totals[variable, window, accumulator] = 0
        for accumulator in (_ORIGIN, _MIN, _MAX, _FIRST, _LAST):
            totals[variable, window, accumulator] = value
        totals[variable, window, _FIRST_LAG] = totals[variable, window, _LAST_LAG] = lag_days
    x = value - totals[variable, window, _ORIGIN]
    totals[variable, window, _WEIGHT] += weight
    totals[variable, window, _X] += weight * x
    totals[variable, window, _XX] += weight * x * x
    totals[variable, window, _T] -= weight * lag_days
    totals[variable, window, _TT] += weight * lag_days * lag_days
    totals[variable, window, _XT] -= weight * x * lag_days
    totals[variable, window, _MIN] = min(totals[variable, window, _MIN], value)
    totals[variable, window, _MAX] = max(totals[variable, window, _MAX], value)
    if lag_days > totals[variable, window, _FIRST_LAG]:
        totals[variable, window, _FIRST], totals[variable, window, _FIRST_LAG] = value, lag_days
    if lag_days <= totals[variable, window, _LAST_LAG]:
        totals[variable, window, _LAST], totals[variable, window, _LAST_LAG] = value, lag_days


@compile_inline
def _compute_statistic(totals: np.ndarray, variable: int, window: int, statistic: int) -> float:
    weight = totals[variable, window, _WEIGHT]
    if statistic == Statistic.COUNT:
        return weight
    if weight == 0:
        return 0.0 if statistic == Statistic.SUM else np.nan
    mean_x, mean_t = totals[variable, window, _X] / weight, totals[variable, window, _T] / weight
    if statistic == Statistic.SUM:
        return totals[variable, window, _ORIGIN] * weight + totals[variable, window, _X]
    if statistic == Statistic.MEAN:
        return totals[variable, window, _ORIGIN] + mean_x
    if statistic == Statistic.MIN:
        return totals[variable, window, _MIN]
    if statistic == Statistic.MAX:
        return totals[variable, window, _MAX]
    if statistic == Statistic.FIRST:
        return totals[variable, window, _FIRST]
    if statistic == Statistic.LAST:
        return totals[variable, window, _LAST]
    if statistic == Statistic.DAYS_SINCE_LAST:
        return totals[variable, window, _LAST_LAG]
    if totals[variable, window, _FIRST_LAG] == totals[variable, window, _LAST_LAG]:
        return np.nan  # the remaining statistics need values at two distinct times
    if statistic == Statistic.CHANGE:
        return totals[variable, window, _LAST] - totals[variable, window, _FIRST]
    if statistic == Statistic.SD:
        return np.sqrt(max(totals[variable, window, _XX] / weight - mean_x * mean_x, 0.0))
    time_variance = totals[variable, window, _TT] / weight - mean_t * mean_t
    return (totals[variable, window, _XT] / weight - mean_x * mean_t) / time_variance if time_variance > 0 else np.nan
