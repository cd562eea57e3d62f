"""The order of outcomes, competing events, censoring and prediction times, at every precision and with split stays."""

from datetime import datetime, timedelta
from itertools import product

import numpy as np
import polars as pl
import pytest
from support.factories import count_exclusions, list_outcomes, make_study, make_table

from chartcast.core.errors import StudyError
from chartcast.core.reason_codes import Code
from chartcast.tasks import ScoringOptions
from chartcast.workflow.dataset import Dataset

DATES = {"time_unit": None}
STAY_KEYS = DATES | {"visit": "stay", "time": "start", "end": "end"}
DISCHARGE = {"table": "stays", "time": "end", "predict": False}
DEATHS = {
    "date": {"table": "patients", "time": "death"},
    "indicator": {"table": "patients", "event": "died", "time": "until"},
    "code": {"table": "events", "codes": "death", "earlier": "exclude"},
}
PATIENT_COUNT = 60


def simulate_stays():
    """One stay each. A third of the patients die in hospital, up to five hours before the recorded discharge."""
    random, rows = np.random.default_rng(0), []
    for index in range(PATIENT_COUNT):
        start = datetime(2020, 1, 1) + timedelta(days=index, minutes=int(random.integers(60, 1400)))
        end = start + timedelta(hours=int(random.choice([7, 9, 31, 50, 100])), seconds=7)
        death = end - timedelta(hours=int(random.integers(1, 6))) if index % 3 == 0 else None
        rows.append((f"{index:02}", f"s{index}", start, end, death))
    return make_table("id stay start end death", *rows)


def make_hospital_study(stays, definition, **task):
    patients = stays.select("id", "death", died=pl.col("death").is_not_null())
    patients = patients.with_columns(
        until=pl.col("death").fill_null(pl.lit(datetime(2021, 1, 1)).cast(stays["death"].dtype))
    )
    events = patients.drop_nulls("death").select("id", day="death", code=pl.lit("death"))
    defaults = {
        "predict_at": {"table": "stays", "column": "start"},
        "horizons": "30d",
        "follow_up": "2021-01-01",
        "outcomes": {"death": DEATHS[definition] | {"competing": "discharge"}, "discharge": DISCHARGE},
    }
    tables = {"patients": (patients, DATES), "stays": (stays.drop("death"), STAY_KEYS)}
    if definition == "code":
        tables["events"] = events, DATES | {"time": "day", "code": "code"}
    return make_study(defaults | task, **tables)


def coarsen_columns(stays, *columns):
    return stays.with_columns(pl.col(column).dt.date() for column in columns)


def get_statuses(study, outcome=0):
    return {patient_id: status for patient_id, _, status, _ in list_outcomes(study, outcome)}


@pytest.mark.parametrize("definition", DEATHS)
@pytest.mark.parametrize("is_date_only", list(product([False, True], repeat=3)))
def test_precision_never_changes_death_in_hospital(definition, is_date_only):
    stays = simulate_stays()
    expected = {row[0]: "EVENT" if row[-1] else "COMPETING_EVENT" for row in stays.rows()}
    columns = [column for column, flag in zip(("start", "end", "death"), is_date_only, strict=True) if flag]
    assert get_statuses(make_hospital_study(coarsen_columns(stays, *columns), definition)) == expected


@pytest.mark.parametrize("definition", DEATHS)
def test_later_discharge_shows_patient_alive_on_day_of_death(definition):
    stays = simulate_stays()
    predict_at = {"table": "stays", "column": "start", "after": "24h"}
    remaining = stays.filter(pl.col("end") > pl.col("start") + timedelta(days=1))
    expected = {row[0]: "EVENT" if row[-1] else "COMPETING_EVENT" for row in remaining.rows()}
    study = make_hospital_study(coarsen_columns(stays, "death"), definition, predict_at=predict_at)
    assert get_statuses(study) == expected
    dataset = Dataset.load(study)
    assert dataset.task.select_cohort(dataset.records, ScoringOptions())[1].rows["id"].to_list() == list(expected)


@pytest.mark.parametrize("columns", [("death",), ("end",), ("death", "end"), ("start", "end", "death")])
def test_death_in_hospital_is_never_an_outcome_after_discharge(columns):
    stays = simulate_stays()
    outcomes = {"death": DEATHS["date"]}
    study = make_hospital_study(coarsen_columns(stays, *columns), "date", predict_at="each-visit", outcomes=outcomes)
    assert count_exclusions(study) == {"dead at the prediction time": stays["death"].count()}


def test_predicted_discharge_loses_to_death_on_the_same_day():
    stays = simulate_stays()
    outcomes = {"discharge": DISCHARGE | {"predict": True}, "death": DEATHS["date"] | {"predict": False}}
    expected = {row[0]: "COMPETING_EVENT" if row[-1] else "EVENT" for row in stays.rows()}
    assert get_statuses(make_hospital_study(coarsen_columns(stays, "death"), "date", outcomes=outcomes)) == expected


def make_static_study(row, outcomes, patient_count=1, **task):
    patients = make_table("id index first second", *((str(index), *row) for index in range(patient_count)))
    defaults = {"predict_at": {"table": "patients", "column": "index"}, "horizons": "7d", "follow_up": "2021-01-01"}
    return make_study(defaults | task | {"outcomes": outcomes}, patients=(patients, DATES))


@pytest.mark.parametrize(("last_contact", "expected"), [("2020-01-03 09:00", "EVENT"), ("2020-01-02 23:00", None)])
def test_date_only_event_counts_on_day_of_last_contact(last_contact, expected):
    study = make_static_study(
        ("2020-01-01 10:00", "2020-01-03", last_contact),
        {"death": {"table": "patients", "time": "first"}},
        follow_up={"table": "patients", "column": "second"},
    )
    if expected:
        assert get_statuses(study) == {"0": expected}
    else:
        with pytest.raises(StudyError) as error:
            Dataset.load(study)
        assert error.value.diagnostic.code == Code.BIASED_FOLLOW_UP


@pytest.mark.parametrize(("index", "is_within_horizon"), [("2020-01-01 10:00", False), ("2020-01-01 14:00", True)])
def test_horizon_includes_a_date_if_it_includes_most_of_that_day(index, is_within_horizon):
    study = make_static_study((index, "2020-01-08", None), {"death": {"table": "patients", "time": "first"}})
    assert (list_outcomes(study)[0][3] <= 7) == is_within_horizon


@pytest.mark.parametrize(
    ("first", "second", "key", "expected"),
    [
        ("2020-01-01", "2020-01-05 12:00", "same_day", {"after": {"EVENT"}, "before": set()}),
        ("2020-01-05", "2020-01-05 12:00", "ties", {"outcome": {"EVENT"}, "competing": {"COMPETING_EVENT"}}),
    ],
)
def test_material_ambiguity_requires_key(first, second, key, expected):
    def make_ambiguous_study(patient_count, **keys):
        outcomes = {
            "relapse": {"table": "patients", "time": "first", "competing": "transplant"} | keys,
            "transplant": {"table": "patients", "time": "second", "predict": False},
        }
        return make_static_study(("2020-01-01 10:00", first, second), outcomes, patient_count)

    with pytest.raises(StudyError) as error:
        Dataset.load(make_ambiguous_study(20))
    assert (error.value.diagnostic.key, error.value.diagnostic.counts) == (
        f"task.outcomes.relapse.{key}",
        {"patients": 20},
    )
    assert [note.code for note in Dataset.load(make_ambiguous_study(2)).selection.diagnostics] == [Code.OUTCOME_ORDER]
    for value, statuses in expected.items():
        assert set(get_statuses(make_ambiguous_study(20, **{key: value})).values()) == statuses


def split_stays(stays, random):
    """Split half of the stays in two, up to an hour apart. The first part ends with the status "transfer"."""
    rows = []
    for patient_id, stay, start, end, status in stays.rows():
        if random.random() < 0.5:
            split_time = start + (end - start) * random.uniform(0.1, 0.8)
            rows.append((patient_id, f"{stay}a", start, split_time, "transfer"))
            start = split_time + random.uniform(0, 1 / 24)
        rows.append((patient_id, stay, start, end, status))
    return make_table("id stay start end status", *rows)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "predict_at",
    ["each-visit", {"table": "stays", "column": "end"}, {"table": "stays", "column": "start", "after": "12h"}],
)
@pytest.mark.parametrize(
    "outcome",
    [
        {"table": "stays", "next_row": True},
        {"table": "copy", "next_row": True, "fatal": False},
        {"table": "stays", "time": "end"},
        {"table": "stays", "event": "status", "yes": "ill", "no": ["well", "transfer"], "time": "end"},
    ],
)
def test_splitting_stays_never_changes_labels(seed, predict_at, outcome):
    random, rows = np.random.default_rng(seed), []
    for patient_id in range(30):
        times = random.uniform(1, 25, 2 * random.integers(1, 4)).cumsum().reshape(-1, 2).tolist()
        rows += [(patient_id, f"s{start}", start, end, random.choice(["ill", "well"]).item()) for start, end in times]
    stays = make_table("id stay start end status", *rows)
    task = {
        "predict_at": predict_at,
        "visits": "stays",
        "horizons": "30d",
        "follow_up": "1y",
        "outcomes": {"y": outcome},
    }
    keys = STAY_KEYS | {"time_unit": "days", "merge_gap": "2h"}
    expected, actual = (
        list_outcomes(make_study(task, stays=(table, keys), copy=(table, keys)))
        for table in (stays, split_stays(stays, random))
    )
    assert actual == expected


def test_merge_gap_does_not_absorb_next_day_admission_after_date_only_discharge():
    stays = make_table(
        "id stay start end", ("a", 1, "2020-01-01 10:00", "2020-01-03"), ("a", 2, "2020-01-04 05:00", "2020-01-09")
    )
    outcomes = {"readmission": {"table": "stays", "next_row": True}}
    task = {"predict_at": "each-visit", "horizons": "30d", "follow_up": "2021-01-01", "outcomes": outcomes}
    study = make_study(task, stays=(stays, STAY_KEYS | {"merge_gap": "6h"}))
    assert [row[2] for row in list_outcomes(study)] == ["EVENT", "CENSORED"]


def test_merge_gap_combines_the_diagnoses_of_a_transfer():
    stays = make_table("id stay start end", ("a", 1, 0, 2), ("a", 2, 2.01, 5), ("a", 3, 20, 22))
    codes = make_table("id stay icd", ("a", 1, "I10"), ("a", 2, "I21"), ("a", 3, "I10"))
    task = {"kind": "diagnoses", "visits": "stays", "diagnoses": "codes", "labels": {"y": "I21"}, "min_visits": 1}
    keys = STAY_KEYS | {"time_unit": "days", "merge_gap": "1h"}
    study = make_study(task, stays=(stays, keys), codes=(codes, {"visit": "stay", "code": "icd"}))
    assert [row[1:3] for row in list_outcomes(study)] == [(0, "EVENT"), (20, "CENSORED")]
