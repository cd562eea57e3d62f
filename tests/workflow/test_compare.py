"""Model comparison, the papers' suites, and external validation."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.metrics import roc_auc_score
from support.factories import (
    compute_risk_error,
    get_simulation,
    get_trained_predictor,
    make_simulated_study,
    replace_study_keys,
)

import chartcast
from chartcast.core import parallel, versions
from chartcast.core.cohort import Cohort
from chartcast.core.reason_codes import Code
from chartcast.features import Featurizer
from chartcast.models.networks.base import NetworkSettings
from chartcast.workflow import checkpoints, cross_validation


def record_calls(monkeypatch, target, name, interrupt_after=None):
    calls, original = [], getattr(target, name)

    def record_call(*arguments):
        if len(calls) == interrupt_after:
            raise KeyboardInterrupt
        calls.append(arguments)
        return original(*arguments)

    monkeypatch.setattr(target, name, record_call)
    return calls


def test_compare_shares_folds_and_features_and_pairs_differences(monkeypatch, tmp_path):
    featurizer_fits = record_calls(monkeypatch, Featurizer, "fit")
    result = chartcast.compare(make_simulated_study("label"), ["logistic", "trees", "forest"])
    assert len(featurizer_fits) == 2
    model_predictions = result.predictions.partition_by("model")
    assert all(predictions["fold"].equals(model_predictions[0]["fold"]) for predictions in model_predictions)

    result.save(tmp_path)
    table = pl.read_csv(tmp_path / "comparison.csv")
    expected_aurocs = np.array([roc_auc_score(rows["observed"], rows["risk"]) for rows in model_predictions])
    assert table["model"].to_list() == ["logistic", "trees", "forest"]
    np.testing.assert_allclose(result.table["auroc"], expected_aurocs)
    np.testing.assert_allclose(table["auroc"], np.round(expected_aurocs, 3))
    np.testing.assert_allclose(result.table["auroc_difference"], expected_aurocs - expected_aurocs[0], atol=1e-12)
    assert ((table["auroc_p"] < 0.05) == (table["auroc_difference_low"] * table["auroc_difference_high"] > 0)).all()
    assert (table["seconds"] > 0).all()


def test_parallel_folds_and_trials_match_single_core_predictions(monkeypatch):
    def predict_with_cores(core_count):
        monkeypatch.setattr(parallel, "count_cores", lambda: core_count)
        study = make_simulated_study("label", "gru-concat", tune=4)
        return chartcast.compare(study, ["gru-concat", "logistic"], folds=3).predictions

    assert_frame_equal(predict_with_cores(4), predict_with_cores(1), rel_tol=0, abs_tol=1e-12)


def test_benchmark_is_compared_on_rows_that_have_its_score():
    simulation = get_simulation("label")
    ward_score = pl.when(pl.int_range(400) % 2 == 0).then(100 * pl.col("true_risk"))
    scores = simulation.truth.filter(horizon="10y").select(id="patient", ward_score=ward_score)
    tables = simulation.tables | {"patients": simulation.tables["patients"].join(scores, on="id")}
    benchmarks = {"ward": {"table": "patients", "column": "ward_score"}}
    result = chartcast.train(replace_study_keys(make_simulated_study("label"), benchmarks=benchmarks), data=tables)

    scored_rows = result.predictions.join(scores.drop_nulls(), left_on="patient", right_on="id")
    (row,) = result.benchmarks.to_dicts()
    assert row["rows"] == scored_rows.height < 201
    assert row["benchmark_auroc"] == pytest.approx(roc_auc_score(scored_rows["observed"], scored_rows["ward_score"]))
    assert row["auroc"] == pytest.approx(roc_auc_score(scored_rows["observed"], scored_rows["risk"]))
    assert row["auroc_difference_high"] < 0


def test_interrupted_comparison_resumes_only_from_matching_checkpoints(monkeypatch, tmp_path):
    default_study, models = make_simulated_study("survival"), ["logistic", "trees"]
    checkpoint_directory = tmp_path / "checkpoints"

    def run_comparison(interrupt_after=None, study=default_study, **options):
        with monkeypatch.context() as patch:
            fits = record_calls(patch, cross_validation, "fit_predictor", interrupt_after)
            if interrupt_after:  # sequential folds, so that each fit that started before the interruption has ended
                patch.setattr(Cohort, "is_small", False)
            result = chartcast.compare(study, models, checkpoint_directory=checkpoint_directory, **options)
        return SimpleNamespace(fit_count=len(fits), result=result)

    with pytest.raises(KeyboardInterrupt):
        run_comparison(interrupt_after=3)
    assert all(path.stat().st_mode & 0o077 == 0 for path in checkpoint_directory.iterdir())
    resumed = run_comparison()
    assert resumed.fit_count == 1
    assert_frame_equal(resumed.result.predictions, chartcast.compare(default_study, models).predictions)

    tables = get_simulation("survival").tables
    changed_labs = tables["labs"].with_columns(pl.col("value") + (pl.int_range(pl.len()) == 0))
    assert run_comparison(data=tables | {"labs": changed_labs}).fit_count == 4
    assert run_comparison(seed=1).fit_count == 4
    assert run_comparison(study=make_simulated_study("survival", bin="1y")).fit_count == 4
    with monkeypatch.context() as patch:
        patch.setattr(versions, "__file__", str(tmp_path / "other" / "code" / "versions.py"))
        patch.setattr(checkpoints, "get_build_info", versions.get_build_info.__wrapped__)
        assert run_comparison().fit_count == 4
    resumed.result.save(tmp_path / "result")
    assert not checkpoint_directory.exists()


@pytest.mark.parametrize(
    ("options", "parameters"),
    [
        ({}, ["models", "suite"]),
        ({"models": ["logistic"], "suite": "hybrid"}, ["models", "suite"]),
        ({"suite": "unknown"}, ["suite"]),
        ({"models": ["logistic"], "folds": 0}, ["folds"]),
        ({"models": ["logistic"], "folds": 1}, ["folds"]),
        ({"models": ["logistic"], "seed": -1}, ["seed"]),
    ],
)
def test_compare_error_names_invalid_parameters(options, parameters):
    with pytest.raises(chartcast.ChartcastError) as raised:
        chartcast.compare(make_simulated_study("label"), **options)
    assert (raised.value.diagnostic.code, raised.value.diagnostic.parameters) == (Code.INVALID_PARAMETER, parameters)


@pytest.mark.parametrize(
    ("suite", "task", "model_count", "figure"),
    [
        ("hybrid", "survival", 15, "alignment"),
        ("hybrid", "diagnoses", 17, "visits"),
        ("time-lstm", "diagnoses", 9, "roc-the-paper-s-models"),
        ("time-lstm", "label", 7, "roc-isolating-the-gate"),
    ],
)
def test_each_suite_runs_on_each_task(suite, task, model_count, figure, monkeypatch, tmp_path):
    get_schedule = NetworkSettings.make_early_stopping_schedule
    monkeypatch.setattr(NetworkSettings, get_schedule.__name__, lambda self: replace(get_schedule(self), epochs=1))
    chartcast.compare(make_simulated_study(task, patients=200, members=1), suite=suite, folds=2).save(tmp_path)
    table = pl.read_csv(tmp_path / "comparison.csv")
    assert table["auroc"].count() == table["model"].n_unique() == model_count
    assert set(pl.read_csv(tmp_path / "tables" / "claims.csv")["Verdict"]) <= {"held", "not shown", "reversed"}
    assert (tmp_path / "figures" / f"{figure}.svg").exists()


def simulate_shifted_site():
    """Simulate a site whose creatinine reads three times too high, so that the model overestimates every risk."""
    site = get_simulation("survival", 3000, seed=2)
    shifted_value = pl.when(test="creatinine").then(pl.col("value") * 3).otherwise("value")
    labs = site.tables["labs"].with_columns(value=shifted_value)
    return SimpleNamespace(tables=site.tables | {"labs": labs}, truth=site.truth)


def test_validate_reports_drift_and_recalibration_corrects_mean_risk(tmp_path):
    predictor = chartcast.train(make_simulated_study("survival", patients=1500), folds=0).predictor
    site = simulate_shifted_site()
    result = chartcast.validate(predictor, site.tables, recalibrate=True)
    assert result.shift["variable"][0] == "labs/creatinine"
    original_ratio, recalibrated_ratio = result.metrics.filter(horizon="5y")["observed_to_expected"]
    assert original_ratio < 0.85 and 0.93 < recalibrated_ratio < 1.07

    result.save(tmp_path)
    assert '<section id="data-drift">' in (tmp_path / "report.html").read_text()
    assert compute_risk_error(chartcast.load(tmp_path / "model.chartcast"), site) < compute_risk_error(predictor, site)


def test_site_study_may_change_columns_but_not_task_signature():
    tables, study = get_simulation("survival", 40, seed=1).tables, make_simulated_study("survival").to_sanitized_dict()
    study["tables"]["labs"]["value"] = "result"
    renamed_tables = tables | {"labs": tables["labs"].rename({"value": "result"})}
    predictor = get_trained_predictor("logistic", "survival")
    actual = predictor.predict(renamed_tables, study=chartcast.Study.from_dict(study))
    assert_frame_equal(actual, predictor.predict(tables))

    study["task"]["horizons"] = ["1y", "2y"]
    with pytest.raises(chartcast.ChartcastError, match="horizons") as raised:
        predictor.predict(renamed_tables, study=chartcast.Study.from_dict(study))
    assert raised.value.diagnostic.code is Code.STUDY_MISMATCH
