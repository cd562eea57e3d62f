"""Metrics under censoring, delayed entry and sampling weights, compared with the fully observed population."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from sklearn import metrics as sklearn_metrics

from chartcast.core.cohort import Status
from chartcast.core.glm import sigmoid
from chartcast.metrics import curves
from chartcast.metrics.binary import compute_auroc, compute_auroc_difference, compute_binary_metrics
from chartcast.metrics.censoring import ObservedOutcomes
from chartcast.metrics.multilabel import compute_multilabel_metrics

HORIZON = 10**9
DESIGNS = {
    "fixed": {"censoring": lambda rng, hazard: rng.choice([0.45, 2], len(hazard))},
    "early": {"censoring": lambda rng, hazard: rng.choice([0.1, 50], len(hazard)) * rng.random(len(hazard))},
    "late": {"censoring": lambda rng, hazard: rng.uniform(0.8, 1.1, len(hazard))},
    "high-risk-censored": {"censoring": lambda rng, hazard: rng.exponential(0.5 / hazard)},
    "low-risk-censored": {"censoring": lambda rng, hazard: rng.exponential(0.5 + 3 * hazard)},
    "delayed-entry": {"entry": lambda rng, hazard: rng.uniform(-0.5, 1.2, len(hazard))},
    "risk-dependent-entry": {"entry": lambda rng, hazard: rng.uniform(-0.5, 0.9, len(hazard)) * hazard / (1 + hazard)},
    "sampling-weights": {"event_free_fraction": 0.3},
}
DESIGNS["combined"] = DESIGNS["high-risk-censored"] | DESIGNS["delayed-entry"] | {"event_free_fraction": 0.6}


def simulate_population(person_count, seed, competing_hazard=0.2):
    """Return the uncensored outcomes, the true risks and the hazards."""
    rng = np.random.default_rng(seed)
    hazard = np.exp(rng.normal(-1.3, 0.9, person_count))
    total_hazard = hazard + competing_hazard
    time = (rng.exponential(1 / total_hazard) * HORIZON).astype(np.int64) + 1
    status = np.where(rng.random(person_count) < hazard / total_hazard, Status.EVENT, Status.COMPETING_EVENT)
    risk = hazard / total_hazard * -np.expm1(-total_hazard)
    return ObservedOutcomes(status.astype(np.int8), time, np.arange(person_count), HORIZON), risk, hazard


def observe_population(population, seed, censoring=None, entry=None, event_free_fraction=None):
    """Return the outcomes and the true risks of the rows that a study with this design would have."""
    (outcomes, risk, hazard), rng = population, np.random.default_rng([seed, 1])
    is_included = np.ones(len(risk), bool)
    entry_time = np.maximum(entry(rng, hazard), 0) if entry else 0
    if entry:
        outcomes = replace(outcomes, entry=(entry_time * HORIZON).astype(np.int64))
        is_included &= outcomes.entry < outcomes.time
    if censoring:
        censoring_time = (np.minimum(entry_time + censoring(rng, hazard), 9) * HORIZON).astype(np.int64) + 1
        status = np.where(censoring_time < outcomes.time, Status.CENSORED, outcomes.status)
        outcomes = replace(outcomes, status=status, time=np.minimum(outcomes.time, censoring_time))
    if event_free_fraction:
        probability = np.where(outcomes.event, 1, event_free_fraction)
        outcomes = replace(outcomes, weight=1 / probability)
        is_included &= rng.random(len(risk)) < probability
    return outcomes[is_included], risk[is_included]


def compute_point_estimates(outcomes, risk):
    return {name: estimate.value for name, estimate in compute_binary_metrics(outcomes, risk, 0).items()}


def simulate_case_control_sample(seed, prevalence=0.02, class_size=150):
    """Return outcomes and true risks, for a marker that is N(1, 1) in cases and N(0, 1) in controls."""
    event = np.repeat([True, False], class_size)
    marker = np.random.default_rng(seed).normal(event)
    weight = 2 * np.where(event, prevalence, 1 - prevalence)
    outcomes = ObservedOutcomes(event.astype(np.int8), np.zeros(len(event)), np.arange(len(event)), weight=weight)
    risk = sigmoid(marker - 0.5 + np.log(prevalence / (1 - prevalence)))
    return replace(outcomes, case_control_sizes=(class_size, class_size)), risk


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("design", DESIGNS)
def test_perfect_model_has_metrics_of_population(design, seed):
    population = simulate_population(40_000, seed)
    event, risk = population[0].event, population[1]
    actual = compute_point_estimates(*observe_population(population, seed, **DESIGNS[design]))
    assert actual["observed_to_expected"] == pytest.approx(1, abs=0.05)
    assert actual["mean_risk"] == pytest.approx(risk.mean(), rel=0.03)
    assert actual["auroc"] == pytest.approx(sklearn_metrics.roc_auc_score(event, risk), abs=0.015)
    assert actual["brier"] == pytest.approx(sklearn_metrics.brier_score_loss(event, risk), rel=0.03)
    assert actual["calibration_slope"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("design", DESIGNS)
def test_curves_match_those_of_population(design):
    population, thresholds = simulate_population(40_000, 0), np.array([0.15, 0.3])
    outcomes, risk = observe_population(population, 0, **DESIGNS[design])
    expected = curves.compute_threshold_metrics(*population[:2], thresholds)
    np.testing.assert_allclose(curves.compute_threshold_metrics(outcomes, risk, thresholds), expected, atol=0.025)

    calibration = curves.compute_calibration_curve(outcomes, risk).filter(pl.col("predicted") < 0.5)
    np.testing.assert_allclose(calibration["observed"], calibration["predicted"], atol=0.03)

    incidence = curves.compute_incidence_curve(outcomes.condition_on(risk), np.array([HORIZON // 3, HORIZON]))
    expected_incidence = [(population[0].event & (population[0].time <= time)).mean() for time in incidence["time"]]
    np.testing.assert_allclose(incidence["incidence"], expected_incidence, rtol=0.05)


def test_stratification_hardly_changes_metrics_under_independent_censoring():
    outcomes, risk = observe_population(simulate_population(2000, 0), 0, **DESIGNS["fixed"])
    expected = compute_point_estimates(outcomes.condition_on(np.zeros(len(risk))), risk)
    actual = compute_point_estimates(outcomes, risk)
    for name in ("auroc", "brier", "observed_risk"):
        assert actual[name] == pytest.approx(expected[name], abs=0.01)


def test_intervals_have_nominal_coverage_with_censoring_entry_and_weights():
    true_values = compute_point_estimates(*simulate_population(400_000, 10**6)[:2])
    design = DESIGNS["combined"] | DESIGNS["late"]
    samples = [
        compute_binary_metrics(*observe_population(simulate_population(1500, seed), seed, **design), 100)
        for seed in range(100)
    ]
    for name in ("auroc", "brier", "observed_to_expected"):
        assert np.mean([sample[name].low <= true_values[name] <= sample[name].high for sample in samples]) >= 0.88, name


def test_weighted_risk_with_delayed_entry_matches_plain_loop():
    outcomes, _ = observe_population(simulate_population(600, 0), 0, **DESIGNS["combined"])
    step = HORIZON // 10  # ties between entries, events and censoring
    outcomes = replace(outcomes, time=(outcomes.time // step + 1) * step, entry=outcomes.entry // step * step)
    survival, expected = 1.0, 0.0
    for time in range(step, HORIZON + 1, step):
        at_risk = outcomes.weight * ((outcomes.entry < time) & (time <= outcomes.time))
        exits = at_risk * (outcomes.time == time) / at_risk.sum()
        expected += survival * exits[outcomes.status == Status.EVENT].sum()
        survival *= 1 - exits[outcomes.status != Status.CENSORED].sum()
    assert outcomes.estimate_risk() == pytest.approx(expected)


def test_event_in_risk_set_of_one_leaves_weight_for_later_entrants():
    time, entry = np.array([2] + [200] * 50), np.array([0] + [3] * 50)
    outcomes = ObservedOutcomes((time == 2).astype(np.int8), time, np.arange(51), 100, entry=entry)
    assert outcomes.estimate_risk() == pytest.approx(1 / 5)


def test_paired_difference_uses_same_weights_for_both_scores():
    outcomes, risk = observe_population(simulate_population(1500, 0), 0, **DESIGNS["high-risk-censored"])
    noisy_risk = risk + np.random.default_rng(1).normal(0, 0.2, len(risk))
    forward, backward = (compute_auroc_difference(outcomes, *pair) for pair in ((risk, noisy_risk), (noisy_risk, risk)))
    assert forward.value == pytest.approx(-backward.value) and forward.low > 0

    outcomes = outcomes.condition_on(risk)
    expected = sklearn_metrics.roc_auc_score(outcomes.event, noisy_risk, sample_weight=outcomes.compute_ipcw())
    assert compute_auroc(outcomes, noisy_risk).value == pytest.approx(expected)


def test_weighted_metrics_match_scikit_learn():
    outcomes, risk = simulate_case_control_sample(0)
    weight = outcomes.weight * np.random.default_rng(0).uniform(0.5, 2, len(risk))
    outcomes, event = replace(outcomes, weight=weight), outcomes.event
    actual = compute_point_estimates(outcomes, risk)
    assert not outcomes.supports_delong
    assert actual["auroc"] == pytest.approx(sklearn_metrics.roc_auc_score(event, risk, sample_weight=weight))
    assert actual["auprc"] == pytest.approx(sklearn_metrics.average_precision_score(event, risk, sample_weight=weight))
    assert actual["brier"] == pytest.approx(sklearn_metrics.brier_score_loss(event, risk, sample_weight=weight))
    assert actual["observed_to_expected"] == pytest.approx(weight @ event / (weight @ risk))
    points = curves.compute_threshold_metrics(outcomes, risk, np.array([0.03])).row(0, named=True)
    assert points["ppv"] == pytest.approx(sklearn_metrics.precision_score(event, risk >= 0.03, sample_weight=weight))
    assert points["flagged"] == pytest.approx(np.average(risk >= 0.03, weights=weight))


def test_weighted_multilabel_metrics_equal_those_of_repeated_rows():
    rng = np.random.default_rng(0)
    risks, weight = rng.beta(1, 3, (60, 4)), rng.integers(1, 5, 60)
    labels, rows = rng.random(risks.shape) < risks, np.repeat(np.arange(60), weight)
    expected = compute_multilabel_metrics(labels[rows], risks[rows], rows, 2)
    for name, actual in compute_multilabel_metrics(labels, risks, np.arange(60), 2, weight=weight).items():
        assert (actual.value, actual.low) == pytest.approx((expected[name].value, expected[name].low)), name


@pytest.mark.parametrize("row_step", [1, 3], ids=["whole-sample", "subgroup"])
def test_case_control_bootstrap_has_variance_of_design(row_step):
    def compute_ratio(seed, replicate_count):
        outcomes, risk = simulate_case_control_sample(seed)
        rows = np.random.default_rng([seed, 1]).random(len(risk)) < 1 / row_step
        return compute_binary_metrics(outcomes[rows], risk[rows], replicate_count)["observed_to_expected"]

    expected = np.std([compute_ratio(seed, 0).value for seed in range(200)])
    actual = np.mean([compute_ratio(seed, 100).replicates.std() for seed in range(10)])
    assert actual == pytest.approx(expected, rel=0.2)
