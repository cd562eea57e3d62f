"""Dynamic prediction of several outcomes with death as a competing event, on a cohort with known true risks."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support.factories import EXAMPLES, KEYS, get_real_data, make_study, make_table, replace_study_keys

import chartcast
from chartcast.core.cohort import Status
from chartcast.core.time import DAY
from chartcast.workflow.dataset import Dataset

YEAR = 365.25
OUTCOMES = ["infarction", "stroke", "heart failure"]
TASK = {
    "visits": "labs",
    "predict_at": "each-visit",
    "horizons": ["1y", "5y"],
    "intervals": 5,
    "follow_up": {"table": "patients", "column": "last_day"},
    "outcomes": {name: {"table": "diagnoses", "codes": [name], "earlier": "exclude"} for name in OUTCOMES}
    | {"death": {"table": "patients", "event": "died", "time": "last_day", "predict": False}},
}


def compute_yearly_hazards(smokes, frail):
    return {
        "infarction": np.where(smokes, 0.15, 0.04),
        "stroke": np.where(frail, 0.12, 0.05),
        "heart failure": np.full(len(smokes), 0.08),
        "death": np.where(frail, 0.3, 0.05),
    }


@cache
def simulate_tables(patient_count=3000, seed=0):
    """Hazards are constant, so every risk has a closed form. Each patient has a test every 500 days while followed."""
    random, ids = np.random.default_rng(seed), np.arange(patient_count)
    smokes, frail = random.random((2, patient_count)) < 0.5
    hazards = compute_yearly_hazards(smokes, frail)
    day = {name: np.ceil(random.exponential(YEAR / hazard)) for name, hazard in hazards.items()}
    last_day = np.minimum(day["death"], random.integers(400, 5000, patient_count))
    patients = pl.DataFrame({"id": ids, "smokes": smokes, "frail": frail, "died": day["death"] == last_day})
    patients = patients.with_columns(last_day=last_day)
    diagnoses = pl.concat(patients.with_columns(day=day[name], code=pl.lit(name)) for name in OUTCOMES)
    labs = patients.join(pl.DataFrame({"day": [0, 500, 1000]}), how="cross").filter(pl.col("day") < pl.col("last_day"))
    return {
        "patients": patients,
        "diagnoses": diagnoses.filter(pl.col("day") <= pl.col("last_day")).select("id", "day", "code"),
        "labs": labs.select("id", "day", test=pl.lit("urea"), value=random.normal(6, 1, labs.height).round(1)),
    }


def make_dynamic_study(tables=None, **task):
    tables = tables or simulate_tables()
    return make_study(
        TASK | task,
        patients=(tables["patients"], {"columns": ["smokes", "frail"]}),
        diagnoses=(tables["diagnoses"], {"time": "day", "code": "code"}),
        labs=(tables["labs"], {"time": "day", "code": "test", "value": "value"}),
    )


@cache
def get_predictor(predict_at="each-visit"):
    model = {"name": "logistic", "inputs": "I", "members": 2}
    study = replace_study_keys(make_dynamic_study(predict_at=predict_at), model=model)
    return chartcast.train(study, folds=0).predictor


def find_expected_outcome(patient, event_days, day):
    if any(event_day <= day for event_day in event_days):
        return "UNKNOWN", None
    if event_days:
        return "EVENT", min(event_days) - day
    return "COMPETING_EVENT" if patient["died"] else "CENSORED", patient["last_day"] - day


def test_outcomes_at_each_visit_match_reference_loop():
    tables, expected = simulate_tables(300), {}
    for patient in tables["patients"].iter_rows(named=True):
        events = tables["diagnoses"].filter(id=patient["id"]).rows()
        days_by_outcome = [[event_day for _, event_day, code in events if code == name] for name in OUTCOMES]
        for day in tables["labs"].filter(id=patient["id"])["day"]:
            outcomes = [find_expected_outcome(patient, event_days, day) for event_days in days_by_outcome]
            if any(status != "UNKNOWN" for status, _ in outcomes):
                expected[str(patient["id"]), day] = outcomes
    cohort = Dataset.load(make_dynamic_study(tables)).cohort
    rows = zip(cohort.rows["id"], cohort["predict_at"], *cohort.outcomes, strict=True)
    actual = {
        (patient_id, predict_at / DAY): [
            (Status(status).name, None if status == Status.UNKNOWN else time / DAY)
            for status, time in zip(statuses, times, strict=True)
        ]
        for patient_id, predict_at, statuses, times in rows
    }
    assert actual == expected


@pytest.mark.parametrize("predict_at", ["each-visit", ("0d", "1y", "2y")])
def test_risks_match_true_cumulative_incidence_with_competing_death(predict_at):
    new_tables = simulate_tables(500, seed=1)
    scores = get_predictor(predict_at).predict(new_tables).drop_nulls("risk")
    scores = scores.join(new_tables["patients"].cast({"id": pl.String}), left_on="patient", right_on="id")
    assert scores["predict_at"].n_unique() == 3
    errors, errors_without_competing_risk = [], []
    for (outcome, horizon, *_), rows in scores.group_by("outcome", "horizon", "predict_at", "smokes", "frail"):
        hazards, years = compute_yearly_hazards(rows["smokes"][:1], rows["frail"][:1]), int(horizon[0])
        outcome_hazard, total_hazard = hazards[outcome][0], hazards[outcome][0] + hazards["death"][0]
        errors.append(rows["risk"].mean() - outcome_hazard / total_hazard * -np.expm1(-total_hazard * years))
        errors_without_competing_risk.append(rows["risk"].mean() + np.expm1(-outcome_hazard * years))
    assert np.abs(errors).max() < 0.05
    assert np.abs(errors).mean() < 0.015
    assert np.abs(errors_without_competing_risk).max() > 0.15


def make_patient_tables():
    return {
        "patients": make_table("id smokes frail died last_day", (1, True, False, False, 1200)),
        "diagnoses": make_table("id day code", (1, 500, "stroke")),
        "labs": make_table("id day test value", *((1, day, "urea", 6.0) for day in (0, 500, 1000))),
    }


def test_prior_event_removes_risk_of_that_outcome_only():
    scores = get_predictor().predict(make_patient_tables())
    assert scores.height == 3 * 3 * 2
    not_at_risk = scores.filter(pl.col("risk").is_null())
    notes = not_at_risk.select("predict_at", "outcome", "note").unique(maintain_order=True)
    assert notes.rows() == [(500, "stroke", "already had stroke"), (1000, "stroke", "already had stroke")]


def test_note_covers_all_outcomes_when_none_is_at_risk():
    diagnoses = make_table("id day code", *((1, -1, name) for name in OUTCOMES))
    scores = get_predictor().predict(make_patient_tables() | {"diagnoses": diagnoses})
    assert set(scores["note"]) == {"no longer at risk of any outcome"}


def test_predict_excludes_times_after_death():
    patients = make_table("id smokes frail died last_day", (1, True, False, True, 400))
    tables = make_patient_tables() | {"patients": patients}
    scores = get_predictor(("0d", "1y", "2y")).predict(tables)
    assert scores.drop_nulls("risk")["predict_at"].unique().sort().to_list() == [0, YEAR]
    assert set(scores.filter(predict_at=2 * YEAR)["note"]) == {"dead at the prediction time"}


def test_prediction_at_visit_ignores_later_records():
    new_tables = simulate_tables(100, seed=2)
    study = replace_study_keys(make_dynamic_study(simulate_tables(500)), model={"name": "logistic", "members": 1})
    predictor = chartcast.train(study, folds=0).predictor
    truncated_tables = {name: new_tables[name].filter(pl.col("day") <= 500) for name in ("labs", "diagnoses")}
    truncated_tables["patients"] = new_tables["patients"].drop("died", "last_day")
    truncated_scores = predictor.predict(truncated_tables).drop_nulls("predict_at").sort(KEYS)
    scores = predictor.predict(new_tables).sort(KEYS)
    assert_frame_equal(scores.filter(pl.col("predict_at") <= 500), truncated_scores, abs_tol=1e-9)
    scores_at_500 = predictor.predict(new_tables, at="500d").drop_nulls("risk").sort(KEYS)
    assert_frame_equal(scores_at_500, scores.filter(predict_at=500).drop_nulls("risk"), abs_tol=1e-9)


def list_prediction_days(**task):
    outcomes = {"death": TASK["outcomes"]["death"] | {"predict": True}}
    cohort = Dataset.load(make_dynamic_study(make_patient_tables(), outcomes=outcomes, **task)).cohort
    return list(zip(cohort["predict_at"] / DAY, cohort["elapsed"] / DAY, strict=True))


def test_index_dates_with_same_prediction_time_give_one_row():
    assert list_prediction_days(predict_at={"each_visit": True, "after": ["0d", "500d"]}) == [
        (0, 0),
        (500, 0),
        (1000, 0),
    ]


def test_visits_before_observation_start_are_not_prediction_times():
    assert list_prediction_days(observed_from="100d") == [(500, 0), (1000, 0)]


def test_nafld_outcomes_match_source_tables():
    data_directory = get_real_data("nafld")
    cohort = Dataset.load(chartcast.Study.load(EXAMPLES / "nafld-events.toml"), data_directory).cohort
    paths = [data_directory / f"nafld{number}.csv.gz" for number in (1, 2, 3)]
    patients, labs, diagnoses = (pl.read_csv(path, infer_schema=False) for path in paths)
    day, end = pl.col("days").cast(pl.Int64), pl.col("futime").cast(pl.Int64)
    strokes = diagnoses.filter(event="stroke").group_by("id").agg(stroke=day.min())
    visits = labs.select("id", "days").unique().join(patients, on="id").join(strokes, on="id", how="left")
    visits = visits.filter(day >= 0, day < end, pl.col("stroke").fill_null(10**6) > day)
    has_stroke = pl.col("stroke").fill_null(10**6) <= end
    has_competing_death = ~has_stroke & (pl.col("status") == "1")
    expected = visits.select(event=has_stroke.sum(), competing_event=has_competing_death.sum(), known=pl.len())
    status = cohort.outcomes.status[:, 1]
    assert expected.row(0) == (
        (status == Status.EVENT).sum(),
        (status == Status.COMPETING_EVENT).sum(),
        (status >= 0).sum(),
    )
