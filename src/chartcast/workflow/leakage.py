"""Screening of inputs for target leakage and collinearity."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from chartcast.core.cohort import Status
from chartcast.core.history import Variable, VariableKind
from chartcast.core.privacy import MIN_PATIENTS
from chartcast.core.ranks import compute_ranks, compute_two_sided_auroc
from chartcast.features.cohort_statistics import Snapshot
from chartcast.metrics.censoring import ObservedOutcomes
from chartcast.readers.schema_inference.column_patterns import has_leak_name

MIN_LEAK_SCORE = 0.95
"""The univariate AUROC, or for a code the precision, from which a variable is a leakage candidate."""
MIN_COLLINEAR_CORRELATION = 0.98
_MIN_COMPLETE_PAIRS = 30


class Leak(NamedTuple):
    """A leakage candidate: the `variable`, and the `evidence` as a clause for a message."""

    variable: str
    evidence: str


class CollinearPair(NamedTuple):
    """Two variables, `first` and `second`, and their rank `correlation`."""

    first: str
    second: str
    correlation: float


def find_leaks_by_name(variables: list[Variable]) -> Iterator[Leak]:
    """Yield the static `variables` whose name suggests that they are known only after the prediction time.

    Timed variables are exempt: the length of an earlier visit, for example, is a valid input.
    """
    static_kinds = (VariableKind.FACT, VariableKind.CATEGORY)
    static_codes = dict.fromkeys(variable.code for variable in variables if variable.kind in static_kinds)
    for code in filter(has_leak_name, static_codes):
        yield Leak(code, "it is treated as known at baseline, but its name suggests that it is known only later")


def find_leaks_by_outcome(
    numbers: list[Variable], codes: list[Variable], snapshot: Snapshot, outcomes: ObservedOutcomes, outcome_name: str
) -> Iterator[Leak]:
    """Find the variables that alone nearly determine an outcome.

    Args:
        numbers: The variables of the columns of `snapshot.numbers`.
        codes: The variables of the columns of `snapshot.codes`.
        snapshot: The inputs at each row's prediction time.
        outcomes: The outcomes of the same rows. Censored and unknown rows are ignored.
        outcome_name: The outcome's name in the evidence.

    Yields:
        The numeric leakage candidates, then the coded ones. Nothing if either outcome class is small.
    """
    is_observed = (outcomes.status != Status.UNKNOWN) & ~outcomes.is_censored
    is_event, snapshot = outcomes.event[is_observed], snapshot.take(np.flatnonzero(is_observed))
    event_count, non_event_count = int(is_event.sum()), int((~is_event).sum())
    if min(event_count, non_event_count) < MIN_PATIENTS:
        return
    evidence = f"it alone nearly determines {outcome_name}"
    for variable, values in zip(numbers, snapshot.numbers.T, strict=True):
        if (auroc := _compute_max_auroc(values, is_event)) >= MIN_LEAK_SCORE:
            yield Leak(variable.name, f"{evidence} (AUROC {min(auroc, 0.99):.2f} or more)")
    has_code = snapshot.codes > 0
    true_positives, positives = has_code[is_event].sum(axis=0), has_code.sum(axis=0)
    youden_index = true_positives / event_count - (positives - true_positives) / non_event_count
    is_discriminative = np.abs(youden_index) >= 2 * MIN_LEAK_SCORE - 1
    # A code such as "discharged to the mortuary" reveals only some events, but with certainty.
    is_precise = (
        (true_positives >= MIN_LEAK_SCORE * positives)
        & (true_positives >= max(2 * MIN_PATIENTS, event_count / 5))
        & (3 * event_count < non_event_count)
    )
    for index in np.flatnonzero(is_discriminative | is_precise):
        yield Leak(codes[index].name, evidence)


def find_collinear_pairs(numbers: list[Variable], values: np.ndarray) -> list[CollinearPair]:
    """Find near-duplicate variables by rank correlation, which neither a change of unit nor an outlier affects.

    Args:
        numbers: The variables of the columns of `values`.
        values: Shape (row_count, variable_count), NaN where missing. Each pair uses the rows that have both values.

    Returns:
        The pairs whose absolute correlation is at least `MIN_COLLINEAR_CORRELATION`.
    """
    is_present = np.isfinite(values).astype(np.float64)
    ranks = np.apply_along_axis(compute_ranks, 0, values)
    ranks = np.nan_to_num(ranks / np.maximum(is_present.sum(axis=0), 1) - 0.5)
    pair_counts, sums = is_present.T @ is_present, ranks.T @ is_present
    scaled_variance = pair_counts * ((ranks**2).T @ is_present) - sums**2
    with np.errstate(divide="ignore", invalid="ignore"):
        correlation = (pair_counts * (ranks.T @ ranks) - sums * sums.T) / np.sqrt(scaled_variance * scaled_variance.T)
    has_variance = np.minimum(scaled_variance, scaled_variance.T) > 1e-3 * pair_counts**2
    is_correlated = np.abs(correlation) >= MIN_COLLINEAR_CORRELATION
    is_collinear = np.triu(is_correlated & (pair_counts >= _MIN_COMPLETE_PAIRS) & has_variance, k=1)
    return [
        CollinearPair(numbers[first].name, numbers[second].name, round(float(correlation[first, second]), 3))
        for first, second in np.argwhere(is_collinear)
    ]


def _compute_max_auroc(values: np.ndarray, is_event: np.ndarray) -> float:
    """Rank missing values lowest and then highest, because the presence of a value can itself be the leak."""
    is_missing, ranks = np.isnan(values), compute_ranks(values)
    missing_count = is_missing.sum()
    missing_lowest = np.where(is_missing, (missing_count + 1) / 2, ranks + missing_count)
    missing_highest = np.where(is_missing, len(values) - (missing_count - 1) / 2, ranks)
    return max(compute_two_sided_auroc(missing_lowest, is_event), compute_two_sided_auroc(missing_highest, is_event))
