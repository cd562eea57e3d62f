"""Discrimination and calibration metrics of one predicted risk against one binary or time-to-event outcome."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from chartcast.core.glm import fit_logistic, logit, sigmoid
from chartcast.metrics.censoring import ObservedOutcomes
from chartcast.metrics.confidence_intervals import (
    CaseControlDesign,
    Difference,
    Estimate,
    bootstrap_metrics,
    choose_replicate_count,
)
from chartcast.metrics.discrimination import Ranking, compute_delong_interval, run_delong_test

METRIC_NAMES = (
    "auroc",
    "auprc",
    "brier",
    "mean_risk",
    "observed_risk",
    "observed_to_expected",
    "calibration_intercept",
    "calibration_slope",
)


def compute_binary_metrics(
    outcomes: ObservedOutcomes, risk: np.ndarray, replicate_count: int | None = None
) -> dict[str, Estimate]:
    """Compute every metric with a 95% confidence interval from a cluster bootstrap over persons.

    Rows are weighted by their sampling weights and by IPCW, which gives the cumulative/dynamic AUROC and the Brier
    score of Graf et al. (1999). IPCW is stratified by `risk`, unless `outcomes` has a `censoring_score`, and is
    re-estimated in each bootstrap replicate. The AUROC interval is DeLong's where that method applies.

    Args:
        outcomes: Observed outcome of each row.
        risk: Predicted probability of the event by the horizon, shape (row_count,).
        replicate_count: Number of bootstrap replicates. None selects it from the number of rows.

    Returns:
        An estimate for each of `METRIC_NAMES`. All are NaN if either class has fewer than two rows, or if the
        follow-up is insufficient.
    """
    if not _is_estimable(outcomes):
        return dict.fromkeys(METRIC_NAMES, Estimate(np.nan))
    outcomes = outcomes.condition_on(risk)
    ranking, ones, logits = Ranking.from_scores(risk, outcomes.event), np.ones((len(risk), 1)), logit(risk)
    intercept, intercept_influence = _fit_calibration_coefficient(ones, outcomes, logits)
    slope_minus_one, slope_influence = _fit_calibration_coefficient(np.column_stack([ones, logits]), outcomes, logits)
    squared_errors = np.square(risk - outcomes.event)
    row_terms = np.vstack([squared_errors, outcomes.event, intercept_influence, slope_influence, ones.T])

    def compute_metrics(bootstrap_weights: np.ndarray) -> list[float]:
        weights = outcomes.compute_ipcw(bootstrap_weights)
        squared_error_sum, event_weight, intercept_change, slope_change, total_weight = row_terms @ weights
        population_weights = outcomes.get_population_weights(weights, bootstrap_weights)
        mean_risk, observed_risk = population_weights @ risk / population_weights.sum(), event_weight / total_weight
        return [
            *ranking.compute_areas(weights),
            squared_error_sum / total_weight,
            mean_risk,
            observed_risk,
            observed_risk / mean_risk,
            intercept + intercept_change,
            1 + slope_minus_one + slope_change,
        ]

    replicate_count = choose_replicate_count(len(risk)) if replicate_count is None else replicate_count
    estimates = _bootstrap_outcomes(METRIC_NAMES, compute_metrics, outcomes, replicate_count)
    if outcomes.supports_delong:
        delong_estimate = compute_delong_interval(risk, outcomes.event)
        estimates["auroc"] = replace(delong_estimate, replicates=estimates["auroc"].replicates)
    return estimates


def compute_auroc(outcomes: ObservedOutcomes, score: np.ndarray) -> Estimate:
    """Compute the IPCW AUROC, with a confidence interval by DeLong's method or else by a cluster bootstrap.

    Args:
        outcomes: Observed outcome of each row.
        score: Any score that increases with risk, not necessarily a probability, shape (row_count,).

    Returns:
        The estimate, which is NaN if either class has fewer than two rows, or if the follow-up is insufficient.
    """
    if not _is_estimable(outcomes):
        return Estimate(np.nan)
    if outcomes.supports_delong:
        return compute_delong_interval(score, outcomes.event)
    outcomes, ranking = outcomes.condition_on(score), Ranking.from_scores(score, outcomes.event)

    def compute_areas(bootstrap_weights: np.ndarray) -> tuple[float, float]:
        return ranking.compute_areas(outcomes.compute_ipcw(bootstrap_weights))

    replicate_count = choose_replicate_count(len(score))
    return _bootstrap_outcomes(["auroc", "auprc"], compute_areas, outcomes, replicate_count)["auroc"]


def compute_auroc_difference(
    outcomes: ObservedOutcomes, first_score: np.ndarray, second_score: np.ndarray
) -> Difference:
    """Return the AUROC of `first_score` minus that of `second_score` on the same `outcomes`, with a paired test.

    The test is DeLong's where that method applies, and otherwise a cluster bootstrap. Both scores get the same IPCW,
    which is stratified by the sum of their ranks unless `outcomes` has a `censoring_score`.
    """
    if outcomes.supports_delong and _is_estimable(outcomes):
        return run_delong_test(first_score, second_score, outcomes.event)
    ranks = (np.searchsorted(np.sort(score), score) for score in (first_score, second_score))
    outcomes = outcomes.condition_on(np.add(*ranks))
    return Difference.from_estimates(compute_auroc(outcomes, first_score), compute_auroc(outcomes, second_score))


def _is_estimable(outcomes: ObservedOutcomes) -> bool:
    min_class_size = min(outcomes.event.sum(), (~outcomes.event & ~outcomes.is_censored).sum())
    return min_class_size >= 2 and outcomes.has_sufficient_follow_up


def _bootstrap_outcomes(
    names: Sequence[str],
    compute_metrics: Callable[[np.ndarray], Sequence[float]],
    outcomes: ObservedOutcomes,
    replicate_count: int,
) -> dict[str, Estimate]:
    """Call `bootstrap_metrics` with the persons and the sampling design of `outcomes`."""
    design = CaseControlDesign(outcomes.event, outcomes.case_control_sizes) if outcomes.case_control_sizes else None
    return bootstrap_metrics(names, compute_metrics, outcomes.person, replicate_count, design)


def _fit_calibration_coefficient(
    design: np.ndarray, outcomes: ObservedOutcomes, logits: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the last coefficient of a fit with offset `logits`, and each row's influence on it in one Newton step."""
    coefficients, hessian = fit_logistic(design, outcomes.event, offset=logits, weights=outcomes.compute_ipcw())
    residuals = outcomes.event - sigmoid(logits + design @ coefficients)
    return coefficients[-1], residuals * (design @ np.linalg.inv(hessian)[-1])
