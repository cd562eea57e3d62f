"""The init, check and MEDS commands."""

import re
import tomllib
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from pyarrow import parquet
from scipy.stats import spearmanr
from support.exports import list_events, write_csv
from support.factories import get_real_data

from chartcast.cli import main
from chartcast.core.errors import DataError
from chartcast.core.history import Variable, VariableKind
from chartcast.core.reason_codes import Code
from chartcast.core.study import Study
from chartcast.readers import read_records
from chartcast.readers.schema_inference import draft_study
from chartcast.report.sections.audit import build_audit_section
from chartcast.workflow.audit import Audit
from chartcast.workflow.dataset import Dataset
from chartcast.workflow.leakage import find_collinear_pairs

START = datetime(2020, 1, 1, 9)


def run_cli(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    captured = capsys.readouterr()
    return exit_info.value.code, captured.out + captured.err


def confirm_outcome(draft):
    """Uncomment the suggested outcome."""
    return re.sub(r"(?m)^# \[task\.outcomes.*\n(?:# .*\n)*", lambda match: re.sub("(?m)^# ", "", match[0]), draft)


@pytest.fixture
def export(tmp_path):
    """`marker` leaks the outcome, `HDL copy` is HDL in another unit, and one pH is 735."""
    rng, patients, labs, codes = np.random.default_rng(0), [], [], []
    for index in range(200):
        patient, died, hdl = f"P{index:03}", index % 4 == 0, rng.normal(50, 10)
        last_seen = START + timedelta(days=100 if died else 800)
        marker, length_of_stay = round(rng.normal(8 * died), 2), rng.integers(1, 9)
        age, status = 40 + index % 37, "Yes" if died else "No"
        patients.append([patient, f"Name {index}", age, marker, length_of_stay, START, status, last_seen])
        results = {"HDL": hdl, "HDL copy": hdl / 38.7, "pH": 735 if index == 7 else rng.normal(7.4, 0.05)}
        lab_time = START - timedelta(hours=index + 1)
        labs += [[patient, lab_time, test, round(value, 3), "u"] for test, value in results.items()]
        codes += [[patient, (START - timedelta(days=9 + lag)).date(), f"I2{(index + lag) % 3}.9"] for lag in range(2)]
    codes.append(["P000", "2021-01-01", "I10"])
    header = ["Patient ID", "Full name", "age", "marker", "length_of_stay", "index_date", "died", "last_seen"]
    write_csv(tmp_path / "Patients.csv", header, patients, delimiter=";")
    write_csv(tmp_path / "labs.csv", ["patient_id", "taken", "test", "result", "unit"], labs)
    write_csv(tmp_path / "diagnoses.csv", ["patient_id", "date", "icd10"], codes)
    write_csv(tmp_path / "wards.csv", ["ward", "beds"], [["A", 3]])
    return tmp_path


@pytest.fixture
def study(export):
    (export / "study.toml").write_text(confirm_outcome(draft_study(export)))
    return export / "study.toml"


def test_draft_passes_check_once_outcome_is_confirmed(export, capsys):
    path = export / "studies" / "draft.toml"
    assert run_cli(capsys, "init", export, "--out", path)[0] == 0
    assert run_cli(capsys, "init", export, "--out", path)[0] == 2
    status, output = run_cli(capsys, "check", path)
    assert status == 2 and "confirm the suggested outcome" in output
    path.write_text(confirm_outcome(path.read_text()))
    status, output = run_cli(capsys, "check", path)
    assert status == 0 and "labs (labs.csv): 600 read, 600 used" in output and ": in 50 rows" in output


def test_draft_excludes_leaks_and_names_with_notes(export):
    draft = draft_study(export)
    assert tomllib.loads(draft)["tables"]["patients"]["columns"] == ["age"]
    for note in (
        "AUROC above 0.95 for died: marker",
        "after the prediction time: length_of_stay",
        "splits: Full name",
        "used: wards.csv",
    ):
        assert note in draft


@pytest.mark.parametrize("header", ['a "b"\\\n[task]', "a\x1b\x7f\x08b", "a\u2028\x85b", "a # 'b' é"])
def test_draft_escapes_special_characters_in_headers(tmp_path, header):
    rows = [[index, index % 7, index % 2] for index in range(30)]
    write_csv(tmp_path / "1 odd.csv", ["id", header, f"dead\n[x] {header}"], rows)
    config = tomllib.loads(confirm_outcome(draft_study(tmp_path)))
    assert config["tables"]["table_1_odd"]["columns"] == [header]
    assert config["task"]["outcomes"]["death"]["event"] == f"dead\n[x] {header}"


def test_draft_wraps_long_lists(tmp_path):
    columns = [f"measurement {index}" for index in range(40)]
    write_csv(tmp_path / "patients.csv", ["id", *columns], [[index, *[index % 7] * 40] for index in range(30)])
    draft = draft_study(tmp_path)
    assert tomllib.loads(draft)["tables"]["patients"]["columns"] == columns
    assert max(map(len, draft.splitlines())) <= 120 and draft.count("\n") < 40


def test_draft_without_patient_table_is_rejected(tmp_path):
    write_csv(tmp_path / "wards.csv", ["ward", "beds"], [["A", 3]])
    with pytest.raises(DataError, match=r"wards\.csv has no column") as error:
        draft_study(tmp_path)
    assert error.value.diagnostic.code is Code.MISSING_TABLE


@pytest.mark.parametrize("name", ["nafld", "eicu-demo", "tongji-covid", "omop-synthea"])
def test_draft_of_real_export_loads(name, tmp_path):
    directory = get_real_data(name)
    draft = draft_study(directory, f"{directory.absolute()}/")
    (tmp_path / "study.toml").write_text(confirm_outcome(draft), encoding="utf-8")
    assert len(Dataset.load(Study.load(tmp_path / "study.toml")).cohort) > 300


@pytest.mark.parametrize(
    ("name", "layout"), [("mimic-iv-demo", "mimic-iv"), ("meds-mimic-demo", "meds"), ("fhir-mimic-demo", "fhir")]
)
def test_draft_detects_data_model(name, layout):
    assert tomllib.loads(draft_study(get_real_data(name)))["data"]["layout"] == layout


@pytest.fixture
def leaky_study(study):
    study.write_text(study.read_text().replace('["age"]', '["age", "marker", "length_of_stay"]'))
    return study


def test_audit_finds_exactly_the_injected_faults(leaky_study):
    audit = Audit(Dataset.load(Study.load(leaky_study)))
    assert {leak.variable for leak in audit.leaks} == {"patients.marker", "patients.length_of_stay"}
    assert [(pair.first, pair.second) for pair in audit.collinear_pairs] == [("labs/hdl", "labs/hdl copy")]
    assert audit.outliers.rows() == [("labs/ph", "P007", 735)]
    assert audit.post_death_counts == (1, 1)
    ph = audit.variables.row(by_predicate=pl.col("variable") == "labs/ph", named=True)
    assert (ph["patients"], ph["max"], ph["unit"], ph["odd"]) == (200, 735, "u", 1)


def test_check_shows_values_that_report_suppresses(leaky_study, capsys):
    output = run_cli(capsys, "check", leaky_study)[1]
    assert "735 (patient P007)" in output and "Likely leak: patients.marker" in output
    audit = Audit(Dataset.load(Study.load(leaky_study)))
    blocks = build_audit_section(audit, audit.diagnose_inputs()).blocks
    report = " ".join(block if isinstance(block, str) else block.rows.write_csv() for block in blocks)
    assert "Likely leak: patients.marker" in report and "a day after their death: <11" in report
    assert "labs/ph" in report and not any(value in report for value in ("735", "P007", "i10"))


def test_check_shows_attrition_of_empty_cohort(study, capsys):
    rule = '[[task.include]]\nname = "old"\ntable = "patients"\ncolumn = "age"\nabove = 99\n'
    study.write_text(study.read_text() + rule)
    status, output = run_cli(capsys, "check", study)
    assert status == 2 and "200 excluded: ineligible: old" in output and "labs/hdl" in output


def test_collinear_pairs_match_scipy_spearman():
    rng = np.random.default_rng(0)
    base = rng.normal(size=500)
    values = np.column_stack([base, np.exp(base + rng.normal(0, 0.15, 500)), base + rng.normal(0, 0.5, 500)])
    (pair,) = find_collinear_pairs([Variable(name, "", VariableKind.FACT) for name in "abc"], values)
    assert pair == ("a", "b", round(spearmanr(values[:, 0], values[:, 1]).statistic, 3))


def test_meds_export_round_trips_and_predictions_match_labels(study, export, capsys):
    assert run_cli(capsys, "meds-data", study, "--out", export / "meds")[0] == 0
    shard = pl.read_parquet(export / "meds/data/train/0.parquet")
    types = parquet.read_schema(export / "meds/data/train/0.parquet").types
    assert list(map(str, types)) == ["int64", "timestamp[us]", "string", "float", "large_string"]
    assert shard.equals(shard.sort("subject_id", "time", maintain_order=True))

    (export / "meds/study.toml").write_text(confirm_outcome(draft_study(export / "meds")))
    actual, expected = (
        sorted(map(str, list_events(read_records(Study.load(path)), "known_at", "number")))
        for path in (export / "meds/study.toml", study)
    )
    assert actual == expected

    assert run_cli(capsys, "train", study, "--model", "logistic", "--folds", 2, "--out", export / "result")[0] == 0
    output_path = export / "predictions.parquet"
    assert run_cli(capsys, "meds-predictions", export / "result/private/predictions.csv", "--out", output_path)[0] == 0
    labels, predictions = pl.read_parquet(export / "meds/labels/death-1y.parquet"), pl.read_parquet(output_path)
    assert predictions[:, :3].equals(labels) and labels["boolean_value"].sum() == 50
    assert predictions[:, 3:].schema == {
        "predicted_boolean_value": pl.Boolean,
        "predicted_boolean_probability": pl.Float32,
    }
