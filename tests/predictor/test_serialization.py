"""Saving and loading model files, and rejecting damaged, edited, oversized and newer ones."""

import json
import re
import subprocess
import sys
import zipfile
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
from support.factories import get_simulation, get_trained_predictor

import chartcast
from chartcast.core.errors import ModelError
from chartcast.core.reason_codes import Code
from chartcast.predictor import serialization

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "saved" / "format-1"


@pytest.fixture
def model_path(tmp_path):
    get_trained_predictor("trees", "label").save(tmp_path / "model.chartcast")
    return tmp_path / "model.chartcast"


def rewrite_entry(path, name, edit):
    with zipfile.ZipFile(path) as archive:
        entries = {entry: archive.read(entry) for entry in archive.namelist()}
    entries[name] = edit(entries.get(name))
    with zipfile.ZipFile(path, "w") as archive:
        for entry, content in entries.items():
            if content is not None:
                archive.writestr(entry, content)


def assert_load_fails(path, code, pattern):
    with pytest.raises(ModelError, match=pattern) as raised:
        chartcast.load(path)
    assert raised.value.diagnostic.code is code


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.999])
def test_load_rejects_truncated_file(model_path, fraction):
    model_path.write_bytes(model_path.read_bytes()[: int(fraction * model_path.stat().st_size)])
    assert_load_fails(model_path, Code.INVALID_MODEL_FILE, "damaged")


def test_corrupted_byte_is_rejected_or_changes_no_score(model_path):
    content, tables = model_path.read_bytes(), get_simulation("label", 5, seed=1).tables
    rejected_count = 0
    expected = chartcast.load(model_path).predict(tables)
    for offset in range(0, len(content), len(content) // 150):
        model_path.write_bytes(content[:offset] + bytes([content[offset] ^ 0x55]) + content[offset + 1 :])
        try:
            assert chartcast.load(model_path).predict(tables).equals(expected)
        except chartcast.ChartcastError:
            rejected_count += 1
    assert rejected_count > 100


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("manifest.json", lambda text: text.replace(b'"3y"', b'"1y"')),
        ("manifest.json", lambda _: b"[]"),
        ("manifest.json", lambda _: b"[" * 100_000),
        ("values.json", lambda text: text.replace(b"creatinine", b"creatinin")),
        ("arrays.safetensors", lambda _: None),
        ("extra.txt", lambda _: b"x"),
    ],
)
def test_load_rejects_edited_entry(model_path, name, edit):
    rewrite_entry(model_path, name, edit)
    assert_load_fails(model_path, Code.INVALID_MODEL_FILE, "damaged")


def test_load_rejects_newer_format(model_path):
    rewrite_entry(model_path, "manifest.json", lambda text: json.dumps({"format": serialization.FORMAT_VERSION + 1}))
    assert_load_fails(model_path, Code.UNSUPPORTED_FORMAT, "newer chartcast")


def test_load_rejects_oversized_file_before_unpacking(model_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_UNPACKED_BYTES", 1000)
    assert_load_fails(model_path, Code.LIMIT_EXCEEDED, "unpacks to over")


@pytest.mark.parametrize(
    ("stored_name", "array_name"),
    [
        ("ensemble/calibration/shift", "calibration.intercept"),
        ("profile/coverage", "statistics.coverage"),
        ("reference-0/table", "backgrounds[0].table"),
    ],
)
def test_load_error_names_array_and_both_shapes(model_path, stored_name, array_name):
    study, state = serialization.read_archive(model_path)
    (length,) = state.arrays[stored_name].shape
    state.arrays[stored_name] = np.zeros(length + 1)
    serialization.write_archive(model_path, study, state)
    expected = f"array '{array_name}' has shape ({length + 1},), expected ({length},)"
    assert_load_fails(model_path, Code.INVALID_MODEL_FILE, re.escape(expected))


def write_edited_model(source, target, key_path, value):
    """Copy a saved model with one of the ensemble's values replaced, and with valid checksums."""
    study, state = serialization.read_archive(FORMAT_1_DIRECTORY / f"{source}.chartcast")
    *parent_keys, last_key = (int(key) if key.isdigit() else key for key in key_path.split("/"))
    reduce(getitem, parent_keys, state.values["ensemble"])[last_key] = value
    serialization.write_archive(target, study, state)


def write_zip_bomb(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bomb:
        bomb.writestr("manifest.json", bytes(BOMB_BYTES))


BOMB_BYTES = 150_000_000
LOAD_SCRIPT = """
import resource, sys, chartcast
resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30,) * 2)
chartcast.load(sys.argv[1])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for path in sys.argv[2:]:
    try:
        chartcast.load(path)
    except chartcast.ChartcastError as error:
        print(error)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in kilobytes only on Linux")
def test_load_rejects_huge_declared_sizes_without_allocating(tmp_path):
    edits = {
        "member-0/shape/2": ("diagnoses/time-lstm", 10**7, "weight 'cell.weight_ih_l0' has shape"),
        "members/0/settings/hidden": ("diagnoses/time-lstm", 2048, "weight 'cell.weight_ih_l0' has shape"),
        "view-0/timescale/1": ("diagnoses/time-lstm", 10**8, "bin count is 100000000"),
        "view-0/view/max_steps": ("diagnoses/time-lstm", 10**8, "damaged"),
        "views": ("survival/trees", 10**12, "damaged"),
    }
    expected = {}
    for index, (key_path, (source, value, expected_text)) in enumerate(edits.items()):
        write_edited_model(source, tmp_path / str(index), key_path, value)
        expected[tmp_path / str(index)] = expected_text
    write_zip_bomb(tmp_path / "bomb")
    # The last occurrence is the size that the zip's central directory declares.
    before, _, after = (tmp_path / "bomb").read_bytes().rpartition(BOMB_BYTES.to_bytes(4, "little"))
    (tmp_path / "understated-size").write_bytes(before + (1000).to_bytes(4, "little") + after)
    expected |= {tmp_path / "bomb": "unpacks to over", tmp_path / "understated-size": "damaged"}

    command = [sys.executable, "-c", LOAD_SCRIPT, FORMAT_1_DIRECTORY / "diagnoses/time-lstm.chartcast", *expected]
    *messages, kilobytes = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    for message, expected_text in zip(messages, expected.values(), strict=True):
        assert expected_text in message
    assert int(kilobytes) < 60_000


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("left_child=2 10", "left_child=0 10"),  # a cycle
        ("left_child=2 10", "left_child=2 4"),  # a split with two parents
        ("left_child=2 10 -1", "left_child=2 10 -99"),
        ("split_feature=68", "split_feature=108"),
        ("decision_type=2", "decision_type=1"),
        ("num_leaves=12", "num_leaves=13"),
        ("num_cat=0", "num_cat=1"),
        ("end of trees", ""),
    ],
)
def test_load_rejects_trees_that_would_crash_lightgbm(tmp_path, old, new):
    study, state = serialization.read_archive(FORMAT_1_DIRECTORY / "survival/trees.chartcast")
    state.texts["ensemble/member-0/0.txt"] = state.texts["ensemble/member-0/0.txt"].replace(old, new, 1)
    serialization.write_archive(tmp_path / "model", study, state)
    assert_load_fails(tmp_path / "model", Code.INVALID_MODEL_FILE, "invalid .* in the LightGBM model text")


def test_load_and_save_round_trip_keeps_predictions(model_path):
    tables = get_simulation("label", 5, seed=1).tables
    chartcast.load(model_path).save(model_path)
    assert chartcast.load(model_path).predict(tables).equals(get_trained_predictor("trees", "label").predict(tables))


def test_failed_save_keeps_existing_file(model_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    before = model_path.read_bytes()
    monkeypatch.setattr(zipfile.ZipFile, "writestr", raise_disk_full)
    with pytest.raises(chartcast.ChartcastError, match="No space left"):
        get_trained_predictor("logistic", "label").save(model_path)
    assert model_path.read_bytes() == before
    assert list(model_path.parent.iterdir()) == [model_path]
