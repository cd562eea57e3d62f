"""Model files and studies from released versions open and give the same results.

tests/saved/format-N holds models trained on simulated patients, a few such patients, and their predictions.
tests/saved/studies holds released study files with their parsed values. Never regenerate these: a new format adds a
directory.
"""

import json
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import safetensors.numpy
from polars.testing import assert_frame_equal

import chartcast
from chartcast.models import MODELS
from chartcast.predictor.serialization import FORMAT_VERSION

SAVED = Path(__file__).parent / "saved"


def parametrize_paths(pattern):
    return pytest.mark.parametrize("path", sorted(SAVED.glob(pattern)), ids=lambda path: str(path.relative_to(SAVED)))


@parametrize_paths("*/*/*.chartcast")
def test_saved_model_reproduces_predictions(path):
    actual = chartcast.load(path).predict(path.parent / "patients")
    assert actual["risk"].count() > 0
    expected = pl.read_csv(path.with_suffix(".csv"), schema=actual.schema)
    assert_frame_equal(actual.drop("note"), expected.drop("note"), abs_tol=1e-6, rel_tol=0)


@parametrize_paths("format-2/*/*.chartcast")
def test_saved_model_reproduces_explanations(path):
    expected = pl.read_csv(path.with_suffix(".explained.csv"), infer_schema=False).cast(pl.Float64)
    explained = chartcast.load(path).predict(path.parent / "patients", explain=True, reasons=2).drop_nulls("risk")
    largest = pl.col("reasons").list.get(0, null_on_oob=True).struct.field("contribution")
    actual = explained.select("baseline", "others", contribution_1=largest).head(expected.height)
    assert_frame_equal(actual, expected, abs_tol=1e-6, rel_tol=0)


def read_entries(path):
    with zipfile.ZipFile(path) as archive:
        study, values = json.loads(archive.read("manifest.json"))["study"], json.loads(archive.read("values.json"))
        return study, set(archive.namelist()), values, safetensors.numpy.load(archive.read("arrays.safetensors"))


@parametrize_paths(f"format-{FORMAT_VERSION}/*/*.chartcast")
def test_save_writes_the_keys_and_values_of_the_current_format(path, tmp_path):
    """Fails when a renamed identifier or a reordered tuple changes the file without a new format number."""
    chartcast.load(path).save(tmp_path / "copy.chartcast")
    expected_study, *expected, expected_arrays = read_entries(path)
    actual_study, *actual, actual_arrays = read_entries(tmp_path / "copy.chartcast")
    assert select_keys(actual_study, expected_study) == expected_study
    assert actual == expected
    np.testing.assert_equal(actual_arrays, expected_arrays)


def test_fixtures_cover_every_format_model_and_task():
    assert {path.name for path in SAVED.glob("format-*")} == {
        f"format-{version + 1}" for version in range(FORMAT_VERSION)
    }
    for task in ("survival", "diagnoses"):
        assert {path.stem for path in SAVED.glob(f"format-{FORMAT_VERSION}/{task}/*.chartcast")} == {"auto", *MODELS}


def select_keys(actual, expected):
    """Drop the keys that were added to the study schema after `expected` was saved."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: select_keys(actual[key], expected[key]) for key in expected}
    if isinstance(actual, list) and isinstance(expected, list):
        return [select_keys(*pair) for pair in zip(actual, expected, strict=True)]
    return actual


@parametrize_paths("studies/*.toml")
def test_saved_study_parses_to_the_same_values(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    assert select_keys(chartcast.Study.load(path).model_dump(mode="json", exclude_none=True), expected) == expected
