"""One synthetic cohort gets the same predictions in every source format and data model."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from polars.testing import assert_frame_equal
from support.exports import write_csv

import chartcast
from chartcast.core.study import Study

START = datetime(2020, 1, 1)
TABLES = {
    "patients": {"patient": "id", "columns": "sex", "birth": "born"},
    "deaths": {"patient": "id"},
    "labs": {"patient": "id", "time": "time", "code": "test", "value": "value"},
    "diagnoses": {"patient": "id", "time": "time", "code": "code"},
}
TASK = {
    "predict_at": "2020-01-01T00:00",
    "horizons": "1y",
    "follow_up": "2022-01-01",
    "outcomes": {"death": {"table": "deaths", "time": "time"}},
}


@pytest.fixture(scope="module")
def cohort():
    """Each table's header and rows. Some records come after the prediction time."""
    rng = np.random.default_rng(0)
    rows = {name: [] for name in TABLES}

    def draw_time(first_day, last_day):
        return START + timedelta(days=int(rng.integers(first_day, last_day)), minutes=int(rng.integers(1, 1440)))

    for patient in range(1, 301):
        frailty, born = rng.normal(), date(1940, 1, 1) + timedelta(days=int(rng.integers(12_000)))
        rows["patients"].append([patient, str(rng.choice(["male", "female"])), born])
        for test in rng.integers(3000001, 3000004, 6).tolist():
            rows["labs"].append([patient, draw_time(-300, 20), test, round(5 + frailty + rng.normal(), 3)])
        for _ in range(rng.poisson(np.exp(frailty / 2))):
            rows["diagnoses"].append([patient, draw_time(-900, 20), int(rng.integers(4000001, 4000004))])
        if frailty + rng.normal() > 0.5:
            rows["deaths"].append([patient, draw_time(20, 600)])
    headers = {
        "patients": "id sex born",
        "deaths": "id time",
        "labs": "id time test value",
        "diagnoses": "id time code",
    }
    return {name: (headers[name].split(), rows[name]) for name in TABLES}


def export_csv(cohort, directory):
    paths = {name: write_csv(directory / f"{name}.csv", *cohort[name]) for name in TABLES}
    return {"tables": {name: keys | {"path": paths[name]} for name, keys in TABLES.items()}}


def export_excel(cohort, directory):
    with xlsxwriter.Workbook(directory / "export.xlsx", {"default_date_format": "dd/mm/yyyy hh:mm"}) as workbook:
        for name, (header, rows) in cohort.items():
            sheet = workbook.add_worksheet(name.title())
            for index, row in enumerate([header, *rows]):
                sheet.write_row(index, 0, row)
    return {"tables": {name: keys | {"path": directory / "export.xlsx"} for name, keys in TABLES.items()}}


def write_sqlite(tables, path):
    with closing(sqlite3.connect(path)) as database, database:
        for name, (header, rows) in tables.items():
            database.execute(f"CREATE TABLE {name} ({', '.join(header)})")
            cells = [[str(cell) if isinstance(cell, date) else cell for cell in row] for row in rows]
            database.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * len(header))})", cells)
    return path


def export_sqlite(cohort, directory):
    path = write_sqlite(cohort, directory / "export.db")
    return {"tables": {name: keys | {"path": path} for name, keys in TABLES.items()}}


def get_rows(cohort):
    return [cohort[name][1] for name in ("patients", "deaths", "labs", "diagnoses")]


def export_meds(cohort, directory):
    patients, deaths, labs, diagnoses = get_rows(cohort)
    rows = [(patient, None, f"SEX//{sex}", None) for patient, sex, _ in patients]
    rows += [(patient, datetime(*born.timetuple()[:3]), "MEDS_BIRTH", None) for patient, _, born in patients]
    rows += [(patient, time, "MEDS_DEATH", None) for patient, time in deaths]
    rows += [(patient, time, f"LAB//{test}", value) for patient, time, test, value in labs]
    rows += [(patient, time, f"DIAGNOSIS//{code}", None) for patient, time, code in diagnoses]
    schema = {"subject_id": pl.Int64, "time": pl.Datetime("us"), "code": pl.String, "numeric_value": pl.Float32}
    events = pl.DataFrame(rows, schema, orient="row").sort("subject_id", "time")
    for index, split in enumerate(("train", "held_out")):
        shard = events.filter(pl.col("subject_id") % 2 == index)
        shard.write_parquet(directory / "data" / split / "0.parquet", mkdir=True)
    return {"data": {"layout": "meds", "path": directory}}


def build_omop_tables(cohort):
    patients, deaths, labs, diagnoses = get_rows(cohort)
    sex_concepts = {"male": 8507, "female": 8532}
    return {
        "person": (
            ["person_id", "gender_concept_id", "year_of_birth", "month_of_birth", "day_of_birth", "birth_datetime"],
            [[patient, sex_concepts[sex], born.year, born.month, born.day, None] for patient, sex, born in patients],
        ),
        "death": (
            ["person_id", "death_date", "death_datetime"],
            [[patient, time.date(), time] for patient, time in deaths],
        ),
        "measurement": (
            ["person_id", "measurement_date", "measurement_datetime", "measurement_concept_id", "value_as_number"],
            [[patient, time.date(), time, test, value] for patient, time, test, value in labs],
        ),
        "condition_occurrence": (
            ["person_id", "condition_start_date", "condition_start_datetime", "condition_concept_id"],
            [[patient, time.date(), time, code] for patient, time, code in diagnoses],
        ),
    }


def export_omop(cohort, directory):
    for name, (header, rows) in build_omop_tables(cohort).items():
        write_csv(directory / f"{name.upper()}.csv", map(str.upper, header), rows)
    return {"data": {"layout": "omop", "path": directory}}


def export_omop_sqlite(cohort, directory):
    return {"data": {"layout": "omop", "path": write_sqlite(build_omop_tables(cohort), directory / "cdm.sqlite")}}


def export_fhir(cohort, directory):
    def format_instant(time):
        return time.replace(tzinfo=UTC).astimezone(timezone(timedelta(hours=time.month % 2))).isoformat()

    def make_resource(resource_type, patient, code, **elements):
        subject, concept = {"reference": f"Patient/{patient}"}, {"coding": [{"code": str(code)}]}
        return {"resourceType": resource_type, "subject": subject, "code": concept, **elements}

    patients, deaths, labs, diagnoses = get_rows(cohort)
    death_elements = {patient: {"deceasedDateTime": format_instant(time)} for patient, time in deaths}
    resources = []
    for patient, sex, born in patients:
        elements = {"id": str(patient), "gender": sex, "birthDate": str(born)} | death_elements.get(patient, {})
        resources.append({"resourceType": "Patient", **elements})
    for patient, time, test, value in labs:
        elements = {"effectiveDateTime": format_instant(time), "valueQuantity": {"value": value}}
        resources.append(make_resource("Observation", patient, test, **elements))
    for patient, time, code in diagnoses:
        resources.append(make_resource("Condition", patient, code, recordedDate=format_instant(time)))
    (directory / "export.ndjson").write_text("\n".join(map(json.dumps, resources)))
    return {"data": {"layout": "fhir", "path": directory}}


def compute_scores(export_cohort, cohort, directory):
    """Predict from a saved model, which must be able to read the export without the study file."""
    study = Study.from_dict(export_cohort(cohort, directory) | {"task": TASK})
    chartcast.train(study, "trees", folds=0).predictor.save(directory / "model.chartcast")
    predictor = chartcast.load(directory / "model.chartcast")
    data = directory / "cdm.sqlite" if export_cohort is export_omop_sqlite else directory
    return predictor.predict(data, at=TASK["predict_at"]).select("patient", "risk", "note")


@pytest.fixture(scope="module")
def expected(cohort, tmp_path_factory):
    scores = compute_scores(export_csv, cohort, tmp_path_factory.mktemp("csv"))
    assert scores["risk"].count() == 300 and scores["risk"].std() > 0.05
    return scores


@pytest.mark.parametrize(
    "export_cohort", [export_excel, export_sqlite, export_meds, export_omop, export_omop_sqlite, export_fhir]
)
def test_scores_are_independent_of_format(export_cohort, cohort, expected, tmp_path):
    assert_frame_equal(compute_scores(export_cohort, cohort, tmp_path), expected, abs_tol=1e-9, rel_tol=0)
