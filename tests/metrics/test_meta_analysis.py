"""Random-effects pooling, compared with a plain calculation and with simulated sites."""

from math import isnan, sqrt

import numpy as np
import pytest
from scipy import special, stats

from chartcast.metrics.confidence_intervals import Estimate
from chartcast.metrics.meta_analysis import pool_estimates

INVERSE_TRANSFORMS = {"logit": special.expit, "log": np.exp, "identity": np.asarray}
CRITICAL_Z = stats.norm.ppf(0.975)


def make_estimates(values, standard_errors, scale="identity"):
    return [
        Estimate(*INVERSE_TRANSFORMS[scale](value + CRITICAL_Z * error * np.array([0, -1, 1])))
        for value, error in zip(values, standard_errors, strict=True)
    ]


@pytest.mark.parametrize("scale", INVERSE_TRANSFORMS)
@pytest.mark.parametrize("values", [[0.2, 0.9, 0.5, 1.4, 0.6], [0.5, 0.52, 0.49, 0.5, 0.51]], ids=["varied", "alike"])
def test_pool_estimates_matches_plain_calculation(scale, values):
    standard_errors, low, high = [0.1, 0.2, 0.15, 0.3, 0.12], 0.0, 10.0
    for _ in range(100):
        tau_squared = (low + high) / 2
        weights = [1 / (error**2 + tau_squared) for error in standard_errors]
        mean = sum(weight * value for weight, value in zip(weights, values, strict=True)) / sum(weights)
        q_statistic = sum(weight * (value - mean) ** 2 for weight, value in zip(weights, values, strict=True))
        low, high = (tau_squared, high) if q_statistic > 4 else (low, tau_squared)
    variance = max(q_statistic / 4, 1) / sum(weights)
    limits = stats.t.interval(0.95, 4, mean, sqrt(variance))
    prediction_limits = stats.t.interval(0.95, 3, mean, sqrt(variance + tau_squared))
    expected = INVERSE_TRANSFORMS[scale](np.array([mean, *limits, *prediction_limits]))

    actual = pool_estimates(make_estimates(values, standard_errors, scale), scale)
    assert [actual.value, actual.low, actual.high, actual.prediction_low, actual.prediction_high] == pytest.approx(
        expected
    )
    assert (actual.tau, actual.site_count) == pytest.approx((sqrt(tau_squared), 5), abs=1e-9)


def test_pool_estimates_omits_estimates_without_finite_interval():
    usable, unusable = Estimate(0.7, 0.6, 0.8), [Estimate(np.nan), Estimate(1.0), Estimate(0.9, 0.8, 1.0)]
    assert isnan(pool_estimates([], "logit").value) and isnan(pool_estimates(unusable, "logit").value)
    one_site = pool_estimates([usable, *unusable], "logit")
    assert (one_site.value, one_site.low, one_site.high, one_site.site_count) == (0.7, 0.6, 0.8, 1)
    two_sites = pool_estimates([usable, usable], "logit")
    assert two_sites.value == pytest.approx(0.7) and two_sites.tau == 0 and isnan(two_sites.prediction_low)


def test_pooled_interval_has_nominal_coverage_with_few_sites():
    rng, standard_errors = np.random.default_rng(0), np.array([0.05, 0.1, 0.1, 0.2])
    samples = rng.normal(1, np.hypot(standard_errors, 0.3), (500, 4))
    summaries = [pool_estimates(make_estimates(values, standard_errors), "identity") for values in samples]
    assert 0.92 <= np.mean([summary.low <= 1 <= summary.high for summary in summaries]) <= 0.99
