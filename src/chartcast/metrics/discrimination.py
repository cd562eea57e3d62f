"""Discrimination: AUROC, AUPRC, and DeLong's confidence interval and test.

References:
    DeLong, DeLong and Clarke-Pearson (1988), "Comparing the areas under two or more correlated receiver operating
    characteristic curves: a nonparametric approach".
"""

from typing import NamedTuple

import numpy as np

from chartcast.core.jit import compile_kernel
from chartcast.metrics.confidence_intervals import CRITICAL_Z, Difference, Estimate


class Ranking(NamedTuple):
    """Predictions sorted once by descending score, so that each bootstrap replicate takes a single pass.

    Attributes:
        row_index: Index of the row whose weight applies to each prediction, shape (prediction_count,).
        event: Outcome of each prediction, shape (prediction_count,).
        is_last_tied: True at the last of each run of equal scores, shape (prediction_count,).
    """

    row_index: np.ndarray
    event: np.ndarray
    is_last_tied: np.ndarray

    @classmethod
    def from_scores(cls, score: np.ndarray, event: np.ndarray, row_index: np.ndarray | None = None) -> Ranking:
        """Return the ranking of `event` by `score`. Without `row_index`, prediction i takes the weight of row i."""
        order = np.argsort(-score, kind="stable")
        is_last_tied = np.diff(score[order], append=np.nan) != 0
        return cls(order if row_index is None else row_index[order], event[order], is_last_tied)

    def compute_areas(self, weights: np.ndarray) -> tuple[float, float]:
        """Return the AUROC and the AUPRC (average precision) with row `weights`, or NaN if there is only one class."""
        return _compute_weighted_areas(self.row_index, self.event, self.is_last_tied, weights)


@compile_kernel
def _compute_weighted_areas(
    row_index: np.ndarray, event: np.ndarray, is_last_tied: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    positives = negatives = previous_positives = previous_negatives = roc_area = precision_sum = 0.0
    for index in range(len(row_index)):
        weight = weights[row_index[index]]
        positives += weight * event[index]
        negatives += weight * (1 - event[index])
        if is_last_tied[index]:
            roc_area += (negatives - previous_negatives) * (positives + previous_positives) / 2
            precision_sum += (positives - previous_positives) * positives / max(positives + negatives, 1e-300)
            previous_positives, previous_negatives = positives, negatives
    if positives and negatives:
        return roc_area / (positives * negatives), precision_sum / positives
    return np.nan, np.nan


def compute_delong_interval(score: np.ndarray, event: np.ndarray) -> Estimate:
    """Compute the AUROC with DeLong's 95% confidence interval.

    The interval is symmetric on the logit scale, which preserves its coverage as the AUROC approaches 1.

    Args:
        score: A score that increases with risk, shape (row_count,). Rows must be independent.
        event: Boolean outcome, shape (row_count,).

    Returns:
        The estimate. It has no interval if the AUROC is 0 or 1.
    """
    case_placements, control_placements = _compute_placement_values(score, event)
    auroc = float(case_placements.mean())
    if not 0 < auroc < 1:
        return Estimate(auroc)
    standard_error = _compute_delong_standard_error(case_placements, control_placements)
    logit_margin = CRITICAL_Z * standard_error / (auroc * (1 - auroc))
    low, high = (1 / (1 + (1 - auroc) / auroc * np.exp(sign * logit_margin)) for sign in (1, -1))
    return Estimate(auroc, float(low), float(high))


def run_delong_test(first_score: np.ndarray, second_score: np.ndarray, event: np.ndarray) -> Difference:
    """Return the AUROC of `first_score` minus that of `second_score` for `event`, with DeLong's paired test."""
    first_cases, first_controls = _compute_placement_values(first_score, event)
    second_cases, second_controls = _compute_placement_values(second_score, event)
    case_differences = first_cases - second_cases
    standard_error = _compute_delong_standard_error(case_differences, first_controls - second_controls)
    return Difference.from_standard_error(case_differences.mean(), standard_error)


def _compute_placement_values(score: np.ndarray, event: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the fraction of controls below each case, and of cases above each control. A tie counts as one half."""

    def compute_fraction_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
        others = np.sort(others)
        return (np.searchsorted(others, values, "left") + np.searchsorted(others, values, "right")) / (2 * len(others))

    case_scores, control_scores = score[event], score[~event]
    return compute_fraction_below(case_scores, control_scores), 1 - compute_fraction_below(control_scores, case_scores)


def _compute_delong_standard_error(case_placements: np.ndarray, control_placements: np.ndarray) -> float:
    case_variance = case_placements.var(ddof=1) / len(case_placements)
    return float(np.sqrt(case_variance + control_placements.var(ddof=1) / len(control_placements)))
