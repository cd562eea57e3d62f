"""Label dependence: fitting, recalibration and explanations."""

from dataclasses import replace

import numpy as np
import polars as pl
from scipy.special import logsumexp
from support.factories import get_simulation, get_trained_predictor

import chartcast
from chartcast.core.targets import Targets
from chartcast.predictor.calibration import Calibration
from chartcast.predictor.label_dependence import LabelDependence, compute_competing_logits
from chartcast.workflow.model_selection.label_dependence import _fit_dependence_weights


def make_random_dependence(label_count):
    rng = np.random.default_rng(0)
    linear = np.eye(label_count + 1, label_count) + rng.normal(0, 0.1, (label_count + 1, label_count))
    return LabelDependence(linear, rng.normal(0, 0.5, label_count))


def test_competing_logits_equal_leave_one_out_logsumexp():
    logits = np.random.default_rng(0).normal(0, 20, (5, 4))
    expected = np.column_stack([logsumexp(np.delete(logits, label, 1), axis=1) for label in range(4)])
    np.testing.assert_allclose(compute_competing_logits(logits), expected)


def test_fit_recovers_softmax_for_mutually_exclusive_labels():
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 1.5, (5000, 4))
    values = np.eye(4, dtype=bool)[(scores + rng.gumbel(size=scores.shape)).argmax(axis=1)]
    dependence = _fit_dependence_weights(scores, Targets(values, np.ones_like(values), np.arange(4)), 1.0)
    np.testing.assert_allclose(dependence.competing_weights, -1, atol=0.25)  # the softmax, expressed for a single label


def test_compose_applies_calibration_after_label_dependence():
    dependence, logits = make_random_dependence(3), np.random.default_rng(1).normal(size=(6, 3))
    correction = Calibration(np.array([0.5, 1, 2]), np.array([1, 0, -1]))
    np.testing.assert_allclose(dependence.compose(correction)(logits), correction(dependence(logits)))


def test_contributions_sum_to_risk_with_saved_label_dependence(tmp_path):
    independent = get_trained_predictor("logistic", "diagnoses")
    tables = get_simulation("diagnoses", 10, seed=1).tables
    dependence = make_random_dependence(len(independent.task.outputs))
    dependent = replace(independent, ensemble=replace(independent.ensemble, label_dependence=dependence))
    dependent.save(tmp_path / "model")
    scores = chartcast.load(tmp_path / "model").predict(tables, explain=True, reasons=1).drop_nulls("risk")
    np.testing.assert_allclose(scores["risk"], dependent.predict(tables)["risk"].drop_nulls())
    assert (scores["risk"] - independent.predict(tables)["risk"].drop_nulls()).abs().max() > 0.05
    contribution = pl.col("reasons").list.eval(pl.element().struct.field("contribution")).list.sum()
    total = scores.select(pl.col("baseline") + contribution + pl.col("others")).to_series()
    np.testing.assert_allclose(total, scores["risk"])
