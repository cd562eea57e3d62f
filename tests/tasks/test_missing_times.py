"""Rows that are lost for a missing time, where missingness depends on the outcome."""

import numpy as np
import polars as pl
import pytest
from support.factories import count_exclusions, make_study

from chartcast.core.cohort import Status
from chartcast.core.errors import StudyError
from chartcast.core.reason_codes import Code
from chartcast.core.time import DAY
from chartcast.workflow.dataset import Dataset

PATIENT_COUNT = 6000
TRUE_RISK = -np.expm1(-365 / 1000)
INDICATOR = {"outcomes": {"death": {"table": "patients", "event": "died", "time": "until"}}}
DATE = {
    "outcomes": {"death": {"table": "patients", "time": "death"}},
    "follow_up": {"table": "patients", "column": "until"},
}


def make_incomplete_study(column, missing_if_dead, missing_if_alive, **task):
    random = np.random.default_rng(0)
    death = random.exponential(1000, PATIENT_COUNT)
    died = death < 900
    patients = pl.DataFrame(
        {"id": range(PATIENT_COUNT), "index": 0, "entered": -1, "died": died, "until": death.clip(max=900)}
    )
    is_missing = pl.Series(random.random(PATIENT_COUNT) < np.where(died, missing_if_dead, missing_if_alive))
    patients = patients.with_columns(pl.when(~is_missing).then(column), death=pl.when("died").then("until"))
    # Some deaths precede the prediction time, and the hazard is constant, so the true risk is that from day 0.
    defaults = {
        "predict_at": {"table": "patients", "column": "index", "after": "300d"},
        "observed_from": {"table": "patients", "column": "entered"},
        "horizons": "365d",
    }
    return make_study(defaults | task, patients=(patients, {}))


def estimate_risk(study):
    cohort = Dataset.load(study).cohort
    assert cohort.weight.mean() == pytest.approx(1)
    is_event = (cohort.outcomes.status == Status.EVENT) & (cohort.outcomes.time <= 365 * DAY)
    return np.average(is_event[:, 0], weights=cohort.weight)


@pytest.mark.parametrize(
    ("column", "missing_if_dead", "missing_if_alive", "task"),
    [
        ("until", 0.5, 0, INDICATOR),
        ("until", 0, 0.5, INDICATOR),
        ("until", 0.4, 0.4, DATE),
        ("index", 0.5, 0.1, INDICATOR),
        ("index", 0, 0.5, DATE),
        ("entered", 0.5, 0, INDICATOR),
    ],
)
def test_informative_missingness_is_rejected_and_weights_recover_risk(column, missing_if_dead, missing_if_alive, task):
    arguments = column, missing_if_dead, missing_if_alive
    with pytest.raises(StudyError) as error:
        Dataset.load(make_incomplete_study(*arguments, **task))
    diagnostic = error.value.diagnostic
    assert (diagnostic.code, diagnostic.key) == (Code.INCOMPLETE_OUTCOME, "task.missing_times")
    assert (diagnostic.counts["missing_without_event"] > 0) == (missing_if_alive > 0)
    weighted, unweighted = (
        estimate_risk(make_incomplete_study(*arguments, **task, missing_times=value)) for value in ("weight", "exclude")
    )
    assert weighted == pytest.approx(TRUE_RISK, rel=0.05)
    assert unweighted != pytest.approx(TRUE_RISK, rel=0.1)


@pytest.mark.parametrize(
    ("column", "missing_if_dead", "missing_if_alive"), [("until", 0.3, 0.3), ("until", 0.02, 0), ("index", 0.3, 0.3)]
)
def test_uninformative_or_rare_missingness_is_accepted(column, missing_if_dead, missing_if_alive):
    study = make_incomplete_study(column, missing_if_dead, missing_if_alive, **INDICATOR)
    assert estimate_risk(study) == pytest.approx(TRUE_RISK, rel=0.07)
    assert ("time of death is unknown" in count_exclusions(study)) == (column == "until")


@pytest.mark.parametrize("missing_times", [None, "weight"])
def test_survivors_without_any_time_require_follow_up(missing_times):
    with pytest.raises(StudyError) as error:
        Dataset.load(make_incomplete_study("until", 0, 1, **INDICATOR, missing_times=missing_times))
    assert error.value.diagnostic.key == "task.follow_up"
    study = make_incomplete_study("until", 0, 1, **INDICATOR, follow_up="900d")
    assert estimate_risk(study) == pytest.approx(TRUE_RISK, rel=0.05)


def test_index_date_that_most_patients_lack_defines_the_cohort():
    assert len(Dataset.load(make_incomplete_study("index", 0.7, 0.95, **INDICATOR)).cohort)
