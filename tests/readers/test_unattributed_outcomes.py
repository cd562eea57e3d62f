"""An outcome row without a patient id does not silently become an event-free patient."""

import polars as pl
import pytest
from support.factories import list_outcomes, make_study

import chartcast

PATIENTS = pl.DataFrame({"id": range(100), "age": [40, 60] * 50})
CODED = {"codes": ["I21*"], "earlier": "exclude"}


def make_event_study(ids, codes, outcome, **keys):
    events = pl.DataFrame({"id": ids, "day": 5, "code": [codes] * len(ids) if isinstance(codes, str) else codes})
    task = {
        "predict_at": "0d",
        "horizons": "30d",
        "follow_up": "60d",
        "outcomes": {"mi": {"table": "events"} | outcome},
    }
    return make_study(task, patients=(PATIENTS, {"columns": ["age"]}), events=(events, keys))


@pytest.mark.parametrize(
    ("outcome", "code", "keys"),
    [
        (CODED, "I21.4", {"time": "day", "code": "code"}),
        (CODED, "E11;I21.4", {"time": "day", "code": "code", "code_separator": ";"}),
        ({"time": "day"}, "", {}),
        ({"next_row": True}, "", {"time": "day"}),
    ],
)
def test_many_outcome_rows_without_id_are_an_error_until_tolerated(outcome, code, keys):
    ids = [*range(20), *[None] * 5]
    with pytest.raises(chartcast.DataError) as raised:
        list_outcomes(make_event_study(ids, code, outcome, **keys))
    diagnostic = raised.value.diagnostic
    assert (diagnostic.code, diagnostic.key) == ("incomplete-outcome", "tables.events.max_unreadable")
    assert diagnostic.counts == {"rows": 5, "outcome_rows": 25}
    rows = list_outcomes(make_event_study(ids, code, outcome, **keys, max_unreadable=0.25))
    assert [status for _, _, status, _ in rows].count("EVENT") == 20


def test_other_codes_without_id_are_only_rejected():
    study = make_event_study([*range(20), *[None] * 10], ["I21"] * 20 + ["E11"] * 10, CODED, time="day", code="code")
    assert [status for _, _, status, _ in list_outcomes(study)].count("EVENT") == 20
