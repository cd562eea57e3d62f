"""Errors refer to the fields of the request, and never to the server's temporary files."""

from base64 import b64encode

from support.exports import DEATH
from support.factories import get_simulation, get_trained_predictor
from support.server import make_client

import chartcast
from chartcast.core.study import Study


def test_chart_error_names_the_files_field():
    tables = get_simulation("survival", 10, seed=1).tables
    files = {name: b64encode(rows.write_csv().encode()).decode() for name, rows in tables.items()}
    response = make_client(get_trained_predictor("logistic", "survival")).post("/chart", json={"files": files})
    assert (response.status_code, response.json()["field"]) == (422, "files")


def test_bundle_without_patients_does_not_show_the_temporary_path(tmp_path, monkeypatch):
    lines = (
        f'{{"resourceType": "Patient", "id": "p{index}", "birthDate": "{1930 + index}-01-01"'
        + (', "deceasedDateTime": "2020-06-01"}' if index % 3 == 0 else "}")
        for index in range(80)
    )
    (tmp_path / "patients.ndjson").write_text("\n".join(lines))
    study = Study.from_dict({"data": {"layout": "fhir", "path": tmp_path}, "task": DEATH})
    client = make_client(chartcast.train(study, model="logistic", folds=0).predictor)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    response = client.post("/predict", json={"bundle": {"resourceType": "Bundle"}, "at": "2020-01-01"})
    assert (response.json()["code"], response.json()["field"]) == ("missing-table", "bundle")
    assert tmp_path.name not in response.text
