"""An interrupt, a kill, a full disk or a concurrent run never leaves mixed, partial or world-readable output."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest
from support.factories import get_simulation, get_trained_predictor

from chartcast.cli import main
from chartcast.core.errors import StorageError
from chartcast.core.reason_codes import Code
from chartcast.core.storage.atomic_write import (
    RESULT_ENTRIES,
    check_result_directory,
    write_directory_atomically,
    write_table,
)

resource = pytest.importorskip("resource")

COMMANDS = {
    "train": "train data/study.toml --model logistic --folds 0 --out out --force",
    "compare": "compare data/study.toml --models logistic --out out --force",
    "validate": "validate model.chartcast --data data --out out --force",
    "predict": "predict model.chartcast --data data --out out/scores.csv --force",
    "predict-parquet": "predict model.chartcast --data data --out out/scores.parquet --force",
    "simulate": "simulate --patients 400 --out out --force",
    "init": "init data --out out/study.toml --force",
    "meds-data": "meds-data data/study.toml --out out --force",
}


def read_files(directory, include_hidden=True):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {
        str(path): (directory / path).read_bytes() for path in paths if include_hidden or not str(path).startswith(".")
    }


def write_result(directory, text, entry_names=RESULT_ENTRIES, force=True, after_entry=lambda: None):
    with write_directory_atomically(directory, RESULT_ENTRIES, force) as staging_directory:
        for name in entry_names:
            path = staging_directory / name
            if not path.suffix:
                path.mkdir()
                path /= "file"
            path.write_text(text)
            after_entry()


def recover_directory(directory):
    check_result_directory(directory, RESULT_ENTRIES, force=True)


@contextmanager
def call_before_each_change(callback):
    """Call `callback` before each file system operation that creates, moves or removes an entry."""

    def wrap_operation(operation):
        def run_operation(*args, **kwargs):
            callback()
            return operation(*args, **kwargs)

        return run_operation

    with pytest.MonkeyPatch.context() as patch:
        for name in ("mkdir", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, wrap_operation(getattr(os, name)))
        yield


def take_kill_snapshots(action, directory):
    """Run `action`, and return a copy of `directory` from before each change: the state that a kill would leave."""
    snapshots, copy_lock = [], threading.Lock()

    def take_snapshot():
        if copy_lock.acquire(blocking=False):  # copytree itself triggers this callback
            snapshots.append(shutil.copytree(directory, directory.with_name(f"{directory.name}-{len(snapshots)}")))
            copy_lock.release()

    with call_before_each_change(take_snapshot):
        action(directory)
    return snapshots


@contextmanager
def limit_file_size(max_bytes):
    """Make writes beyond `max_bytes` fail, as on a full disk."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


@pytest.fixture
def result_directory(tmp_path):
    """A directory that holds a result without a model file, and one unrelated file."""
    write_result(tmp_path / "out", "old", [name for name in RESULT_ENTRIES if name != "model.chartcast"])
    (tmp_path / "out" / "notes.txt").write_text("unrelated")
    return tmp_path / "out"


@pytest.fixture
def output_directory(tmp_path, monkeypatch):
    """The output directory of COMMANDS, with earlier outputs, in a working directory that has their inputs."""
    monkeypatch.chdir(tmp_path)
    get_simulation("survival").save("data")
    get_trained_predictor("logistic", "survival").save("model.chartcast")
    Path("out").mkdir()
    for name in ("report.html", "metrics.json", "scores.csv", "scores.parquet", "study.toml", "truth.csv"):
        Path("out", name).write_text("earlier")
    return Path("out")


def test_kill_at_any_step_recovers_to_old_or_new_result(result_directory):
    old_files = read_files(result_directory)
    snapshots = take_kill_snapshots(lambda directory: write_result(directory, "new"), result_directory)
    valid_states, recovered_indices = [old_files, read_files(result_directory)], set()
    for snapshot in snapshots:
        is_marked_complete = (snapshot / "report.html").exists()
        assert not is_marked_complete or read_files(snapshot, include_hidden=False) in valid_states
        assert all(path.stat().st_mode & 0o077 == 0 for path in snapshot.glob(".*.partial"))
        recovery_snapshots = [] if is_marked_complete else take_kill_snapshots(recover_directory, snapshot)
        for directory in (snapshot, *recovery_snapshots[::3]):
            recover_directory(directory)
            recovered_indices.add(valid_states.index(read_files(directory, include_hidden=False)))
            assert not list(directory.glob(".*.partial"))
    assert recovered_indices == {0, 1}


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")], ids=repr)
def test_exception_at_any_step_leaves_one_complete_result(result_directory, error):
    write_result(new_directory := shutil.copytree(result_directory, result_directory.with_name("new")), "new")
    valid_states = read_files(result_directory), read_files(new_directory)
    for failing_step in count():
        step_counter = count()
        directory = shutil.copytree(result_directory, result_directory.with_name(str(failing_step)))

        def raise_at_step(step_counter=step_counter, failing_step=failing_step):
            if next(step_counter) == failing_step:
                raise error

        with call_before_each_change(raise_at_step), suppress(KeyboardInterrupt, StorageError):
            write_result(directory, "new")
        assert read_files(directory, include_hidden=False) in valid_states
        if next(step_counter) <= failing_step:
            break
    assert failing_step > 2 * len(RESULT_ENTRIES)


@pytest.mark.parametrize("force", [False, True])
def test_concurrent_writes_to_one_directory_do_not_mix(tmp_path, force):
    diagnostics, barrier = [], threading.Barrier(4)

    def write_concurrently(text):
        barrier.wait()
        try:
            write_result(tmp_path / "out", text, force=force, after_entry=os.sched_yield)
        except StorageError as error:
            diagnostics.append(error.diagnostic)

    threads = [threading.Thread(target=write_concurrently, args=[text]) for text in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    files = read_files(tmp_path / "out")
    assert len(files) == len(RESULT_ENTRIES)
    assert len(set(files.values())) == 1
    expected_errors = [] if force else [(Code.OUTPUT_EXISTS, ["force"])] * 3
    assert [(diagnostic.code, diagnostic.parameters) for diagnostic in diagnostics] == expected_errors


def test_private_table_is_never_readable_by_others_during_write(tmp_path):
    modes = []
    with call_before_each_change(lambda: modes.extend(path.stat().st_mode for path in tmp_path.iterdir())):
        write_table(get_simulation("label").truth, tmp_path / "scores.csv", private=True)
    assert len(modes) > 1
    assert not any(mode & 0o077 for mode in modes)


@pytest.mark.parametrize("command", COMMANDS)
def test_full_disk_reports_error_and_keeps_earlier_output(output_directory, capsys, monkeypatch, command):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python would leave truncated .pyc files
    expected_files = read_files(output_directory)
    with pytest.raises(SystemExit, match="2"), limit_file_size(500):
        main(COMMANDS[command].split())
    assert "Cannot write out" in capsys.readouterr().err
    assert read_files(output_directory) == expected_files


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP", "SIGKILL"])
def test_signal_during_write_keeps_earlier_output_and_does_not_block_next_run(output_directory, signal_name):
    expected_files = read_files(output_directory)
    program = (
        "import os, polars, signal, chartcast.cli; signal.signal(signal.SIGHUP, signal.SIG_DFL);"
        f"polars.DataFrame.write_csv = lambda *_, **__: os.kill(os.getpid(), signal.{signal_name});"
        f"chartcast.cli.main({COMMANDS['simulate'].split()})"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode
    assert "Traceback" not in process.stderr
    assert read_files(output_directory, include_hidden=signal_name != "SIGKILL") == expected_files
    with pytest.raises(SystemExit, match="0"):
        main(COMMANDS["simulate"].split())
    assert not list(output_directory.glob(".*"))
