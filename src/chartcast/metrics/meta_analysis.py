"""Random-effects meta-analysis of a metric over sites.

References:
    Paule and Mandel (1982), "Consensus values and weighting factors".
    Knapp and Hartung (2003), "Improved tests for a random effects meta-regression with a single covariate".
    Higgins, Thompson and Spiegelhalter (2009), "A re-evaluation of random-effects meta-analysis".
    Debray et al. (2017), "A guide to systematic review and meta-analysis of prediction model performance".
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import optimize, special

from chartcast.metrics.confidence_intervals import CRITICAL_Z, Estimate

type Scale = Literal["logit", "log", "identity"]
type _Transform = Callable[[np.ndarray], np.ndarray]

_TRANSFORMS: dict[Scale, tuple[_Transform, _Transform]] = {
    "logit": (special.logit, special.expit),
    "log": (np.log, np.exp),
    "identity": (np.asarray, np.asarray),
}


@dataclass(frozen=True)
class PooledEstimate(Estimate):
    """The average of a metric over sites, with its 95% confidence interval.

    Attributes:
        tau: The between-site standard deviation, on the scale of the analysis. NaN with fewer than two sites.
        prediction_low: Lower limit of the 95% prediction interval for a new site. NaN with fewer than three sites.
        prediction_high: Upper limit of that interval.
        site_count: The number of estimates that were pooled.
    """

    tau: float = np.nan
    prediction_low: float = np.nan
    prediction_high: float = np.nan
    site_count: int = 0


def pool_estimates(estimates: Sequence[Estimate], scale: Scale) -> PooledEstimate:
    """Pool independent estimates by inverse variance, with the Paule-Mandel estimate of the between-site variance.

    The confidence interval is Hartung and Knapp's, with a standard error no smaller than the conventional one.

    Args:
        estimates: One for each site. Its standard error is derived from the width of its interval on `scale`. One
            without a finite value and a finite, positive width on that scale is omitted.
        scale: The scale on which the metric is about normal: "logit" for the AUROC and other proportions, "log" for
            observed/expected, and "identity" for the calibration slope.

    Returns:
        The summary on the original scale. It is NaN without usable estimates, and equals the only one if there is one.
    """
    transform, invert = _TRANSFORMS[scale]
    limits = np.array([(estimate.value, estimate.low, estimate.high) for estimate in estimates]).reshape(-1, 3)
    with np.errstate(divide="ignore", invalid="ignore"):
        values, low, high = transform(limits).T
        variances = ((high - low) / (2 * CRITICAL_Z)) ** 2
    is_usable = np.isfinite(values) & np.isfinite(variances) & (variances > 0)
    values, variances, site_count = values[is_usable], variances[is_usable], int(is_usable.sum())
    if site_count < 2:
        value, low, high = limits[is_usable][0].tolist() if site_count else [np.nan] * 3
        return PooledEstimate(value, low, high, site_count=site_count)
    tau_squared = _estimate_between_site_variance(values, variances)
    weights = 1 / (variances + tau_squared)
    mean, signs = np.average(values, weights=weights), np.array([-1, 1])
    # The Hartung-Knapp factor Q / (site_count - 1) is at most 1 at the Paule-Mandel estimate, so it is truncated to 1.
    variance = 1 / weights.sum()
    confidence_limits = invert(mean + signs * special.stdtrit(site_count - 1, 0.975) * np.sqrt(variance))
    prediction_margin = special.stdtrit(site_count - 2, 0.975) * np.sqrt(variance + tau_squared)
    prediction_limits = invert(mean + signs * (prediction_margin if site_count > 2 else np.nan))
    return PooledEstimate(
        value=float(invert(mean)),
        low=float(confidence_limits[0]),
        high=float(confidence_limits[1]),
        tau=float(np.sqrt(tau_squared)),
        prediction_low=float(prediction_limits[0]),
        prediction_high=float(prediction_limits[1]),
        site_count=site_count,
    )


def _estimate_between_site_variance(values: np.ndarray, variances: np.ndarray) -> float:
    """Return the variance at which the generalized Q statistic equals its degrees of freedom, or 0 if Q is lower."""

    def compute_excess(tau_squared: float) -> float:
        weights = 1 / (variances + tau_squared)
        return weights @ (values - np.average(values, weights=weights)) ** 2 - (len(values) - 1)

    return optimize.brentq(compute_excess, 0, 2 * values.var(ddof=1)) if compute_excess(0) > 0 else 0.0
