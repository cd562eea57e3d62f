"""Point-in-time visibility of events. Every feature kernel selects its events here, which prevents temporal leakage."""

from typing import NamedTuple

import numpy as np

from chartcast.core.cohort import Cohort
from chartcast.core.history import EventArrays
from chartcast.core.jit import compile_kernel
from chartcast.core.time import ALWAYS


class Cutoffs(NamedTuple):
    """The times at which features are computed. Times are in microseconds, and arrays have shape (row_count,).

    Attributes:
        patient: Index of the patient in the history.
        time: Cutoff time. Events that become known later are not visible.
        lookback_start: Start of the lookback window. Earlier timed events are not visible.
        previous_time: Cutoff time of the previous step, or `ALWAYS`. Events that became known after it are new.
    """

    patient: np.ndarray
    time: np.ndarray
    lookback_start: np.ndarray
    previous_time: np.ndarray

    def take(self, rows: np.ndarray | slice) -> Cutoffs:
        """Return the cutoffs of `rows`."""
        return Cutoffs(*(array[rows] for array in self))


def get_cutoffs(cohort: Cohort) -> Cutoffs:
    """Return the cutoffs at the prediction times of `cohort`. A row's previous step is the previous visit, if any."""
    time = cohort["predict_at"]
    if visits := cohort.visits:
        visit_index = cohort["position"]
        previous_time = np.where(visits.number[visit_index] > 0, visits.prediction_time[visit_index - 1], ALWAYS)
    else:
        previous_time = np.full(len(time), ALWAYS)
    return Cutoffs(cohort["patient"].astype(np.int64), time, compute_lookback_start(cohort, time), previous_time)


def compute_lookback_start(cohort: Cohort, cutoff_time: np.ndarray) -> np.ndarray:
    """Return the start of the lookback window of `cohort` for each `cutoff_time`, or `ALWAYS` if it is unlimited."""
    return cutoff_time - cohort.lookback if cohort.lookback else np.full(len(cutoff_time), ALWAYS)


@compile_kernel
def find_first_unknown(events: EventArrays, segment: int, time: int) -> int:
    """Return the index of the first of `events` in `segment` that is not yet known at `time`.

    Segment `2 * p` holds the static events of patient p, and segment `2 * p + 1` holds the timed events.
    """
    start, end = events.bounds[segment], events.bounds[segment + 1]
    return start + np.searchsorted(events.known_at[start:end], time, side="right")


@compile_kernel
def select_visible_events(events: EventArrays, cutoffs: Cutoffs, row: int, event_buffer: np.ndarray) -> np.ndarray:
    """Select the events that are known at a row's cutoff time and lie within its lookback window.

    Args:
        events: Events of all patients in `cutoffs`.
        cutoffs: Patient and cutoff time of each row.
        row: Index into `cutoffs`.
        event_buffer: Result of `allocate_event_buffer`, which each call overwrites.

    Returns:
        Indices into `events`, static events first, as a view of `event_buffer`.
    """
    static_segment, count = 2 * cutoffs.patient[row], 0
    for event in range(events.bounds[static_segment], find_first_unknown(events, static_segment, cutoffs.time[row])):
        event_buffer[count] = event
        count += 1
    timed_segment = static_segment + 1
    first_event = find_first_unknown(events, timed_segment, cutoffs.lookback_start[row] - 1)
    for event in range(first_event, find_first_unknown(events, timed_segment, cutoffs.time[row])):
        event_buffer[count] = event
        count += events.time[event] >= cutoffs.lookback_start[row]
    return event_buffer[:count]


@compile_kernel
def allocate_event_buffer(events: EventArrays, cutoffs: Cutoffs) -> np.ndarray:
    """Return an uninitialized index array that can hold all `events` of any one patient in `cutoffs`."""
    max_event_count = 0
    for patient in cutoffs.patient:
        max_event_count = max(max_event_count, events.bounds[2 * patient + 2] - events.bounds[2 * patient])
    return np.empty(max_event_count, np.int64)
