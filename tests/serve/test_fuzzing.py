"""Fuzzing: no request causes a server error."""

import json

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance
from support.factories import get_trained_predictor
from support.server import get_patient_tables, make_client, run_test_server, to_json_rows

DETERMINISTIC = settings(
    max_examples=25, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
EDGE_VALUES = [
    None,
    True,
    "",
    "\0",
    "\ud800",
    1e308,
    -1e308,
    float("nan"),
    10**30,
    "0001-01-01",
    "9999-12-31T23:59Z",
    "1,234",
]


@pytest.fixture(scope="module")
def schema():
    with run_test_server(get_trained_predictor("logistic", "survival")) as url:
        yield schemathesis.openapi.from_url(f"{url}/openapi.json")


@pytest.mark.parametrize(("path", "method"), [("/predict", "POST"), ("/chart", "POST"), ("/model", "GET")])
def test_generated_requests_cause_no_server_error(schema, path, method):
    @DETERMINISTIC
    @given(
        st.one_of(schema[path][method].as_strategy(mode) for mode in schemathesis.GenerationMode)
        if method == "POST"
        else schema[path][method].as_strategy()
    )
    def check_response(case):
        case.call_and_validate(checks=[not_a_server_error, response_schema_conformance])

    check_response()


@pytest.mark.parametrize("task", ["survival", "diagnoses"])
def test_edge_values_in_valid_record_cause_no_server_error(task):
    """Requests generated from the schema alone rarely have valid table names, so they do not reach the readers."""
    client = make_client(get_trained_predictor("logistic", task))

    @DETERMINISTIC
    @given(st.data())
    def check_response(data):
        tables = to_json_rows(get_patient_tables(task))
        for _ in range(2):
            row = data.draw(st.sampled_from([rows for rows in tables.values() if rows]).flatmap(st.sampled_from))
            row[data.draw(st.sampled_from(list(row)))] = data.draw(st.sampled_from(EDGE_VALUES) | st.text(max_size=8))
        content = json.dumps({"tables": tables})
        assert client.post("/chart", content=content, headers={"Content-Type": "application/json"}).status_code < 500

    check_response()
