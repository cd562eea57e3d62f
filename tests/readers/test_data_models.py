"""The conventions of the common data models, especially the time at which each record became known."""

import json
import logging
from datetime import datetime

import polars as pl
import pytest
from support.exports import DAY_END, DEATH, get_role_values, get_row_counts, list_events, to_datetime

from chartcast.core.diagnostics import LOG
from chartcast.core.errors import ChartcastError, DataError
from chartcast.core.reason_codes import Code, RejectReason
from chartcast.core.study import Study
from chartcast.readers import read_records

OMOP_FILES = {
    "person": "person_id,gender_concept_id,year_of_birth,month_of_birth,day_of_birth\n1,8532,1950,,\n2,0,1960,3,\n",
    "death": "person_id,death_date\n2,2020-06-01\n",
    "observation_period": "person_id,observation_period_start_date,observation_period_end_date\n"
    "1,2021-01-01,2022-01-01\n1,2018-01-01,2019-06-30\n2,2018-01-01,2020-06-01\n",
    "visit_occurrence": "visit_occurrence_id,person_id,visit_concept_id,visit_start_date,visit_start_datetime,"
    "visit_end_date,visit_end_datetime\n5,1,9201,2019-03-01,2019-03-01 08:00:00,2019-03-09,2019-03-09 14:00:00\n",
    "condition_occurrence": "person_id,condition_concept_id,condition_start_date,visit_occurrence_id,"
    "condition_source_value\n1,201826,2019-03-01,5,E11\n1,0,2019-04-01,,X1\n1,0,2019-04-02,,X2\n",
    "measurement": "person_id,measurement_concept_id,measurement_date,measurement_datetime,value_as_number,"
    "value_as_concept_id\n1,7,2019-03-02,2019-03-02 00:00:00,1.234,0\n1,8,2019-03-03,2019-03-03 09:00:00,,9189\n",
}
RXNORM = "http://www.nlm.nih.gov/research/umls/rxnorm"


def make_data_model_study(layout, path, task=DEATH, **keys):
    return Study.from_dict({"data": {"layout": layout, "path": path}, "task": task, **keys})


@pytest.fixture
def omop(tmp_path):
    for name, text in OMOP_FILES.items():
        (tmp_path / f"{name}.csv").write_text(text)
    return tmp_path


def test_omop_derives_codes_times_and_births(omop):
    study = make_data_model_study("omop", omop, DEATH | {"follow_up": {"table": "periods", "column": "end"}})
    records, discharge = read_records(study), datetime(2019, 3, 9, 14)
    assert list_events(records, "code", "known_at", "number", "text") == [
        ("diagnoses/201826", discharge, None, None),
        ("labs/7", datetime(2019, 3, 2) + DAY_END, 1.234, None),
        ("labs/8", datetime(2019, 3, 3, 9), None, "concept 9189"),
        ("visits.kind", discharge, None, "9201"),
        ("diagnoses/source x1", datetime(2019, 4, 1) + DAY_END, None, None),
        ("diagnoses/source x2", datetime(2019, 4, 2) + DAY_END, None, None),
        ("patients.sex", "always", None, "female"),
    ]
    assert list(map(to_datetime, records.patients["birth"])) == [datetime(1950, 6, 15), datetime(1960, 3, 1)]
    follow_up_ends = get_role_values(records, "periods", study.task.follow_up_column)
    assert to_datetime(follow_up_ends["1"]) == datetime(2019, 6, 30) + DAY_END


def test_data_model_table_can_be_overridden_or_omitted(omop):
    data = {"layout": "omop", "path": omop, "leave_out": ["labs", "visits"]}
    study = Study.from_dict({"data": data, "tables": {"diagnoses": {"code": "condition_source_value"}}, "task": DEATH})
    assert list_events(read_records(study), "code") == ["diagnoses/e11", "diagnoses/x1", "diagnoses/x2", "patients.sex"]
    assert read_records(Study.from_dict(study.to_sanitized_dict()), omop).row_counts == read_records(study).row_counts
    assert str(omop) not in json.dumps(study.to_sanitized_dict())


def test_scoring_requires_training_input_tables_but_no_outcome_table(omop):
    study = make_data_model_study("omop", omop)
    read_schema = read_records(study).read_schema
    assert "drugs" in read_schema.absent_tables
    (omop / "death.csv").unlink()
    assert read_records(study, omop, read_schema).patients.height == 2
    with pytest.raises(ChartcastError, match="table 'death'"):
        read_records(study)
    (omop / "measurement.csv").unlink()
    with pytest.raises(DataError, match="table 'measurement'") as error:
        read_records(study, omop, read_schema)
    diagnostic = error.value.diagnostic
    assert (diagnostic.code, diagnostic.location.table, diagnostic.key) == (Code.MISSING_TABLE, "labs", "data.path")


def test_missing_data_model_column_is_located(omop):
    (omop / "death.csv").write_text("person_id\n2\n")
    with pytest.raises(DataError) as error:
        read_records(make_data_model_study("omop", omop))
    code, location = error.value.diagnostic.code, error.value.diagnostic.location
    assert (code, location.table, location.column) == (Code.MISSING_COLUMN, "deaths", "death_date")


def test_meds_labels_and_splits_are_read(tmp_path):
    times = [None, datetime(2019, 1, 1, 8), datetime(2019, 1, 2, 8)]
    shard = {"subject_id": 1, "time": times, "code": ["SEX//F", "LAB//K", "DX//I10"], "text_value": [None, "<4", None]}
    pl.DataFrame(shard).write_parquet(tmp_path / "data/0.parquet", mkdir=True)
    splits = pl.DataFrame({"subject_id": [1, 2], "split": "held_out"})
    splits.write_parquet(tmp_path / "metadata/subject_splits.parquet", mkdir=True)
    labels = {"subject_id": 1, "prediction_time": times[1:], "boolean_value": [False, True]}
    pl.DataFrame(labels).write_parquet(tmp_path / "labels/held_out/0.parquet", mkdir=True)
    task = {"predict_at": {"table": "labels", "column": "prediction_time"}}
    task["outcomes"] = {"y": {"table": "labels", "event": "boolean_value"}}
    data = {"layout": "meds", "path": tmp_path, "labels": tmp_path / "labels"}
    validation = {"split": {"table": "splits", "column": "split"}}
    study = Study.from_dict({"data": data, "task": task, "validation": validation})
    records = read_records(study)
    assert list_events(records, "code", "number") == [
        ("events/lab//k", 4),
        ("events/dx//i10", None),
        ("patients/sex//f", None),
    ]
    assert records.tables["labels"][study.list_outcome_columns()[0].key].to_list() == [False, True]
    assert get_role_values(records, "splits", study.list_validation_columns()[0]) == {"1": "held_out"}


def make_concept(code, system="http://loinc.org"):
    return {"coding": [{"system": "urn:local", "code": "local"}, {"system": system, "code": code}]}


def write_bundle(directory, *resources, patient_elements=()):
    period = {"start": "2019-03-01T08:00:00Z", "end": "2019-03-09T14:00:00Z"}
    encounter = {"resourceType": "Encounter", "id": "e", "period": period}
    patient = {"resourceType": "Patient", "id": "p", "birthDate": "1950"} | dict(patient_elements)
    subject = {"subject": {"reference": "urn:uuid:1111"}}
    entries = [{"fullUrl": "urn:uuid:1111", "resource": patient}]
    entries += [{"resource": subject | resource} for resource in (encounter, *resources)]
    (directory / "bundle.json").write_text(json.dumps({"resourceType": "Bundle", "entry": entries}))
    return make_data_model_study("fhir", directory)


def test_fhir_resolves_references_codes_and_times(tmp_path):
    observation = {
        "resourceType": "Observation",
        "code": make_concept("1-1"),
        "effectiveDateTime": "2019-03-02T10:00:00+01:00",
    }
    condition = {"resourceType": "Condition", "code": make_concept("I21.4", "http://hl7.org/fhir/sid/icd-10-cm")}
    study = write_bundle(
        tmp_path,
        observation | {"issued": "2019-03-02T11:00:00Z", "valueQuantity": {"value": 1.5, "code": "g"}},
        observation | {"component": [{"code": make_concept("2-2"), "valueString": "Positive"}]},
        observation | {"status": "entered-in-error", "valueInteger": 9},
        condition | {"encounter": {"reference": "https://hospital.example/fhir/Encounter/e/_history/2"}},
        condition | {"onsetDateTime": "2010", "recordedDate": "2019-05"},
        condition | {"recordedDate": "2019-01-01", "verificationStatus": {"coding": [{"code": "refuted"}]}},
        {
            "resourceType": "MedicationRequest",
            "authoredOn": "2019-04-01T09:00:00Z",
            "medicationReference": {"reference": "Medication/m"},
        },
        {"resourceType": "Medication", "id": "m", "code": make_concept("1191", RXNORM)},
    )
    records = read_records(study)
    assert list_events(records, "patient", "code", "known_at", "number", "text") == [
        ("p", "observations/2-2", datetime(2019, 3, 2, 9), None, "positive"),
        ("p", "observations/1-1", datetime(2019, 3, 2, 11), 1.5, None),
        ("p", "diagnoses/icd10:i214", datetime(2019, 3, 9, 14), None, None),
        ("p", "drugs/1191", datetime(2019, 4, 1, 9), None, None),
        ("p", "diagnoses/icd10:i214", datetime(2019, 5, 31) + DAY_END, None, None),
    ]
    assert get_row_counts(records, "observations").rejected == {RejectReason.NOT_PERFORMED: 1}
    assert get_row_counts(records, "diagnoses").rejected == {RejectReason.NOT_PERFORMED: 1}


def test_fhir_death_without_date_is_not_read_as_survival(tmp_path):
    with pytest.raises(ChartcastError, match="'no date'"):
        read_records(write_bundle(tmp_path, patient_elements={"deceasedBoolean": True}))
    task = DEATH | {"outcomes": {"death": {"table": "deaths", "event": "died", "time": "time"}}}
    study = make_data_model_study("fhir", tmp_path, task, tables={"deaths": {"missing": "no date"}})
    records = read_records(study)
    assert [get_role_values(records, "deaths", column)["p"] for column in study.list_outcome_columns()] == [True, None]


@pytest.mark.parametrize(
    ("text", "code", "message"),
    [
        ('{"resourceType": "Patient", "id": "1"}\n{"resourceType": ', Code.UNREADABLE_FILE, "line 2 is not valid JSON"),
        ('{"resourceType": "Condition", "subject": "Patient/1"}', Code.INVALID_VALUE, "line 1: this Condition is not"),
        ("[" * 101 + "]" * 101, Code.LIMIT_EXCEEDED, "more than 100 levels"),
        ('{"resourceType": "Basic", "text": "' + "[" * 200 + '"}', Code.MISSING_TABLE, "no FHIR Patient"),
    ],
    ids=["truncated", "malformed", "deeply nested", "no patients"],
)
def test_invalid_fhir_is_rejected(tmp_path, text, code, message):
    (tmp_path / "export.ndjson").write_text(text)
    with pytest.raises(DataError, match=message) as error:
        read_records(make_data_model_study("fhir", tmp_path))
    assert error.value.diagnostic.code is code


def test_fhir_decoding_error_redacts_file_content(tmp_path):
    (tmp_path / "export.json").write_bytes(b'{"name": "Ren\xe9e"}')
    with pytest.raises(DataError, match="0xe9") as error:
        read_records(make_data_model_study("fhir", tmp_path))
    assert "0xe9" not in error.value.diagnostic.render(LOG)


def test_unknown_fhir_resource_type_is_not_logged(tmp_path, caplog):
    study = write_bundle(tmp_path, {"resourceType": "Claim"}, {"resourceType": "Smith"})
    with caplog.at_level(logging.INFO, "chartcast"):
        read_records(study)
    assert "1 Claim, 1 of other types" in caplog.text and "Smith" not in caplog.text
