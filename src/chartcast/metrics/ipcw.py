"""Inverse probability of censoring weights (IPCW), stratified by predicted risk, with delayed entry (left truncation).

References:
    Efron (1967), "The two sample problem with censored data", for the redistribute-to-the-right algorithm.
    Malani (1995), "A modification of the redistribution to the right algorithm using disease markers".
    Geskus (2011), "Cause-specific cumulative incidence estimation and the Fine and Gray model under both left
    truncation and right censoring".
"""

from typing import NamedTuple

import numpy as np

from chartcast.core.jit import compile_kernel

_QUANTILE_COUNT = 50
_ENTRY_RISK_SET_FLOOR = 4
"""Before a stratum's last entry, the rows that outlast an event count as at least this many. Otherwise one event in a
risk set of one would leave no weight for later entrants (Lai and Ying, 1991)."""
_EVENT, _CENSORING, _ENTRY = range(3)
"""Transitions of the risk set, in their order at tied times. `_EVENT` is any exit whose outcome is known."""


class IpcwEstimator(NamedTuple):
    """The transitions of the risk sets, sorted once by time so that each bootstrap replicate takes a single pass.

    Attributes:
        stratum: Stratum index, shape (row_count,).
        is_initial: True for the rows that are at risk from time 0, shape (row_count,).
        row_index: The row of each transition, shape (transition_count,).
        transition: The kind of each transition, shape (transition_count,).
        precedes_entry: True where the stratum has a later entry, shape (transition_count,).
    """

    stratum: np.ndarray
    is_initial: np.ndarray
    row_index: np.ndarray
    transition: np.ndarray
    precedes_entry: np.ndarray

    @classmethod
    def from_follow_up(
        cls, entry: np.ndarray, time: np.ndarray, is_censored: np.ndarray, is_at_risk: np.ndarray, stratum: np.ndarray
    ) -> IpcwEstimator:
        """Sort the entries and exits. Every argument has shape (row_count,).

        Args:
            entry: Start of observation. A row is at risk in (`entry`, `time`].
            time: End of follow-up.
            is_censored: True where the outcome at the horizon is unknown.
            is_at_risk: False for the rows that are never at risk before the horizon, which get no weight.
            stratum: Non-negative index. Entry and censoring are assumed independent of the outcome within a stratum.

        Returns:
            The estimator.
        """
        exit_rows, entry_rows = np.flatnonzero(is_at_risk), np.flatnonzero(is_at_risk & (entry > 0))
        transition = np.append(np.where(is_censored[exit_rows], _CENSORING, _EVENT), np.full(len(entry_rows), _ENTRY))
        times = np.append(time[exit_rows], entry[entry_rows])
        order = np.lexsort((transition, times))
        row_index = np.append(exit_rows, entry_rows)[order]
        last_entry = np.full(stratum.max(initial=0) + 1, -np.inf)
        np.maximum.at(last_entry, stratum[entry_rows], entry[entry_rows])
        precedes_entry = times[order] <= last_entry[stratum[row_index]]
        return cls(stratum, entry <= 0, row_index.astype(np.uint32), transition[order].astype(np.int8), precedes_entry)

    def compute_weights(self, row_weights: np.ndarray) -> np.ndarray:
        """Return `row_weights`, shape (row_count,), divided by the probability that each row's outcome is observed.

        The result is 0 for censored rows. Its sum is that of `row_weights`, less the weight of censored rows that no
        other row outlasts.
        """
        return _redistribute_weights(self, row_weights)


def assign_risk_strata(score: np.ndarray, person: np.ndarray, minimums: list[tuple[np.ndarray, int]]) -> np.ndarray:
    """Divide rows into quantiles of `score`, and merge adjacent quantiles until each stratum is large enough.

    Args:
        score: A score that increases with risk, shape (row_count,).
        person: Person index, shape (row_count,).
        minimums: Row masks, each with the number of its persons that a stratum needs unless it is the only one. A
            person whose rows are in several strata counts fractionally in each.

    Returns:
        The stratum index of each row, 0 for the highest scores.
    """
    edges = np.quantile(-score, np.arange(1, _QUANTILE_COUNT) / _QUANTILE_COUNT, method="lower")
    quantile = np.searchsorted(edges, -score)
    masks, min_person_counts = zip(*minimums, strict=True)
    person_counts = np.column_stack(
        [np.bincount(quantile[mask], 1 / np.bincount(person[mask])[person[mask]], _QUANTILE_COUNT) for mask in masks]
    )
    quantile_strata, stratum_count, start = np.empty(_QUANTILE_COUNT, np.int64), 0, 0
    for index in range(_QUANTILE_COUNT):
        quantile_strata[index] = stratum_count
        if (person_counts[start : index + 1].sum(axis=0) >= min_person_counts).all():
            stratum_count, start = stratum_count + 1, index + 1
    return np.minimum(quantile_strata, max(stratum_count - 1, 0))[quantile].astype(np.uint8)


@compile_kernel
def _redistribute_weights(estimator: IpcwEstimator, row_weights: np.ndarray) -> np.ndarray:
    """Give each observed row its step of the stratum's Kaplan-Meier curve, times the stratum's population size."""
    stratum, is_initial, row_index, transition, precedes_entry = estimator
    at_risk, survival, total_weight = np.zeros(_QUANTILE_COUNT), np.ones(_QUANTILE_COUNT), 0.0
    for row in range(len(stratum)):
        at_risk[stratum[row]] += row_weights[row] * is_initial[row]
        total_weight += row_weights[row]
    population_size, weights = at_risk.copy(), np.zeros(len(stratum))
    floor = _ENTRY_RISK_SET_FLOOR * total_weight / len(stratum)
    for index, row in enumerate(row_index):
        group, weight = stratum[row], row_weights[row]
        if transition[index] == _ENTRY:
            at_risk[group] += weight
            population_size[group] += weight / survival[group]  # counts those who had an event before they could enter
            continue
        at_risk[group] -= weight
        if transition[index] == _EVENT:
            other_weight = max(at_risk[group], floor * precedes_entry[index] + 1e-300)
            weights[row] = step = survival[group] * (weight / (weight + other_weight))
            survival[group] -= step
    scale = population_size * (total_weight / max(population_size.sum(), 1e-300))
    for row in range(len(stratum)):
        weights[row] *= scale[stratum[row]]
    return weights
