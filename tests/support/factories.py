"""Small cohorts and fast models that many tests share."""

import os
from functools import cache
from pathlib import Path

import polars as pl
import pytest

import chartcast
from chartcast.core.cohort import Status
from chartcast.core.study import Study
from chartcast.core.time import DAY
from chartcast.workflow.dataset import Dataset

EXAMPLES = Path(__file__).parents[2] / "examples"
KEYS = ["patient", "predict_at", "outcome", "horizon"]
TASKS = ["survival", "label", "diagnoses"]

_NETWORK = {"epochs": 2, "members": 1}
FAST_SETTINGS = {
    "auto": {"members": 2},
    "hybrid": _NETWORK,
    "resnet": _NETWORK,
    "lstm": _NETWORK,
    "time-lstm": _NETWORK | {"hidden": 16},
    "lstm-concat": _NETWORK,
    "gru-concat": _NETWORK,
    "trees": {"rounds": 20, "members": 2},
    "forest": {"rounds": 10, "members": 1},
    "logistic": {"members": 2},
}


def get_real_data(name):
    if not os.environ.get("CHARTCAST_DATA"):
        pytest.skip("CHARTCAST_DATA is not set")
    return Path(os.environ["CHARTCAST_DATA"]) / name


def replace_study_keys(study, **changes):
    """Return `study` with the top-level keys in `changes` replaced. The keys of `task` are merged."""
    keys = study.model_dump(exclude_none=True) | {"directory": study.directory}
    keys["tables"] = {name: keys["tables"][name] | {"path": table.path} for name, table in study.tables.items()}
    return Study.from_dict(keys | changes | {"task": keys["task"] | changes.get("task", {})})


@cache
def get_simulation(task, patients=400, seed=0):
    return chartcast.simulate(patients, "diagnoses" if task == "diagnoses" else "risk", seed=seed)


def make_simulated_study(task, model="logistic", patients=400, **settings):
    study = replace_study_keys(
        get_simulation(task, patients).study, model={"name": model} | FAST_SETTINGS[model] | settings
    )
    if task == "label":
        return replace_study_keys(
            study, task={"horizons": [], "outcomes": {"death": {"table": "patients", "event": "died"}}}
        )
    return study


@cache
def get_trained_predictor(model, task):
    return chartcast.train(make_simulated_study(task, model), folds=0).predictor


def compute_risk_error(predictor, cohort):
    scores = predictor.predict(cohort.tables).join(cohort.truth, on=KEYS, nulls_equal=True).drop_nulls("risk")
    assert scores.height > 0.9 * cohort.truth.height
    return (scores["risk"] - scores["true_risk"]).abs().mean()


def make_table(columns, *rows):
    return pl.DataFrame(list(rows), columns.split(), orient="row", infer_schema_length=None, strict=False)


def make_study(task, **tables):
    """A study of small tables. Each is (frame, keys); the patient column is `id`, and offsets are in days."""
    specs = {
        name: {"path": frame, "patient": "id", "time_unit": "days"} | keys for name, (frame, keys) in tables.items()
    }
    return Study.from_dict({"tables": specs, "task": task})


def list_outcomes(study, outcome=0):
    """For each row of the cohort: the id, the day of prediction, the status's name, and the days until it."""
    cohort = Dataset.load(study).cohort
    parts = cohort.rows["id"], cohort["predict_at"], *(part[:, outcome] for part in cohort.outcomes)
    return [(id_, at / DAY, Status(status).name, time / DAY) for id_, at, status, time in zip(*parts, strict=True)]


def count_exclusions(study):
    return {step.reason: step.rows for step in Dataset.load(study).attrition[1:]}
