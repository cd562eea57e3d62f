"""A source file that changes while the data is read is an error."""

import gzip
import json
import os
import shutil
import sqlite3
from contextlib import closing

import polars as pl
import pytest
from support.exports import DEATH, LABS, make_reader_study

from chartcast.core.diagnostics import LOG
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code
from chartcast.core.study import Study
from chartcast.readers import pipeline, read_records
from chartcast.readers.raw import raw_table

ROWS = pl.DataFrame({"id": range(600), "at": "2020-01-01", "test": "urea", "value": 1.5})


def write_labs(path):
    if path.suffix == ".db":
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute("CREATE TABLE labs (id, at, test, value)")
            connection.executemany("INSERT INTO labs VALUES (?, ?, ?, ?)", ROWS.rows())
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(ROWS.write_csv().encode()))
    else:
        getattr(ROWS, f"write_{path.suffix[1:]}")(path)
    return path


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def touch_file(path):
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))


def replace_file(path):
    shutil.copy2(path, path.with_name("copy")).replace(path)


def read_with_change(study, change, monkeypatch, module=raw_table, step="load_table"):
    """Call `change` once, just before the first call of `step`, and return the diagnostic."""
    run_step = getattr(module, step)

    def change_and_run_step(*arguments):
        monkeypatch.setattr(module, step, run_step)
        change()
        return run_step(*arguments)

    monkeypatch.setattr(module, step, change_and_run_step)
    with pytest.raises(DataError) as error:
        read_records(study)
    assert error.value.diagnostic.code is Code.FILE_CHANGED
    return error.value.diagnostic


@pytest.mark.parametrize("name", ["labs.csv", "labs.csv.gz", "labs.parquet", "labs.db"])
@pytest.mark.parametrize("change", [truncate_file, touch_file, replace_file, os.remove])
def test_change_after_opening_is_rejected(name, change, tmp_path, monkeypatch):
    path = write_labs(tmp_path / name)
    study = make_reader_study({"labs": LABS | {"path": path}})
    assert len(read_records(study).patients) == len(ROWS)
    assert read_with_change(study, lambda: change(path), monkeypatch).location.source == name


def test_change_after_loading_is_rejected_without_logging_the_file_name(tmp_path, monkeypatch):
    paths = [write_labs(tmp_path / f"{name}.csv") for name in ("P0041", "P0042")]
    study = make_reader_study({"labs": LABS | {"path": tmp_path / "*.csv"}})
    diagnostic = read_with_change(study, lambda: touch_file(paths[1]), monkeypatch, pipeline, "index_patients")
    assert "P0042" in diagnostic.render() and "P0042" not in diagnostic.render(LOG)


def test_change_of_a_fhir_file_is_rejected(tmp_path, monkeypatch):
    (path := tmp_path / "patients.ndjson").write_text(json.dumps({"resourceType": "Patient", "id": "p1"}))
    study = Study.from_dict({"data": {"layout": "fhir", "path": tmp_path}, "task": DEATH})
    read_with_change(study, lambda: truncate_file(path), monkeypatch)
