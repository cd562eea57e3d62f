"""The mean predicted risk against the true risk, under censoring, repeated rows and case-control sampling.

Simulations use quasi-random (Sobol) draws, so that small cohorts have little sampling error.
"""

import numpy as np
import polars as pl
import pytest
from scipy.stats import norm, qmc
from support.factories import FAST_SETTINGS, make_study, replace_study_keys

import chartcast
from chartcast.core.glm import sigmoid
from chartcast.models import MODELS

HORIZON_DAYS = 1000
TABULAR_MODELS = ["logistic", "trees"]
LABEL_OUTCOME = {"table": "patients", "event": "event"}


def draw_uniforms(count_log2, dimension_count):
    return qmc.Sobol(dimension_count, rng=0).random_base2(count_log2).T


def predict_risks(study, model_name, data=None, **settings):
    """Train on `study`, and return the risks of `data` (by default its own tables) by patient and prediction time."""
    predictor = chartcast.train(replace_study_keys(study, model={"name": model_name} | settings), folds=0).predictor
    scores = predictor.predict(data or {name: table.path for name, table in study.tables.items()})
    return scores.sort(pl.col("patient").cast(int), "predict_at")["risk"].to_numpy()


def make_patients(**columns):
    return pl.DataFrame(columns).with_row_index("id")


CENSORING_DAYS = {
    "fixed": lambda uniform, x: np.where(uniform < 0.7, 840, 1200),
    "early": lambda uniform, x: np.where(uniform < 0.6, 1 + 250 * uniform, 1200),
    "late": lambda uniform, x: 700 + 450 * uniform,
    "risk-dependent": lambda uniform, x: 1 - np.log(uniform) * 1500 * np.exp(-0.7 * x),
}


@pytest.mark.parametrize("model_name", TABULAR_MODELS)
@pytest.mark.parametrize("censoring", CENSORING_DAYS)
def test_mean_risk_is_unbiased_under_censoring(censoring, model_name):
    x_uniform, event_uniform, censoring_uniform = draw_uniforms(12, 3)
    x = norm.ppf(x_uniform).round(2)
    rate = 0.3 / HORIZON_DAYS * np.exp(0.6 * x)
    event_day, censoring_day = -np.log(event_uniform) / rate, CENSORING_DAYS[censoring](censoring_uniform, x)
    patients = make_patients(x=x, event=event_day <= censoring_day, day=np.minimum(event_day, censoring_day))
    outcomes = {"death": LABEL_OUTCOME | {"time": "day", "time_unit": "days"}}
    task = {"predict_at": "0d", "horizons": [f"{HORIZON_DAYS}d"], "intervals": 3, "outcomes": outcomes}
    risks = predict_risks(make_study(task, patients=(patients, {"columns": ["x"]})), model_name, members=5)
    assert risks.mean() == pytest.approx(np.mean(1 - np.exp(-rate * HORIZON_DAYS)), rel=0.05)


def make_visit_study(patients, visit_counts, **task):
    """Return a study that predicts at each patient's first `visit_counts` days."""
    ids = np.repeat(patients["id"].to_numpy(), visit_counts)
    visits = pl.DataFrame({"id": ids}).with_columns(day=pl.int_range(pl.len()).over("id"))
    predict_at = {"table": "visits", "column": "day", "time_unit": "days"}
    task = {"predict_at": predict_at, "outcomes": {"event": LABEL_OUTCOME}} | task
    return make_study(task, patients=(patients, {"columns": ["x"]}), visits=(visits, {"time": "day"}))


@pytest.mark.parametrize("model_name", TABULAR_MODELS)
@pytest.mark.parametrize("frailty_effect", [0, 0.8], ids=["uninformative", "informative"])
def test_mean_risk_per_row_is_unbiased_with_skewed_visit_counts(frailty_effect, model_name):
    x_uniform, frailty_uniform, event_uniform = draw_uniforms(11, 3)
    x, frailty = norm.ppf(x_uniform).round(2), norm.ppf(frailty_uniform)
    true_risk, visit_counts = sigmoid(0.7 * x + frailty_effect * frailty - 1), np.ceil(2 * np.exp(0.8 * frailty))
    study = make_visit_study(make_patients(x=x, event=event_uniform < true_risk), visit_counts.astype(int))
    expected = np.average(true_risk, weights=visit_counts)
    assert not frailty_effect or true_risk.mean() < 0.85 * expected  # weighting persons equally would fail
    assert predict_risks(study, model_name, members=5).mean() == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("model_name", TABULAR_MODELS)
def test_mean_risk_per_row_is_unbiased_when_rows_stop_at_event(model_name):
    x_uniform, event_uniform = draw_uniforms(11, 2)
    x = norm.ppf(x_uniform).round(2)
    rate = 0.08 * np.exp(0.6 * x)
    event_day = -np.log(event_uniform) / rate
    patients = make_patients(x=x, event=event_day <= 20, day=np.minimum(event_day, 20))
    visit_counts = np.minimum(np.ceil(event_day), 8).astype(int)
    outcomes = {"death": LABEL_OUTCOME | {"time": "day", "time_unit": "days"}}
    study = make_visit_study(patients, visit_counts, horizons=["3d"], intervals=2, outcomes=outcomes)
    expected = np.average(1 - np.exp(-3 * rate), weights=visit_counts)
    assert predict_risks(study, model_name, members=5).mean() == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("model_name", [*TABULAR_MODELS, "forest"])
def test_frequent_attenders_have_influence_of_ordinary_patients(model_name):
    x_uniform, event_uniform = draw_uniforms(10, 2)
    x, event = norm.ppf(x_uniform).round(2), event_uniform < 0.1
    x[:3], event[:3] = [-1, 0, 1], True
    patients = make_patients(x=x, event=event)
    single_visit_study = make_visit_study(patients, 1)
    lookalikes = {name: table.path.head(3) for name, table in single_visit_study.tables.items()}
    expected = predict_risks(single_visit_study, model_name, lookalikes)
    study = make_visit_study(patients, np.where(np.arange(len(x)) < 3, 200, 1))
    np.testing.assert_allclose(predict_risks(study, model_name, lookalikes), expected, atol=0.04)


@pytest.mark.parametrize("model_name", TABULAR_MODELS)
def test_case_control_sample_gives_population_risks(model_name):
    """With unit normal inputs of mean 1 in cases and 0 in controls, the population logit is linear in x."""
    (uniform,), prevalence = draw_uniforms(11, 1), 0.02
    is_case = np.arange(len(uniform)) < len(uniform) // 2
    x = (norm.ppf(uniform) + is_case).round(2)
    task = {"predict_at": "0d", "outcomes": {"case": LABEL_OUTCOME | {"prevalence": prevalence}}}
    study = make_study(task, patients=(make_patients(x=x, event=is_case), {"columns": ["x"]}))
    risks, true_risks = predict_risks(study, model_name, members=5), sigmoid(np.log(1 / 49) + x - 0.5)
    population_weight = np.where(is_case, prevalence, 1 - prevalence)
    assert np.average(risks, weights=population_weight) == pytest.approx(prevalence, rel=0.05)
    # Priors that counted 1,024 cases as 41 would shrink the risks towards the prevalence.
    assert np.average(np.abs(risks - true_risks), weights=population_weight) < 0.2 * prevalence


@pytest.mark.parametrize("model_name", MODELS)
def test_every_model_uses_sampling_weights(model_name, monkeypatch):
    """Half of the patients with each x have the event. Only the weights make the risk 0.1 or 0.9."""
    monkeypatch.setattr("chartcast.predictor.calibration.MIN_EVENTS", 10**6)  # calibration would hide a model's bias
    index = np.arange(400)
    is_high_risk, event = index % 2 == 1, index // 2 % 2 == 1
    patients = make_patients(x=2.0 * is_high_risk, event=event, weight=np.where(is_high_risk == event, 9, 1))
    labs = patients.select("id", day=-1, test=pl.lit("a"), value="x")
    weight = {"table": "patients", "column": "weight"}
    study = make_study(
        {"predict_at": "0d", "weight": weight, "outcomes": {"event": LABEL_OUTCOME}},
        patients=(patients, {"columns": ["x"]}),
        labs=(labs, {"time": "day", "code": "test", "value": "value"}),
    )
    is_network = "epochs" in FAST_SETTINGS[model_name]
    settings = {"members": 1} | ({"epochs": 5, "learning_rate": 0.01} if is_network else {})
    risks = predict_risks(study, model_name, **settings)
    assert risks[~is_high_risk].mean() < 0.3 < 0.7 < risks[is_high_risk].mean()
