"""Public data sets in their published formats, checked against their published counts."""

import tarfile
from pathlib import Path

import polars as pl
import pytest
from support.exports import DEATH, get_row_counts, make_reader_study
from support.factories import get_real_data

from chartcast.core.reason_codes import RejectReason
from chartcast.core.study import Study
from chartcast.readers import read_records

EXAMPLES = Path(__file__).parents[2] / "examples"


def read_example(name, directory):
    study = Study.load(EXAMPLES / f"{name}.toml")
    return study, read_records(study, directory)


def count_read_rows(records, *tables):
    return [get_row_counts(records, table).read for table in tables]


def get_outcomes(study, records):
    column = study.list_outcome_columns()[0]
    return records.tables[column.table][column.key]


def list_diagnosis_codes(records):
    codes = records.events.select(pl.col("code").cast(pl.String)).collect()["code"]
    return sorted(codes.filter(codes.str.starts_with("diagnoses/")))


def extract_archives(directory, output_directory):
    for path in directory.iterdir():
        if path.name.endswith(".tar.xz"):
            with tarfile.open(path) as archive:
                archive.extractall(output_directory, filter="data")
        else:
            (output_directory / path.name).symlink_to(path.absolute())
    return output_directory


def test_nafld_matches_published_counts():
    study, records = read_example("nafld", get_real_data("nafld"))
    assert count_read_rows(records, "patients", "labs", "diagnoses") == [17_549, 400_123, 34_340]
    assert get_row_counts(records, "labs").rejected == {RejectReason.DUPLICATE_ROW: 3817}
    assert get_outcomes(study, records).sum() == 1364


def test_physionet_2012_matches_published_counts(tmp_path):
    study, records = read_example("physionet2012", extract_archives(get_real_data("physionet2012"), tmp_path))
    split = records.tables["outcomes"][study.list_validation_columns()[0].key]
    outcomes_by_set = [get_outcomes(study, records).filter(split == name) for name in "ab"]
    assert [(len(died), died.sum()) for died in outcomes_by_set] == [(4000, 554), (4000, 568)]
    assert records.patients.height == records.events.collect()["patient"].n_unique() == 8000


def test_diabetes_130_matches_published_counts():
    keys = {"order": "encounter_id", "code": ["diag_1", "diag_2", "diag_3"], "restore_zeros": True}
    table = {"path": get_real_data("diabetes130") / "diabetic_data.csv.gz", "patient": "patient_nbr"} | keys
    records = read_records(make_reader_study({"stays": table}))
    assert (records.visits.height, records.patients.height) == (101_766, 71_518)
    codes = set(records.events.collect()["code"].unique())
    assert "stays/041" in codes and "stays/41" not in codes


def test_mimic_iv_matches_published_counts():
    data = {"layout": "mimic-iv", "path": get_real_data("mimic-iv-demo")}
    task = {"predict_at": "each-visit", "outcomes": {"died": {"table": "visits", "event": "hospital_expire_flag"}}}
    study = Study.from_dict({"data": data, "task": task})
    records = read_records(study)
    assert count_read_rows(records, "patients", "visits", "labs", "diagnoses") == [100, 275, 107_727, 4506]
    assert get_outcomes(study, records).sum() == 15
    assert records.read_schema.descriptions["labs/50912"] == "Creatinine, Blood"


def test_meds_matches_published_counts():
    _, records = read_example("meds", get_real_data("meds-mimic-demo"))
    assert records.patients["birth"].count() == records.patients.height == 20
    assert sum(count_read_rows(records, "patients", "deaths", "events")) == 112_174
    assert get_row_counts(records, "splits").rejected == {RejectReason.SUBJECT_WITHOUT_EVENTS: 80}


def test_fhir_bulk_export_matches_its_source_tables():
    _, records = read_example("fhir", get_real_data("fhir-mimic-demo"))
    assert count_read_rows(records, "patients", "visits", "diagnoses") == [100, 275, 4506]
    data = {"layout": "mimic-iv", "path": get_real_data("mimic-iv-demo")}
    mimic_records = read_records(Study.from_dict({"data": data, "task": DEATH}))
    assert list_diagnosis_codes(records) == list_diagnosis_codes(mimic_records)


def test_synthea_fhir_bundles_are_read(tmp_path):
    _, records = read_example("fhir", extract_archives(get_real_data("fhir-synthea"), tmp_path))
    assert records.patients["listed"].sum() == records.patients.height == 20
    systolic_pressure = records.events.filter(pl.col("code") == "observations/8480-6").collect()["number"]
    assert systolic_pressure.median() == pytest.approx(120, abs=15)


def test_omop_matches_published_counts():
    study, records = read_example("omop", get_real_data("omop-synthea"))
    assert count_read_rows(records, "patients", "visits", "labs") == [28, 1791, 10_040]
    assert get_outcomes(study, records).count() == 3


def test_eicu_matches_published_counts():
    study, records = read_example("eicu", get_real_data("eicu-demo"))
    died = get_outcomes(study, records)
    assert (len(died), died.sum(), died.null_count()) == (2520, 212, 28)
    assert records.tables["stays"][study.list_validation_columns()[0].key].n_unique() == 1841


def test_tongji_matches_published_counts():
    study, records = read_example("tongji", get_real_data("tongji-covid"))
    assert (records.patients.height, get_outcomes(study, records).sum()) == (375, 174)
    assert get_row_counts(records, "labs").rejected[RejectReason.NO_TIME] == 14
