"""The total order of events, against Python's sort."""

import numpy as np
import polars as pl
from support.factories import make_study

from chartcast.core.time import DAY
from chartcast.readers import read_records
from chartcast.tasks.event_sort import build_history


def test_events_are_sorted_by_patient_known_at_variable_time_and_number():
    """Few distinct values give ties in every key, and text results give NaN numbers."""
    random, row_count = np.random.default_rng(0), 400
    day = random.integers(0, 4, row_count)
    labs = pl.DataFrame(
        {
            "id": random.choice(["a", "b", "c"], row_count),
            "day": day,
            "stored": day + random.integers(0, 3, row_count),
            "test": random.choice(["sodium", "urea"], row_count),
            "value": random.choice(["-1", "2", "10", "positive", "negative"], row_count),
        }
    ).unique(maintain_order=True)
    study = make_study(
        {"predict_at": "0d", "outcomes": {"y": {"table": "labels", "event": "y"}}},
        labs=(labs, {"time": "day", "known_at": "stored", "code": "test", "value": "value"}),
        labels=(pl.DataFrame({"id": ["a", "b", "c", "d"], "y": 1}), {}),
    )
    expected = sorted(
        (patient_id, stored, f"labs/{test}", *((value, day, None) if value.isalpha() else ("", day, float(value))))
        for patient_id, day, stored, test, value in labs.rows()
    )

    history = build_history(read_records(study), lambda variables: variables)
    bounds, times, known_at, variable_indices, numbers = history.events
    actual = [
        (
            patient_id,
            known_at[row] // DAY,
            *history.variables[variable_indices[row]][:2],
            times[row] // DAY,
            None if np.isnan(numbers[row]) else numbers[row],
        )
        for patient, patient_id in enumerate("abcd")
        for row in range(bounds[2 * patient + 1], bounds[2 * patient + 2])
    ]
    assert actual == expected
