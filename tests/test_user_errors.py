"""Common user mistakes give a specific error or warning."""

import json
import tomllib

import polars as pl
import pytest
from support.factories import get_simulation, get_trained_predictor, make_simulated_study, replace_study_keys

import chartcast
from chartcast.core.errors import StudyError
from chartcast.core.reason_codes import Code
from chartcast.core.storage.atomic_write import RESULT_ENTRIES, check_result_directory
from chartcast.synthetic.nafld import write_nafld


def test_validation_is_external_on_other_patients_and_an_error_on_training_patients():
    predictor = get_trained_predictor("logistic", "label")
    result = chartcast.validate(predictor, get_simulation("label", seed=1).tables)
    assert result._tables.evaluation.scheme.description == "External validation of a saved model"
    with pytest.raises(chartcast.CohortError, match="learned from 398 of these 398 patients"):
        chartcast.validate(predictor, get_simulation("label").tables)


def test_check_lists_tables_with_no_records_before_prediction_time():
    assert chartcast.check(make_simulated_study("label")).unused_tables == []
    assert chartcast.check(make_simulated_study("diagnoses")).unused_tables == []
    at_registration = {"predict_at": {"table": "patients", "column": "registered"}, "washout": None, "lookback": "1d"}
    study = replace_study_keys(make_simulated_study("label"), task=at_registration)
    assert "labs" in chartcast.check(study).unused_tables


@pytest.mark.parametrize(
    ("open_file", "file_name"), [(chartcast.load, "model.chartcast"), (chartcast.check, "study.toml")]
)
def test_directory_instead_of_file_suggests_file_name(tmp_path, open_file, file_name):
    with pytest.raises(chartcast.ChartcastError, match=file_name):
        open_file(tmp_path)


@pytest.mark.parametrize("write_data", [get_simulation("label", 5).save, write_nafld], ids=["simulate", "demo"])
def test_generated_data_does_not_overwrite_user_files_with_force(tmp_path, write_data):
    for name in ("study.toml", "patients.csv", "data"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(chartcast.StorageError, match="is not part of an earlier result"):
        write_data(tmp_path, force=True)


def test_existing_result_error_lists_files_that_force_deletes(tmp_path):
    for name in ("report.html", "model.chartcast"):
        (tmp_path / name).touch()
    with pytest.raises(chartcast.ChartcastError, match=r"deletes: report.html, model.chartcast"):
        check_result_directory(tmp_path, RESULT_ENTRIES, force=False)


def test_sanitized_study_omits_lists_of_ids():
    study = make_simulated_study("diagnoses").to_sanitized_dict() | {"validation": {"group": "nhs_number"}}
    study["tables"]["patients"]["where"] = {"NHS number": ["secret-1"], "sex": ["kept-1"]}
    study["tables"]["labs"]["where"] = {"admission": ["secret-2"], "ID": ["secret-3"]}
    study["task"]["include"] = [
        {"name": "did not opt out", "table": "patients", "column": "id", "none_of": ["secret-4"]},
        {"name": "women", "table": "patients", "column": "sex", "one_of": ["kept-2"]},
    ]
    sanitized = json.dumps(chartcast.Study.from_dict(study).to_sanitized_dict())
    assert "secret" not in sanitized and sanitized.count("kept-") == 2


@pytest.mark.parametrize("name", ["creatinine.", "\uff43reatinine"])
def test_near_duplicate_variable_name_gives_warning(name):
    tables, predictor = get_simulation("label", 20, seed=1).tables, get_trained_predictor("logistic", "label")
    renamed = pl.when(id="P000002", test="creatinine").then(pl.lit(name)).otherwise("test")
    diagnostics = predictor.diagnose(tables | {"labs": tables["labs"].with_columns(test=renamed)})
    assert "labs/creatinine" in diagnostics.filter(code="renamed-variables", severity="warning")["message"].item()
    assert "renamed-variables" not in predictor.diagnose(tables)["code"]


@pytest.mark.parametrize(
    ("path_literal", "expected_hint"),
    [
        (r'"C:\Users\labs.csv"', "forward slashes"),
        (r'"exports\new.csv"', "forward slashes"),
        ("\u201clabs.csv\u201d", "left double quotation mark"),
        ('\u00a0"labs.csv"', "no-break space"),
    ],
)
def test_confusable_character_in_study_file_gives_hint(tmp_path, path_literal, expected_hint):
    text = get_simulation("label").study_text.replace('"labs.csv"', path_literal)
    (tmp_path / "study.toml").write_text(text, "utf-8")
    with pytest.raises(StudyError, match=expected_hint):
        chartcast.Study.load(tmp_path / "study.toml")


@pytest.mark.parametrize(("text", "expected_row"), [('title = "x"\n[task\n', 2), ('\r\n\r\ntitle = "C:\\', 3)])
def test_toml_syntax_error_has_line_number(tmp_path, text, expected_row):
    (tmp_path / "study.toml").write_bytes(text.encode())
    with pytest.raises(StudyError) as error:
        chartcast.Study.load(tmp_path / "study.toml")
    assert (error.value.diagnostic.location.source, error.value.diagnostic.location.row) == ("study.toml", expected_row)


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_key"),
    [
        ("title =", "titel =", "titel"),
        ("horizons =", "horizon =", "task.horizon"),
        ('"10y"', '"10m"', "task.horizons"),
        ("at_least = 18", 'at_least = "adult"', "task.include.at_least"),
        ('name = "adults"', "", "task.include.name"),
        (', column = "registered"', "", "task.observed_from.column"),
        ('time = "last_seen"', "", "task.outcomes.death.time"),
        ("amounts = true", "amounts = {}", "tables.drugs.amounts"),
        ('code = "test"', "", "tables.labs.code"),
        ('table = "diagnoses"', 'table = "diagnosis"', "tables.diagnosis"),
        ("folds = 2", "folds = 1", "validation.folds"),
        ("[validation]", '[data]\nlayout = "omap"\n[validation]', "data.layout"),
        ('bin = "6mo"', 'binn = "6mo"', "model.binn"),
    ],
)
def test_invalid_study_error_names_key(old_text, new_text, expected_key):
    simulation = get_simulation("label", 40)
    raw_config = tomllib.loads(simulation.study_text.replace(old_text, new_text).replace('"hybrid"', '"logistic"'))
    with pytest.raises(StudyError) as error:
        chartcast.train(chartcast.Study.from_dict(raw_config), data=simulation.tables)
    assert (error.value.diagnostic.code, error.value.diagnostic.key) == (Code.INVALID_STUDY, expected_key)


@pytest.mark.parametrize("table_keys", [{"code": ""}, {"patient": ""}, {"amounts": "\ud800"}])
def test_invalid_column_name_is_rejected(table_keys):
    study = make_simulated_study("label").to_sanitized_dict()
    study["tables"]["drugs"] |= table_keys
    with pytest.raises(chartcast.ChartcastError):
        chartcast.check(chartcast.Study.from_dict(study), get_simulation("label").tables)
