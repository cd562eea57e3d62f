"""Metrics, compared with scikit-learn, scikit-survival, dcurves, brute force and known population values."""

import sys
from itertools import product

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sklearn_metrics
from sklearn.linear_model import LogisticRegression

from chartcast.core.glm import logit, sigmoid
from chartcast.metrics import curves
from chartcast.metrics.binary import compute_auroc_difference, compute_binary_metrics
from chartcast.metrics.censoring import ObservedOutcomes
from chartcast.metrics.discrimination import compute_delong_interval, run_delong_test
from chartcast.metrics.multilabel import compute_multilabel_metrics

HORIZON = 10**9


@pytest.fixture
def sksurv():
    """scikit-survival, which the `test` extra installs on Python 3.14 only."""
    if sys.version_info >= (3, 15):
        pytest.skip("scikit-survival does not build on Python 3.15")
    import sksurv.metrics
    import sksurv.nonparametric
    import sksurv.util

    return sksurv


def simulate_binary_outcomes(row_count=800, seed=0):
    """Return outcomes and their true risks, which are rounded so that they have ties."""
    rng = np.random.default_rng(seed)
    risk = sigmoid(rng.normal(-1, 1.3, row_count)).round(2).clip(0.01, 0.99)
    status = (rng.random(row_count) < risk).astype(np.int8)
    return ObservedOutcomes(status, np.zeros(row_count), np.arange(row_count)), risk


def simulate_survival_outcomes(person_count=800, seed=0, rows_per_person=1, *, censored=True, competing=False):
    """Return outcomes and their true risks. Both are strongly correlated within a person, as for repeated visits."""
    rng = np.random.default_rng(seed)
    person = np.repeat(np.arange(person_count), rows_per_person)
    hazard = np.exp(rng.normal(-1, 1, person_count)[person] + rng.normal(0, 0.2, len(person)))
    competing_time = rng.exponential(2, person_count)[person] if competing else np.inf
    censoring_time = rng.exponential(2, person_count)[person] if censored else 9
    event_time = rng.exponential(1, person_count)[person] / hazard
    times_by_status = np.array(np.broadcast_arrays(censoring_time, event_time, competing_time))
    status = times_by_status.argmin(axis=0).astype(np.int8)
    time = (times_by_status.min(axis=0) * HORIZON).astype(np.int64)
    return ObservedOutcomes(status, time, person, HORIZON), -np.expm1(-hazard)


def get_point_estimates(estimates):
    return {name: estimate.value for name, estimate in estimates.items()}


def test_binary_metrics_match_scikit_learn():
    outcomes, risk = simulate_binary_outcomes()
    actual, event = get_point_estimates(compute_binary_metrics(outcomes, risk, 0)), outcomes.event
    assert actual["auroc"] == pytest.approx(sklearn_metrics.roc_auc_score(event, risk))
    assert actual["auprc"] == pytest.approx(sklearn_metrics.average_precision_score(event, risk))
    assert actual["brier"] == pytest.approx(sklearn_metrics.brier_score_loss(event, risk))
    assert actual["observed_to_expected"] == pytest.approx(event.mean() / risk.mean())
    regression = LogisticRegression(C=np.inf, tol=1e-10).fit(logit(risk)[:, None], event)
    assert actual["calibration_slope"] == pytest.approx(regression.coef_[0, 0], abs=1e-4)
    assert sigmoid(logit(risk) + actual["calibration_intercept"]).mean() == pytest.approx(event.mean())


def test_ipcw_metrics_match_scikit_survival(sksurv):
    outcomes, risk = simulate_survival_outcomes()
    unstratified = outcomes.condition_on(np.zeros(len(outcomes)))
    actual = get_point_estimates(compute_binary_metrics(unstratified, risk, 0))
    survival = sksurv.util.Surv.from_arrays(outcomes.status == 1, outcomes.time)
    (expected_auroc,), _ = sksurv.metrics.cumulative_dynamic_auc(survival, survival, risk, [HORIZON])
    _, (expected_brier,) = sksurv.metrics.brier_score(survival, survival, 1 - risk[:, None], [HORIZON])
    assert actual["auroc"] == pytest.approx(expected_auroc)
    assert actual["brier"] == pytest.approx(expected_brier)


@pytest.mark.parametrize("time_resolution", [1, HORIZON // 8], ids=["distinct-times", "tied-times"])
@pytest.mark.parametrize("competing", [False, True], ids=["kaplan-meier", "aalen-johansen"])
def test_estimate_risk_matches_scikit_survival(competing, time_resolution, sksurv):
    outcomes, _ = simulate_survival_outcomes(competing=competing)
    status, time = outcomes.status, (outcomes.time // time_resolution + 1) * time_resolution
    if competing:
        times, (_, incidence, _) = sksurv.nonparametric.cumulative_incidence_competing_risks(status.astype(int), time)
    else:
        times, survival = sksurv.nonparametric.kaplan_meier_estimator(status == 1, time)
        incidence = 1 - survival
    actual = ObservedOutcomes(status, time, outcomes.person, HORIZON).estimate_risk()
    assert actual == pytest.approx(incidence[times <= HORIZON][-1])


@pytest.mark.parametrize("threshold", [0.1, 0.3, 0.5])
def test_predictive_values_under_censoring_equal_risk_on_each_side_of_threshold(threshold):
    outcomes, risk = simulate_survival_outcomes(2000, competing=True)
    stratified = outcomes.condition_on(1.0 * (risk >= threshold))
    actual = curves.compute_threshold_metrics(stratified, risk, np.array([threshold]))
    assert actual["ppv"].item() == pytest.approx(outcomes[risk >= threshold].estimate_risk())
    assert actual["npv"].item() == pytest.approx(1 - outcomes[risk < threshold].estimate_risk())


def test_delong_matches_brute_force():
    outcomes, first_score = simulate_binary_outcomes(90)
    second_score, event = (first_score + np.random.default_rng(1).normal(0, 0.2, 90)).round(1), outcomes.event
    concordance = np.array(
        [
            [[(case > control) + (case == control) / 2 for control in score[~event]] for case in score[event]]
            for score in (first_score, second_score)
        ]
    )
    covariance = np.cov(concordance.mean(axis=2)) / event.sum() + np.cov(concordance.mean(axis=1)) / (~event).sum()
    auroc = concordance[0].mean()
    difference, standard_error = auroc - concordance[1].mean(), np.sqrt([1, -1] @ covariance @ [1, -1])

    actual = run_delong_test(first_score, second_score, event)
    assert actual.value == pytest.approx(difference)
    assert actual.p_value == pytest.approx(2 * stats.norm.sf(abs(difference) / standard_error))
    assert (actual.low, actual.high) == pytest.approx(stats.norm.interval(0.95, difference, standard_error))

    logit_interval = stats.norm.interval(0.95, logit(auroc), np.sqrt(covariance[0, 0]) / auroc / (1 - auroc))
    estimate = compute_delong_interval(first_score, event)
    assert (estimate.low, estimate.high) == pytest.approx(sigmoid(np.array(logit_interval)))


# Output of dcurves 1.1.7 (`dca`, models "risk" and "all") on the two seeded cohorts. dcurves is not a test dependency,
# because it does not install on Python 3.14 and requires pandas below 3.
@pytest.mark.parametrize(
    ("simulate_outcomes", "expected_model", "expected_treat_all"),
    [
        (
            simulate_binary_outcomes,
            [0.286038359788, 0.247737430168, 0.166501677852, 0.052108585859],
            [0.281746031746, 0.241620111732, 0.088926174497, -0.371212121212],
        ),
        (
            simulate_survival_outcomes,
            [0.307745442323, 0.270341873979, 0.180653642592, 0.095425857592],
            [0.304731976233, 0.265890187196, 0.118082842336, -0.327329863555],
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value encountered in divide")  # no NPV without negative rows
def test_net_benefit_matches_dcurves(simulate_outcomes, expected_model, expected_treat_all):
    outcomes, risk = simulate_outcomes()
    unstratified = outcomes.condition_on(np.zeros(len(risk)))
    for threshold, model, treat_all in zip(
        [0.055, 0.105, 0.255, 0.505], expected_model, expected_treat_all, strict=True
    ):
        # dcurves estimates censoring within the positive rows for the model, and within all rows for treat-all.
        positive, overall = (
            curves.compute_threshold_metrics(unstratified[rows], risk[rows], np.array([threshold]))
            for rows in (risk >= threshold, risk >= 0)
        )
        assert positive["net_benefit"].item() * np.mean(risk >= threshold) == pytest.approx(model)
        assert overall["net_benefit_of_all"].item() == pytest.approx(treat_all)
        stratified = curves.compute_threshold_metrics(outcomes, risk, np.array([threshold]))
        assert stratified["net_benefit"].item() == pytest.approx(model, abs=0.01)


def test_threshold_metrics_match_scikit_learn():
    outcomes, risk = simulate_binary_outcomes()
    actual = curves.compute_threshold_metrics(outcomes, risk, np.array([0.1, 0.3])).row(1, named=True)
    event, is_positive = outcomes.event, risk >= 0.3
    expected = [
        sklearn_metrics.recall_score(event, is_positive),
        sklearn_metrics.recall_score(~event, ~is_positive),
        sklearn_metrics.precision_score(event, is_positive),
        sklearn_metrics.precision_score(~event, ~is_positive),
    ]
    assert [actual[name] for name in ("sensitivity", "specificity", "ppv", "npv")] == pytest.approx(expected)


@pytest.mark.parametrize(("rows_per_person", "censored"), [(1, False), (1, True), (4, True)])
def test_confidence_intervals_have_nominal_coverage(rows_per_person, censored):
    """With 300 samples and a true coverage of 95%, the probability of a result outside [91%, 98.5%] is 1 in 300."""
    population = simulate_survival_outcomes(400_000, seed=10**6, censored=False)
    true_values = get_point_estimates(compute_binary_metrics(*population, 0))
    samples = [
        compute_binary_metrics(*simulate_survival_outcomes(500, seed, rows_per_person, censored=censored), 200)
        for seed in range(300)
    ]
    for name in ("auroc", "brier", "observed_to_expected", "calibration_slope"):
        coverage = np.mean([estimates[name].low <= true_values[name] <= estimates[name].high for estimates in samples])
        assert 0.91 <= coverage <= 0.985, name


def test_paired_auroc_test_has_nominal_type_1_error_with_repeated_rows(monkeypatch):
    monkeypatch.setattr("chartcast.metrics.binary.choose_replicate_count", lambda _: 100)
    rejections = []
    for seed in range(200):
        outcomes, risk = simulate_survival_outcomes(200, seed, rows_per_person=3)
        noise = np.random.default_rng(seed + 1000).normal(0, 0.15, (2, 200))[:, outcomes.person]
        rejections.append(compute_auroc_difference(outcomes, *(risk + noise)).p_value < 0.05)
    assert 0.015 <= np.mean(rejections) <= 0.095


def test_calibration_curve_recovers_known_miscalibration():
    outcomes, risk = simulate_binary_outcomes(30_000)
    curve = curves.compute_calibration_curve(outcomes, sigmoid(2 * logit(risk) + 0.5))
    np.testing.assert_allclose(curve["observed"], sigmoid((logit(curve["predicted"].to_numpy()) - 0.5) / 2), atol=0.02)


def test_operating_curve_has_min_patients_of_each_class_in_every_band():
    outcomes, risk = simulate_survival_outcomes(300, rows_per_person=5, censored=False)
    thresholds = curves.compute_operating_curve(outcomes, risk)["threshold"]
    assert len(thresholds) >= 3
    band_index = np.searchsorted(thresholds, risk, side="right")
    for band, has_event in product(range(len(thresholds) + 1), (True, False)):
        assert len(set(outcomes.person[(band_index == band) & (outcomes.event == has_event)])) >= 11


def test_multilabel_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    risks = rng.beta(1, 3, (300, 6))
    labels = rng.random(risks.shape) < risks
    actual = get_point_estimates(compute_multilabel_metrics(labels, risks, np.arange(300) // 2, top_k=3))
    for average in ("micro", "macro"):
        expected_auroc = sklearn_metrics.roc_auc_score(labels, risks, average=average)
        expected_auprc = sklearn_metrics.average_precision_score(labels, risks, average=average)
        assert actual[f"{average}_auroc"] == pytest.approx(expected_auroc)
        assert actual[f"{average}_auprc"] == pytest.approx(expected_auprc)
    is_predicted = risks >= np.sort(risks, axis=1)[:, [-3]]
    expected = sklearn_metrics.precision_recall_fscore_support(labels, is_predicted, average="micro")[:3]
    assert (actual["precision"], actual["recall"], actual["f1"]) == pytest.approx(expected)

    mask = rng.random(risks.shape) < 0.6
    actual = get_point_estimates(compute_multilabel_metrics(labels, risks, np.arange(300), 1, mask))
    top_label = np.where(mask, risks, -1).argmax(axis=1)
    assert actual["micro_auroc"] == pytest.approx(sklearn_metrics.roc_auc_score(labels[mask], risks[mask]))
    assert actual["precision"] == pytest.approx(labels[np.arange(300), top_label][mask.any(axis=1)].mean())
