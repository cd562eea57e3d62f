"""Execution on a real Dask scheduler and two worker processes, on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import Mock

import dask.config
import polars as pl
import pytest
from distributed import Client, LocalCluster, Security, get_worker
from polars.testing import assert_frame_equal
from support.factories import get_simulation, make_simulated_study, make_study, make_table

import chartcast
from chartcast.cli import main
from chartcast.core import cohort, versions
from chartcast.core.cluster import client, use_cluster
from chartcast.core.errors import ChartcastError, ParameterError, SetupError
from chartcast.core.parallel import map_jobs
from chartcast.core.reason_codes import Code
from chartcast.core.storage import spill_store
from chartcast.core.storage.temp_directory import TempDirectory
from chartcast.workflow import cross_validation

TIMEOUT_SECONDS = 120


class RunningCluster(NamedTuple):
    address: str
    directory: Path
    admin_client: Client
    workers_by_pid: dict[int, subprocess.Popen]


def wait_until(condition):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@contextmanager
def start_dask_process(directory, role, *arguments):
    security = Security()
    tls_options = ["--tls-ca-file", security.tls_ca_file, "--tls-cert", security.tls_client_cert]
    options = [*tls_options, "--tls-key", security.tls_client_key, "--protocol", "tls", "--host", "127.0.0.1"]
    options += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", "scheduler.json"]
    command = [sys.executable, "-m", "dask", role, *options, *arguments]
    with (
        (directory / "log").open("a") as log_file,
        subprocess.Popen(command, cwd=directory, stdout=log_file, stderr=log_file) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A cluster with TLS set through Dask's configuration. The last tests that use it kill its workers."""
    directory, security = tmp_path_factory.mktemp("cluster"), Security.temporary()
    (cert_path := directory / "cert.pem").write_text(security.tls_client_cert)
    (key_path := directory / "key.pem").write_text(security.tls_client_key)
    tls_paths = {"ca-file": cert_path, "client.cert": cert_path, "client.key": key_path}
    tls_config = {f"distributed.comm.tls.{name}": str(path) for name, path in tls_paths.items()}
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(tls_config))
        stack.enter_context(start_dask_process(directory, "scheduler", "--port", "0"))
        options = "--no-nanny", "--nthreads", "1", "--local-directory", directory / "disk"
        workers = [stack.enter_context(start_dask_process(directory, "worker", *options)) for _ in range(2)]
        scheduler_json = wait_until(lambda: "".join(path.read_text() for path in directory.glob("scheduler.json")))
        address = json.loads(scheduler_json)["address"]
        admin_client = stack.enter_context(Client(address, set_as_default=False))
        admin_client.wait_for_workers(2, TIMEOUT_SECONDS)
        yield RunningCluster(address, directory, admin_client, {worker.pid: worker for worker in workers})


@pytest.fixture
def submitted_futures(monkeypatch):
    futures, submit_job = [], client.Cluster._submit_job

    def record_submission(*args):
        futures.append(future := submit_job(*args))
        return future

    monkeypatch.setattr(client.Cluster, "_submit_job", record_submission)
    return futures


def assert_scores_equal(actual, expected):
    assert_frame_equal(actual, expected, rel_tol=0, abs_tol=1e-9)


def test_jobs_run_on_workers_and_nested_jobs_stay_on_same_worker(cluster, tmp_path):
    def run_job(_):
        return os.getpid(), map_jobs(lambda _: os.getpid(), range(2), "", parallel=True), TempDirectory().path

    with use_cluster(cluster.address, tmp_path):
        for outer_pid, inner_pids, temp_path in map_jobs(run_job, range(5), ""):
            assert outer_pid in cluster.workers_by_pid
            assert inner_pids == [outer_pid, outer_pid]
            assert temp_path.is_relative_to(tmp_path)
    assert not any(tmp_path.iterdir())


def test_worker_storage_and_logs_contain_no_patient_data(cluster, monkeypatch):
    def raise_with_name(patient):
        raise ValueError(f"cannot score {patient}")

    worker_data, fetch_result = [], client.Cluster._fetch_result

    def inspect_workers_and_fetch(*args):
        worker_data.extend(cluster.admin_client.run(lambda dask_worker: repr(dict(dask_worker.data))).values())
        return fetch_result(*args)

    monkeypatch.setattr(client.Cluster, "_fetch_result", inspect_workers_and_fetch)
    with use_cluster(cluster.address):
        assert map_jobs(str.upper, ["Ada Lovelace", "Alan Turing"], "") == ["ADA LOVELACE", "ALAN TURING"]
        with pytest.raises(RuntimeError, match=r"(?s)in raise_with_name.*cannot score Ada Lovelace"):
            map_jobs(raise_with_name, ["Ada Lovelace"] * 2, "")
    assert "chartcast-" in "".join(worker_data)
    assert "lovelace" not in ("".join(worker_data) + (cluster.directory / "log").read_text()).lower()


def test_interrupt_cancels_running_jobs(cluster):
    def run_job(index):
        from chartcast.core.cancellation import raise_if_cancelled

        get_worker().has_started = True
        while index:
            raise_if_cancelled()
            time.sleep(0.01)

    def query_workers(function):
        return cluster.admin_client.run(function).values()

    def raise_interrupt(*_):
        wait_until(lambda: all(query_workers(lambda dask_worker: hasattr(dask_worker, "has_started"))))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), use_cluster(cluster.address):
        map_jobs(run_job, range(3), "", on_finish=raise_interrupt)
    wait_until(lambda: not any(query_workers(lambda dask_worker: len(dask_worker.active_threads))))


def test_user_error_in_job_is_same_as_local_error(cluster):
    patients = make_table("id constant died", *((number, 1, number % 2) for number in range(100)))
    task = {"predict_at": "0d", "outcomes": {"death": {"table": "patients", "event": "died"}}}
    study = make_study(task, patients=(patients, {"columns": ["constant"]}))
    errors = []
    for address in (None, cluster.address):
        with pytest.raises(ChartcastError) as raised:
            chartcast.train(study, "logistic", cluster=address)
        assert raised.value.diagnostic.code is Code.NO_INPUTS
        errors.append((raised.type, str(raised.value), raised.value.diagnostic))
    assert errors[0] == errors[1]


def test_worker_without_shared_directory_is_rejected(cluster, tmp_path):
    with use_cluster(cluster.address, tmp_path), pytest.raises(SetupError) as raised:
        next(tmp_path.iterdir()).rmdir()  # simulates a worker that joins later without the directory
        map_jobs(str, range(2), "")
    assert raised.value.diagnostic.parameters == ["shared"]

    with pytest.raises(SetupError) as raised, client.connect_cluster(cluster.address, tmp_path / "absent"):
        pytest.fail("the worker was accepted")
    assert raised.value.diagnostic.parameters == ["shared"]


def test_worker_with_other_library_version_is_rejected(cluster, monkeypatch):
    monkeypatch.setattr(client, "get_build_info", lambda: versions.get_build_info() | {"lightgbm": "1.0"})
    expected_message = r"lightgbm is \S+ on the worker and 1.0 on the client"
    with pytest.raises(SetupError, match=expected_message), use_cluster(cluster.address):
        pytest.fail("the worker was accepted")


def test_tuning_prediction_and_validation_match_local_results(cluster, submitted_futures, monkeypatch, tmp_path):
    monkeypatch.setattr(cohort, "MAX_SHARD_ROWS", 150)
    monkeypatch.setattr(
        spill_store, "MAX_IN_MEMORY_CELLS", 1000
    )  # so that workers read events from the shared directory
    monkeypatch.setattr(spill_store, "MAX_PART_CELLS", 40_000)
    study, simulation = make_simulated_study("survival", "trees", tune=3), get_simulation("survival", seed=1)
    local = chartcast.train(study, folds=0).predictor
    remote = chartcast.train(study, folds=0, cluster=cluster.address).predictor
    assert remote.ensemble.selection_steps == local.ensemble.selection_steps
    jobs_after_training = len(submitted_futures)

    remote.save(model_path := tmp_path / "model.chartcast")
    simulation.save(tmp_path)
    scores_path = tmp_path / "scores.parquet"
    with pytest.raises(SystemExit, match="0"):
        main(f"predict {model_path} --data {tmp_path} --out {scores_path} --cluster {cluster.address}".split())
    assert_scores_equal(pl.read_parquet(scores_path), local.predict(tmp_path))
    jobs_after_prediction = len(submitted_futures)

    validation = chartcast.validate(remote, simulation.tables, cluster=cluster.address)
    assert_scores_equal(validation.predictions, chartcast.validate(local, simulation.tables).predictions)
    assert 0 < jobs_after_training < jobs_after_prediction < len(submitted_futures)


def test_compare_survives_killed_worker_and_checkpoints_folds_locally(cluster, monkeypatch, tmp_path):
    pids_by_address, killed_workers, submit_job = cluster.admin_client.run(os.getpid), [], client.Cluster._submit_job

    def submit_and_kill_worker(*args):
        future = submit_job(*args)
        if not killed_workers:
            busy_address = next(iter(wait_until(cluster.admin_client.call_stack)))
            killed_workers.append(cluster.workers_by_pid[pids_by_address[busy_address]])
            killed_workers[0].kill()
        return future

    def compare_models(**options):
        study = make_simulated_study("survival")
        return chartcast.compare(study, ["trees", "logistic"], folds=3, **options).predictions

    monkeypatch.setattr(client.Cluster, "_submit_job", submit_and_kill_worker)
    expected = compare_models()
    assert_scores_equal(compare_models(cluster=cluster.address, checkpoint_directory=tmp_path), expected)
    assert len(cluster.admin_client.nthreads()) == len(killed_workers) == 1

    monkeypatch.setattr(cross_validation, "fit_predictor", lambda *_: pytest.fail("a finished fold was fitted again"))
    assert_scores_equal(compare_models(checkpoint_directory=tmp_path), expected)


def test_losing_all_workers_raises_after_timeout(cluster, monkeypatch):
    monkeypatch.setattr(client, "RESTART_TIMEOUT_SECONDS", 0.1)
    with use_cluster(cluster.address), pytest.raises(SetupError, match="has no workers") as raised:
        map_jobs(os._exit, [1, 1], "")
    assert raised.value.diagnostic.code is Code.CLUSTER_FAILURE


def test_scheduler_without_workers_raises():
    empty_cluster = LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with empty_cluster, pytest.raises(SetupError, match="has no workers"):
        chartcast.train(make_simulated_study("label"), cluster=empty_cluster.scheduler_address)


def test_unreachable_scheduler_raises(monkeypatch):
    monkeypatch.setattr(client, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        with pytest.raises(SetupError, match="Cannot reach a Dask scheduler") as raised:
            chartcast.train(make_simulated_study("label"), cluster=f"127.0.0.1:{unlistening_socket.getsockname()[1]}")
    assert raised.value.diagnostic.code is Code.CLUSTER_FAILURE


@pytest.mark.parametrize(
    ("address", "error_type", "message"),
    [
        ("tcp://192.0.2.1:8786", SetupError, "unencrypted"),
        ("scheduler.invalid:8786", SetupError, "unencrypted"),
        ("tcp://[2001:db8::1]:8786", SetupError, "unencrypted"),
        ("tcp://127.0.0.1.invalid:8786", SetupError, "unencrypted"),
        ("tcp://localhost:1@scheduler.invalid:8786", SetupError, "unencrypted"),
        ("ws://127.0.0.1:8786", ParameterError, "must have the form"),
        ("127.0.0.1:port", ParameterError, "must have the form"),
        ("", ParameterError, "must have the form"),
    ],
)
def test_unsafe_address_is_rejected_before_connecting(address, error_type, message, monkeypatch):
    monkeypatch.setattr(client, "Client", lambda *_, **__: pytest.fail("a connection was attempted"))
    with pytest.raises(error_type, match=message) as raised:
        chartcast.train(make_simulated_study("label"), cluster=address)
    assert raised.value.diagnostic.parameters == ["cluster"]


def test_unencrypted_remote_worker_is_rejected(monkeypatch):
    mock_client = Mock(nthreads=lambda: {"tcp://127.0.0.1:1": 1, "tcp://192.0.2.1:1": 1})
    monkeypatch.setattr(client, "Client", lambda *_, **__: mock_client)
    with pytest.raises(SetupError, match=r"192\.0\.2\.1:1 is not a loopback address"):
        chartcast.train(make_simulated_study("label"), cluster="127.0.0.1:8786")


def test_missing_extra_error_names_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, client.__name__)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(SetupError, match=r"pip install .*\[cluster\]") as raised:
        chartcast.train(make_simulated_study("label"), cluster="127.0.0.1:8786")
    assert raised.value.diagnostic.code is Code.MISSING_EXTRA
