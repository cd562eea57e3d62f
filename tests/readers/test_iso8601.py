"""The ISO 8601 fast path must give the same result as the general date parser."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.exports import get_row_counts, list_events, read_labs

from chartcast.core.errors import DataError
from chartcast.readers.parsers import times

DATES = st.dates().map(str) | st.sampled_from(["2020-02-29", "2021-02-29", "1969-12-31"])
TIMES = st.times().map(str) | st.sampled_from(["00:00", "24:00", "23:59:60", "08:30:15.5", "08:61"])
ZONES = st.sampled_from(["", "", "Z", "+05:30", "-00:30"])
CELLS = st.none() | st.just("") | DATES | st.tuples(DATES, st.sampled_from("T "), TIMES, ZONES).map("".join)


def read_times_or_error(cells):
    try:
        records = read_labs(*[(f"p{index}", cell, "x", "1") for index, cell in enumerate(cells)])
    except DataError as error:
        return str(error)
    return list_events(records, "time", "known_at"), records.read_schema, get_row_counts(records, "labs")


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.lists(CELLS, min_size=1, max_size=3))
@example(["2020-03-01", None, "2020-03-01T08:30"])
@example(["2020-03-01T08:30:15.25-00:30", "2020-03-01 00:00Z", ""])
def test_fast_path_matches_general_parser(cells):
    actual = read_times_or_error(cells)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(times, "parse_iso_times", lambda _: None)
        expected = read_times_or_error(cells)
    assert actual == expected
