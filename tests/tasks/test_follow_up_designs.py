"""Censoring patterns, delayed entry and sampling weights, against simulated cohorts with known risks."""

import numpy as np
import polars as pl
import pytest
from support.factories import count_exclusions, list_outcomes, make_study, make_table

from chartcast.core.cohort import Status
from chartcast.core.errors import StudyError
from chartcast.core.reason_codes import Code
from chartcast.tasks import ScoringOptions
from chartcast.tasks.hazards import build_hazard_targets, compute_cumulative_incidence, compute_interval_edges
from chartcast.workflow.dataset import Dataset

DEATH = {"table": "patients", "event": "died", "time": "until"}
LABEL = {"table": "patients", "event": "died"}
ENTERED = {"table": "patients", "column": "entered"}
WEIGHT = {"table": "patients", "column": "weight"}
PATIENTS = make_table(
    "id x entered died until weight",
    ("early", 1, -5, 1, 50, 1),
    ("late", 2, 20, 1, 60, 1),
    ("dead at entry", 3, 20, 1, 20, 1),
    ("gone before entry", 4, 20, 0, 10, 1),
    ("after horizon", 5, 100, 0, 300, 6),
)


def make_design_study(patients=PATIENTS, tables=None, columns="x", **task):
    defaults = {"predict_at": "0d", "horizons": "100d", "outcomes": {"death": DEATH}}
    return make_study(defaults | task, patients=(patients, {"columns": columns}), **tables or {})


def estimate_marginal_risk(study):
    dataset = Dataset.load(study)
    targets = dataset.task.build_targets(dataset.cohort)
    return dataset.task.compute_risks(np.average(targets.values, axis=0, weights=targets.weight))[0]


@pytest.mark.parametrize("shape", [0.8, 1, 1.5])
@pytest.mark.parametrize("competing_rate", [0, 0.8])
@pytest.mark.parametrize("design", ["fixed", "early", "late", "delayed entry"])
def test_exposure_weights_recover_cumulative_incidence(design, competing_rate, shape):
    random, row_count, horizon, rate = np.random.default_rng(0), 60_000, 10**6, 0.4
    # Both causes have Weibull hazards of one shape, so each has a constant share of the events.
    event_time = horizon * random.exponential(1 / (rate + competing_rate), row_count) ** (1 / shape)
    cause = np.where(random.random(row_count) * (rate + competing_rate) < rate, Status.EVENT, Status.COMPETING_EVENT)
    ends = {
        "fixed": np.where(np.arange(row_count) % 10, 0.8, 1.2),
        "early": random.exponential(0.5, row_count),
        "late": random.uniform(0.85, 1.05, row_count),
        "delayed entry": random.uniform(0.9, 2, row_count),
    }
    end = horizon * ends[design]
    entry = horizon * random.uniform(-0.2, 0.9, row_count).clip(0) * (design == "delayed entry")
    status, time = np.where(event_time <= end, cause, Status.CENSORED), np.minimum(event_time, end)
    targets = build_hazard_targets(status, time, compute_interval_edges([horizon], 8), entry)
    hazards = (np.average(values, axis=0, weights=weight) for values, weight in targets)
    expected = rate / (rate + competing_rate) * -np.expm1(-rate - competing_rate)
    assert compute_cumulative_incidence(*hazards)[-1] == pytest.approx(expected, rel=0.03)


def test_late_entrant_counts_from_entry():
    study = make_design_study(observed_from=ENTERED)
    assert list_outcomes(study) == [("early", 0, "EVENT", 50), ("late", 0, "EVENT", 60)]
    assert count_exclusions(study) == {"not yet under observation": 3}
    dataset = Dataset.load(study)
    assert dataset.cohort.entry.tolist() == [0, 20 * 86_400 * 10**6]
    assert [limitation.code for limitation in dataset.task.list_limitations(dataset.cohort)] == [Code.DELAYED_ENTRY]
    assert "delayed entry" in dataset.task.describe_outcomes()


def test_delayed_entry_recovers_true_risk():
    random, patient_count = np.random.default_rng(0), 20_000
    death, entry = random.exponential(120, patient_count), random.uniform(-20, 90, patient_count)
    patients = pl.DataFrame({"id": range(patient_count), "x": 1, "entered": entry, "died": 1, "until": death})
    study = make_design_study(patients.filter(death > entry), observed_from=ENTERED)
    assert len(Dataset.load(study).cohort) == (death > entry).sum()
    assert estimate_marginal_risk(study) == pytest.approx(-np.expm1(-100 / 120), rel=0.03)


@pytest.mark.parametrize(
    ("has_timed_inputs", "task", "expected_training", "expected_scoring"),
    [
        (False, {}, 2, 1),
        (False, {"delayed_entry": False}, 1, 1),
        (False, {"washout": "1d"}, 1, 1),
        (True, {}, 1, 1),
        (True, {"delayed_entry": True}, 2, 4),
    ],
)
def test_delayed_entry_default_depends_on_history(has_timed_inputs, task, expected_training, expected_scoring):
    labs = {"labs": (make_table("id day urea", ("early", -1, 5)), {"time": "day", "columns": "urea"})}
    dataset = Dataset.load(make_design_study(tables=labs if has_timed_inputs else {}, observed_from=ENTERED, **task))
    assert len(dataset.cohort) == expected_training
    assert len(dataset.task.select_cohort(dataset.records, ScoringOptions())[1]) == expected_scoring


def test_cohort_without_early_observation_is_rejected():
    with pytest.raises(StudyError) as error:
        Dataset.load(make_design_study(observed_from="30d"))
    assert error.value.diagnostic.key == "task.predict_at"


@pytest.mark.parametrize(
    ("task", "expected_risk", "expected_key"),
    [
        ({"outcomes": {"death": LABEL | {"prevalence": 0.02}}}, 0.02, "task.outcomes.death.prevalence"),
        ({"outcomes": {"death": LABEL}, "weight": WEIGHT}, 0.3, "task.weight"),
    ],
)
def test_sampling_weights_give_population_risk(task, expected_risk, expected_key):
    study = make_design_study(horizons=[], **task)
    assert estimate_marginal_risk(study) == pytest.approx(expected_risk)
    dataset = Dataset.load(study)
    (limitation,) = dataset.task.list_limitations(dataset.cohort)
    assert (limitation.code, limitation.key) == (Code.SAMPLING_WEIGHTS, expected_key)
    assert "weighted" in dataset.task.describe_outcomes()


@pytest.mark.parametrize(
    ("task", "expected_key"),
    [
        ({"outcomes": {"death": DEATH | {"prevalence": 0.1}}}, "task.outcomes.death.prevalence"),
        ({"horizons": [], "outcomes": dict.fromkeys("ab", LABEL | {"prevalence": 0.1})}, "task.outcomes.b.prevalence"),
        ({"horizons": [], "outcomes": {"a": LABEL | {"prevalence": 0.1}}, "weight": WEIGHT}, "task.weight"),
        ({"weight": WEIGHT, "columns": ["x", "weight"]}, "tables.patients"),
        ({"delayed_entry": True}, "task.delayed_entry"),
        ({"delayed_entry": True, "observed_from": ENTERED, "washout": "1y"}, "task.delayed_entry"),
    ],
)
def test_inconsistent_design_is_rejected(task, expected_key):
    with pytest.raises(StudyError) as error:
        make_design_study(**task)
    assert error.value.diagnostic.key == expected_key
