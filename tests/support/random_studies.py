"""Random exports and studies. Times are whole ticks, so that many fall exactly on a prediction time."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import numpy as np
import polars as pl
from hypothesis import strategies as st

import chartcast
from support.factories import FAST_SETTINGS

TIME_COLUMNS = ("entry", "last_seen", "start", "end", "time", "reported")
TIME_ZERO = datetime(2001, 2, 3)
CODES = ["I10", "I21.4", "E11.9", "K25.4", "N18.3"]

PREDICTION_TIMES = {
    "a column": {"table": "patients", "column": "entry"},
    "several times": {"table": "patients", "column": "entry", "after": ["0d", "7d"]},
    "a first code": {"table": "codes", "first": ["I*"]},
    "each visit": "each-visit",
}
DEATH = {"table": "patients", "event": "died", "time": "last_seen"}
RISK_TASKS = {
    "label": {"outcomes": {"death": {"table": "patients", "event": "died"}}},
    "survival": {"outcomes": {"death": DEATH}},
    "competing": {
        "follow_up": {"table": "patients", "column": "last_seen"},
        "outcomes": {"ulcer": {"table": "codes", "codes": ["K25*"], "earlier": "allow"}, "death": DEATH},
    },
}
VALIDATION_SCHEMES = {"folds": {"folds": 2}, "holdout": {"holdout": 0.5}, "site": {"site": "site"}}


@dataclass(frozen=True)
class Case:
    seed: int = 0
    task: str = "survival"
    predict_at: str = "a column"
    time_axis: str = "offsets"
    lookback: int | None = None
    validation: str = "folds"
    model: str = "logistic"

    @property
    def tick_hours(self):
        return 7 if self.time_axis == "timestamps" else 24

    def format_ticks(self, ticks):
        return f"{ticks * self.tick_hours}h"

    def to_time_axis(self, tables):
        """Convert the ticks in `tables` to this case's time axis."""
        if self.time_axis == "offsets":
            return tables
        times = pl.selectors.by_name(*TIME_COLUMNS, require_all=False).as_expr()
        timestamps = (times * self.tick_hours * 3_600_000_000).cast(pl.Duration("us")) + TIME_ZERO
        return {
            name: table.with_columns(timestamps.dt.date() if self.time_axis == "dates" else timestamps)
            for name, table in tables.items()
        }

    def to_ticks(self, scores):
        at = pl.col("predict_at")
        if self.time_axis != "offsets":
            at = (at.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f") - TIME_ZERO).dt.total_hours() // self.tick_hours
        return scores.with_columns(at.cast(pl.Int64))

    @cached_property
    def study(self):
        tables = {
            "patients": {"columns": ["sex", "weight"]},
            "stays": {"visit": "stay", "time": "start", "end": "end", "merge_gap": "0h", "columns": ["ward"]},
            "codes": {"visit": "stay", "code": "icd"},
            "labs": {"time": "time", "known_at": "reported", "code": "test", "value": "value"},
        }
        shared = {"patient": "id", "time_unit": "days" if self.time_axis == "offsets" else None}
        return chartcast.Study.from_dict(
            {
                "tables": {name: keys | shared for name, keys in tables.items()},
                "task": self._make_task_keys() | {"lookback": self.lookback and self.format_ticks(self.lookback)},
                "model": {"name": self.model} | FAST_SETTINGS[self.model] | {"members": 1},
                "validation": VALIDATION_SCHEMES[self.validation] | {"group": "person"},
            }
        )

    def _make_task_keys(self):
        if self.task in RISK_TASKS:
            horizons = [] if self.task == "label" else [self.format_ticks(15), self.format_ticks(30)]
            return RISK_TASKS[self.task] | {
                "predict_at": PREDICTION_TIMES[self.predict_at],
                "horizons": horizons,
                "intervals": 3,
            }
        return {
            "kind": "diagnoses",
            "visits": "stays",
            "diagnoses": "codes",
            "labels": {"heart": ["I*"], "ulcer": ["K25*"]},
            "predict_at": self.task,
        }


CASES = st.builds(
    Case,
    seed=st.integers(0, 2**16),
    task=st.sampled_from([*RISK_TASKS, "admission", "discharge"]),
    predict_at=st.sampled_from(list(PREDICTION_TIMES)),
    time_axis=st.sampled_from(["offsets", "dates", "timestamps"]),
    lookback=st.sampled_from([None, 10, 40]),
    validation=st.sampled_from(list(VALIDATION_SCHEMES)),
    model=st.sampled_from(["logistic", "trees", "forest"]),
)


def make_random_export(seed, patients=200):
    """A person has two ids. Higher frailty means a higher marker, more ulcers and shorter survival."""
    random, number = np.random.default_rng(seed), np.arange(patients)
    frailty = random.normal(size=patients)
    ids = np.char.add("ID-", (number + 7000).astype(str))
    survival_ticks, follow_up_ticks = (
        random.exponential(90 * np.exp(-frailty)).astype(int),
        random.integers(20, 250, patients),
    )
    patient_columns = {
        "id": ids,
        "person": number // 2,
        "site": number // 2 % 2,
        "sex": random.choice(["f", "m"], patients),
        "weight": random.normal(70, 9, patients).round(1),
        "entry": random.integers(10, 25, patients),
        "died": survival_ticks < follow_up_ticks,
        "last_seen": 25 + np.minimum(survival_ticks, follow_up_ticks),
    }
    ends = random.integers(1, 8, (patients, 6)).cumsum(axis=1)
    visits = pl.DataFrame({"id": ids.repeat(3), "start": ends[:, ::2].ravel(), "end": ends[:, 1::2].ravel()})
    visits = visits.with_row_index("stay").with_columns(ward=random.choice(["east", "west"], 3 * patients))
    has_ulcer = random.normal(frailty.repeat(3)) > 0.5
    codes = visits.select("id", "stay", icd=np.where(has_ulcer, "K25.4", random.choice(CODES, 3 * patients)))

    patient_index = random.integers(patients, size=15 * patients)
    time = random.integers(0, 45, len(patient_index))
    labs = {
        "id": ids[patient_index],
        "time": time,
        "reported": time + random.choice([0, 0, 1, 5], len(patient_index)),
        "test": random.choice(["marker", "other"], len(patient_index)),
        "value": random.normal(10 + frailty[patient_index]),
    }
    return {"patients": pl.DataFrame(patient_columns), "stays": visits, "codes": codes, "labs": pl.DataFrame(labs)}


def truncate_at_prediction_time(tables, cutoffs):
    """Return the export as of each patient's time `at` in `cutoffs`."""
    patients, visits, codes, labs = (table.join(cutoffs, on="id") for table in tables.values())
    at = pl.col("at")
    visits = visits.filter(pl.col("start") <= at).with_columns(pl.when(pl.col("end") <= at).then(pl.col("end", "ward")))
    truncated = {
        "patients": patients.drop("died", "last_seen"),
        "stays": visits,
        "codes": codes.join(visits.drop_nulls("end"), on="stay", how="semi"),
        "labs": labs.filter(pl.col("reported") <= at),
    }
    return {name: table.drop("at") for name, table in truncated.items()}
