"""Prediction times, outcomes and censoring, on cohorts that are small enough to verify by hand."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from support.factories import (
    count_exclusions,
    get_simulation,
    get_trained_predictor,
    list_outcomes,
    make_simulated_study,
    make_study,
    make_table,
    replace_study_keys,
)

import chartcast
from chartcast.core.cohort import Status
from chartcast.core.errors import StudyError
from chartcast.core.reason_codes import Code
from chartcast.core.time import DAY
from chartcast.tasks.hazards import build_hazard_targets, compute_cumulative_incidence, compute_interval_edges
from chartcast.workflow.dataset import Dataset
from chartcast.workflow.validation_splits import make_validation_scheme

DEATH = {"table": "patients", "event": "died", "time": "until"}
PATIENTS = make_table(
    "id age died until entered",
    ("a", 70, 1, 100, -900),
    ("b", 17, 0, 400, -900),
    ("c", 50, 1, 10, -20),
    ("d", 60, 0, 10, 5),
    ("e", 40, None, 300, -900),
)
DIAGNOSES = make_table(
    "id day icd", ("a", -5, "I63.9"), ("a", 50, "I63.0"), ("b", 30, "I63.9"), ("b", 500, "I21"), ("c", 0, "K25.0")
)
LABS = make_table(
    "id day stored test value", ("a", -40, -40, "egfr", 20), ("a", -1, 3, "egfr", 90), ("b", -2, -2, "egfr", 80)
)


def make_risk_study(**task):
    return make_study(
        {"kind": "risk", "predict_at": "0d", "horizons": ["1y"], "outcomes": {"death": DEATH}} | task,
        patients=(PATIENTS, {"age": "age"}),
        diagnoses=(DIAGNOSES, {"time": "day", "code": "icd"}),
        labs=(LABS, {"time": "day", "known_at": "stored", "code": "test", "value": "value"}),
    )


def make_stroke_study(earlier, **task):
    outcomes = {
        "stroke": {"table": "diagnoses", "codes": "I63*", "earlier": earlier},
        "death": DEATH | {"predict": False},
    }
    return make_risk_study(outcomes=outcomes, follow_up={"table": "patients", "column": "until"}, **task)


def get_included_ids(study):
    return "".join(row[0] for row in list_outcomes(study))


def test_event_times_are_measured_from_prediction_time():
    assert list_outcomes(make_risk_study(predict_at="10d")) == [("a", 10, "EVENT", 90), ("b", 10, "CENSORED", 390)]
    assert count_exclusions(make_risk_study(predict_at="10d")) == {
        "dead at the prediction time": 1,
        "no follow-up after the prediction time": 2,
    }


def test_earlier_key_controls_recurrence_and_death_competes():
    without_prior_stroke = [("b", 0, "EVENT", 30), ("c", 0, "COMPETING_EVENT", 10), ("d", 0, "CENSORED", 10)]
    assert list_outcomes(make_stroke_study("exclude")) == without_prior_stroke
    assert count_exclusions(make_stroke_study("exclude"))["already had stroke"] == 1
    assert list_outcomes(make_stroke_study("allow")) == [("a", 0, "EVENT", 50), *without_prior_stroke]


def test_event_at_prediction_time_is_not_an_outcome():
    assert ("b", 30, "CENSORED", 370) in list_outcomes(make_stroke_study("allow", predict_at="30d"))


def test_index_date_can_be_first_matching_code():
    study = make_risk_study(predict_at={"table": "diagnoses", "first": "I63*", "after": ["0d", "200d"]})
    assert list_outcomes(study) == [("a", -5, "EVENT", 105), ("b", 30, "CENSORED", 370), ("b", 230, "CENSORED", 170)]
    assert count_exclusions(study) == {"no record of I63*": 3, "dead at the prediction time": 1}


def test_observed_from_and_washout_exclude_late_entries():
    entered = {"table": "patients", "column": "entered"}
    assert get_included_ids(make_risk_study(observed_from=entered)) == "abc"
    assert get_included_ids(make_risk_study(observed_from=entered, washout="1y")) == "ab"


@pytest.mark.parametrize(
    ("rule", "at", "expected"),
    [
        ({"table": "patients", "column": "age", "at_least": 18}, "0d", "acd"),
        ({"table": "patients", "column": "age", "at_least": 18}, "370d", "b"),
        ({"table": "diagnoses", "codes": "I63*"}, "0d", "a"),
        ({"table": "diagnoses", "codes": "I63*", "present": False}, "0d", "bcd"),
        ({"table": "diagnoses", "codes": "I63*", "window": "4d"}, "0d", ""),
        ({"table": "diagnoses", "codes": "I63*", "looks_ahead": True}, "0d", "ab"),
        ({"table": "labs", "codes": "eGFR", "above": 60}, "0d", "b"),
        ({"table": "labs", "codes": "eGFR", "above": 60}, "3d", "ab"),
        ({"table": "patients", "column": "age", "one_of": [50, 60]}, "0d", "cd"),
    ],
)
def test_inclusion_rule_uses_only_known_values_unless_it_looks_ahead(rule, at, expected):
    assert get_included_ids(make_risk_study(include=[rule | {"name": "rule"}], predict_at=at)) == expected


def test_follow_up_is_required_and_biased_last_record_is_rejected():
    with pytest.raises(StudyError) as error:
        make_risk_study(outcomes={"death": {"table": "patients", "time": "until"}})
    assert (error.value.diagnostic.code, error.value.diagnostic.key) == (Code.INVALID_STUDY, "task.follow_up")
    with pytest.raises(StudyError) as error:
        Dataset.load(make_risk_study(follow_up="last-record"))
    assert (error.value.diagnostic.code, error.value.diagnostic.key) == (Code.BIASED_FOLLOW_UP, "task.follow_up")


def test_follow_up_is_censored_at_as_of():
    assert list_outcomes(replace_study_keys(make_risk_study(), as_of="60d"))[:2] == [
        ("a", 0, "CENSORED", 60),
        ("b", 0, "CENSORED", 60),
    ]


def test_binary_label_excludes_rows_not_at_risk_or_missing():
    study = make_risk_study(
        horizons=[],
        predict_at="20d",
        outcomes={"death": {"table": "patients", "event": "died", "at_risk_until": "until"}},
    )
    assert [row[::2] for row in list_outcomes(study)] == [("a", "EVENT"), ("b", "CENSORED")]
    assert count_exclusions(study) == {"no longer at risk of death": 2, "outcome is unknown": 1}


VISITS = make_table(
    "id stay start end status",
    ("a", 1, 0, 5, "alive"),
    ("a", 2, 5, 8, "alive"),
    ("a", 3, 20, 30, "expired"),
    ("b", 4, 0, 0.5, "alive"),
)
VISIT_KEYS = {"visit": "stay", "time": "start", "end": "end"}


def test_readmission_is_next_visit_after_merging_transfers():
    task = {
        "predict_at": "each-visit",
        "horizons": "30d",
        "follow_up": "90d",
        "outcomes": {"back": {"table": "stays", "next_row": True}},
    }
    actual = list_outcomes(make_study(task, stays=(VISITS, VISIT_KEYS)))
    assert actual == [("a", 8, "EVENT", 12), ("a", 30, "CENSORED", 60), ("b", 0.5, "CENSORED", 89.5)]


def test_discharge_competes_with_death_in_each_visit():
    discharge = {"table": "stays", "event": "status", "time": "end"}
    outcomes = {
        "death": discharge | {"yes": "Expired", "competing": "home"},
        "home": discharge | {"yes": "alive", "predict": False},
    }
    task = {"predict_at": {"table": "stays", "column": "start", "after": "1d"}, "horizons": "30d", "outcomes": outcomes}
    study = make_study(task, stays=(VISITS, VISIT_KEYS))
    assert list_outcomes(study) == [
        ("a", 1, "COMPETING_EVENT", 4),
        ("a", 6, "COMPETING_EVENT", 2),
        ("a", 21, "EVENT", 9),
    ]
    assert count_exclusions(study) == {"already had home": 1}


def test_interval_edges_include_every_horizon():
    assert compute_interval_edges([100, 30], 5).tolist() == [0, 15, 30, 47, 65, 82, 100]


def test_partly_observed_interval_is_weighted_by_exposure():
    status = np.array([Status.CENSORED, Status.CENSORED, Status.EVENT, Status.COMPETING_EVENT, Status.UNKNOWN])
    time, edges = np.array([14, 15, 10, 11, 25]), np.array([0, 10, 20, 30])
    entry = np.array([0, 10, 0, 0, 0])
    (is_event, weight), (is_competing_event, competing_weight) = build_hazard_targets(status, time, edges, entry)
    # The second interval has one event in an exposure of 0.4 + 0.5 + 0.1, so its rate is 1.
    first, second = np.expm1([0.4, 0.5]) / np.expm1(1)
    np.testing.assert_allclose(weight, [[1, first, 0], [0, second, 0], [1, 0, 0], [1, 1, 0], [0, 0, 0]], rtol=1e-5)
    assert np.argwhere(is_event).tolist() == [[2, 0]]
    assert np.argwhere(is_competing_event).tolist() == [[3, 1]]
    assert np.argwhere(weight != competing_weight).tolist() == [[2, 0]]


def test_hazards_recover_cumulative_incidence_with_censoring_and_competing_event():
    random = np.random.default_rng(0)
    times = np.array([random.exponential(scale, 200_000) for scale in (600, 2000, 1000)]).round() + 1
    edges = compute_interval_edges([1000], 8)
    hazard, competing_hazard = (
        (values.sum(axis=0) / weight.sum(axis=0))
        for values, weight in build_hazard_targets(times.argmin(axis=0), times.min(axis=0), edges, np.zeros(200_000))
    )
    expected = (1 - np.exp(-edges[1:] * 3 / 2000)) / 3
    np.testing.assert_allclose(compute_cumulative_incidence(hazard, competing_hazard), expected, rtol=0.03)


def test_temporal_split_censors_training_outcomes_at_cut():
    study = make_simulated_study("survival", patients=1500)
    dataset = Dataset.load(replace_study_keys(study, validation={"cut": "2010-01-01"}, task={"horizons": ["2y"]}))
    (fold,), cut = make_validation_scheme(dataset, None, 0).folds, (date(2010, 1, 1) - date(1970, 1, 1)).days * DAY
    assert (fold.train["predict_at"] + fold.train.outcomes.time[:, 0]).max() == cut
    assert dataset.cohort["predict_at"][fold.test].min() >= cut
    deaths = get_simulation("survival", 1500).tables["patients"].filter(pl.col("last_seen") <= date(2010, 1, 1), died=1)
    expected_event_count = deaths["id"].is_in(fold.train.rows["id"].implode()).sum()
    assert (fold.train.outcomes.status == Status.EVENT).sum() == expected_event_count


def predict_with_index_dates(**options):
    tables = get_simulation("survival", 200, seed=1).tables
    scores = get_trained_predictor("logistic", "survival").predict(tables, **options).filter(horizon="5y")
    bleeds = tables["diagnoses"].filter(pl.col("icd").str.starts_with("K"))
    index_dates = bleeds.group_by("id").agg(index_date=pl.col("date").min())
    return scores.join(index_dates.join(tables["patients"], on="id"), left_on="patient", right_on="id")


def test_predict_excludes_times_outside_trained_range_and_after_death():
    scores = predict_with_index_dates(at="2009-06-01")
    scores = scores.with_columns(days=(date(2009, 6, 1) - pl.col("index_date")).dt.total_days())
    assert scores.drop_nulls("risk")["days"].is_between(0, 125).all()
    assert scores["risk"].count() > 0
    assert scores.filter(pl.col("days") > 125)["note"].str.starts_with("too far").all()
    assert scores.filter(pl.col("days") < 0)["note"].str.starts_with("no record of K25").all()

    tables = get_simulation("survival", 40, seed=1).tables
    dead = tables | {"patients": tables["patients"].with_columns(died=1, last_seen=date(2001, 1, 1))}
    assert set(get_trained_predictor("logistic", "survival").predict(dead)["note"]) == {"dead at the prediction time"}


def test_predict_excludes_times_after_as_of():
    scores = predict_with_index_dates(as_of="2008-12-31")
    is_later = scores["predict_at"] > "2009"
    assert 0 < is_later.sum() < 200
    assert set(scores.filter(is_later)["note"]) == {"prediction time is after the export's date"}
    assert scores.filter(is_later)["risk"].count() == 0

    tables = get_simulation("survival", 40, seed=1).tables
    future_tables = tables | {
        "diagnoses": tables["diagnoses"].with_columns(pl.col("date").dt.offset_by("200y")),
        "patients": tables["patients"].drop("died"),
    }
    assert get_trained_predictor("logistic", "survival").predict(future_tables)["risk"].count() == 0


def test_risk_increases_with_horizon():
    scores = get_trained_predictor("trees", "survival").predict(get_simulation("survival", 40, seed=1).tables)
    risks = scores.pivot("horizon", index="patient", values="risk")
    assert (risks["10y"] > risks["5y"]).all()


def test_patient_without_history_gets_risk_and_note():
    tables = get_simulation("survival").tables
    index_dates = get_simulation("survival").truth.select(id="patient", seen="predict_at").unique()
    tables = tables | {"patients": tables["patients"].join(index_dates, on="id")}
    task = {"predict_at": {"table": "patients", "column": "seen"}}
    study = replace_study_keys(make_simulated_study("survival"), task=task)
    predictor = chartcast.train(study, data=tables, folds=0).predictor
    empty_tables = {name: table.clear() for name, table in tables.items()}
    scores = predictor.predict(empty_tables | {"patients": tables["patients"].head(1)})
    assert scores["risk"].count() == 2
    assert scores["note"].str.starts_with("no history").all()


def test_scale_mismatch_is_reported_in_warning_and_note(caplog):
    tables = get_simulation("survival", 40, seed=1).tables
    labs = tables["labs"].with_columns(value=pl.when(test="creatinine").then(pl.col("value") / 88.4).otherwise("value"))
    scores = get_trained_predictor("logistic", "survival").predict(tables | {"labs": labs})
    assert "labs/creatinine is on another scale" in caplog.text
    assert scores.drop_nulls("risk")["note"].str.contains("labs/creatinine").all()
