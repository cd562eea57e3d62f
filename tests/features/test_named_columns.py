"""A column that the study names is an input, or a diagnostic says that it is not."""

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score
from support.factories import make_study

import chartcast
from chartcast.core.features import FeatureSet
from chartcast.features import Featurizer
from chartcast.features.vocabulary import MIN_KEPT_LEVELS
from chartcast.workflow import audit
from chartcast.workflow.dataset import Dataset

PATIENT_COUNT = 600
INDEX = np.arange(PATIENT_COUNT)


def make_wide_study(label=INDEX % 2, **columns):
    patients = pl.DataFrame({"id": INDEX, "y": label} | columns, nan_to_null=True)
    task = {"predict_at": "0d", "outcomes": {"y": {"table": "patients", "event": "y"}}}
    return make_study(task, patients=(patients, {"columns": list(columns)}))


def test_least_frequent_column_beyond_max_numbers_is_used():
    rng = np.random.default_rng(0)
    troponin = rng.normal(size=PATIENT_COUNT)
    noise = {f"c{index}": rng.normal(size=PATIENT_COUNT) for index in range(200)}
    study = make_wide_study(troponin > 0, **noise, troponin=np.where(INDEX < 10, np.nan, troponin))
    predictions = chartcast.train(study, "trees", folds=2).predictions
    assert roc_auc_score(predictions["observed"], predictions["risk"]) > 0.95


def test_each_categorical_column_keeps_its_most_frequent_levels_beyond_max_codes():
    ward = [f"ward {index % 30 if index < 450 else index % MIN_KEPT_LEVELS}" for index in INDEX]
    cohort = Dataset.load(make_wide_study(ward=ward, arm=["left", "right", "right"] * 200)).cohort
    vocabulary = Featurizer.fit(cohort, FeatureSet(table="summaries", max_codes=1)).vocabulary
    expected = {"left", "right", *(f"ward {index}" for index in range(MIN_KEPT_LEVELS))}
    assert {variable.text for variable in vocabulary.codes} == expected


def test_columns_that_too_few_patients_have_are_reported(monkeypatch):
    monkeypatch.setattr(audit, "_MAX_SAMPLE_ROWS", 100)
    rare, too_rare = (np.where(count > INDEX, INDEX / 7, np.nan) for count in (11, 10))
    study = make_wide_study(rare=rare, too_rare=too_rare, name=[f"name {index}" for index in INDEX], age=INDEX % 50)
    result = chartcast.check(study)
    assert result.unused_columns == {"patients": ["too_rare", "name"]}
    assert result.diagnostics.filter(code="unused-input")["key"].to_list() == ["tables.patients.columns"]
