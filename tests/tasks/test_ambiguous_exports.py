"""Exports whose labels or inputs are ambiguous stop with a key, and that key gives the true number."""

from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from support.factories import list_outcomes, make_study

import chartcast
from chartcast.workflow.dataset import Dataset

INDEX = np.arange(200)
HAS_EVENT = INDEX % 4 == 0
ADMITTED = [datetime(2020, 1, 1, 7, 13) + timedelta(days=int(index), minutes=3 * int(index)) for index in INDEX]
DISCHARGED = [time + timedelta(days=3) for time in ADMITTED]
DATES = {"time_unit": None}


def make_patients(**columns):
    return pl.DataFrame({"id": INDEX, "age": 40 + INDEX % 37} | columns, nan_to_null=True)


def select_values(is_selected, values):
    return [value if flag else None for flag, value in zip(is_selected, values, strict=True)]


def count_events(study):
    statuses = [status for _, _, status, _ in list_outcomes(study)]
    return statuses.count("EVENT"), len(statuses)


def get_error(study):
    with pytest.raises(chartcast.ChartcastError) as raised:
        Dataset.load(study)
    return raised.value.diagnostic.code, raised.value.diagnostic.key


def make_survival_study(patients, **outcome):
    outcomes = {"death": {"table": "patients", "event": "died", "time": "day"} | outcome}
    task = {"predict_at": "0d", "horizons": "1y", "outcomes": outcomes}
    return make_study(task, patients=(patients, {"columns": ["age"]}))


def test_empty_event_indicators_require_their_meaning():
    patients = make_patients(died=np.where(HAS_EVENT, 1, np.where(INDEX % 2, np.nan, 0)), day=100 + INDEX)
    assert get_error(make_survival_study(patients)) == ("incomplete-outcome", "task.outcomes.death.empty")
    assert count_events(make_survival_study(patients, empty="no")) == (50, 200)
    assert count_events(make_survival_study(patients, empty="unknown")) == (50, 100)


def test_few_empty_event_indicators_are_unknown():
    patients = make_patients(died=np.where(INDEX % 50 == 1, np.nan, HAS_EVENT), day=100 + INDEX)
    assert count_events(make_survival_study(patients)) == (50, 196)


def test_negative_placeholder_for_time_of_death_is_an_error():
    patients = make_patients(died=HAS_EVENT, day=np.where(INDEX % 16 == 0, -1, 100 + INDEX))
    assert get_error(make_survival_study(patients)) == ("incomplete-outcome", "tables.patients.missing")


def make_coded_study(codes, patterns=("I21*",), day=date(2020, 6, 1), ids=INDEX[HAS_EVENT], **keys):
    outcomes = {"mi": {"table": "dx", "codes": patterns, "earlier": "exclude"}}
    task = {"predict_at": "2020-01-01", "horizons": "1y", "follow_up": "2022-01-01", "outcomes": outcomes}
    diagnoses = pl.DataFrame({"id": ids, "day": day, "code": codes})
    keys |= {"time": "day", "code": "code"}
    return make_study(task, patients=(make_patients(), {"columns": ["age"]} | DATES), dx=(diagnoses, keys | DATES))


def test_placeholder_date_of_outcome_is_an_error():
    study = make_coded_study(["I21"] * 50, day=[date(1900, 1, 1), date(2020, 6, 1)] * 25)
    assert get_error(study) == ("incomplete-outcome", "tables.dx.missing")


def test_outcome_code_after_another_in_one_cell_requires_separator():
    codes = ["I21.4", "I10;I21.4"] * 25
    assert get_error(make_coded_study(codes)) == ("unmatched-pattern", "tables.dx.code_separator")
    assert count_events(make_coded_study(codes, code_separator=";")) == (50, 200)


def test_pattern_with_name_of_code_system_is_an_error():
    study = make_coded_study(["I21.4", "I22.0"] * 25, ("I21*", "ICD-10:I22*"))
    assert get_error(study) == ("unmatched-pattern", "task.outcomes.mi.codes")


def test_zero_padded_ids_on_some_outcome_rows_are_an_error():
    ids = [*map(str, INDEX), *(f"{index:05}" for index in INDEX[:20])]
    assert get_error(make_coded_study(["E11"] * 200 + ["I21"] * 20, ids=ids))[0] == "id-mismatch"


def make_inpatient_study(predict_at, **death):
    death_times = select_values(HAS_EVENT, [time + timedelta(minutes=5) for time in DISCHARGED])
    outcomes = {"death": {"table": "patients", "time": "died"} | death}
    if "competing" in death:
        outcomes["discharge"] = {"table": "stays", "time": "out", "predict": False}
    return make_study(
        {"predict_at": predict_at, "horizons": "14d", "follow_up": "2022-01-01", "outcomes": outcomes},
        patients=(make_patients(died=death_times), {"columns": ["age"]} | DATES),
        stays=(pl.DataFrame({"id": INDEX, "in": ADMITTED, "out": DISCHARGED}), {"time": "in", "end": "out"} | DATES),
    )


def test_death_timed_just_after_competing_discharge_requires_ties():
    admission, keys = {"table": "stays", "column": "in"}, {"competing": "discharge"}
    assert get_error(make_inpatient_study(admission, **keys)) == ("outcome-order", "task.outcomes.death.ties")
    assert count_events(make_inpatient_study(admission, **keys, ties="outcome")) == (50, 200)
    assert count_events(make_inpatient_study(admission, **keys, ties="competing")) == (0, 200)


def test_death_timed_just_after_discharge_prediction_requires_same_day():
    assert get_error(make_inpatient_study("each-visit")) == ("outcome-order", "task.outcomes.death.same_day")
    assert count_events(make_inpatient_study("each-visit", same_day="before")) == (0, 150)
    assert count_events(make_inpatient_study("each-visit", same_day="after")) == (50, 200)


def make_label_study(stays, predict_at, stay_keys, **tables):
    task = {"predict_at": predict_at, "outcomes": {"death": {"table": "patients", "event": "died"}}}
    patients = make_patients(died=HAS_EVENT), {"columns": ["age"], "time_unit": stay_keys["time_unit"]}
    return make_study(task, patients=patients, stays=(pl.DataFrame({"id": INDEX} | stays), stay_keys), **tables)


def count_patients_with_input(study, table):
    dataset = Dataset.load(study)
    events = dataset.records.events.filter(pl.col("code").cast(pl.String).str.starts_with(table)).collect()
    return events.join(dataset.cohort.rows, on="patient").filter(pl.col("known_at") <= pl.col("predict_at")).height


def test_codes_dated_at_discharge_of_same_day_stays_require_known_at_visit_end():
    admitted = [time.date() for time in ADMITTED]
    discharged = [day + timedelta(days=int(index % 3)) for index, day in enumerate(admitted)]

    def make_code_study(**keys):
        codes = pl.DataFrame({"id": INDEX, "day": discharged, "icd": np.where(HAS_EVENT, "I46", "J18")})
        return make_label_study(
            {"in": admitted, "out": discharged},
            {"table": "stays", "column": "in"},
            {"time": "in", "end": "out"} | DATES,
            dx=(codes, {"time": "day", "code": "icd"} | DATES | keys),
        )

    assert get_error(make_code_study()) == ("ambiguous-time", "tables.dx.known_at_visit_end")
    assert count_patients_with_input(make_code_study(known_at_visit_end=True), "dx") == 0


def make_lab_study(lab_times, admitted=ADMITTED):
    labs = pl.DataFrame({"id": INDEX, "taken": lab_times, "lactate": 1.0 + HAS_EVENT + INDEX % 7 / 10})
    lab_keys = {"time": "taken", "columns": ["lactate"]} | DATES
    return make_label_study({"in": admitted}, {"table": "stays", "column": "in"}, DATES, labs=(labs, lab_keys))


@pytest.mark.parametrize("time_of_day", ["00:00:01", "00:01:00"])
def test_placeholder_just_after_midnight_is_known_when_its_day_ends(time_of_day):
    study = make_lab_study([f"{time:%Y-%m-%d} {time_of_day}" for time in ADMITTED])
    assert count_patients_with_input(study, "labs") == 0


def test_one_fractional_day_does_not_turn_whole_days_into_instants():
    labs = pl.DataFrame({"id": INDEX, "day": np.where(INDEX == 0, 1.5, 1), "lactate": 1.0 + HAS_EVENT})
    index_date = {"table": "stays", "column": "hour", "time_unit": "hours"}
    lab_keys = {"time": "day", "columns": ["lactate"]}
    study = make_label_study({"hour": 25 + INDEX % 9}, index_date, {"time_unit": "hours"}, labs=(labs, lab_keys))
    assert count_patients_with_input(study, "labs") == 0


def test_midnight_placeholders_that_first_appear_in_prediction_are_an_error():
    lab_times = [time - timedelta(hours=1) for time in ADMITTED]
    predictor = chartcast.train(make_lab_study(lab_times), "logistic", folds=0).predictor
    study = make_lab_study(lab_times, [f"{time:%Y-%m-%d} 00:00:00" for time in ADMITTED])
    with pytest.raises(chartcast.DataError) as raised:
        predictor.predict({name: table.path for name, table in study.tables.items()})
    assert (raised.value.diagnostic.code, raised.value.diagnostic.key) == ("ambiguous-time", "tables.stays.midnight")


def test_training_patients_with_recoded_inputs_are_recognized_by_id_and_outcome():
    patients = make_patients(died=HAS_EVENT, day=300 + INDEX)
    predictor = chartcast.train(make_survival_study(patients), "logistic", folds=0).predictor
    recoded = patients.with_columns(pl.col("age") + 0.25)
    with pytest.raises(chartcast.CohortError) as raised:
        chartcast.validate(predictor, {"patients": recoded})
    assert raised.value.diagnostic.counts == {"training_patients": 200, "patients": 200}

    other_site = recoded.with_columns(pl.col("died", "day").gather(np.random.default_rng(0).permutation(200)))
    codes = chartcast.validate(predictor, {"patients": other_site}).diagnostics["code"]
    assert not {"training-cohort-reused", "overlap-unknown"} & set(codes)


def test_save_does_not_replace_a_table(tmp_path):
    patients = make_patients(died=HAS_EVENT, day=300 + INDEX)
    patients.write_csv(tmp_path / "patients.csv")
    predictor = chartcast.train(make_survival_study(patients), "logistic", folds=0).predictor
    with pytest.raises(chartcast.StorageError):
        predictor.save(tmp_path / "patients.csv")
    assert pl.read_csv(tmp_path / "patients.csv").equals(patients)
