"""Counts of persons, rows and distinct events, and the sample size errors that quote them."""

import pytest
from support.factories import make_study, make_table

from chartcast.core.errors import CohortError
from chartcast.metrics.censoring import OutcomeCounts
from chartcast.workflow.dataset import Dataset


def load_dataset(outcome, **task):
    """Load 10 patients with predictions on days 0, 10 and 20. Three die on day 25."""
    patients = make_table("id died day", *((index, int(index < 3), 25 if index < 3 else 100) for index in range(10)))
    checks = make_table("id day pulse", *((index, day, 60) for index in range(10) for day in (0, 10, 20)))
    task |= {"predict_at": {"table": "checks", "column": "day", "time_unit": "days"}, "outcomes": {"death": outcome}}
    study = make_study(task, patients=(patients, {}), checks=(checks, {"time": "day", "columns": ["pulse"]}))
    return Dataset.load(study)


@pytest.fixture
def survival_dataset():
    return load_dataset({"table": "patients", "event": "died", "time": "day", "time_unit": "days"}, horizons=["20d"])


def test_event_within_horizon_of_several_rows_counts_once(survival_dataset):
    outcomes = survival_dataset.get_outcomes(survival_dataset.task.outputs[0])
    expected = OutcomeCounts(persons=10, rows=30, events=3, event_rows=6, persons_with_event=3, persons_without_event=7)
    assert outcomes.count_sample() == expected
    assert outcomes[outcomes.person > 0].count_sample().events == 2


def test_patient_label_counts_once():
    dataset = load_dataset({"table": "patients", "event": "died"})
    counts = dataset.get_outcomes(dataset.task.outputs[0]).count_sample()
    assert (counts.events, counts.event_rows) == (3, 9)


def test_recurrent_events_of_one_person_count_separately():
    checks = make_table("id day pulse", *((1, day, 60) for day in range(6)))
    falls = make_table("id day code", (1, 2.5, "fall"), (1, 5.5, "fall"))
    task = {
        "predict_at": {"table": "checks", "column": "day", "time_unit": "days"},
        "horizons": ["2d"],
        "follow_up": "last-record",
        "outcomes": {"fall": {"table": "falls", "codes": ["fall"], "earlier": "allow", "fatal": False}},
    }
    tables = {
        "checks": (checks, {"time": "day", "columns": ["pulse"]}),
        "falls": (falls, {"time": "day", "code": "code"}),
    }
    dataset = Dataset.load(make_study(task, **tables))
    counts = dataset.get_outcomes(dataset.task.outputs[0]).count_sample()
    assert (counts.persons_with_event, counts.events, counts.event_rows) == (1, 2, 4)


def test_sample_size_error_counts_each_person_once(survival_dataset):
    with pytest.raises(CohortError, match=r"3 patients had death within 20 days and 7 did not"):
        survival_dataset.check_sample_size(5)
