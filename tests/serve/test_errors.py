"""Error responses, limits and access control. No response or log record may contain patient data."""

import asyncio
import json
import logging
from base64 import b64encode

import httpx
import pytest
from support.factories import get_simulation, get_trained_predictor
from support.server import TOKEN, get_patient_tables, make_client, to_json_rows

from chartcast.core.errors import SetupError
from chartcast.core.reason_codes import Code
from chartcast.serve import AccessConfig, create_app, limits, open_listener

SECRET = "zq81763"
JSON_HEADERS = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def client():
    return make_client(get_trained_predictor("logistic", "survival"))


def make_body(**tables):
    """Return a valid request body with `tables` replaced. A table that is None is omitted."""
    tables = to_json_rows(get_patient_tables()) | tables
    return {"tables": {name: rows for name, rows in tables.items() if rows is not None}}


def make_lab_row(**cells):
    return {"id": "P000003", "date": "2005-01-01", "test": "urea", "value": 5} | cells


def get_status_and_code(response):
    return response.status_code, response.json()["code"]


def make_file_body(text):
    return make_body(labs=None) | {"files": {"labs": b64encode(text.encode()).decode()}}


@pytest.mark.parametrize(
    ("request_body", "field"),
    [
        ([SECRET], "body"),
        ({"tables": SECRET}, "tables"),
        (make_body() | {"explain": SECRET}, "explain"),
        (make_body() | {"reasons": 0}, "reasons"),
        (make_body() | {"expain": True}, "expain"),
        (make_body() | {"at": SECRET}, "at"),
        (make_body() | {"as_of": SECRET}, "as_of"),
        (make_body(labs=None), "tables.labs"),
        (make_body(labs=f"{SECRET}.csv"), "tables.labs"),  # in Python this would be a path
        (make_body(lab=[]), "tables.lab"),
        (make_body(labs=[SECRET]), "tables.labs[0]"),
        (make_body(labs=[make_lab_row(), make_lab_row(value=[SECRET])]), "tables.labs[1].value"),
        (make_body(labs=[{"id": SECRET, "test": "urea", "value": 5, SECRET: 1}]), "tables.labs.date"),
        (make_body(labs=[make_lab_row(), make_lab_row(date=SECRET)]), "tables.labs[1].date"),
        (make_body(labs=[make_lab_row(date=f"a' {SECRET} 'b")]), "tables.labs[0].date"),
        (make_body(labs=[make_lab_row(date=f"date' {SECRET}")]), "tables.labs[0].date"),
        (
            make_body(patients=[make_body()["tables"]["patients"][0] | {"died": f"x\n{SECRET}"}]),
            "tables.patients[0].died",
        ),
        (make_body(labs=[make_lab_row(id="p000003")]), "tables.patients"),
        (make_file_body(f"P000003,2005-01-01,{SECRET},5\n"), "files.labs.id"),
        (make_file_body(f"id,date,test,value\nP000003,{SECRET},urea,5\n"), "files.labs.date"),
        (make_file_body(f'id,date,test,value\nP000003,2005-01-01,"{SECRET}"x"y,5\n'), "files.labs"),
        (make_body(labs=None) | {"files": {"labs": "a"}}, "files.labs"),
        (make_body() | {"files": {"labs": ""}}, "files.labs"),
        ({"files": {"../labs": ""}}, "files.../labs"),
        ({"resourceType": "Bundle", "id": SECRET}, "bundle"),
    ],
)
def test_invalid_request_names_field_without_patient_values(client, caplog, request_body, field):
    with caplog.at_level(logging.DEBUG, "chartcast"):
        response = client.post("/predict", json=request_body)
    assert (response.status_code, response.json()["field"]) == (422, field)
    assert SECRET not in response.text + caplog.text
    assert "000003" not in response.text + caplog.text


def test_error_response_keeps_reader_message(client):
    detail = client.post("/predict", json=make_body(labs=[make_lab_row(date=SECRET)])).json()["detail"]
    assert detail.startswith("table 'labs', row 1, column 'date': (value withheld) is not a date.")


def test_validator_error_has_field_and_rule_only(client):
    content = client.post("/predict", json=make_body(labs=[make_lab_row(value=[1])])).json()
    expected_detail = "tables.labs[0].value: must be a string, a number, a boolean or null."
    assert (content["code"], content["detail"]) == (Code.INVALID_REQUEST, expected_detail)


@pytest.mark.parametrize("text", [f'{{"tables": {SECRET}', "[" * 100_000, "9" * 5000, b"\xff\xfe\x00", ""])
def test_invalid_json_is_rejected(client, text):
    response = client.post("/predict", content=text, headers=JSON_HEADERS)
    assert (response.status_code // 100, response.json()["field"]) == (4, "body")
    assert SECRET not in response.text


@pytest.mark.parametrize("headers", [{"Content-Type": "text/plain"}, {}])
def test_non_json_content_type_is_rejected(client, headers):
    assert client.post("/predict", content=json.dumps(make_body()), headers=headers).status_code == 415


def test_server_error_is_logged_without_exception_message(client, monkeypatch, caplog):
    def raise_error(*_):
        raise ValueError(SECRET)

    monkeypatch.setattr("chartcast.serve.scoring.render_diagnostics", raise_error)
    response = client.post("/predict", json=make_body())
    assert get_status_and_code(response) == (500, Code.SERVER_FAILURE)
    assert "ValueError" in caplog.text
    assert SECRET not in response.text + caplog.text


def test_oversized_body_is_rejected_with_or_without_content_length(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 1000)
    for content in (b" " * 1001, iter([b" " * 600] * 2)):
        response = client.post("/predict", content=content, headers=JSON_HEADERS)
        assert get_status_and_code(response) == (413, Code.LIMIT_EXCEEDED)


def test_cell_and_explanation_limits_apply_to_small_body(client):
    wide_table_response = client.post("/predict", json=make_body(labs=[{f"c{index}": 1} for index in range(3000)]))
    assert (wide_table_response.status_code, wide_table_response.json()["field"]) == (422, "tables.labs")
    assert wide_table_response.json()["code"] == Code.LIMIT_EXCEEDED
    cohort_body = {"tables": to_json_rows(get_simulation("survival").tables)}
    assert get_status_and_code(client.post("/predict", json=cohort_body | {"explain": True})) == (
        413,
        Code.LIMIT_EXCEEDED,
    )


def test_stalled_body_times_out_and_excess_requests_are_rejected(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONCURRENT_REQUESTS", 1)
    monkeypatch.setattr(limits, "BODY_TIMEOUT_SECONDS", 0.05)
    transport = httpx.ASGITransport(create_app(get_trained_predictor("logistic", "survival")))

    async def stream_stalled_body():
        yield b"{"
        await asyncio.Event().wait()

    async def get_statuses():
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            responses = await asyncio.gather(
                *(client.post("/predict", content=stream_stalled_body()) for _ in range(2))
            )
            return [response.status_code for response in (*responses, await client.post("/predict", json=make_body()))]

    assert asyncio.run(get_statuses()) == [408, 429, 200]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": "https://elsewhere.example"}, 403),
        ({"Origin": "http://127.0.0.1:8001"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "elsewhere.example"}, 400),
        ({"Host": "localhost.elsewhere.example:8000"}, 400),
        ({"Host": "[nonsense"}, 400),
    ],
)
def test_foreign_host_and_origin_are_rejected(client, headers, status):
    for response in (client.get("/", headers=headers), client.post("/predict", json=make_body(), headers=headers)):
        assert response.status_code == status
        assert response.headers["Cache-Control"] == "no-store"
        assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    "options", [{"host": "0.0.0.0"}, {"host": ""}, {"allowed_hosts": ("ward.example",)}, {"token": "short"}]
)
def test_remote_access_requires_valid_token(options):
    with pytest.raises(SetupError, match="CHARTCAST_TOKEN"):
        AccessConfig(**options)


def test_token_protects_all_routes_except_page_and_health():
    access = AccessConfig(token=TOKEN, allowed_hosts=("ward.example",))
    client = make_client(get_trained_predictor("logistic", "survival"), access)

    def get_statuses(authorization):
        headers = {"Host": "ward.example", "Authorization": authorization}
        gets = [client.get(path, headers=headers) for path in ("/", "/health", "/model", "/openapi.json")]
        posts = [client.post(path, json=make_body(), headers=headers) for path in ("/predict", "/chart")]
        return [response.status_code for response in gets + posts]

    assert get_statuses(f"Bearer {TOKEN}") == [200] * 6
    for invalid_header in ("", TOKEN, f"Bearer {TOKEN}x", "Bearer é".encode("latin-1")):
        assert get_statuses(invalid_header) == [200, 200, 401, 401, 401, 401]


def test_open_listener_rejects_port_in_use():
    with open_listener("127.0.0.1", 0) as listener, pytest.raises(SetupError, match="Cannot listen"):
        open_listener("127.0.0.1", listener.getsockname()[1])
