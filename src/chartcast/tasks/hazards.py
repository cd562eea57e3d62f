"""Discrete-time survival analysis: binary hazard targets from follow-up, and cumulative incidence from hazards."""

from itertools import pairwise
from math import ceil

import numpy as np

from chartcast.core.cohort import Status

_RATE_BOUNDS = (1e-6, 5)
"""Bounds on the event rate per interval, which keep the exposure weights finite and positive."""


def compute_interval_edges(horizons: list[int], interval_count: int) -> np.ndarray:
    """Return the edges of about `interval_count` intervals that start at 0, with an edge at each of `horizons`."""
    edges = [0]
    for start, end in pairwise([0, *sorted(horizons)]):
        step_count = ceil(interval_count * (end - start) / max(horizons))
        edges += [start + (end - start) * step // step_count for step in range(1, step_count + 1)]
    return np.array(edges)


def build_hazard_targets(
    status: np.ndarray, time: np.ndarray, edges: np.ndarray, entry: np.ndarray, row_weight: np.ndarray | None = None
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Build the binary targets of the discrete-time hazards of an outcome and of its competing events.

    A row that has an event in an interval has weight 1 there. A row that survives only a fraction f of an interval,
    because of censoring or delayed entry, is weighted by its exposure: (exp(r f) - 1) / (exp(r) - 1), where r is the
    cohort's event rate per interval. That is about f, and makes the weighted odds of an event those of a whole
    interval if the rate is constant within it.

    Args:
        status: `Status` of each row, shape (row_count,).
        time: Microseconds from the prediction time to the event or to censoring, shape (row_count,).
        edges: Interval edges, shape (interval_count + 1,). Interval j is (edges[j], edges[j + 1]].
        entry: Microseconds from the prediction time to the start of observation, shape (row_count,).
        row_weight: Sampling weights, shape (row_count,). They are used only to estimate r.

    Returns:
        Two pairs of an event indicator and a weight, each of shape (row_count, interval_count). The first is for the
        outcome. The second is for the competing event, conditional on no outcome in the same interval.
    """
    status, time, entry = status[:, None], time[:, None], entry[:, None]
    start, end = edges[:-1], edges[1:]
    time_at_risk = np.maximum(np.minimum(time, end) - np.maximum(entry, start), 0) * (status != Status.UNKNOWN)
    exposure = (time_at_risk / (end - start)).astype(np.float32)
    ends_in_interval = (time_at_risk > 0) & (time <= end)
    is_event = ends_in_interval & (status == Status.EVENT)
    is_competing_event = ends_in_interval & (status == Status.COMPETING_EVENT)
    has_any_event = is_event | is_competing_event
    row_weight = np.ones(len(status)) if row_weight is None else row_weight
    rate = (row_weight @ has_any_event) / np.maximum(row_weight @ exposure, 1)
    rate = rate.clip(*_RATE_BOUNDS).astype(np.float32)
    weight = np.where(has_any_event | (exposure == 1), 1, np.expm1(rate * exposure) / np.expm1(rate))
    return [(is_event, weight), (is_competing_event, weight * ~is_event)]


def compute_cumulative_incidence(hazard: np.ndarray, competing_hazard: np.ndarray | None) -> np.ndarray:
    """Compute the cumulative incidence function: the sum of S(j-1) h(j), where S(j) = S(j-1) (1 - h(j)) (1 - d(j)).

    Args:
        hazard: The outcome's hazard h, shape (..., interval_count).
        competing_hazard: The conditional hazard d of the competing events, of the same shape, or None.

    Returns:
        The risk by the end of each interval, shape (..., interval_count).
    """
    survival = np.cumprod((1 - hazard) * (1 if competing_hazard is None else 1 - competing_hazard), axis=-1)
    survival_at_start = np.concatenate([np.ones_like(hazard[..., :1]), survival[..., :-1]], axis=-1)
    return np.cumsum(survival_at_start * hazard, axis=-1)
