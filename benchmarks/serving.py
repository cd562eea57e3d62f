"""Latency of `chartcast serve` for one patient, with one client and with many concurrent clients.

The benchmark trains on simulated patients and starts its own server on loopback. Each request carries one patient under
a unique id, and each response is checked against that patient's risks from `predict`.
"""

import json
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np
import polars as pl
import psutil
from measurement import BenchmarkContext, print_table

import chartcast

CLIENT_COUNT = 20

_request_counter = count()


class RequestCase(NamedTuple):
    """The JSON request body for one patient, and the risks that the response must contain."""

    patient_id: str
    body: str
    expected_risks: list[float]


class RequestResult(NamedTuple):
    """Whether one request returned the expected patient and risks, and its latency."""

    is_correct: bool
    seconds: float


def measure_serving(context: BenchmarkContext) -> None:
    """Print latency, CPU time and memory of the server, with the training size and duration scaled by `context`."""
    patient_count, seconds = context.scale_count(3_000), context.scale_count(60, minimum=3)
    predictor = chartcast.train(chartcast.simulate(patient_count).study, "auto", folds=0).predictor
    cases = _build_cases(predictor)
    with _start_server(predictor) as (port, server):
        for _ in range(2):  # the first request loads the compiled kernels, which may use up a whole warm-up period
            _run_client(port, cases, 1)
        workloads = {
            "One": lambda: _run_client(port, cases, seconds / 6),
            "One, with explanations": lambda: _run_client(port, cases, seconds / 12, explain=True),
            f"{CLIENT_COUNT}, for {seconds} s": lambda: _run_concurrent_clients(port, cases, seconds),
        }
        rows = [[name, *_measure_workload(server, run_workload)] for name, run_workload in workloads.items()]
    member_counts = Counter(member.spec.name for member in predictor.ensemble.members)
    members = ", ".join(f"{member_count} {name}" for name, member_count in member_counts.items())
    print_table(
        f"`auto` trained on {patient_count:,} patients, with {members}.",
        ["Clients", "Median", "95th percentile", "CPU time", "Requests", "Failed or incorrect", "Final server MB"],
        rows,
    )


def _build_cases(predictor: chartcast.Predictor) -> list[RequestCase]:
    tables = chartcast.simulate(200, seed=1).tables
    scores = predictor.predict(tables).drop_nulls("risk")
    cases = []
    for (patient_id,), patient_scores in scores.group_by("patient", maintain_order=True):
        rows = {name: table.filter(pl.col("id") == patient_id).to_dicts() for name, table in tables.items()}
        body = json.dumps({"tables": rows}, default=str)
        cases.append(RequestCase(patient_id, body, patient_scores["risk"].to_list()))
    return cases


@contextmanager
def _start_server(predictor: chartcast.Predictor) -> Iterator[tuple[int, psutil.Process]]:
    """Serve `predictor` on a free loopback port, and yield the port and the process."""
    with TemporaryDirectory() as directory:
        predictor.save(model_path := Path(directory, "model.chartcast"))
        command = [sys.executable, "-m", "chartcast", "serve", str(model_path), "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = server.stdout.readline().split()[-1]
                yield urlsplit(url).port, psutil.Process(server.pid)
            finally:
                server.terminate()


def _send_request(connection: HTTPConnection, cases: list[RequestCase], explain: bool) -> RequestResult:
    request_index = next(_request_counter)
    case, unique_id = cases[request_index % len(cases)], f"request-{request_index}"
    body = case.body.replace(case.patient_id, unique_id)
    payload = (body.replace("{", '{"explain": true, ', 1) if explain else body).encode()
    start_time = time.perf_counter()
    try:
        connection.request("POST", "/predict", payload, {"Content-Type": "application/json"})
        response = connection.getresponse()
        content = response.read()
    except OSError, HTTPException:
        connection.close()
        return RequestResult(False, time.perf_counter() - start_time)
    seconds = time.perf_counter() - start_time
    if response.status != 200:
        return RequestResult(False, seconds)
    rows = json.loads(content)["risks"]
    if [row["patient"] for row in rows] != [unique_id] * len(case.expected_risks):
        return RequestResult(False, seconds)
    return RequestResult(np.allclose([row["risk"] for row in rows], case.expected_risks, rtol=0, atol=1e-6), seconds)


def _run_client(port: int, cases: list[RequestCase], seconds: float, explain: bool = False) -> list[RequestResult]:
    results, deadline = [], time.monotonic() + seconds
    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        while time.monotonic() < deadline:
            results.append(_send_request(connection, cases, explain))
    return results


def _run_concurrent_clients(port: int, cases: list[RequestCase], seconds: float) -> list[RequestResult]:
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        futures = [pool.submit(_run_client, port, cases, seconds) for _ in range(CLIENT_COUNT)]
    return [result for future in futures for result in future.result()]


def _measure_workload(server: psutil.Process, run_workload: Callable[[], list[RequestResult]]) -> list[str]:
    # Latency on a busy machine includes waiting for a core, so the server's CPU time per request is also reported.
    initial_cpu_seconds = sum(server.cpu_times()[:2])
    results = run_workload()
    cpu_seconds_per_request = (sum(server.cpu_times()[:2]) - initial_cpu_seconds) / len(results)
    durations = [*np.quantile([result.seconds for result in results], [0.5, 0.95]), cpu_seconds_per_request]
    totals = len(results), sum(not result.is_correct for result in results), server.memory_info().rss >> 20
    return [*(f"{1000 * seconds:.1f} ms" for seconds in durations), *(f"{total:,}" for total in totals)]
