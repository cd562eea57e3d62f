"""Data that would give plausible but wrong results without special handling."""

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
from chartcast import ChartcastError
from chartcast.core.errors import DataError, ParameterError, StudyError
from chartcast.core.reason_codes import Code
from chartcast.workflow.dataset import Dataset

DATE_KEYS = {"time_unit": None}
VISIT_KEYS = {"visit": "stay", "time": "start", "end": "end"}
ON_ADMISSION = {"table": "stays", "column": "start"}


def get_statuses(study):
    return {patient_id: (status, round(time, 2)) for patient_id, _, status, time in list_outcomes(study)}


def test_temporal_split_keeps_survivors_in_training_set():
    random, patient_count = np.random.default_rng(0), 3000
    death = random.exponential(3000, patient_count).round() + 1
    patients = pl.DataFrame(
        {
            "id": range(patient_count),
            "x": random.normal(size=patient_count),
            "died": death < 2000,
            "until": death.clip(max=2000),
        }
    )
    task = {
        "predict_at": ["0d", "1000d"],
        "horizons": "1y",
        "outcomes": {"death": {"table": "patients", "event": "died", "time": "until"}},
    }
    study = replace_study_keys(make_study(task, patients=(patients, {"columns": "x"})), validation={"cut": "1000d"})
    mean_risk = chartcast.train(study, "logistic").metrics["mean_risk"][0]
    assert mean_risk == pytest.approx(-np.expm1(-365.25 / 3000), rel=0.15)


def test_horizon_beyond_test_follow_up_is_rejected():
    study = replace_study_keys(
        make_simulated_study("survival", patients=1500),
        validation={"cut": "2011-01-01"},
        task={"horizons": "2y"},
        as_of="2012-06-01",
    )
    with pytest.raises(ChartcastError, match=r"still followed at 2y.*among the test patients"):
        chartcast.train(study)


def make_death_date_study(*rows):
    task = {"predict_at": "0d", "horizons": "1y", "follow_up": {"table": "patients", "column": "seen"}}
    return make_study(
        task | {"outcomes": {"death": {"table": "patients", "time": "dod"}}},
        patients=(make_table("id dod seen", *rows), {}),
    )


def test_death_time_replaces_missing_last_contact():
    study = make_death_date_study(("a", 100, None), ("b", None, 400))
    assert get_statuses(study) == {"a": ("EVENT", 100), "b": ("CENSORED", 400)}


def test_follow_up_column_before_most_events_is_rejected():
    with pytest.raises(StudyError, match="Most events of 'death'") as error:
        Dataset.load(make_death_date_study(("a", 100, 60), ("b", None, 400)))
    diagnostic = error.value.diagnostic
    assert (diagnostic.code, diagnostic.key) == (Code.BIASED_FOLLOW_UP, "task.follow_up")
    assert diagnostic.location.column == "seen"


def test_conflicting_outcome_values_are_rejected_with_location():
    labels = make_table("id day y", ("a", 1, 0), ("a", 2, 1))
    task = {"predict_at": "0d", "outcomes": {"y": {"table": "labels", "event": "y"}}}
    with pytest.raises(DataError, match="rows 1 and 2") as error:
        Dataset.load(make_study(task, labels=(labels, {"time": "day"})))
    diagnostic = error.value.diagnostic
    assert (diagnostic.code, diagnostic.key) == (Code.CONFLICTING_VALUES, "tables.labels.where")
    assert (diagnostic.location.table, diagnostic.location.row, diagnostic.location.column) == ("labels", 2, "y")


@pytest.mark.parametrize(
    "death", [{"table": "deaths", "time": "day"}, {"table": "deaths", "codes": "x", "earlier": "exclude"}]
)
def test_date_only_death_on_discharge_day_is_prior_event(death):
    interval = "2020-01-01 09:00", "2020-01-05 14:00"
    visits = make_table("id stay start end", ("a", "a", *interval), ("b", "b", *interval))
    deaths = make_table("id day what", ("a", "2020-01-05", "x"), ("b", "2020-01-06", "x"))
    task = {"predict_at": "each-visit", "horizons": "30d", "follow_up": "2020-12-31", "outcomes": {"death": death}}
    keys = {"time": "day", "code": "what"} if "codes" in death else {}
    study = make_study(task, stays=(visits, VISIT_KEYS | DATE_KEYS), deaths=(deaths, keys | DATE_KEYS))
    assert get_statuses(study) == {"b": ("EVENT", 1.42)}
    assert count_exclusions(study) == {"dead at the prediction time": 1}


def test_unrecorded_prior_event_gives_unknown_outcome():
    codes = make_table("id day coded icd", ("a", -2, 5, "I63"), ("b", 9, 12, "I63"))
    task = {"predict_at": "0d", "horizons": "30d", "follow_up": "99d"}
    task["outcomes"] = {"stroke": {"table": "codes", "codes": "I63", "earlier": "exclude"}}
    study = make_study(task, codes=(codes, {"time": "day", "known_at": "coded", "code": "icd"}))
    assert get_statuses(study) == {"b": ("EVENT", 9)}


def test_death_code_does_not_extend_last_record():
    codes = make_table("id day icd", ("a", 10, "I10"), ("a", 300, "DEATH"), ("b", 10, "I10"))
    task = {"predict_at": "0d", "horizons": "1y", "follow_up": "last-record"}
    task["outcomes"] = {"death": {"table": "codes", "codes": "DEATH", "earlier": "exclude"}}
    with pytest.raises(StudyError, match="after their last record") as error:
        Dataset.load(make_study(task, codes=(codes, {"time": "day", "code": "icd"})))
    assert (error.value.diagnostic.code, error.value.diagnostic.counts) == (Code.BIASED_FOLLOW_UP, {"patients": 1})


@pytest.mark.parametrize("predict_at", [ON_ADMISSION, "each-visit"])
def test_transfer_takes_outcome_of_last_ending_visit(predict_at):
    visits = make_table(
        "id stay start end y", ("a", 1, 0, 0, 0), ("a", 2, 0, 4, 1), ("b", 4, 0, 4, 1), ("b", 3, 0, 1, 0)
    )
    task = {"predict_at": predict_at, "outcomes": {"y": {"table": "stays", "event": "y"}}}
    study = make_study(task, stays=(visits, VISIT_KEYS))
    assert [row[2] for row in list_outcomes(study)] == ["EVENT", "EVENT"]


def test_age_rule_ignores_rows_after_prediction_time():
    visits = make_table("id stay start end age", ("a", 1, 100, 101, 60), ("b", 2, -9, -8, 60))
    task = {
        "predict_at": "0d",
        "horizons": "1y",
        "follow_up": "2y",
        "outcomes": {"back": {"table": "stays", "next_row": True}},
    }
    task["include"] = [{"name": "adults", "table": "stays", "column": "age", "at_least": 18}]
    assert list(get_statuses(make_study(task, stays=(visits, VISIT_KEYS | {"age": "age"})))) == ["b"]


def test_rule_on_open_visit_requires_known_at_start():
    visits = make_table("id stay start end route y", ("a", 1, 0, 2, "emergency", 0), ("a", 2, 9, 12, "elective", 1))
    task = {"predict_at": ON_ADMISSION, "outcomes": {"y": {"table": "stays", "event": "y"}}}
    task["include"] = [{"name": "urgent", "table": "stays", "column": "route", "one_of": "emergency"}]
    with pytest.raises(StudyError) as error:
        Dataset.load(make_study(task, stays=(visits, VISIT_KEYS)))
    assert error.value.diagnostic.key == "tables.stays.known_at_start"
    study = make_study(task, stays=(visits, VISIT_KEYS | {"columns": "route", "known_at_start": "route"}))
    assert [row[1] for row in list_outcomes(study)] == [0]


def test_validate_requires_as_of_when_follow_up_is_a_fixed_date():
    training_tables, tables = (
        site | {"patients": site["patients"].with_columns(dod=pl.when(died=1).then("last_seen"))}
        for site in (get_simulation("survival", seed=seed).tables for seed in (0, 1))
    )
    task = {"horizons": "2y", "follow_up": "2016-01-01", "outcomes": {"death": {"table": "patients", "time": "dod"}}}
    study = replace_study_keys(make_simulated_study("survival"), task=task)
    predictor = chartcast.train(study, data=training_tables, folds=0).predictor
    with pytest.raises(ParameterError) as error:
        chartcast.validate(predictor, tables)
    assert error.value.diagnostic.parameters == ["as_of"]
    scores = chartcast.validate(predictor, tables, as_of=date(2010, 1, 1)).predictions
    assert scores["predict_at"].max() < "2010-01-02"
    assert 0 not in scores.filter(pl.col("predict_at") > "2008-01-03")["observed"]


def test_predict_excludes_death_at_unknown_time():
    tables = get_simulation("survival", 40, seed=1).tables
    patients = tables["patients"].with_columns(last_seen=pl.when(died=0).then("last_seen"))
    scores = get_trained_predictor("logistic", "survival").predict(tables | {"patients": patients})
    assert set(scores.filter(note="dead at the prediction time")["patient"]) == set(patients.filter(died=1)["id"])


@pytest.mark.parametrize("model", ["auto", "forest", "hybrid", "time-lstm"])
@pytest.mark.parametrize("task", ["label", "diagnoses"])
def test_tiny_cohort_trains_with_warning_or_is_rejected(model, task, tmp_path, caplog):
    with pytest.raises(ChartcastError, match="nothing to learn from"):
        chartcast.train(make_simulated_study(task, model, patients=14), folds=2)
    result = chartcast.train(make_simulated_study(task, model, patients=40), folds=2)
    assert result.predictions["risk"].is_between(0, 1).all() and "too small" in caplog.text
    if model == "auto":
        result.save(tmp_path)
