"""A list of patients stays out of the model file, and is never silently ignored."""

import json
import zipfile

import polars as pl
import pytest
from support.admissions import make_config, make_site, run_command, train_site, write_site
from support.server import make_client

import chartcast
from chartcast.core.reason_codes import Code
from chartcast.workflow.dataset import Dataset
from chartcast.workflow.id_lists import find_id_lists

TABLES = make_site(0, 300)
MRNS = TABLES["admissions"]["mrn"].to_list()
OPT_OUT = {"name": "opt-out", "table": "admissions", "column": "mrn", "none_of": ["MRN770008"]}
MRN_TABLES = TABLES | {"labs": TABLES["admissions"].select("id", date="admitted", test="mrn", value=1)}


def make_rule_config(**keys):
    return make_config(task={"include": [OPT_OUT | keys]})


def sanitize_study(config, tables):
    study = chartcast.Study.from_dict(config)
    return json.dumps(study.to_sanitized_dict(find_id_lists(Dataset.load(study, tables), tables)))


def list_unscored_patients(scores):
    return scores.filter(pl.col("risk").is_null())["patient"].to_list()


@pytest.fixture(scope="module")
def result():
    return train_site(TABLES, make_rule_config())


@pytest.fixture
def model_path(result, tmp_path):
    result.predictor.save(tmp_path / "model.chartcast")
    return tmp_path / "model.chartcast"


@pytest.mark.parametrize(
    ("config", "tables"),
    [
        (make_rule_config(), TABLES),
        (make_rule_config(none_of=["MRN999123"]), TABLES),
        (make_rule_config(none_of=[], one_of=MRNS[:200], looks_ahead=True), TABLES),
        (make_config(admissions={"where": {"mrn": MRNS[:200]}}), TABLES),
        (make_config(admissions={"missing": ["MRN770008"]}), TABLES),
        (make_config(validation={"split": "mrn", "test": MRNS[:100]}), TABLES),
        (make_config(death={"event": "mrn", "yes": MRNS[:100]}), TABLES),
        (make_config(labs={"ignore": ["MRN770008"]}), MRN_TABLES),
        (make_config(task={"include": [{"name": "a", "table": "labs", "codes": MRNS[:200]}]}), MRN_TABLES),
    ],
)
def test_sanitized_study_omits_record_numbers(config, tables):
    sanitized = sanitize_study(config, tables)
    assert "MRN" not in sanitized and chartcast.Study.from_dict(json.loads(sanitized)).omitted_lists


@pytest.mark.parametrize(
    "config",
    [
        make_rule_config(column="ward", none_of=["burns", "absent"]),
        make_config(admissions={"where": {"ward": ["medical", "burns"]}, "missing": [-1, 99, 99999, "1900-01-01"]}),
        make_config(labs={"where": {"test": ["lactate", "urea"]}, "ignore": ["urea"]}),
    ],
)
def test_sanitized_study_keeps_rare_values_of_other_columns(config):
    assert not chartcast.Study.from_dict(json.loads(sanitize_study(config, TABLES))).omitted_lists


def test_record_numbers_cannot_define_the_index_date():
    study = chartcast.Study.from_dict(make_config(task={"predict_at": {"table": "labs", "first": MRNS[:200]}}))
    with pytest.raises(chartcast.StudyError) as raised:
        chartcast.check(study, MRN_TABLES)
    assert raised.value.diagnostic.key == "task.predict_at.first" and "MRN" not in raised.value.diagnostic.render()


def test_rule_applies_in_memory_and_no_shared_file_has_its_values(result, tmp_path):
    assert list_unscored_patients(result.predictor.predict(TABLES)) == ["8"]
    result.save(tmp_path)
    with zipfile.ZipFile(tmp_path / "model.chartcast") as archive:
        contents = [archive.read(name) for name in archive.namelist()]
    contents += [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"mrn770008" in content.lower() for content in contents)


def test_loaded_model_requires_the_list_or_a_statement(model_path):
    predictor = chartcast.load(model_path)
    for use_model in (predictor.predict, predictor.diagnose, lambda data: chartcast.validate(predictor, data)):
        with pytest.raises(chartcast.StudyError) as raised:
            use_model(TABLES)
        assert raised.value.diagnostic.code is Code.ID_LIST_OMITTED
        assert raised.value.diagnostic.parameters == ["study", "prefiltered"]
    assert list_unscored_patients(predictor.predict(TABLES, study=chartcast.Study.from_dict(make_rule_config()))) == [
        "8"
    ]
    assert "id-list-omitted" in predictor.diagnose(TABLES, study=chartcast.Study.from_dict(make_config()))["code"]

    prefiltered = chartcast.load(model_path, prefiltered=True)
    assert list_unscored_patients(prefiltered.predict(TABLES)) == []
    prefiltered.save(model_path)
    assert chartcast.load(model_path).study.omitted_lists


def test_server_applies_the_rule_or_refuses(result, model_path):
    tables = {name: json.loads(table.filter(id=8).write_json()) for name, table in TABLES.items()}
    client = make_client(result.predictor)
    assert client.post("/predict", json={"tables": tables}).json()["risks"][0]["risk"] is None
    assert "MRN" not in client.get("/model").text
    response = make_client(chartcast.load(model_path)).post("/predict", json={"tables": tables})
    assert (response.status_code, response.json()["code"]) == (422, "id-list-omitted")


def test_commands_name_the_flags(model_path, monkeypatch, capsys):
    monkeypatch.chdir(model_path.parent)
    write_site(model_path.parent, TABLES, make_rule_config())
    for command in ("predict model.chartcast --data . --out scores.csv", "serve model.chartcast --port 0"):
        assert run_command(command) == 2
        assert "--study" in capsys.readouterr().err
    assert run_command("predict model.chartcast --study study.toml --out scores.csv") == 0
    assert list_unscored_patients(pl.read_csv("scores.csv")) == [8]
    assert run_command("predict model.chartcast --data . --prefiltered --out scores.csv --force") == 0
