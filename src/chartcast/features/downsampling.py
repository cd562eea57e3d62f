"""Downsampling of measurements, which simulates less frequent testing."""

from dataclasses import replace

import numpy as np

from chartcast.core.cohort import Cohort
from chartcast.core.history import EventArrays, VariableKind
from chartcast.core.jit import compile_kernel
from chartcast.core.time import ALWAYS, parse_duration


def downsample_measurements(cohort: Cohort, interval: str | None) -> Cohort:
    """Drop each measurement that follows the last retained one of its variable by less than `interval`.

    Args:
        cohort: One shard of a cohort, because the retained events are held in memory.
        interval: A duration such as "30d", or None to retain everything.

    Returns:
        The same rows with the downsampled history.
    """
    if interval is None:
        return cohort
    history, events = cohort.history, cohort.history.events
    is_measurement = np.array([variable.kind == VariableKind.MEASUREMENT for variable in history.variables], bool)
    is_retained = _flag_retained_events(events, is_measurement, parse_duration(interval))
    bounds = np.append(0, np.cumsum(is_retained))[events.bounds]
    events = EventArrays(bounds, *(column[is_retained] for column in events[1:]))
    return replace(cohort, history=replace(history, store=events))


@compile_kernel
def _flag_retained_events(events: EventArrays, is_measurement: np.ndarray, interval: int) -> np.ndarray:
    is_retained, last_time = np.ones(len(events.time), np.bool_), np.full(len(is_measurement), ALWAYS)
    for timed_segment in range(1, len(events.bounds) - 1, 2):
        start, end = events.bounds[timed_segment], events.bounds[timed_segment + 1]
        # Events are sorted by known_at, so the decision for one never depends on an event that became known later.
        for event in range(start, end):
            variable = events.variable[event]
            if is_measurement[variable]:
                is_retained[event] = events.time[event] - last_time[variable] >= interval
                last_time[variable] = events.time[event] if is_retained[event] else last_time[variable]
        last_time[events.variable[start:end]] = ALWAYS
    return is_retained
