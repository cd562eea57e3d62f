"""Renaming an outcome never silently changes a label."""

import numpy as np
import polars as pl
import pytest
from support.factories import list_outcomes, make_study

from chartcast.core.errors import StudyError
from chartcast.core.reason_codes import Code
from chartcast.readers import read_records
from chartcast.tasks import ScoringOptions, create_task
from chartcast.workflow.dataset import Dataset


def make_named_study(event_name, death_name, seed=0, event_keys=None, death_keys=None):
    """A recurring event and a death, both predicted. No column or code reveals which is which."""
    random, patient_count = np.random.default_rng(seed), 80
    death = random.exponential(900, patient_count).round() + 1
    patients = pl.DataFrame({"id": range(patient_count), "flag": death < 1000, "until": death.clip(max=1000)})
    events = pl.concat(patients.with_columns(day=random.integers(-300, 1500, patient_count)) for _ in range(2))
    events = events.filter(pl.col("day") < pl.col("until")).select("id", "day", code=pl.lit("a"))
    outcomes = {
        event_name: {"table": "events", "codes": "a", "earlier": "allow"} | (event_keys or {}),
        death_name: {"table": "patients", "event": "flag", "time": "until"} | (death_keys or {}),
    }
    task = {"predict_at": "0d", "horizons": "2y", "follow_up": "1000d", "outcomes": outcomes}
    return make_study(task, patients=(patients, {}), events=(events, {"time": "day", "code": "code"}))


def list_labels(study):
    return [list_outcomes(study, index) for index in range(2)]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("event_name", "death_name", "expected_name"),
    [
        ("stroke", "All-cause mortality", None),
        ("non_fatal_mi", "cv_death", None),
        ("y", "died", None),
        ("stroke", "expired", "expired"),
        ("stroke", "fatal_stroke", "fatal_stroke"),
        ("stroke", "outcome_b", "outcome_b"),
        ("deadline_missed", "death", "deadline_missed"),
        ("death_or_mi", "death", "death_or_mi"),
        ("no_death", "death", "no_death"),
    ],
)
def test_renaming_keeps_labels_or_requires_fatal(seed, event_name, death_name, expected_name):
    stated_keys = {"fatal": False}, {"fatal": True}
    expected = list_labels(make_named_study("first", "second", seed, *stated_keys))
    assert "COMPETING_EVENT" in {row[2] for row in expected[0]}
    study = make_named_study(event_name, death_name, seed)
    if expected_name:
        with pytest.raises(StudyError) as error:
            Dataset.load(study)
        diagnostic = error.value.diagnostic
        assert (diagnostic.code, diagnostic.key) == (Code.AMBIGUOUS_STUDY, f"task.outcomes.{expected_name}.fatal")
        study = make_named_study(event_name, death_name, seed, *stated_keys)
    assert list_labels(study) == expected


def test_fatal_is_not_required_where_no_label_depends_on_it():
    study = make_named_study("stroke", "expired", event_keys={"competing": "expired"})
    assert list_labels(study) == list_labels(make_named_study("stroke", "death"))


def test_saved_model_keeps_its_default():
    study = make_named_study("stroke", "expired")
    records = read_records(study)
    assert len(create_task(study).select_cohort(records, ScoringOptions())[1]) == 80
    assert len(create_task(study, is_trained=True).select_cohort(records)[1]) == 80
