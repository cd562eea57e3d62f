"""Permissions, location and lifetime of temporary directories."""

import copy
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from chartcast.core import parallel
from chartcast.core.errors import StorageError
from chartcast.core.storage.temp_directory import TempDirectory, use_temp_root


def get_temp_root(_=None):
    return TempDirectory().path.parent


def test_directory_is_private_and_removed_with_its_owner(tmp_path):
    with use_temp_root(tmp_path):
        temp_directory = TempDirectory()
    with temp_directory.create_file(".txt") as path:
        path.write_text("rows")
    assert path.parent.parent == tmp_path
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    assert get_temp_root() != tmp_path
    del temp_directory
    assert not list(tmp_path.iterdir())


def test_temp_root_applies_to_job_threads_but_not_to_other_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "count_cores", lambda: 2)
    with ThreadPoolExecutor(1) as other_thread:
        default_root = other_thread.submit(get_temp_root).result()
        with use_temp_root(tmp_path):
            assert parallel.map_jobs(get_temp_root, range(2), "", parallel=True) == [tmp_path, tmp_path]
            assert other_thread.submit(get_temp_root).result() == default_root != tmp_path


def test_deleting_copy_keeps_directory():
    temp_directory = TempDirectory()
    assert copy.deepcopy(temp_directory).path == temp_directory.path
    assert temp_directory.path.is_dir()


def test_copy_in_creating_process_owns_directory():
    copied = copy.deepcopy(TempDirectory())
    assert (path := copied.path).is_dir()
    del copied
    assert not path.exists()


def test_directory_is_removed_on_keyboard_interrupt():
    program = (
        "from chartcast.core.storage.temp_directory import TempDirectory;"
        "directory = TempDirectory(); print(directory.path); raise KeyboardInterrupt"
    )
    path = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False).stdout.strip()
    assert "chartcast-" in path
    assert not Path(path).exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_full_disk_raises_storage_error():
    temp_directory = TempDirectory()
    with pytest.raises(StorageError, match=r"No space left on device.*TMPDIR"), temp_directory.create_file():
        Path("/dev/full").write_text("rows")


def test_missing_root_raises_storage_error(tmp_path):
    with use_temp_root(tmp_path / "absent"), pytest.raises(StorageError, match="Cannot write temporary files in"):
        TempDirectory()
