"""Scores over HTTP equal those of `Predictor.predict`."""

import json
import logging
import os
import subprocess
import sys
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support.factories import FAST_SETTINGS, get_simulation, get_trained_predictor, make_simulated_study
from support.server import get_patient_tables, make_client, run_test_server, to_json_rows

import chartcast


def assert_scores_equal(response, scores):
    assert response.status_code == 200, response.text
    assert scores["risk"].count()
    assert_frame_equal(pl.DataFrame(response.json()["risks"], scores.schema), scores, abs_tol=1e-9, rel_tol=0)


@pytest.mark.parametrize(
    ("model", "task"), [(model, task) for task in ("survival", "diagnoses") for model in FAST_SETTINGS]
)
def test_http_scores_equal_file_scores(model, task, tmp_path):
    simulation, predictor = get_simulation(task, 10, seed=1), get_trained_predictor(model, task)
    simulation.save(tmp_path)
    response = make_client(predictor).post("/predict", json={"tables": to_json_rows(simulation.tables)})
    assert_scores_equal(response, predictor.predict(tmp_path))


def test_http_reasons_and_prediction_time_equal_python():
    predictor, tables = get_trained_predictor("trees", "diagnoses"), get_patient_tables("diagnoses")
    at = str(tables["admissions"]["discharged"].dt.offset_by("40d").max())
    body = {"tables": to_json_rows(tables), "at": at, "explain": True, "reasons": 2}
    response = make_client(predictor).post("/predict", json=body)
    assert_scores_equal(response, predictor.predict(tables, at=at, explain=True, reasons=2))
    assert "not causes" in response.json()["caveat"]


def test_uploaded_file_is_parsed_and_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    predictor, tables = get_trained_predictor("logistic", "survival"), get_patient_tables()
    text = tables["labs"].write_csv(separator=";", decimal_comma=True).encode("utf-16")
    other_tables = {name: rows for name, rows in to_json_rows(tables).items() if name != "labs"}
    body = {"tables": other_tables, "files": {"labs": b64encode(text).decode()}}
    response = make_client(predictor).post("/predict", json=body)
    assert_scores_equal(response, predictor.predict(tables))
    assert not list(tmp_path.iterdir())


def make_bundle(name, rng):
    level, subject = round(rng.normal(8, 2), 1), {"subject": {"reference": f"Patient/{name}"}}
    death = {"deceasedDateTime": "2020-06-01"} if level + rng.normal() > 9 else {}
    encounter = {"status": "finished", "period": {"start": "2020-01-01", "end": "2020-01-05"}}
    result = {"status": "final", "effectiveDateTime": "2020-01-02", "valueQuantity": {"value": level, "unit": "mmol/L"}}
    resources = [
        {"resourceType": "Patient", "id": name, "gender": "female", "birthDate": "1950-01-01"} | death,
        {"resourceType": "Encounter", "id": f"e-{name}"} | encounter | subject,
        {"resourceType": "Observation", "id": f"o-{name}", "code": {"coding": [{"code": "2524-7"}]}} | result | subject,
    ]
    return {"resourceType": "Bundle", "type": "collection", "entry": [{"resource": resource} for resource in resources]}


def test_fhir_model_accepts_bundle_and_logs_no_content(tmp_path, caplog):
    rng = np.random.default_rng(0)
    bundles = [make_bundle(f"p{index}", rng) for index in range(150)]
    for index, bundle in enumerate(bundles):
        (tmp_path / f"{index}.json").write_text(json.dumps(bundle))
    task = {"predict_at": "each-visit", "horizons": ["1y"], "follow_up": "2022-01-01"}
    task["outcomes"] = {"death": {"table": "deaths", "time": "time"}}
    study = chartcast.Study.from_dict({"data": {"layout": "fhir", "path": str(tmp_path)}, "task": task})
    predictor = chartcast.train(study, "logistic", folds=0).predictor
    client, expected = make_client(predictor), predictor.predict(tmp_path, explain=True).filter(patient="p7")

    unwrapped_response = client.post(
        "/predict", content=json.dumps(bundles[7]), headers={"Content-Type": "application/fhir+json"}
    )
    assert_scores_equal(unwrapped_response, expected.drop("baseline", "reasons", "others"))
    assert_scores_equal(client.post("/predict", json={"bundle": bundles[7], "explain": True}), expected)
    assert "mmol/l on 2020-01-02" in expected["reasons"][0][0]["values"]
    assert client.get("/model").json()["takes_fhir"]
    invalid_response = client.post("/predict", json={"resourceType": "Bundle", "entry": [7]})
    assert (invalid_response.status_code, invalid_response.json()["field"]) == (422, "bundle")

    # The reader logs the resource types that it skips, which are request content.
    bundles[7]["entry"].append({"resource": {"resourceType": "Zq81763"}})
    with caplog.at_level(logging.DEBUG, "chartcast"):
        assert client.post("/predict", json=bundles[7]).status_code == 200
    assert "Zq81763" not in caplog.text
    assert not logging.getLogger("chartcast").filters


def test_response_warns_of_rejected_rows_and_missing_or_unknown_inputs():
    tables = to_json_rows(get_patient_tables())
    tables["labs"] = [row | {"test": row["test"].replace("haemo", "hemo")} for row in tables["labs"]]
    tables["labs"][0]["date"] = "last spring"
    client = make_client(get_trained_predictor("logistic", "survival"))
    content = client.post("/predict", json={"tables": tables}).json()
    codes = [
        diagnostic["code"] for diagnostic in content["diagnostics"] if diagnostic["message"] in content["warnings"]
    ]
    assert codes == ["rows-rejected", "missing-variables", "unknown-inputs"]
    rejected, missing, unknown = content["warnings"]
    assert "1 of" in rejected and "unreadable" in rejected
    assert "absent here: labs/haemoglobin" in missing
    assert "not used (1 in total): labs/hemoglobin" in unknown


def test_model_card_lists_exactly_the_required_columns():
    predictor = chartcast.train(make_simulated_study("survival"), folds=2).predictor
    client = make_client(predictor)
    card = client.get("/model").json()
    assert card["predicts"] == ["death within 5 years", "death within 10 years"]
    assert card["when"] == "30 days after the first record of K25*, K26*, K27*"
    assert 0.5 < card["validation"]["metrics"][0]["auroc"] < 1
    assert "not a medical device" in card["notice"]
    assert card["tables"]["patients"]["optional_columns"] == ["died", "last_seen"]

    all_columns = get_simulation("survival", 5, seed=1).tables
    required_columns = {name: all_columns[name].select(table["columns"]) for name, table in card["tables"].items()}
    assert_scores_equal(
        client.post("/predict", json={"tables": to_json_rows(required_columns)}), predictor.predict(all_columns)
    )
    for name, rows in required_columns.items():
        for column in rows.columns:
            response = client.post(
                "/predict", json={"tables": to_json_rows(required_columns | {name: rows.drop(column)})}
            )
            assert (response.status_code, response.json()["field"]) == (422, f"tables.{name}.{column}")


def test_chart_scores_only_latest_prediction_times(monkeypatch):
    monkeypatch.setattr("chartcast.serve.limits.MAX_PAGE_ROWS", 1)
    predictor, tables = get_trained_predictor("logistic", "diagnoses"), get_patient_tables("diagnoses")
    response = make_client(predictor).post("/chart", json={"tables": to_json_rows(tables)})
    *_, older, latest = response.json()["prediction_times"]
    assert [row["risk"] for row in latest["risks"]] == pytest.approx(predictor.predict(tables)["risk"][-9:].to_list())
    assert {(row["risk"], row["note"]) for row in older["risks"]} == {(None, "the page scores the latest 1 times")}


def test_concurrent_clients_receive_their_own_patients():
    predictor, tables = get_trained_predictor("logistic", "survival"), get_simulation("survival", 20, seed=1).tables
    ids, expected = tables["patients"]["id"].to_list(), predictor.predict(tables)
    bodies = [
        {"tables": to_json_rows({name: rows.filter(id=patient_id) for name, rows in tables.items()})}
        for patient_id in ids
    ]
    with (
        run_test_server(predictor) as url,
        httpx.Client(timeout=60, trust_env=False) as client,
        ThreadPoolExecutor(20) as pool,
    ):
        risks_by_patient = list(pool.map(lambda body: client.post(f"{url}/predict", json=body).json()["risks"], bodies))
    assert_frame_equal(pl.DataFrame([row for risks in risks_by_patient for row in risks], expected.schema), expected)


def test_serve_command_uses_loopback_logs_nothing_and_exits_cleanly(tmp_path):
    predictor = get_trained_predictor("logistic", "survival")
    predictor.save(tmp_path / "model.chartcast")
    command = [sys.executable, "-m", "chartcast", "serve", tmp_path / "model.chartcast", "--port", "0"]
    environment = {name: value for name, value in os.environ.items() if name != "CHARTCAST_TOKEN"}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                assert client.get("health?patient=P000003").json() == {"status": "ok"}
                response = client.post("predict", json={"tables": to_json_rows(get_patient_tables())})
        finally:
            server.terminate()
        assert server.communicate() == ("", "")
    assert server.returncode == 0
    assert_scores_equal(response, predictor.predict(get_patient_tables()))
