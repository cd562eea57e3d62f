"""When follow-up supports an estimate at the horizon."""

import numpy as np
import pytest

from chartcast.core.cohort import Status
from chartcast.metrics.binary import compute_binary_metrics
from chartcast.metrics.censoring import ObservedOutcomes

HORIZON = 100
CENSORED, EVENT, COMPETING = Status.CENSORED, Status.EVENT, Status.COMPETING_EVENT


def make_outcomes(groups, rows_per_person=1):
    """Return outcomes from `groups` of (row count, status, entry, time)."""
    row_counts, *columns = zip(*groups, strict=True)
    status, entry, time = (np.repeat(column, row_counts) for column in columns)
    return ObservedOutcomes(status, time, np.arange(len(time)) // rows_per_person, HORIZON, entry=entry)


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        pytest.param([(3, EVENT, 0, 10), (3, CENSORED, 0, 100)], True, id="uncensored"),
        pytest.param([(50, EVENT, 0, 10), (200, CENSORED, 0, 40), (20, CENSORED, 0, 100)], True, id="20-followed"),
        pytest.param([(50, EVENT, 0, 10), (200, CENSORED, 0, 40), (19, CENSORED, 0, 100)], False, id="19-followed"),
        pytest.param([(50, EVENT, 0, 10), (50, COMPETING, 0, 20), (100, CENSORED, 0, 40)], False, id="none-followed"),
        pytest.param([(50, CENSORED, 0, 5), (50, EVENT, 0, 10), (200, COMPETING, 0, 20)], True, id="all-resolved"),
        pytest.param([(50, EVENT, 0, 10), (50, CENSORED, 0, 40), (50, CENSORED, 120, 150)], False, id="entry-too-late"),
        pytest.param([(50, EVENT, 0, 10), (50, CENSORED, 0, 150), (50, CENSORED, 60, 150)], True, id="some-enter-late"),
        pytest.param([(50, EVENT, 30, 50), (50, CENSORED, 30, 150)], False, id="all-enter-late"),
        pytest.param([(50, EVENT, 2, 50), (50, CENSORED, 2, 150)], True, id="all-enter-early"),
        pytest.param([(50, EVENT, 0, 10), (50, CENSORED, 0, 20), (50, CENSORED, 60, 150)], False, id="empty-risk-set"),
    ],
)
def test_metrics_require_sufficient_follow_up(groups, expected):
    outcomes = make_outcomes(groups)
    estimates = compute_binary_metrics(outcomes, np.linspace(0.1, 0.9, len(outcomes)), 0)
    assert outcomes.has_sufficient_follow_up is expected
    assert np.isfinite(estimates["observed_risk"].value) == expected


def test_follow_up_counts_persons_instead_of_rows():
    groups = [(100, EVENT, 0, 10), (200, CENSORED, 0, 40), (50, CENSORED, 0, 100)]
    assert make_outcomes(groups).has_sufficient_follow_up
    assert not make_outcomes(groups, rows_per_person=5).has_sufficient_follow_up
