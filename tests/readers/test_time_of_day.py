"""The `time_of_day` key: a date in one column and its time in another."""

import tomllib
from datetime import date, datetime, time

import polars as pl
import pytest
from support.exports import DAY_END, LABS, list_events, make_reader_study, make_text_frame, read_labs

from chartcast import draft_study
from chartcast.core.errors import DataError, StudyError
from chartcast.readers import read_records

TIME_OF_DAY = {"time_of_day": {"at": "hour"}}


@pytest.mark.parametrize("repeat_count", [1, 300])
@pytest.mark.parametrize(
    ("day", "hours"),
    [
        ("14/03/2020", ["08:30", "8:45 PM", "NA", None]),
        (date(2020, 3, 14), [time(8, 30), time(20, 45), None, None]),
        (datetime(2020, 3, 14), ["8:30:00", "20:45", "", None]),
    ],
)
def test_columns_are_joined_and_missing_time_is_known_at_day_end(day, hours, repeat_count):
    columns = {"id": "1", "at": [day] * 4 * repeat_count + [None], "hour": hours * repeat_count + hours[:1]}
    rows = pl.DataFrame(columns | {"test": "x"}).with_row_index("value")
    records = read_records(make_reader_study({"labs": LABS | TIME_OF_DAY | {"path": rows}}))
    expected = [datetime(2020, 3, 14, 8, 30), datetime(2020, 3, 14, 20, 45), *[datetime(2020, 3, 14) + DAY_END] * 2]
    assert sorted(list_events(records, "number", "known_at")) == list(enumerate(expected * repeat_count))


def test_unreadable_time_of_day_raises_with_its_row():
    rows = [("1", "2020-03-14", "08:30", "x", "1"), ("1", "2020-03-14", "830", "x", "1")]
    with pytest.raises(DataError, match="row 2, column 'at': '2020-03-14 830' is not a date"):
        read_labs(*rows, header="id at hour test value", **TIME_OF_DAY)


def test_index_date_can_have_time_of_day_column():
    visits = make_text_frame("id day hour y", ("1", "2020-03-14", "08:30", "1"))
    task = {"predict_at": {"table": "visits", "column": "day"}, "outcomes": {"y": {"table": "visits", "event": "y"}}}
    study = make_reader_study({"visits": {"patient": "id", "path": visits, "time_of_day": {"day": "hour"}}}, task)
    index_dates = read_records(study).tables["visits"][study.task.predict_at.index_column.key]
    assert index_dates.cast(pl.Datetime("us")).item() == datetime(2020, 3, 14, 8, 30)


def test_time_of_day_for_unknown_date_column_raises():
    with pytest.raises(StudyError, match="names 'att'"):
        make_reader_study({"labs": LABS | {"time_of_day": {"att": "hour"}}})


def test_draft_study_pairs_date_and_time_columns(tmp_path):
    lines = (f"{day % 5},2020-03-{day},08:{day},k,{day}" for day in range(10, 30))
    (tmp_path / "labs.csv").write_text("\n".join(["id,Sample date,Sample time,test,value", *lines]))
    assert tomllib.loads(draft_study(tmp_path))["tables"]["labs"]["time_of_day"] == {"Sample date": "Sample time"}
