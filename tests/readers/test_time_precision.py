"""The precision of times: midnight placeholders, whole-day offsets, and data of another precision than in training."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from support.exports import DAY_END, LABS, get_row_counts, list_events, make_reader_study, make_text_frame
from support.factories import make_study, make_table

import chartcast
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code, ParseNote
from chartcast.core.time import DAY, HOUR, SECOND
from chartcast.readers import read_records
from chartcast.readers.raw.timestamp_encoding import MIN_DISTINCT_TIMESTAMPS

MIDNIGHT = datetime(2020, 1, 20)


def make_labs(times):
    return pl.DataFrame({"at": times}).with_row_index("value").with_columns(id="value", test=pl.lit("x"))


def make_labs_study(times, study_keys=None, **keys):
    """The table `other` has a timestamp, so that a date is an interval whatever `times` holds."""
    other = make_text_frame("id at", ("0", "2020-01-20 08:00"))
    tables = {"labs": LABS | {"path": make_labs(times)} | keys, "other": {"path": other, "patient": "id", "time": "at"}}
    return make_reader_study(tables, **(study_keys or {}))


def get_first_known_at(records):
    return min(list_events(records, "number", "known_at"))[1]


def list_times(counts):
    return [f"2020-01-20 {time}" for time, count in counts.items() for _ in range(count)]


HOURLY = {f"{hour:02}:00": 40 for hour in range(24)}


@pytest.mark.parametrize(
    ("counts", "is_placeholder"),
    [
        ({"00:00": 600, "09:15": 1}, True),
        ({"00:00": 300, "09:15": 300}, True),
        ({"00:00": 30} | {f"{hour:02}:00": 60 for hour in range(8, 18)}, True),
        (HOURLY | {"00:00": 400}, True),
        (HOURLY, False),
        ({"00:00": 300, "12:00": 280}, False),
        ({"00:00": 200, "08:00": 200, "16:00": 190}, False),
        (HOURLY | {f"{hour:02}:00": 300 for hour in (0, 6, 12, 18)}, False),
        ({"00:00": 2} | {f"{minute // 60:02}:{minute % 60:02}": 1 for minute in range(1, 1440, 2)}, False),
    ],
)
def test_midnight_is_a_date_only_if_other_times_do_not_explain_it(counts, is_placeholder):
    study = make_labs_study(list_times(counts))
    records = read_records(study)
    expected = MIDNIGHT + DAY_END if is_placeholder else MIDNIGHT
    assert get_first_known_at(records) == expected
    assert get_row_counts(records, "labs").parse_notes.get(ParseNote.MIDNIGHT_AS_DATE, 0) == (
        counts["00:00"] * is_placeholder
    )
    for batch in ({"00:00": 1}, {"00:00": 50}, HOURLY):
        data = {"labs": make_labs(list_times(batch)), "other": []}
        assert get_first_known_at(read_records(study, data, records.read_schema)) == expected


def test_ambiguous_midnight_requires_the_key():
    times = list_times(HOURLY | {"00:00": 140})
    with pytest.raises(DataError) as error:
        read_records(make_labs_study(times))
    diagnostic = error.value.diagnostic
    assert (diagnostic.code, diagnostic.key) == (Code.AMBIGUOUS_TIME, "tables.labs.midnight")
    assert diagnostic.counts == {"midnights": 140, "times": 140 + 23 * 40}
    assert get_first_known_at(read_records(make_labs_study(times, midnight="date"))) == MIDNIGHT + DAY_END
    assert get_first_known_at(read_records(make_labs_study(times, midnight="time"))) == MIDNIGHT


def test_one_timed_row_does_not_change_a_study_of_dates():
    labs = make_labs(["2020-01-20"] * 99 + ["2020-01-20 09:15"])
    records = read_records(make_reader_study({"labs": LABS | {"path": labs}}))
    assert set(list_events(records, "known_at")) == {MIDNIGHT}
    assert get_row_counts(records, "labs").parse_notes == {ParseNote.TIME_AS_DATE: 1}


@pytest.mark.parametrize(
    "midnight",
    [
        "2020-01-20 00:00:00",
        "2020-01-20 00:00:00+00",
        "2020-01-20T00:00:00.000Z",
        "2020-01-20 12:00:00 AM",
        "2020-01-20 00:00:00-05:00",
        "2020-01-20T05:00:00Z",
        "20200120000000",
        datetime(2020, 1, 20),
        datetime(2020, 1, 20, 5, tzinfo=UTC),
    ],
)
def test_omop_midnight_is_a_date_in_every_spelling(midnight, tmp_path):
    timed = midnight + timedelta(hours=9) if isinstance(midnight, datetime) else "2020-01-20 09:00"
    columns = {"person_id": 1, "measurement_concept_id": 7, "measurement_date": "2020-01-20"}
    measurements = pl.DataFrame(columns | {"measurement_datetime": [midnight, timed], "value_as_number": [1, 2]})
    measurements.write_parquet(tmp_path / "measurement.parquet")
    (tmp_path / "person.csv").write_text("person_id,gender_concept_id\n1,0\n")
    study = make_reader_study({}, data={"layout": "omop", "path": str(tmp_path)}, time_zone="America/New_York")
    assert get_first_known_at(read_records(study)) == MIDNIGHT + timedelta(hours=5) + DAY_END


def test_whole_day_offset_among_hours_is_known_when_its_day_ends():
    vitals = LABS | {"path": make_labs([3]), "time_unit": "hours"}
    labs = LABS | {"path": make_labs([0, -1]), "time_unit": "days"}
    for tables, expected in (
        ({"labs": labs, "vitals": vitals}, [-1, 3 * HOUR, DAY - 1]),
        ({"labs": labs}, [-DAY, 0]),
    ):
        assert sorted(read_records(make_reader_study(tables)).events.collect()["known_at"]) == expected


def test_fractional_offset_is_truncated_for_a_model_of_whole_days():
    study = make_reader_study({"labs": LABS | {"path": make_labs([0, -1]), "time_unit": "days"}})
    records = read_records(study, {"labs": make_labs([0.4, -0.5])}, read_records(study).read_schema)
    assert sorted(records.events.collect()["known_at"]) == [-DAY, 0]


def make_admissions(admission_time, lab_time, patient_count=300):
    """Even patients have a lactate result on the day of admission, and odd ones three days before."""
    random, ids = np.random.default_rng(0), np.arange(patient_count)
    lactate = random.lognormal(0.5, 0.5, patient_count).round(1)
    admissions = pl.DataFrame(
        {"id": ids, "admitted": "2020-01-20" + admission_time, "died": random.normal(lactate) > 2}
    )
    days = np.where(ids % 2, "2020-01-17", "2020-01-20")
    labs = pl.DataFrame({"id": ids, "at": np.char.add(days, lab_time), "test": "lactate", "value": lactate})
    return {"admissions": admissions, "labs": labs}


def train_on_admissions(tables, tmp_path):
    task = {"predict_at": {"table": "admissions", "column": "admitted"}}
    task["outcomes"] = {"death": {"table": "admissions", "event": "died"}}
    study = make_study(
        task, admissions=(tables["admissions"], {"time_unit": None}), labs=(tables["labs"], LABS | {"time_unit": None})
    )
    chartcast.train(study, "logistic", folds=0).predictor.save(tmp_path / "model.chartcast")
    return chartcast.load(tmp_path / "model.chartcast")


@pytest.mark.parametrize("training_admission_time", ["", " 12:00"])
def test_model_of_dates_gives_the_same_risks_for_timestamps(training_admission_time, tmp_path):
    tables = make_admissions(training_admission_time, "")
    predictor = train_on_admissions(tables, tmp_path)
    timed_tables = make_admissions(" 12:00", " 10:00")
    assert predictor.predict(timed_tables).equals(predictor.predict(tables))
    assert predictor.diagnose(timed_tables).filter(table="labs", reason=ParseNote.TIME_AS_DATE.value).height == 1
    if not training_admission_time:
        assert predictor.predict(timed_tables, at="2020-01-20T12:00").equals(predictor.predict(tables))


def test_model_of_timestamps_gives_no_risk_where_a_date_does_not_suffice(tmp_path):
    predictor = train_on_admissions(make_admissions(" 12:00", " 10:00"), tmp_path)
    for times, table in ((" 12:00", ""), "labs"), (("", " 10:00"), "admissions"), (("", ""), "admissions"):
        scores = predictor.predict(make_admissions(*times, patient_count=4))
        assert scores["risk"].is_null().to_list() == [True, False, True, False]
        assert scores["note"][0] == f"times in {table} are less precise than in training"


def test_date_does_not_exclude_a_row_whose_known_at_is_precise():
    labs = make_table("id at stored test value", ("a", "2020-01-20 07:00", "2020-01-20 08:00", "x", 1))
    study = make_reader_study({"labs": LABS | {"path": labs, "known_at": "stored"}})
    records = read_records(study, {"labs": labs.with_columns(at=pl.lit("2020-01-20"))}, read_records(study).read_schema)
    assert records.imprecise_times["latest"].to_list() == [None]


@pytest.mark.parametrize(("time_zone", "utc_offset"), [("UTC", 0), ("Asia/Kolkata", 5 * HOUR + HOUR // 2)])
def test_placeholders_are_found_among_timestamps_in_hour_buckets(time_zone, utc_offset, tmp_path):
    odd_seconds = 6 * np.arange(MIN_DISTINCT_TIMESTAMPS + 999) + 1
    local_time = 18_000 * DAY + np.r_[np.arange(2000) % 9 * DAY, odd_seconds * SECOND]
    texts = pl.Series(local_time - utc_offset).cast(pl.Datetime("us")).dt.to_string("%FT%TZ")
    make_labs(texts).with_columns(id=1).write_csv(tmp_path / "labs.csv")
    records = read_records(make_reader_study({"labs": LABS | {"path": tmp_path / "labs.csv"}}, time_zone=time_zone))
    expected = local_time - utc_offset + (local_time % DAY == 0) * (DAY - 1)
    np.testing.assert_array_equal(records.events.collect().sort("number")["known_at"], expected)
