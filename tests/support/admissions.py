"""An invented site with one admission and two lactate results for each patient, numbered from 1."""

import json
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import chartcast
from chartcast.cli import main


def make_site(seed, patient_count=600, first_id=1):
    rng = np.random.default_rng(seed)
    ids = np.arange(first_id, first_id + patient_count)
    # Both the ids and the dates ascend, as they do in a hospital.
    days = [date(2020, 1, 1) + timedelta(int(day)) for day in np.sort(rng.integers(0, 700, patient_count))]
    earlier_lactate, lactate = rng.lognormal(0.5, 0.5, (2, patient_count)).round(1)
    admissions = {
        "id": ids,
        "mrn": [f"MRN{770000 + number}" for number in ids],
        "admitted": days,
        "age": rng.integers(40, 90, patient_count),
        "sex": rng.choice(["f", "m"], patient_count),
        "ward": rng.choice(["medical", "surgical", "burns"], patient_count, p=[0.6, 0.39, 0.01]),
        "died": rng.random(patient_count) < 1 / (1 + np.exp(3 - lactate)),
    }
    labs = {
        "id": np.tile(ids, 2),
        "date": [day - timedelta(30) for day in days] + days,
        "test": "lactate",
        "value": np.append(earlier_lactate, lactate),
    }
    return {"admissions": pl.DataFrame(admissions), "labs": pl.DataFrame(labs)}


def make_config(admissions=None, labs=None, task=None, death=None, **sections):
    """Return the keys of the site's study, with additional keys in each section."""
    return {
        "tables": {
            "admissions": {"path": "admissions.csv", "patient": "id", "columns": ["age", "sex"]} | (admissions or {}),
            "labs": {"path": "labs.csv", "patient": "id", "time": "date", "code": "test", "value": "value"}
            | (labs or {}),
        },
        "task": {
            "predict_at": {"table": "admissions", "column": "admitted"},
            "outcomes": {"death": {"table": "admissions", "event": "died"} | (death or {})},
        }
        | (task or {}),
        "model": {"name": "logistic", "members": 1},
    } | sections


def train_site(tables, config=None):
    return chartcast.train(chartcast.Study.from_dict(config or make_config()), data=tables, folds=0)


def write_site(directory, tables, config=None):
    directory.mkdir(exist_ok=True)
    for name, table in tables.items():
        table.write_csv(directory / f"{name}.csv")
    lines = (f"{key} = {format_toml(value)}\n" for key, value in (config or make_config()).items())
    (directory / "study.toml").write_text("".join(lines))


def format_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {format_toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(format_toml, value))}]" if isinstance(value, list) else json.dumps(value)


def run_command(command):
    """Return the exit status of `command`."""
    with pytest.raises(SystemExit) as raised:
        main(command.split())
    return raised.value.code
