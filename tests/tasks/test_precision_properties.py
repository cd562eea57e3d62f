"""Under every mix of time precisions, inputs and labels agree with the true times of a simulated cohort."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from support.factories import make_study

from chartcast.core.cohort import Status
from chartcast.core.time import DAY, MINUTE
from chartcast.features.cutoffs import allocate_event_buffer, get_cutoffs, select_visible_events
from chartcast.workflow.dataset import Dataset

PATIENT_COUNT, LABS_PER_PATIENT, HORIZON_DAYS = 80, 6, 5
# For each precision: the fraction of values that lose their time of day, and the format of those values.
PRECISIONS = {"time": (0, "%F"), "date": (1, "%F"), "mixed": (0.5, "%F"), "placeholder": (0.8, "%F 00:00:00")}


def format_times(times, precision, random):
    fraction, date_format = PRECISIONS[precision]
    is_date, timestamps = random.random(len(times)) < fraction, pl.Series(times).cast(pl.Datetime("us")).dt
    return np.where(is_date, timestamps.to_string(date_format), timestamps.to_string("%F %T")), is_date


@pytest.mark.parametrize(("seed", "precisions"), list(enumerate(product(["time", "date"], PRECISIONS, PRECISIONS))))
def test_precision_changes_no_determined_label_and_reveals_no_input(seed, precisions):
    random, ids = np.random.default_rng(seed), np.arange(PATIENT_COUNT)
    lab_ids = ids.repeat(LABS_PER_PATIENT)

    def draw_times(first_day, last_day, count):
        return (18_000 + random.integers(first_day, last_day + 1, count)) * DAY + random.integers(
            1, 1440, count
        ) * MINUTE

    true_times = draw_times(0, 0, len(ids)), draw_times(-2, 2, len(lab_ids)), draw_times(-1, 8, len(ids))
    index, lab_time, event_time = true_times
    (index_text, _), (lab_text, is_lab_date), (event_text, is_event_date) = (
        format_times(times, precision, random) for times, precision in zip(true_times, precisions, strict=True)
    )
    labs = pl.DataFrame({"id": lab_ids, "at": lab_text, "test": "x", "value": np.arange(len(lab_ids))})
    outcome = {
        "table": "codes",
        "codes": "I21",
        "earlier": "exclude",
        "same_day": random.choice(["before", "after"]).item(),
    }
    task = {"predict_at": {"table": "patients", "column": "index"}, "outcomes": {"mi": outcome}}
    keys = {"time": "at", "time_unit": None}
    study = make_study(
        task | {"horizons": f"{HORIZON_DAYS}d", "follow_up": "2030-01-01"},
        patients=(pl.DataFrame({"id": ids, "index": index_text}), {"time_unit": None}),
        labs=(labs, keys | {"code": "test", "value": "value"}),
        codes=(pl.DataFrame({"id": ids, "at": event_text, "icd": "I21"}), keys | {"code": "icd", "ignore": "I21"}),
    )
    cohort = Dataset.load(study).cohort
    events, cutoffs = cohort.history.events, get_cutoffs(cohort)
    rows, buffer = (
        {int(name): row for row, name in enumerate(cohort.rows["id"])},
        allocate_event_buffer(events, cutoffs),
    )

    def get_bounds(time, is_date):
        return (time - time % DAY, time - time % DAY + DAY - 1) if is_date else (time, time)

    for patient in ids:
        first_index, last_index = get_bounds(index[patient], precisions[0] == "date")
        first_event, last_event = get_bounds(event_time[patient], is_event_date[patient])
        if last_event < first_index:
            assert patient not in rows
        if first_event > last_index:
            assert cohort.outcomes.status[rows[patient], 0] == Status.EVENT
            is_within_horizon = cohort.outcomes.time[rows[patient], 0] <= HORIZON_DAYS * DAY
            if last_event - first_index <= HORIZON_DAYS * DAY or first_event - last_index > HORIZON_DAYS * DAY:
                assert is_within_horizon == (event_time[patient] - index[patient] <= HORIZON_DAYS * DAY)
        if patient not in rows:
            continue
        visible = set(events.number[select_visible_events(events, cutoffs, rows[patient], buffer)])
        # In a study of whole days, a prediction on a date is made when that day ends.
        cutoff = last_index if set(precisions) == {"date"} else index[patient]
        for lab in np.flatnonzero(lab_ids == patient):
            last_time = get_bounds(lab_time[lab], is_lab_date[lab])[1]
            assert lab not in visible or last_time <= cutoff
            assert lab in visible or last_time > first_index


@pytest.mark.parametrize(("lab_time", "unit"), [(0, "days"), (3, "hours")])
def test_precision_of_an_input_does_not_move_an_outcome_across_the_horizon(lab_time, unit):
    task = {"predict_at": "0d", "horizons": "30d", "follow_up": "99d"}
    study = make_study(
        task | {"outcomes": {"death": {"table": "patients", "time": "died"}}},
        patients=(pl.DataFrame({"id": [1, 2], "died": [30, 31]}), {}),
        labs=(pl.DataFrame({"id": 1, "at": lab_time, "test": "x"}), {"time": "at", "time_unit": unit, "code": "test"}),
    )
    assert (Dataset.load(study).cohort.outcomes.time[:, 0] <= 30 * DAY).tolist() == [True, False]
