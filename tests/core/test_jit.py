"""The kernel cache never serves stale code, and kernels run without it.

Each call runs in a new process, since Numba reads its settings and its cache once per process.
"""

import json
import os
import subprocess
import sys
from typing import NamedTuple

import pytest

from chartcast.core.reason_codes import Code

CALLER = """
import constants
from callee import get_base
from chartcast.core.jit import compile_inline, compile_kernel
from constants import STEP, Level, Pair

@compile_kernel
def compute_total(pair: Pair):
    return get_base() + _get_step() + Level.HIGH.value + constants.SHIFTS[0] + pair.first

@compile_inline
def _get_step():
    return STEP
"""
CALLEE = """
from chartcast.core.jit import compile_kernel

@compile_kernel
def get_base():
    return {base}
"""
CONSTANTS = """
import collections, enum

STEP = {step}
SHIFTS = ({shift}, 0)
Level = enum.IntEnum("Level", {{"HIGH": {level}}})
Pair = collections.namedtuple("Pair", "{fields}")
"""
DEFAULTS = {"base": 10_000, "step": 1000, "level": 100, "shift": 10, "fields": "first second"}
EXPECTED_TOTAL = 11_111
PROGRAM = """
import json, logging
from numba.core.event import install_recorder

codes, handler = [], logging.Handler()
handler.emit = lambda record: codes.append(record.diagnostic.code)
logging.getLogger("chartcast").addHandler(handler)
from caller import Pair, compute_total, get_base
{setup}
with install_recorder("numba:compile") as recorder:
    total = compute_total(Pair(1, 2))
    get_base()
print(json.dumps([total, bool(recorder.buffer), codes]))
"""


class KernelRun(NamedTuple):
    total: int
    has_compiled: bool
    warning_codes: list[str]


def install_modules(directory, **changes):
    for name, source in {"caller": CALLER, "callee": CALLEE, "constants": CONSTANTS}.items():
        (directory / f"{name}.py").write_text(source.format(**DEFAULTS | changes))


def run_kernels(directory, setup="", **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")} | variables
    command = [sys.executable, "-B", "-c", PROGRAM.format(setup=setup)]
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    return KernelRun(*json.loads(process.stdout))


def test_second_run_loads_kernels_from_cache(tmp_path):
    install_modules(tmp_path)
    assert run_kernels(tmp_path) == (EXPECTED_TOTAL, True, [])
    assert run_kernels(tmp_path) == (EXPECTED_TOTAL, False, [])


def test_kernel_is_recompiled_when_dependency_in_another_file_changes(tmp_path):
    install_modules(tmp_path)
    totals, changes = [run_kernels(tmp_path).total], {}
    for name, value in {"base": 20_000, "step": 2000, "level": 200, "shift": 20, "fields": "second first"}.items():
        changes[name] = value
        install_modules(tmp_path, **changes)
        totals.append(run_kernels(tmp_path).total)
    assert totals == [EXPECTED_TOTAL, 21_111, 22_111, 22_211, 22_221, 22_222]


def test_cache_is_written_to_numba_cache_dir(tmp_path):
    install_modules(tmp_path)
    assert run_kernels(tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache")) == (EXPECTED_TOTAL, True, [])
    assert list((tmp_path / "cache").rglob("*compute_total*"))
    assert not (tmp_path / "__pycache__").exists()


def test_kernels_run_with_one_warning_when_disk_is_full(tmp_path):
    pytest.importorskip("resource")
    install_modules(tmp_path)
    limit_file_size = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    assert run_kernels(tmp_path, limit_file_size) == (EXPECTED_TOTAL, True, [Code.NO_COMPILE_CACHE])
    assert run_kernels(tmp_path) == (EXPECTED_TOTAL, True, [])


@pytest.mark.skipif(sys.platform == "win32", reason="the user's cache directory is not set by the environment")
def test_kernels_run_with_one_warning_when_no_directory_is_writable(tmp_path):
    install_modules(tmp_path)
    # A regular file blocks directory creation even for root, who ignores permissions.
    (blocker := tmp_path / "__pycache__").touch()
    kernel_run = run_kernels(tmp_path, HOME=str(blocker), XDG_CACHE_HOME=str(blocker))
    assert kernel_run == (EXPECTED_TOTAL, True, [Code.NO_COMPILE_CACHE])
