"""Fitted models do not depend on sharding, or on whether shards are in memory or on disk."""

import gc

import lightgbm
import numpy as np
import pytest
from polars.testing import assert_frame_equal
from scipy import sparse
from support.factories import FAST_SETTINGS, compute_risk_error, get_simulation, make_simulated_study

import chartcast
from chartcast.core import cohort
from chartcast.core.features import Examples, Features, Matrix
from chartcast.core.sharded_dataset import FeatureShard, ShardedDataset, SpilledFeatures
from chartcast.core.storage.temp_directory import use_temp_root
from chartcast.core.targets import Targets
from chartcast.models import lightgbm_dataset
from chartcast.models.lightgbm_dataset import (
    build_dataset,
    collect_rare_values,
    fit_bin_edges,
    select_observed_cells,
    winsorize_features,
)
from chartcast.models.logistic import Logistic, LogisticSettings


def make_random_examples(row_count=600):
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(row_count, 4)).astype(np.float32)
    values = rng.normal(size=(row_count, 3)) + numbers[:, :1] > 1
    numbers[rng.random(numbers.shape) < 0.2] = np.nan
    codes = sparse.random_array((row_count, 5), density=0.3, format="csr", dtype=np.float32, rng=rng)
    targets = Targets(values, rng.random((row_count, 3)) < 0.8, np.zeros(3, np.int64))
    return Examples(Features.from_table(Matrix(numbers, codes)), targets, np.arange(row_count) // 2)


def split_into_three_shards(examples):
    shard_rows = (np.flatnonzero(examples.person % 3 == index) for index in range(3))
    shards = [FeatureShard(rows, examples.features[rows]) for rows in shard_rows]
    return ShardedDataset(shards, examples.targets, examples.person)


def train_predictor(study):
    return chartcast.train(study, folds=0).predictor


@pytest.mark.parametrize(
    ("model", "task"), [("trees", "survival"), ("auto", "diagnoses"), ("hybrid", "label"), ("time-lstm", "diagnoses")]
)
def test_spilled_features_give_same_predictions_as_in_memory(model, task, tmp_path, monkeypatch):
    spilled, write = [], SpilledFeatures.write

    def record_write(*args):
        spilled.append(features := write(*args))
        return features

    monkeypatch.setattr(cohort, "MAX_SHARD_ROWS", 150 if task != "diagnoses" else 500)
    monkeypatch.setattr(SpilledFeatures, "write", record_write)
    study = make_simulated_study(task, model, **FAST_SETTINGS[model])
    new_tables = get_simulation(task, 30, seed=1).tables
    with use_temp_root(tmp_path):
        disk_scores = train_predictor(study).predict(new_tables)
    assert len(spilled) > 2
    assert all(features.path.parent.stat().st_mode & 0o077 == 0 for features in spilled)
    spilled.clear()
    gc.collect()
    assert not list(tmp_path.iterdir())

    monkeypatch.setattr(cohort.Cohort, "is_small", True)
    assert_frame_equal(train_predictor(study).predict(new_tables), disk_scores, check_exact=True)
    assert not spilled


@pytest.mark.parametrize("model", ["trees", "lstm-concat"])
def test_sharding_does_not_increase_risk_error(model, monkeypatch):
    settings = {"trees": {"rounds": 200}, "lstm-concat": {"epochs": 6}}[model]
    study = make_simulated_study("survival", model, 1500, **settings)
    simulation = get_simulation("survival", 500, seed=1)
    unsharded_error = compute_risk_error(train_predictor(study), simulation)
    monkeypatch.setattr(cohort, "MAX_SHARD_ROWS", 500)
    monkeypatch.setattr(lightgbm_dataset, "_VALUE_BATCH_SIZE", 50_000)
    assert compute_risk_error(train_predictor(study), simulation) < 1.1 * unsharded_error


def test_negative_downsampling_preserves_mean_risk(monkeypatch):
    study = make_simulated_study("survival", "trees", 1500, rounds=200)
    new_tables = get_simulation("survival", 500, seed=1).tables
    monkeypatch.setattr("chartcast.predictor.calibration.MIN_EVENTS", 10**6)  # calibration would hide a bias
    full_risk = train_predictor(study).predict(new_tables)["risk"]
    monkeypatch.setattr(lightgbm_dataset, "MAX_NEGATIVES", 0)
    downsampled_risk = train_predictor(study).predict(new_tables)["risk"]
    assert not downsampled_risk.equals(full_risk)
    assert downsampled_risk.mean() == pytest.approx(full_risk.mean(), rel=0.05)


def test_sample_of_subset_holds_selected_rows():
    examples, subset_rows = make_random_examples(), np.arange(5, 600, 7)
    sample_rows, sample = split_into_three_shards(examples)[subset_rows].load_sample(40)
    assert 40 <= len(sample_rows) < len(subset_rows)
    expected_rows = subset_rows[sample_rows]
    np.testing.assert_array_equal(sample.features.table.to_dense(), examples.features.table.to_dense()[expected_rows])
    np.testing.assert_array_equal(sample.targets.values, examples.targets.values[expected_rows])


def test_logistic_weights_do_not_depend_on_sharding():
    examples, settings = make_random_examples(), LogisticSettings(penalty=3)
    unsharded = Logistic.fit(settings, ShardedDataset.from_examples(examples), examples, 0)
    sharded = Logistic.fit(settings, split_into_three_shards(examples), examples, 0)
    np.testing.assert_allclose(sharded.weights, unsharded.weights, atol=1e-4)


def test_lightgbm_dataset_holds_each_observed_cell_with_its_label():
    examples, group_index, parameters = make_random_examples(), np.arange(3), {"verbosity": -1}
    dataset = split_into_three_shards(examples)
    bins = fit_bin_edges(dataset, collect_rare_values(dataset), group_index, parameters)
    labels = select_observed_cells(dataset, dataset.targets.values, group_index)
    actual = build_dataset(dataset, group_index, bins).set_label(labels)

    rows, intervals = np.nonzero(examples.targets.is_observed)
    expanded = np.column_stack([examples.features.table.to_dense()[rows], intervals])
    expected = lightgbm.Dataset(expanded, examples.targets.values[rows, intervals], bins, params=bins.get_params())

    scores = [lightgbm.train(parameters, train_set, 3).predict(expanded) for train_set in (actual, expected)]
    assert scores[0].std() > 0
    np.testing.assert_allclose(*scores, rtol=1e-6)


def test_winsorization_bounds_are_reached_by_eleven_persons():
    examples = make_random_examples()
    _, winsorized = winsorize_features(ShardedDataset.from_examples(examples)).load_sample(600)
    original, clipped = examples.features.table.to_dense(), winsorized.features.table.to_dense()
    for sign in (1, -1):
        person_maxima = np.nan_to_num(sign * original, nan=-np.inf).reshape(300, 2, -1).max(axis=1)
        np.testing.assert_array_equal(np.nanmax(sign * clipped, axis=0), np.sort(person_maxima, axis=0)[-11])
