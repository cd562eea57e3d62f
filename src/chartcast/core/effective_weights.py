"""Training weights that account for repeated rows of one person and for unequal sampling weights.

The estimand is the risk per row. A person's row count is informative, so weighting each row by its inverse would bias
the mean risk. Instead, only outlying row counts are trimmed, and all weights are then divided by the design effect.
That leaves every unpenalized estimate unchanged, and gives priors and penalties the strength that they would have on
an independent, unweighted sample with the same information.

References:
    Rao and Scott (1981), "The analysis of categorical data from complex sample surveys".
    Potter (1990), "A study of procedures to identify and trim extreme sampling weights".
"""

from dataclasses import replace

import numpy as np

from chartcast.core.privacy import MIN_PATIENTS
from chartcast.core.targets import Targets


def apply_effective_weights(targets: Targets, person: np.ndarray, sampling_weight: np.ndarray) -> Targets:
    """Trim the weight of persons with an outlying row count, and divide each target group by its design effect.

    Args:
        targets: Targets whose weights include `sampling_weight`.
        person: Person index of each row, shape (row_count,).
        sampling_weight: Positive sampling weight of each row, shape (row_count,).

    Returns:
        `targets` with new weights, which are unchanged if each person has one row with a sampling weight of 1.
    """
    trimming_factor = compute_trimming_factors(person)
    trimmed = replace(targets, weight=targets.weight * trimming_factor.astype(np.float32)[:, None])
    design_effect = compute_design_effects(trimmed, person, sampling_weight * trimming_factor)
    return replace(targets, weight=trimmed.weight / design_effect.astype(np.float32)[targets.group_index])


def compute_trimming_factors(person: np.ndarray) -> np.ndarray:
    """Return the factor in (0, 1] that bounds the total weight of each row's `person`, shape (row_count,).

    A row count is an outlier above sqrt(k) times the k-th largest, with k = `MIN_PATIENTS`. That is the typical maximum
    under the heaviest Pareto tail that has a finite variance, so a merely skewed distribution is hardly trimmed. Beyond
    that threshold the total weight redescends, in inverse proportion to the row count, to the k-th largest row count.
    """
    _, person_index, row_counts = np.unique(person, return_inverse=True, return_counts=True)
    if len(row_counts) < MIN_PATIENTS:
        return np.ones(len(person))
    kth_largest_count = np.sort(row_counts)[-MIN_PATIENTS]
    max_total_weight = np.maximum(MIN_PATIENTS * kth_largest_count**2 / row_counts, kth_largest_count)
    return np.minimum(max_total_weight / row_counts, 1)[person_index]


def compute_design_effects(targets: Targets, person: np.ndarray, row_weight: np.ndarray) -> np.ndarray:
    """Compute the ratio of the cluster-robust (sandwich) variance of each group's base rate to its nominal variance.

    Args:
        targets: Targets whose weights include `row_weight`.
        person: Person index of each row, shape (row_count,).
        row_weight: Positive weight of each row, shape (row_count,).

    Returns:
        Shape (group_count,). Repeated rows raise it above 1. Oversampling of rare events lowers it below 1.
    """
    residuals = targets.sum_residuals(targets.compute_base_logits())
    squares = np.square(residuals)
    weighting_effect = _divide_sums(squares, squares / row_weight[:, None])
    return weighting_effect * compute_clustering_effects(residuals, person)


def compute_clustering_effects(residuals: np.ndarray, person: np.ndarray) -> np.ndarray:
    """Compute the factor by which correlation within persons inflates the variance of a sum of residuals.

    Args:
        residuals: Shape (row_count, group_count).
        person: Person index of each row, shape (row_count,).

    Returns:
        Factors of at least 1, shape (group_count,).
    """
    persons, person_index = np.unique(person, return_inverse=True)
    if len(persons) == len(person):
        return np.ones(residuals.shape[1])
    person_sums = np.column_stack([np.bincount(person_index, column) for column in residuals.T])
    return np.maximum(_divide_sums(np.square(person_sums), np.square(residuals)), 1)


def _divide_sums(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Return the ratio of the column sums, or 1 for a target group with no observed target."""
    totals = denominators.sum(axis=0)
    return np.divide(numerators.sum(axis=0), totals, out=np.ones(len(totals)), where=totals > 0)
