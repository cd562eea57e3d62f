"""The facts of a visit's end come after its start, even on one date or at one instant."""

import pytest
from support.factories import make_study, make_table

from chartcast.core.cohort import Status
from chartcast.features.cutoffs import allocate_event_buffer, get_cutoffs, select_visible_events
from chartcast.workflow.dataset import Dataset

INTERVALS = [
    ("2020-01-20", "2020-01-20"),
    ("2020-01-20 08:00", "2020-01-20 08:00"),
    ("2020-01-20 08:00", "2020-01-20"),
    ("2020-01-20", "2020-01-20 14:00"),
    (3, 3),
]
LABEL = {"outcomes": {"y": {"table": "stays", "event": "y"}}}
DIAGNOSES = {"kind": "diagnoses", "visits": "stays", "diagnoses": "codes", "labels": {"mi": "I21"}, "min_visits": 1}
ON_ADMISSION, ON_DISCHARGE = ({"predict_at": {"table": "stays", "column": name}} for name in ("start", "end"))


def load_cohort(interval, task):
    unit = {} if interval == (3, 3) else {"time_unit": None}
    stays = make_table("id stay start end route arrest y", ("a", 1, *interval, "urgent", 1, 1))
    visit_keys = {"visit": "stay", "time": "start", "end": "end", "columns": ["route", "arrest"]}
    study = make_study(
        task,
        stays=(stays, visit_keys | {"known_at_start": "route"} | unit),
        codes=(make_table("id stay icd", ("a", 1, "I21")), {"visit": "stay", "code": "icd"}),
        bills=(make_table("id stay item", ("a", 1, "stent")), {"visit": "stay", "code": "item"}),
    )
    return Dataset.load(study).cohort


@pytest.mark.parametrize("interval", INTERVALS)
@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (LABEL | ON_ADMISSION, set()),
        (LABEL | ON_DISCHARGE, {"stays.arrest", "bills/stent", "codes/i21"}),
        (LABEL | {"predict_at": "each-visit"}, {"stays.arrest", "bills/stent", "codes/i21"}),
        (LABEL | {"predict_at": {"table": "codes", "first": "I21"}}, {"stays.arrest", "bills/stent", "codes/i21"}),
        (DIAGNOSES, set()),
        (DIAGNOSES | {"predict_at": "discharge"}, {"stays.arrest", "bills/stent"}),
    ],
)
def test_end_facts_are_visible_at_discharge_and_not_at_admission(interval, task, expected):
    cohort = load_cohort(interval, task)
    events, cutoffs = cohort.history.events, get_cutoffs(cohort)
    indices = select_visible_events(events, cutoffs, 0, allocate_event_buffer(events, cutoffs))
    assert {cohort.history.variables[events.variable[index]].code for index in indices} == {"stays.route"} | expected


@pytest.mark.parametrize("interval", INTERVALS)
def test_rule_sees_end_facts_only_at_discharge(interval):
    rule = {"include": [{"name": "stented", "table": "bills", "codes": "stent"}]}
    tasks = LABEL | ON_ADMISSION, DIAGNOSES, LABEL | ON_DISCHARGE, DIAGNOSES | {"predict_at": "discharge"}
    assert [len(load_cohort(interval, task | rule)) for task in tasks] == [0, 0, 1, 1]


@pytest.mark.parametrize("interval", [*INTERVALS[:2], (3, 3)])
@pytest.mark.parametrize(
    "outcome", [{"table": "codes", "codes": "I21", "earlier": "allow"}, {"table": "stays", "event": "y", "time": "end"}]
)
def test_outcome_at_the_end_of_a_same_day_stay_follows_admission(interval, outcome):
    task = {"horizons": "30d", "follow_up": "1y" if interval == (3, 3) else "2021-01-01", "outcomes": {"mi": outcome}}
    assert load_cohort(interval, task | ON_ADMISSION).outcomes.status.tolist() == [[Status.EVENT]]
