"""Code patterns that match nothing, or that use the syntax of another tool."""

import pytest
from support.factories import make_study, make_table

from chartcast.core.diagnostics import LOG, Severity
from chartcast.core.errors import StudyError
from chartcast.core.reason_codes import Code
from chartcast.readers import read_records
from chartcast.tasks import ScoringOptions, create_task
from chartcast.workflow.dataset import Dataset

CODES = ["shock", "arrest1", "I21.4", "I25.2", "410.71", "migraine"]
EVENTS = make_table("id day code", *((index, day, code) for index, code in enumerate(CODES) for day in (1, 2)))
KEYS = {
    "outcome": "task.outcomes.y.codes",
    "index": "task.predict_at.first",
    "rule": "task.include",
    "label": "task.labels.y",
}


def make_pattern_study(patterns, use="outcome"):
    outcome = {"table": "events", "codes": patterns if use == "outcome" else "shock", "earlier": "exclude"}
    task = {"predict_at": "0d", "horizons": "7d", "follow_up": "9d", "outcomes": {"y": outcome}}
    if use == "index":
        task["predict_at"] = {"table": "events", "first": patterns}
    elif use == "rule":
        task["include"] = [{"name": "rule", "table": "events", "codes": patterns, "present": False}]
    elif use == "label":
        labels = patterns if isinstance(patterns, str) else {"y": patterns, "other": []}
        task = {"kind": "diagnoses", "visits": "events", "diagnoses": "events", "labels": labels}
    return make_study(task, events=(EVENTS, {"time": "day", "code": "code"}))


@pytest.mark.parametrize(
    "pattern",
    [
        *("arrest%", "arrest_", "arrest?", "I21.%", "%rrest%"),
        *("^I2[0-5]", r"I21\.\d", "arr.*", "I21|I22"),
        *("I20-25", "I20 - I25", "I20\u2013I25", "I21.0-I21.9", "410.0-410.9", "I20-J10"),
        *("I21.4,I22.0", "I21*; I22*", "I21 I22", "I20-I22, I60-I69"),
        *("I21.x", "410.x1", "I21", "icd9:410"),
    ],
)
def test_pattern_in_another_syntax_is_rejected(pattern):
    with pytest.raises(StudyError) as error:
        Dataset.load(make_pattern_study(["shock", pattern]))
    assert (error.value.diagnostic.code, error.value.diagnostic.key) == (Code.UNMATCHED_PATTERN, KEYS["outcome"])


@pytest.mark.parametrize("use", KEYS)
def test_every_use_of_patterns_is_checked_in_training_only(use):
    study = make_pattern_study(["shock", "arrest%"], use)
    with pytest.raises(StudyError) as error:
        Dataset.load(study)
    assert error.value.diagnostic.key == KEYS[use]
    assert "arrest1" not in error.value.diagnostic.render(LOG)
    assert not create_task(study).select_cohort(read_records(study), ScoringOptions())[0].diagnostics


@pytest.mark.parametrize(
    "patterns",
    [
        ["I63*"],
        ["MI"],
        ["I60-I69"],
        ["2160-0"],
        ["0002-4227"],
        ["sepsis (severe"],
        ["I25", "I25.1*"],
        ["I21", "I2*"],
        ["a, (b"],
    ],
)
def test_absent_code_is_a_warning(patterns):
    (warning,) = Dataset.load(make_pattern_study(["shock", *patterns])).selection.diagnostics
    assert (warning.code, warning.severity) == (Code.UNMATCHED_PATTERN, Severity.WARNING)


def test_outcome_without_any_match_is_rejected():
    with pytest.raises(StudyError) as error:
        Dataset.load(make_pattern_study(["I63*", "I64*"]))
    assert (error.value.diagnostic.code, error.value.diagnostic.key) == (Code.UNMATCHED_PATTERN, KEYS["outcome"])


def test_matching_patterns_give_no_diagnostic():
    assert not Dataset.load(make_pattern_study(["arrest*", "I20-I25", "i214"])).selection.diagnostics


def test_absent_built_in_label_is_a_note():
    (note,) = Dataset.load(make_pattern_study("cardiovascular", "label")).selection.diagnostics
    assert (note.code, note.severity) == (Code.UNMATCHED_PATTERN, Severity.INFO)
