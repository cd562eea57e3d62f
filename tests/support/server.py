"""Requests and servers that the tests of the server share."""

import threading
from contextlib import contextmanager

import polars as pl
from fastapi.testclient import TestClient

from chartcast.serve import create_app, open_listener
from chartcast.serve.server import create_server
from support.factories import get_simulation

TOKEN = "a-token-for-these-tests"


def to_json_rows(tables):
    return {name: rows.with_columns(pl.col(pl.Date).cast(pl.String)).to_dicts() for name, rows in tables.items()}


def get_patient_tables(task="survival"):
    return {name: rows.filter(id="P000003") for name, rows in get_simulation(task, 40, seed=1).tables.items()}


def make_client(predictor, access=None):
    return TestClient(create_app(predictor, access), base_url="http://127.0.0.1:8000")


@contextmanager
def run_test_server(predictor, access=None):
    """A real server on a free port of the loopback address."""
    server = create_server(create_app(predictor, access))
    with open_listener("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
