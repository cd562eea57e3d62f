"""Discharge codes that carry the admission date, and transfers that are recorded as separate visits."""

import re
import tomllib
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from support.exports import list_events

from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code
from chartcast.core.storage import spill_store
from chartcast.core.study import Study
from chartcast.readers.schema_inference import draft_study
from chartcast.workflow.dataset import Dataset

VISIT_KEYS = {"visit": "admission_id", "time": "admitted", "end": "discharged"}
PATIENT_COUNT = 200


def make_admissions(*, has_timestamps=True):
    rng = np.random.default_rng(0)
    starts = [
        datetime(2020, 1, 1) + timedelta(minutes=int(minutes)) for minutes in rng.integers(0, 10**6, PATIENT_COUNT)
    ]
    admissions = pl.DataFrame({"id": range(PATIENT_COUNT), "admitted": starts}).with_columns(
        admission_id=pl.format("V{}", "id"),
        discharged=pl.col("admitted") + pl.duration(days=3 + pl.col("id") % 5),
        age=40 + pl.col("id") % 41,
        died=pl.col("id") % 4 == 0,
    )
    return admissions if has_timestamps else admissions.with_columns(pl.col("admitted", "discharged").dt.date())


def make_codes(admissions, date=None):
    date = pl.col("admitted").cast(pl.Date) if date is None else date
    code = pl.when("died").then(pl.lit("Z51.5")).otherwise(pl.lit("I10"))
    return admissions.select("id", "admission_id", date=date, code=code)


def make_death_study(admissions, codes, admission_keys, code_keys, name="diagnoses"):
    tables = {
        "admissions": {"path": admissions, "patient": "id"} | admission_keys,
        name: {"path": codes, "patient": "id", "time": "date", "code": "code"} | code_keys,
    }
    outcome = {"table": "admissions", "event": "died"}
    predict_at = {"table": "admissions", "column": "admitted", "after": "24h"}
    return Study.from_dict({"tables": tables, "task": {"predict_at": predict_at, "outcomes": {"death": outcome}}})


def get_error(study):
    with pytest.raises(DataError) as error:
        Dataset.load(study)
    return error.value.diagnostic


def list_known_times(dataset, prefix="diagnoses/"):
    events = list_events(dataset.records, "patient", "code", "known_at")
    return {int(patient): known_at for patient, code, known_at in events if code.startswith(prefix)}


def confirm_draft(directory):
    draft = re.sub(
        r"(?m)^# \[task\.outcomes.*\n(?:# .*\n)*", lambda match: re.sub("(?m)^# ", "", match[0]), draft_study(directory)
    )
    return tomllib.loads(draft) | {"directory": directory}


@pytest.mark.parametrize("has_timestamps", [True, False])
@pytest.mark.parametrize("admission_keys", [VISIT_KEYS, {}])
@pytest.mark.parametrize("code_keys", [{"visit": "admission_id"}, {}])
def test_codes_dated_at_admission_are_rejected_until_a_key_is_set(has_timestamps, admission_keys, code_keys):
    admissions = make_admissions(has_timestamps=has_timestamps)
    codes = make_codes(admissions)
    diagnostic = get_error(make_death_study(admissions, codes, admission_keys, code_keys))
    assert (diagnostic.code, diagnostic.key) == (Code.AMBIGUOUS_TIME, "tables.diagnoses.known_at_visit_end")
    assert diagnostic.counts == dict.fromkeys(("codes_at_start", "codes", "visits"), PATIENT_COUNT)

    stated = Dataset.load(make_death_study(admissions, codes, admission_keys, code_keys | {"known_at": "date"}))
    assert {time.date() for time in list_known_times(stated).values()} == set(codes["date"])

    deferred_study = make_death_study(admissions, codes, admission_keys, code_keys | {"known_at_visit_end": True})
    if admission_keys:
        expected = dict(admissions.select("id", pl.col("discharged").cast(pl.Datetime)).rows())
        assert list_known_times(Dataset.load(deferred_study)) == expected
    else:
        assert get_error(deferred_study).key == "tables.admissions.end"


def test_codes_in_the_table_of_admissions_need_its_end():
    admissions = make_admissions().with_columns(icd=pl.lit("I10"))
    study = make_death_study(admissions, make_codes(admissions).clear(), {"time": "admitted", "code": "icd"}, {})
    assert get_error(study).key == "tables.admissions.end"


def test_sharded_data_gives_the_same_counts(monkeypatch):
    admissions = make_admissions()
    study = make_death_study(admissions, make_codes(admissions, pl.col("admitted")), VISIT_KEYS, {})
    expected = get_error(study).counts
    monkeypatch.setattr(spill_store, "MAX_IN_MEMORY_CELLS", 200)
    monkeypatch.setattr(spill_store, "MAX_PART_CELLS", 400)
    assert get_error(study).counts == expected


@pytest.mark.parametrize(
    ("name", "offset_days", "code_keys"),
    [
        ("diagnoses", pl.col("id") % 3, {}),
        ("diagnoses", -30, {}),
        ("results", 0, {"value": "value"}),
        ("medications", 0, {}),
    ],
)
def test_codes_with_their_own_dates_results_and_drugs_are_accepted(name, offset_days, code_keys):
    admissions = make_admissions(has_timestamps=False)
    codes = make_codes(admissions, pl.col("admitted") + pl.duration(days=offset_days)).with_columns(value=1.5)
    study = make_death_study(admissions, codes, VISIT_KEYS, code_keys, name)
    assert len(Dataset.load(study).cohort) == PATIENT_COUNT


@pytest.mark.parametrize("has_visit_ids", [True, False])
def test_draft_defers_codes_dated_at_admission(has_visit_ids, tmp_path):
    admissions = make_admissions(has_timestamps=False)
    admissions.write_csv(tmp_path / "admissions.csv")
    make_codes(admissions).drop([] if has_visit_ids else "admission_id").write_csv(tmp_path / "diagnoses.csv")
    dataset = Dataset.load(Study.from_dict(confirm_draft(tmp_path)))
    for prefix, column in (("diagnoses/", "discharged"), ("admissions.age", "admitted")):
        assert list_known_times(dataset, prefix) == dict(
            admissions.select("id", pl.col(column).cast(pl.Datetime)).rows()
        )


def make_split_visits(gap, *, has_timestamps=True):
    """Every third admission is followed by a transfer after `gap`, and every fifth by a readmission."""
    admissions = make_admissions(has_timestamps=has_timestamps)
    parts = [admissions]
    for interval, delay in ((3, gap), (5, pl.duration(days=4 + pl.col("id") % 23))):
        start = pl.col("discharged") + delay
        later_visits = admissions.filter(pl.col("id") % interval == 0).with_columns(
            pl.col("admission_id") + f"-{interval}", admitted=start, discharged=start + timedelta(days=1)
        )
        parts.append(later_visits)
    return pl.concat(parts).drop("died")


def make_readmission_study(visits, predict_at="each-visit", **keys):
    outcomes = {"readmission": {"table": "visits", "next_row": True}}
    task = {"predict_at": predict_at, "horizons": "30d", "follow_up": "2023-01-01", "outcomes": outcomes}
    return Study.from_dict({"tables": {"visits": {"path": visits, "patient": "id"} | VISIT_KEYS | keys}, "task": task})


@pytest.mark.parametrize(
    ("gap", "merge_gap"), [(timedelta(minutes=1), "6h"), (timedelta(hours=9), "12h"), (timedelta(days=1), "1d")]
)
def test_transfers_are_rejected_until_merge_gap_is_set(gap, merge_gap, tmp_path):
    visits = make_split_visits(gap, has_timestamps=merge_gap != "1d")
    diagnostic = get_error(make_readmission_study(visits))
    assert (diagnostic.key, diagnostic.counts["transfers"]) == (
        "tables.visits.merge_gap",
        len(range(0, PATIENT_COUNT, 3)),
    )
    assert len(Dataset.load(make_readmission_study(visits, merge_gap="0h")).cohort) == len(visits)

    visits.write_csv(tmp_path / "visits.csv")
    assert confirm_draft(tmp_path)["tables"]["visits"]["merge_gap"] == merge_gap
    cohort = Dataset.load(make_readmission_study(visits, merge_gap=merge_gap)).cohort
    assert len(cohort) == PATIENT_COUNT + len(range(0, PATIENT_COUNT, 5))


def test_touching_visits_and_ordinary_early_returns_are_accepted():
    Dataset.load(make_readmission_study(make_split_visits(timedelta(0))))
    delays = pl.Series(np.random.default_rng(0).exponential(5 * 24 * 60, len(range(0, PATIENT_COUNT, 3))))
    Dataset.load(make_readmission_study(make_split_visits(pl.duration(minutes=delays.cast(pl.Int64)))))


@pytest.mark.parametrize(("event", "is_fatal"), [("expired", True), ("status", None)])
def test_draft_states_whether_an_outcome_with_a_time_is_fatal(event, is_fatal, tmp_path):
    patients = make_admissions().select("id", "age", pl.col("died").alias(event), follow_up_days=pl.col("id") * 5)
    patients.write_csv(tmp_path / "patients.csv")
    (outcome,) = confirm_draft(tmp_path)["task"]["outcomes"].values()
    assert outcome.get("fatal") is is_fatal
