"""Delayed entry and sampling weights in splits, sample size checks, baselines and permutation importance."""

from dataclasses import replace
from datetime import date, timedelta
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from support.factories import get_trained_predictor, make_simulated_study, make_study, make_table, replace_study_keys

from chartcast.core.cohort import Status
from chartcast.core.errors import CohortError
from chartcast.workflow.baselines import build_naive_baselines
from chartcast.workflow.dataset import Dataset
from chartcast.workflow.permutation_importance import compute_permutation_importance
from chartcast.workflow.validation_splits import Fold, make_validation_scheme

START = date(2010, 1, 1)


def make_entry_study(entry_days):
    """Return a study with an index date every 10 days. Every third patient dies 100 days after entry."""
    rows = []
    for index, entry_day in enumerate(entry_days):
        has_died = index % 3 == 0
        days = 0, entry_day, entry_day + (100 if has_died else 900)
        rows.append((index, index % 7, int(has_died), *(START + timedelta(10 * index + day) for day in days)))
    task = {
        "predict_at": {"table": "patients", "column": "index"},
        "observed_from": {"table": "patients", "column": "entry"},
        "horizons": ["1y"],
        "outcomes": {"death": {"table": "patients", "event": "died", "time": "last_seen"}},
    }
    return make_study(
        task, patients=(make_table("id marker died index entry last_seen", *rows), {"columns": ["marker"]})
    )


def test_temporal_split_drops_rows_that_enter_after_cut():
    entry_days, cut_day = [0, 200] * 200, 2005
    study = replace_study_keys(make_entry_study(entry_days), validation={"cut": str(START + timedelta(cut_day))})
    training = make_validation_scheme(Dataset.load(study), None, seed=0).training
    expected = {str(index) for index, entry_day in enumerate(entry_days) if 10 * index + entry_day < cut_day}
    assert set(training.rows["id"]) == expected
    assert (training.entry < training.outcomes.time[:, 0]).all()


def test_horizon_that_starts_before_nearly_every_entry_is_error():
    with pytest.raises(CohortError, match="Only 3 patients were under observation") as error:
        Dataset.load(make_entry_study([0] * 3 + [90] * 100)).check_sample_size(2)
    assert error.value.diagnostic.key == "task.predict_at"


def test_prevalence_baseline_uses_sampling_weights():
    cohort = Dataset.load(make_simulated_study("diagnoses")).cohort
    labels = cohort.outcomes.status == Status.EVENT
    weight = np.where(labels[:, 0], 3, 1)
    cohort = replace(cohort, rows=cohort.rows.with_columns(weight=pl.Series(weight / weight.mean())))
    scheme = SimpleNamespace(folds=[Fold(cohort, np.arange(len(cohort)))])
    prevalence, _ = build_naive_baselines(SimpleNamespace(dataset=SimpleNamespace(cohort=cohort), scheme=scheme))
    np.testing.assert_allclose(prevalence.risks[0], np.repeat(labels, weight, axis=0).mean(axis=0))


def test_permutation_importance_is_zero_if_one_row_has_all_weight():
    predictor = get_trained_predictor("logistic", "label")
    cohort = Dataset.load(make_simulated_study("label")).cohort.take(np.arange(50))
    features, weight = predictor.ensemble.build_features(cohort), np.append(1, np.full(49, 1e-12))
    assert max(compute_permutation_importance(predictor, features, 0).values()) > 1e-3
    assert max(compute_permutation_importance(predictor, features, 0, weight).values()) < 1e-6
