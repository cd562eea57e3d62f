"""ROC, precision-recall, decision, calibration and cumulative incidence curves.

Each step of a curve aggregates at least `MIN_PATIENTS` persons, so that it discloses no individual's outcome.
"""

import numpy as np
import polars as pl

from chartcast.core.glm import fit_logistic, logit, sigmoid
from chartcast.core.privacy import MIN_PATIENTS
from chartcast.metrics.censoring import ObservedOutcomes
from chartcast.metrics.confidence_intervals import CRITICAL_Z


def select_safe_thresholds(outcomes: ObservedOutcomes, risk: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Select thresholds that leave `MIN_PATIENTS` persons of each class in every risk band, including the outer two.

    Args:
        outcomes: Observed outcome of each row.
        risk: Predicted risk, shape (row_count,).
        candidates: Thresholds to select from, in any order.

    Returns:
        A subset of `candidates` in ascending order.
    """
    order = np.argsort(-risk, kind="stable")
    class_masks = outcomes.event[order], (~outcomes.event & ~outcomes.is_censored)[order]
    classes = [(-risk[order][mask], outcomes.person[order][mask]) for mask in class_masks]

    def is_safe_band(low: float, high: float) -> bool:
        bands = (person[slice(*np.searchsorted(scores, [-high, -low], side="right"))] for scores, person in classes)
        return all(len(np.unique(band[: 100 * MIN_PATIENTS])) >= MIN_PATIENTS for band in bands)

    thresholds = [np.inf]
    for candidate in np.unique(candidates)[::-1]:
        if is_safe_band(candidate, thresholds[-1]) and is_safe_band(-np.inf, candidate):
            thresholds.append(candidate)
    return np.array(thresholds[:0:-1])


def compute_threshold_metrics(outcomes: ObservedOutcomes, risk: np.ndarray, thresholds: np.ndarray) -> pl.DataFrame:
    """Compute classification metrics and net benefit, where a risk at or above a threshold is positive.

    Net benefit is that of decision curve analysis (Vickers and Elkin, 2006). Rows are weighted as in
    `compute_binary_metrics`.

    Args:
        outcomes: Observed outcome of each row.
        risk: Predicted risk, shape (row_count,).
        thresholds: Threshold probabilities in ascending order.

    Returns:
        One row per threshold, with the columns `threshold`, `flagged` (the fraction of positive rows), `sensitivity`,
        `specificity`, `ppv`, `npv`, `net_benefit` and `net_benefit_of_all` (the treat-all strategy).
    """
    band_index, threshold_count = np.searchsorted(thresholds, risk, side="right"), len(thresholds)

    def sum_above(row_weights: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the weight at or above each threshold, and the total weight, which is NaN instead of 0."""
        sums = np.bincount(band_index, row_weights, threshold_count + 1)[::-1].cumsum()[::-1]
        return sums[1:], sums[0] or np.nan

    outcomes = outcomes.condition_on(risk)
    weights = outcomes.compute_ipcw()
    true_positives, event_weight = sum_above(weights * outcomes.event)
    false_positives, non_event_weight = sum_above(weights * ~outcomes.event)
    positive_fraction = np.divide(*sum_above(outcomes.get_population_weights(weights)))
    true_negatives, false_negatives = non_event_weight - false_positives, event_weight - true_positives
    ppv, overall_risk = true_positives / (true_positives + false_positives), outcomes.estimate_risk()
    threshold_odds = thresholds / np.maximum(1 - thresholds, 1e-9)
    return pl.DataFrame(
        {
            "threshold": thresholds,
            "flagged": positive_fraction,
            "sensitivity": true_positives / event_weight,
            "specificity": true_negatives / non_event_weight,
            "ppv": ppv,
            "npv": true_negatives / (true_negatives + false_negatives),
            "net_benefit": positive_fraction * (ppv - (1 - ppv) * threshold_odds),
            "net_benefit_of_all": overall_risk - (1 - overall_risk) * threshold_odds,
        }
    )


def compute_operating_curve(outcomes: ObservedOutcomes, risk: np.ndarray, quantile_count: int = 200) -> pl.DataFrame:
    """Compute the points of the ROC, precision-recall and decision curves.

    Args:
        outcomes: Observed outcome of each row.
        risk: Predicted risk, shape (row_count,).
        quantile_count: Number of candidate thresholds from the quantiles of all risks, and again from those of the rows
            with an event. Candidates are rounded to two significant digits.

    Returns:
        The result of `compute_threshold_metrics` at the candidates that `select_safe_thresholds` retains.
    """
    levels = np.linspace(0, 1, quantile_count)
    quantiles = [value for risks in (risk, risk[outcomes.event]) if len(risks) for value in np.quantile(risks, levels)]
    candidates = np.array([_round_risk(value) for value in quantiles])
    return compute_threshold_metrics(outcomes, risk, select_safe_thresholds(outcomes, risk, candidates))


def compute_calibration_curve(outcomes: ObservedOutcomes, risk: np.ndarray, point_count: int = 50) -> pl.DataFrame:
    """Fit a smooth calibration curve: an IPCW logistic regression on a restricted cubic spline of the logit of risk.

    Args:
        outcomes: Observed outcome of each row.
        risk: Predicted risk, shape (row_count,).
        point_count: Number of evenly spaced predicted risks at which the curve is evaluated.

    Returns:
        The columns `predicted`, `observed`, `low` and `high`. The 95% confidence band uses the cluster-robust
        (sandwich) covariance, which allows several rows per person.
    """
    logits, weights = logit(risk), outcomes.condition_on(risk).compute_ipcw()
    knot_levels = [0.05, 0.35, 0.65, 0.95] if outcomes.event.sum() >= 100 else [0.1, 0.5, 0.9]
    knots = np.unique(np.quantile(logits, knot_levels))
    design = _build_spline_basis(logits, knots)
    coefficients, hessian = fit_logistic(design, outcomes.event, weights=weights)
    _, person_index = np.unique(outcomes.person, return_inverse=True)
    row_scores = design.T * (weights * (outcomes.event - sigmoid(design @ coefficients)))
    influence = np.linalg.solve(hessian, np.array([np.bincount(person_index, scores) for scores in row_scores]))

    predicted = np.linspace(*compute_safe_range(outcomes, risk), point_count)
    basis = _build_spline_basis(logit(predicted), knots)
    fitted_logits = basis @ coefficients
    margin = CRITICAL_Z * np.sqrt(np.einsum("pi,ij,pj->p", basis, influence @ influence.T, basis))
    curve_logits = {"observed": fitted_logits, "low": fitted_logits - margin, "high": fitted_logits + margin}
    return pl.DataFrame({"predicted": predicted} | {name: sigmoid(values) for name, values in curve_logits.items()})


def compute_safe_range(outcomes: ObservedOutcomes, risk: np.ndarray) -> tuple[float, float]:
    """Return the 1st and 99th percentiles of `risk` over the persons in `outcomes`, to two significant digits.

    The range is narrowed until `MIN_PATIENTS` persons lie at or beyond each end, but not past the median.
    """
    rows = pl.DataFrame({"person": outcomes.person, "risk": risk})
    by_person = rows.group_by("person").agg(low=pl.min("risk"), high=pl.max("risk"))
    rank = min(max(MIN_PATIENTS, by_person.height // 100), (by_person.height + 1) // 2)
    return _round_risk(by_person["low"].sort()[rank - 1]), _round_risk(by_person["high"].sort()[-rank])


def compute_incidence_curve(outcomes: ObservedOutcomes, times: np.ndarray) -> pl.DataFrame:
    """Compute the Aalen-Johansen cumulative incidence curve.

    Args:
        outcomes: Observed outcome of each row.
        times: Candidate times up to the horizon, in ascending order. One is retained if at least `MIN_PATIENTS` persons
            had the event since the previous retained time, and either none or at least as many had it afterwards.

    Returns:
        The columns `time` and `incidence`, starting at time 0.
    """

    def count_persons_with_event(start: int, end: int) -> int:
        return outcomes.count_persons(outcomes.event & (outcomes.time > start) & (outcomes.time <= end))

    safe_times = [0]
    for time in times:
        is_safe_step = count_persons_with_event(safe_times[-1], time) >= MIN_PATIENTS
        if is_safe_step and not 0 < count_persons_with_event(time, times[-1]) < MIN_PATIENTS:
            safe_times.append(int(time))
    event_fractions = outcomes.compute_ipcw()[outcomes.event] / outcomes.sampling_weight.sum()
    incidence = [event_fractions[outcomes.time[outcomes.event] <= time].sum() for time in safe_times]
    return pl.DataFrame({"time": safe_times, "incidence": incidence})


def _round_risk(risk: float) -> float:
    return float(f"{risk:.2g}")


def _build_spline_basis(x: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return the truncated power basis of a restricted cubic spline, which is linear beyond the outer knots."""

    def compute_term(knot: float) -> np.ndarray:
        return (np.maximum(x - knot, 0) ** 3 - np.maximum(x - knots[-1], 0) ** 3) / (knots[-1] - knot)

    nonlinear_terms = (compute_term(knot) - compute_term(knots[-2]) for knot in knots[:-2])
    return np.column_stack([np.ones_like(x), x, *nonlinear_terms])
