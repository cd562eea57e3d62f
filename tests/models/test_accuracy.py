"""Tests of each model's predictions against the true risks of simulated patients."""

from functools import cache
from typing import NamedTuple

import polars as pl
import pytest
from support.factories import compute_risk_error, get_simulation, replace_study_keys

import chartcast
from chartcast.models import MODELS

# The maximum mean absolute error of the five- and ten-year risks. The limit is higher for a model that cannot represent
# the simulated interaction, or that reads only one of its two variables.
MAX_ERRORS = {
    "hybrid": 0.11,
    "time-lstm": 0.10,
    "trees": 0.10,
    "resnet": 0.17,
    "lstm-concat": 0.16,
    "gru-concat": 0.16,
    "forest": 0.17,
    "logistic": 0.16,
}
MAX_ERROR_RELATIVE_TO_CONSTANT = 0.85

# The effect of the haemoglobin trend changes sign with anticoagulation, a static fact that these models do not read.
# In the whole cohort the two effects nearly cancel, so these models are scored on the anticoagulated patients only.
SERIES_ONLY_MODELS = {"lstm"}


class SimulatedSubset(NamedTuple):
    tables: dict[str, pl.DataFrame]
    truth: pl.DataFrame


def select_anticoagulated(simulation):
    ids = simulation.tables["patients"].filter(anticoagulant="yes")["id"].to_list()
    tables = {name: table.filter(pl.col("id").is_in(ids)) for name, table in simulation.tables.items()}
    return SimulatedSubset(tables, simulation.truth.filter(pl.col("patient").is_in(ids)))


@cache
def train_predictor(model_name, is_anticoagulated_only=False, **settings):
    simulation = get_simulation("survival", 5000)
    study = replace_study_keys(simulation.study, model={"name": model_name, "bin": "6mo", "members": 1} | settings)
    data = select_anticoagulated(simulation).tables if is_anticoagulated_only else None
    return chartcast.train(study, data=data, folds=0).predictor


def get_test_cohort():
    return get_simulation("survival", 2000, seed=1)


def compute_constant_error(cohort):
    """Return the lowest error of any prediction that is the same for all patients: that of each horizon's median."""
    true_risk = pl.col("true_risk")
    return cohort.truth.select((true_risk - true_risk.median().over("outcome", "horizon")).abs().mean()).item()


@pytest.mark.parametrize("model_name", MODELS)
def test_error_is_well_below_best_constant_prediction(model_name):
    if model_name in SERIES_ONLY_MODELS:
        predictor = train_predictor(model_name, is_anticoagulated_only=True)
        cohort = select_anticoagulated(get_test_cohort())
    else:
        predictor, cohort = train_predictor(model_name), get_test_cohort()
    error = compute_risk_error(predictor, cohort)
    assert error < MAX_ERROR_RELATIVE_TO_CONSTANT * compute_constant_error(cohort)
    if model_name in MAX_ERRORS:
        assert error < MAX_ERRORS[model_name]


@pytest.mark.parametrize("model_name", MODELS)
def test_mean_risk_is_calibrated_when_censoring_depends_on_inputs(model_name):
    cohort = get_test_cohort()
    mean_risk = train_predictor(model_name).predict(cohort.tables)["risk"].mean()
    assert mean_risk == pytest.approx(cohort.truth["true_risk"].mean(), rel=0.1)


@pytest.mark.parametrize("settings", [{}, {"static": "III", "patience": 10}], ids=["defaults", "static-III"])
def test_hybrid_outperforms_both_branches_when_static_fact_and_trend_interact(settings):
    """Static-III has no slopes, so only the fusion network can learn the interaction, which takes about ten epochs."""
    predictors = train_predictor("hybrid", **settings), train_predictor("resnet"), train_predictor("lstm")
    hybrid_error, *branch_errors = (compute_risk_error(predictor, get_test_cohort()) for predictor in predictors)
    assert hybrid_error < min(branch_errors) - 0.03


def test_time_gate_outperforms_plain_lstm_when_gap_affects_risk():
    def compute_error(gap):
        # The default inputs include the time since each lab's last result, which would give the plain LSTM the gap.
        model = {"name": "time-lstm", "gap": gap, "members": 1, "inputs": "timed"}
        study = replace_study_keys(get_simulation("diagnoses", 2000).study, model=model)
        return compute_risk_error(chartcast.train(study, folds=0).predictor, get_simulation("diagnoses", 500, seed=1))

    assert compute_error("gate") < compute_error("none") - 0.03
