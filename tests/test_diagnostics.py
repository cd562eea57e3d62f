"""Every interface renders the same diagnostics, and each shows only what its readers may see."""

import html
import json
import pickle
import re
from pathlib import Path

import polars as pl
import pytest
from support.factories import get_simulation, get_trained_predictor, make_simulated_study
from support.server import make_client, to_json_rows

import chartcast
from chartcast.cli import main
from chartcast.core.diagnostics import LOG, Count, Diagnostic, Location, Parameter, PatientValue
from chartcast.core.reason_codes import Code, ExclusionReason, ParseNote, RejectReason
from chartcast.report.suppression import PUBLIC

RARE_CODE = "q99123"


@pytest.fixture(scope="module")
def site_tables():
    """Another site's data, without urea, with creatinine in mg/dL, three undated results and one rare diagnosis."""
    tables = get_simulation("survival", 600, seed=1).tables
    labs = tables["labs"].filter(pl.col("test") != "urea").unique(maintain_order=True)
    labs = labs.with_columns(
        value=pl.when(test="creatinine").then(pl.col("value") / 88.4).otherwise("value"),
        date=pl.when(pl.int_range(pl.len()) >= 3).then("date"),
    )
    rare_diagnosis = tables["diagnoses"].head(1).with_columns(icd=pl.lit(RARE_CODE))
    return tables | {"labs": labs, "diagnoses": pl.concat([tables["diagnoses"], rare_diagnosis])}


def run_command(capsys, *arguments):
    """Return the severity and code of each diagnostic that the command prints."""
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, arguments)))
    lines = re.findall(r"^(Warning|Limitation|Info): .* \[([a-z-]+)]$", capsys.readouterr().err, re.MULTILINE)
    return [(severity.lower(), code) for severity, code in lines]


@pytest.fixture
def site_files(site_tables, tmp_path):
    get_trained_predictor("logistic", "survival").save(tmp_path / "model.chartcast")
    for name, table in site_tables.items():
        table.write_csv(tmp_path / f"{name}.csv")
    return tmp_path / "model.chartcast", tmp_path


def test_validate_shows_one_list_on_the_terminal_in_files_and_in_python(site_files, capsys):
    model_path, directory = site_files
    printed = run_command(capsys, "validate", model_path, "--data", directory, "--out", directory / "result")
    assert {("warning", code) for code in ("missing-variables", "scale-mismatch", "rows-rejected")} <= set(printed)

    stored = json.loads((directory / "result" / "metrics.json").read_text())["diagnostics"]
    listed = [(row["severity"], row["code"]) for row in stored]
    assert sorted(listed) == sorted(printed)  # the terminal shows each when it is found, and the files by severity
    assert chartcast.validate(model_path, directory).diagnostics.select("severity", "code").rows() == listed

    report = html.unescape((directory / "result" / "report.html").read_text())
    limitations = re.search(r"Limitations.*?</ul>", report, re.DOTALL)[0]
    assert "absent here: labs/urea" in limitations
    for row in stored:
        assert row["message"] in (report if row["severity"] == "info" else limitations)


def test_predict_shows_one_list_on_the_terminal_in_python_and_over_http(site_tables, site_files, capsys):
    model_path, directory = site_files
    printed = run_command(capsys, "predict", model_path, "--data", directory, "--out", directory / "out.csv")
    assert ("warning", "missing-variables") in printed

    predictor = chartcast.load(model_path)
    assert predictor.diagnose(site_tables).select("severity", "code").rows() == printed
    response = make_client(predictor).post("/predict", json={"tables": to_json_rows(site_tables)}).json()
    assert [(row["severity"], row["code"]) for row in response["diagnostics"]] == printed
    assert {row["message"] for row in response["diagnostics"] if row["severity"] == "warning"} <= set(
        response["warnings"]
    )


def test_shared_files_suppress_small_counts_and_rare_codes_that_python_shows_exactly(site_tables, tmp_path, caplog):
    caplog.set_level("INFO", "chartcast")
    result = chartcast.validate(get_trained_predictor("logistic", "survival"), site_tables)
    result.save(tmp_path)

    (exact_counts,) = result.diagnostics.filter(reason="no-time")["counts"].to_list()
    assert exact_counts == [{"name": "rows", "value": 3}, {"name": "rows_read", "value": site_tables["labs"].height}]
    metrics_text = (tmp_path / "metrics.json").read_text()
    (stored,) = (row for row in json.loads(metrics_text)["diagnostics"] if row["reason"] == "no-time")
    assert stored["counts"] == {"rows": None, "rows_read": (site_tables["labs"].height + 5) // 10 * 10}
    assert "<11 of about" in stored["message"]
    assert "unknown-inputs" in result.diagnostics["code"]
    assert RARE_CODE not in metrics_text + (tmp_path / "report.html").read_text() + caplog.text


def test_train_reports_a_leak_and_a_small_cohort_as_data():
    study, tables = make_simulated_study("label", patients=150).to_sanitized_dict(), get_simulation("label", 150).tables
    study["tables"]["patients"]["columns"].append("marker")
    tables = tables | {
        "patients": tables["patients"].with_columns(marker=pl.col("died") * 3 + pl.int_range(pl.len()) / 100)
    }
    diagnostics = chartcast.train(chartcast.Study.from_dict(study), data=tables, folds=2).diagnostics
    assert {"likely-leak", "few-events", "implausible-auroc"} <= set(diagnostics.filter(severity="warning")["code"])
    assert "patients.marker" in diagnostics.filter(code="likely-leak")["message"].item()


def test_render_depends_on_the_audience_and_not_on_the_text():
    column = "it's {a} '--at'"
    cause = t"{PatientValue('7.5')} in {column}"
    diagnostic = Diagnostic(
        Code.INVALID_VALUE, t"{cause}: {Count('rows', 1234)} rows, {0.256:.0%}, see {Parameter('at')}"
    )
    assert diagnostic.render() == f"7.5 in {column}: 1,234 rows, 26%, see at"
    assert diagnostic.render(LOG) == f"(value withheld) in {column}: 1,234 rows, 26%, see at"
    assert diagnostic.render(PUBLIC) == f"(value withheld) in {column}: about 1,230 rows, 26%, see at"
    assert "7.5" not in str(diagnostic) + repr(diagnostic)


def test_error_keeps_its_fields_when_sent_between_processes():
    error = chartcast.DataError(
        t"{PatientValue('x')} is bad", code=Code.INVALID_VALUE, location=Location("labs"), key="k"
    )
    received = pickle.loads(pickle.dumps(error))
    assert (type(received), str(received), received.diagnostic) == (chartcast.DataError, "x is bad", error.diagnostic)


def test_parameter_is_a_name_in_python_and_a_flag_on_the_terminal(site_files, capsys):
    model_path, directory = site_files
    with pytest.raises(chartcast.ParameterError, match=r"^as_of is 'soon'"):
        chartcast.load(model_path).predict(directory, as_of="soon")
    with pytest.raises(SystemExit, match="2"):
        main(["predict", str(model_path), "--data", str(directory), "--out", f"{directory}/out.csv", "--as-of", "soon"])
    assert re.match(r"Error: --as-of is 'soon'.* \[invalid-parameter]$", capsys.readouterr().err)


def test_manual_lists_exactly_the_codes_and_reasons():
    manual = (Path(__file__).parents[1] / "docs" / "diagnostics.md").read_text()
    first_cells = re.findall(r"^\| (`.*?) \|", manual[manual.index("## Warnings and notes") :], re.MULTILINE)
    expected = [member.value for enum in (Code, RejectReason, ParseNote, ExclusionReason) for member in enum]
    assert set(re.findall(r"`(.*?)`", " ".join(first_cells))) == set(expected)  # some are both warnings and errors
