"""Patient ids of several columns, and the detection of ids that sites reuse."""

import sqlite3
import tomllib
from contextlib import closing
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from support.exports import LABS, get_row_counts, list_events, make_reader_study, make_text_frame, write_csv
from support.server import make_client

import chartcast
from chartcast.core.errors import DataError, StudyError
from chartcast.core.reason_codes import Code, RejectReason
from chartcast.core.storage import spill_store
from chartcast.core.study import Study
from chartcast.readers import read_records
from chartcast.readers.raw import batch_loader
from chartcast.readers.schema_inference import draft_study
from chartcast.workflow.dataset import Dataset
from chartcast.workflow.meds_export import write_meds

COMPOUND_ID = ["site", "id"]
HEADER = "site id at test value"


def make_visits(*, reuses_ids, site_change_probability=0.0, person_count=240, seed=0):
    """Visits of people with home sites A and B. Without `reuses_ids`, each person has an id of their own."""
    rng, rows = np.random.default_rng(seed), []
    for person in range(person_count):
        site, patient_id = person % 2, person // 2 if reuses_ids else person
        sex, born, visit_count = rng.choice(["f", "m"]), int(rng.integers(1930, 1990)), rng.integers(1, 4)
        start = datetime(2020, 1, 1, 9) + timedelta(days=int(rng.integers(500)))
        for number in range(visit_count):
            site ^= int(rng.random() < site_change_probability)
            died = bool(number == visit_count - 1 and rng.random() < 0.3)
            end, age = start + timedelta(days=3), start.year - born
            rows.append(["AB"[site], patient_id, start, end, str(sex), born, age, died, rng.normal(died)])
            start += timedelta(days=int(rng.integers(10, 100)))
    return pl.DataFrame(rows, ["site", "id", "admit", "out", "sex", "born", "age", "died", "score"], orient="row")


def make_visit_study(path, **keys):
    visits = {"path": path, "patient": "id", "time": "admit", "end": "out", "columns": "score"}
    task = {
        "predict_at": {"table": "visits", "column": "admit"},
        "outcomes": {"death": {"table": "visits", "event": "died"}},
    }
    return Study.from_dict({"tables": {"visits": visits | {"known_at_start": "score"} | keys}, "task": task})


def test_each_part_is_normalized_and_joined_unambiguously():
    parts = [("A", "7"), (" A ", "7.0"), ("A", "007"), ("B", "7"), ("a|b", "c"), ("a", "b|c"), ("a\\", "b|c")]
    rows = [(*part, "2020-01-01", "x", str(index)) for index, part in enumerate([*parts, (None, "7"), ("A", "NA")])]
    records = read_records(make_lab_study(COMPOUND_ID), {"labs": make_text_frame(HEADER, *rows), "labels": []})
    assert set(records.patients["id"]) == {"A|7", "A|007", "B|7", r"a\|b|c", r"a|b\|c", r"a\\|b\|c"}
    assert get_row_counts(records, "labs").rejected == {RejectReason.NO_PATIENT_ID: 2}


@pytest.mark.parametrize("source", ["frame", "pandas", "rows", "csv", "parquet", "paths", "sqlite", "shards"])
def test_all_sources_give_the_same_compound_ids(source, tmp_path, monkeypatch):
    rows = [[index % 3, index // 3 % 2, index // 6 % 5, "2020-01-01", "x", index] for index in range(600)]
    header = ["region", *HEADER.split()]
    data = frame = pl.DataFrame(rows, header, orient="row")
    if source in ("pandas", "rows"):
        data = frame.to_pandas() if source == "pandas" else frame.to_dicts()
    elif source in ("csv", "parquet"):
        getattr(frame, f"write_{source}")(data := tmp_path / f"labs.{source}")
    elif source == "paths":
        for (region, site, patient_id), part in frame.partition_by(header[:3], as_dict=True, include_key=False).items():
            write_csv(tmp_path / f"{region}-{site}" / f"{patient_id}.csv", part.columns, part.rows())
        data = tmp_path / "{region}-{site}" / "{id}.csv"
    elif source == "sqlite":
        with closing(sqlite3.connect(data := tmp_path / "export.db")) as connection, connection:
            connection.execute(f"CREATE TABLE labs ({', '.join(header)})")
            connection.executemany("INSERT INTO labs VALUES (?, ?, ?, ?, ?, ?)", rows)
    elif source == "shards":
        monkeypatch.setattr(spill_store, "MAX_IN_MEMORY_CELLS", 500)
        monkeypatch.setattr(spill_store, "MAX_PART_CELLS", 1000)
        monkeypatch.setattr(batch_loader, "ROW_BATCH_SIZE", 100)
    study = make_lab_study(header[:3])
    records = read_records(study, {"labs": data, "labels": []})
    assert (len(records.shards) > 1) == (source == "shards")
    expected = sorted((f"{region}|{site}|{patient_id}", value) for region, site, patient_id, *_, value in rows)
    assert sorted(list_events(records, "patient", "number")) == expected


def make_lab_study(patient, label_patient=None):
    tables = {"labs": LABS | {"patient": patient}, "labels": {"patient": label_patient or patient}}
    return make_reader_study(tables, {"predict_at": "0d", "outcomes": {"y": {"table": "labels", "event": "y"}}})


@pytest.mark.parametrize("label_patient", ["id", ["id", "site"]])
def test_tables_must_have_the_same_id_parts(label_patient):
    with pytest.raises(StudyError) as error:
        read_records(make_lab_study(COMPOUND_ID, label_patient), {"labs": [], "labels": []})
    assert (error.value.diagnostic.code, error.value.diagnostic.key) == (Code.ID_MISMATCH, "tables.labels.patient")


def test_lost_zeros_in_one_part_are_rejected():
    labs = make_text_frame(HEADER, *(("A", f"00{index}", "2020-01-01", "x", "1") for index in range(1, 6)))
    labels = [{"site": "A", "id": index, "y": 0} for index in range(1, 6)]
    with pytest.raises(DataError) as error:
        read_records(make_lab_study(COMPOUND_ID), {"labs": labs, "labels": labels})
    assert error.value.diagnostic.code is Code.ID_MISMATCH


@pytest.mark.parametrize(("patient", "expected"), [("id", "id"), (["id"], "id"), (COMPOUND_ID, COMPOUND_ID)])
def test_one_column_is_stored_as_a_string(patient, expected):
    assert make_lab_study(patient).to_sanitized_dict()["tables"]["labs"]["patient"] == expected


@pytest.mark.parametrize("patient", [[], "", ["id", ""], ["id", "ID"], 7])
def test_invalid_patient_key_is_rejected(patient):
    with pytest.raises(StudyError) as error:
        make_lab_study(patient, "id")
    assert error.value.diagnostic.key == "tables.labs.patient"


def test_compound_ids_reach_saved_models_http_and_meds(tmp_path):
    visits = make_visits(reuses_ids=True)
    study = make_visit_study(visits, patient=COMPOUND_ID)
    expected_ids = {f"{site}|{patient_id}" for site, patient_id in visits["site", "id"].rows()}
    chartcast.train(study, model="logistic", folds=0).predictor.save(tmp_path / "model.chartcast")
    predictor = chartcast.load(tmp_path / "model.chartcast")
    scores = predictor.predict({"visits": visits})
    assert set(scores["patient"]) == expected_ids

    client, rows = make_client(predictor), visits.filter(id=3).with_columns(pl.col("admit", "out").cast(pl.String))
    risks = client.post("/predict", json={"tables": {"visits": rows.to_dicts()}}).json()["risks"]
    expected = scores.filter(pl.col("patient").is_in(["A|3", "B|3"]))
    assert [row["patient"] for row in risks] == expected["patient"].to_list()
    assert [row["risk"] for row in risks] == pytest.approx(expected["risk"].to_list())
    assert client.get("/model").json()["tables"]["visits"]["patient"] == COMPOUND_ID

    write_meds(Dataset.load(study), tmp_path / "meds")
    subjects = pl.read_parquet(tmp_path / "meds/metadata/subject_ids.parquet")
    assert set(subjects["source_id"]) == expected_ids and subjects["subject_id"].is_unique().all()


def keep_evidence(visits, column):
    """Drop the columns that identify a person, and clear `died`, except for `column`."""
    visits = visits.drop({"sex", "born", "age"} - {column})
    return visits if column == "died" else visits.with_columns(died=False)


@pytest.mark.parametrize("evidence", ["sex", "born", "age", "died", None])
def test_reused_ids_are_rejected_without_naming_the_site(evidence):
    visits = keep_evidence(make_visits(reuses_ids=True), evidence)
    if evidence:  # ids that overlap only in part form no run
        visits = visits.filter((pl.col("site") == "A") | (pl.col("id") % 2 == 0))
    with pytest.raises(DataError) as error:
        read_records(make_visit_study(visits.rename({"site": "Hospital_ID"})))
    diagnostic = error.value.diagnostic
    assert (diagnostic.code, diagnostic.key) == (Code.AMBIGUOUS_ID, "tables.visits.patient")
    assert diagnostic.counts["shared_ids"] == (60 if evidence else 120)
    assert len(read_records(make_visit_study(visits, ids_span_sites=True)).patients) == 120
    assert len(read_records(make_visit_study(visits, patient=COMPOUND_ID)).patients) == (180 if evidence else 240)


def test_reused_ids_are_rejected_in_one_file_per_site(tmp_path):
    for (site,), part in make_visits(reuses_ids=True).partition_by("site", as_dict=True, include_key=False).items():
        part.write_csv(tmp_path / f"visits-{site}.csv")
    with pytest.raises(DataError) as error:
        read_records(make_visit_study(tmp_path / "visits-*.csv"))
    assert error.value.diagnostic.code is Code.AMBIGUOUS_ID
    assert len(read_records(make_visit_study(tmp_path / "visits-{site}.csv", patient=COMPOUND_ID)).patients) == 240


def test_conflicts_of_reused_ids_in_a_static_table_name_the_patient_key():
    patients = make_visits(reuses_ids=True).unique(COMPOUND_ID, maintain_order=True).select("site", "id", "score")
    with pytest.raises(DataError) as error:
        read_records(make_reader_study({"patients": {"path": patients, "patient": "id", "columns": "score"}}))
    assert error.value.diagnostic.key == "tables.patients.patient"


@pytest.mark.parametrize("evidence", ["sex", "born", "age", "died", None])
@pytest.mark.parametrize("site_change_probability", [0.1, 0.5])
def test_patients_who_visit_two_sites_are_accepted(evidence, site_change_probability):
    visits = make_visits(reuses_ids=False, site_change_probability=site_change_probability)
    assert len(read_records(make_visit_study(keep_evidence(visits, evidence))).patients) == 240


def test_referral_of_every_patient_is_accepted():
    first_visits = keep_evidence(make_visits(reuses_ids=False), None).unique("id").with_columns(site=pl.lit("A"))
    referrals = first_visits.with_columns(pl.col("admit", "out") + timedelta(days=20), site=pl.lit("B"))
    assert len(read_records(make_visit_study(pl.concat([first_visits, referrals]))).patients) == 240


def test_rows_that_differ_only_in_an_inspected_column_are_not_duplicates():
    visits = make_visits(reuses_ids=False).head(1)
    records = read_records(make_visit_study(pl.concat([visits, visits.with_columns(site=pl.lit("C"))])))
    assert get_row_counts(records, "visits").used == 2


@pytest.mark.parametrize("reuses_ids", [True, False])
def test_draft_has_compound_ids_only_where_they_are_reused(reuses_ids, tmp_path):
    visits = make_visits(reuses_ids=reuses_ids, site_change_probability=0 if reuses_ids else 0.3)
    visits.write_csv(tmp_path / "visits.csv")
    visits.select("id", "admit", test=pl.lit("urea"), value="score", Site="site").write_csv(tmp_path / "labs.csv")
    patient_keys = {name: keys["patient"] for name, keys in tomllib.loads(draft_study(tmp_path))["tables"].items()}
    expected = {"visits": COMPOUND_ID, "labs": ["Site", "id"]} if reuses_ids else {"visits": "id", "labs": "id"}
    assert patient_keys == expected
