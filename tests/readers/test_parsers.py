"""Parsing of ids, numbers, codes, outcomes, times and free text, in each supported notation."""

from datetime import date, datetime, timedelta

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.exports import (
    DAY_END,
    LABS,
    get_role_values,
    get_row_counts,
    list_events,
    make_reader_study,
    make_text_frame,
    read_labs,
    read_values,
)

from chartcast.core.codes import build_code_matcher
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import ParseNote, RejectReason
from chartcast.core.time import DAY, HOUR, MINUTE
from chartcast.readers import read_records
from chartcast.readers.parsers.free_text import extract_terms


def read_ids(*ids):
    return read_labs(*[(patient_id, "2020-01-01", "x", "1") for patient_id in ids])


def read_times(*times, **keys):
    return read_labs(*[(f"p{index:03}", time, "x", "1") for index, time in enumerate(times)], **keys)


def read_codes(*codes, **keys):
    rows = make_text_frame("id code", *[(f"p{index}", code) for index, code in enumerate(codes)])
    study = make_reader_study({"dx": {"path": rows, "patient": "id", "code": "code"} | keys})
    return list_events(read_records(study), "code")


def read_outcomes(*cells, **keys):
    rows = make_text_frame("id y", *[(f"p{index}", cell) for index, cell in enumerate(cells)])
    task = {"predict_at": "0d", "outcomes": {"y": {"table": "p", "event": "y"} | keys}}
    study = make_reader_study({"p": {"path": rows, "patient": "id"}}, task)
    return list(get_role_values(read_records(study), "p", study.list_outcome_columns()[0]).values())


def test_ids_keep_case_leading_zeros_and_punctuation():
    ids = ["007", "7", "a7", "A7", "-7", "9223372036854775807", "9223372036854775806", "7.1", "7.10", "=1+1", "<b>x"]
    assert read_ids(*ids).patients["id"].to_list() == sorted(ids)


def test_ids_ignore_float_notation_and_surrounding_spaces():
    assert read_ids("100000", "100000.0", " 100000 ", "1e+05").patients["id"].to_list() == ["100000"]


@pytest.mark.parametrize("ids", [["1.23457E+11"], [1234567890123456789.0]])
def test_ids_that_lost_digits_raise(ids):
    rows = pl.DataFrame({"id": ids, "at": "2020-01-01", "test": "x", "value": 1})
    with pytest.raises(DataError, match=r"row 1, column 'id'.*lost digits"):
        read_records(make_reader_study({"labs": LABS | {"path": rows}}))


@pytest.mark.parametrize(
    ("cell", "number"),
    [
        ("<0.01", 0.01), ("> 89", 89), ("≥5", 5), ("5.2 H", 5.2), ("5.2L", 5.2), ("7.1*", 7.1), ("140 mmol/L", 140),
        ("45%", 45), ("1,234.5", 1234.5), ("1.234,5", 1234.5), ("1\u00a0234,5", 1234.5), ("1'234.5", 1234.5),
        ("5,2", 5.2), ("0,125", 0.125), ("1.015", 1.015), ("1,234,567", 1234567), ("\u22121.5", -1.5), ("+3", 3),
        ("1.5E-3", 0.0015), (".5", 0.5), (" 7 ", 7), ("\uff11\uff12\uff0e\uff15", 12.5), ("4.5 x10^9/L", 4.5),
    ],
)  # fmt: skip
def test_number_notations_are_parsed(cell, number):
    assert list_events(read_values(cell), "number", "text") == [(number, None)]


@pytest.mark.parametrize(
    "cell", ["NEG", "Haemolysed", "___", "120/80", "1:40", "2+", "10-20", "3a", "[70-80)", "1.2.3"]
)
def test_text_results_are_not_parsed_as_numbers(cell):
    records = read_values(cell, "5")
    assert list_events(records, "number", "text") == [(None, cell.lower()), (5, None)]
    assert get_row_counts(records, "labs").parse_notes == {ParseNote.TEXT_AMONG_NUMBERS: 1}


def test_annotated_numbers_are_counted():
    assert get_row_counts(read_values("<1", "2 H", "3"), "labs").parse_notes == {ParseNote.ANNOTATED_NUMBER: 2}


def test_missing_values_and_sentinels_are_rejected():
    records = read_values("NA", "NULL", "?", "", None, "-1", "-1.0", "NaN", "unknown", "5", missing=[-1, "Unknown"])
    assert list_events(records, "number") == [5]
    assert get_row_counts(records, "labs").rejected == {RejectReason.NO_VALUE: 9}


def test_na_is_sodium_as_test_code_and_missing_as_diagnosis():
    assert list_events(read_labs(("1", "2020-01-01", "NA", "140")), "code") == ["labs/na"]
    assert read_codes("NA", "I10") == ["dx/i10"]


def test_ambiguous_decimal_mark_follows_other_cells_or_study():
    assert list_events(read_values("1,234", "5,2"), "number") == [1.234, 5.2]
    assert list_events(read_values("1,234", "5.2"), "number") == [1234, 5.2]
    assert list_events(read_values("1.234", "5,2"), "number") == [1234, 5.2]
    assert list_events(read_values("1,234", decimal=","), "number") == [1.234]
    for cells in (["7", "1,234"], ["5.2", "1,234", "5,2"]):
        with pytest.raises(DataError, match=r"row 2, column 'value': '1,234'.*decimal ="):
            read_values(*cells)


def test_few_unreadable_values_are_rejected_and_many_raise():
    records = read_values("inf", "#VALUE!", *"12345")
    assert get_row_counts(records, "labs").rejected == {RejectReason.UNREADABLE_VALUE: 2}
    with pytest.raises(DataError, match="4 of 9 cells are unreadable"):
        read_values("(1.5)", "(2.5)", "(3.5)", "(4.5)", *"12345")


def test_results_in_different_units_are_separate_variables():
    rows = [(str(index), "2020-01-01", "Urea", "5", ["µmol/L", "umol/l", None][index % 3]) for index in range(20)]
    rows += [("a", "2020-01-01", "urea", "30", "mg/dL"), ("b", "2020-01-01", "urea", "31 mg/dl", None)]
    records = read_labs(*rows, header="id at test value unit", unit="unit")
    expected = {("labs/urea", 5), ("labs/urea [mg/dl]", 30), ("labs/urea [mg/dl]", 31)}
    assert set(list_events(records, "code", "number")) == expected
    assert get_row_counts(records, "labs").parse_notes[ParseNote.OTHER_UNIT] == 2
    assert records.read_schema.units == {"labs/urea": "umol/l"}


def test_code_variants_normalize_to_one_variable():
    assert set(read_codes("I21.4", "i214", " I21.4 ")) == {"dx/i214"}
    assert set(read_codes("410.71", "41071", "41071.0")) == {"dx/41071"}
    assert set(read_codes("Ménière", "me\u0301nie\u0300re")) == {"dx/ménière"}
    assert read_codes("0117", "117", "12345678901234567890") == ["dx/0117", "dx/117", "dx/12345678901234567890"]


def test_restore_zeros_pads_short_categories():
    expected = ["dx/041", "dx/00845", "dx/0410", "dx/410", "dx/v5"]
    assert read_codes("41", "8.45", "41.0", "410", "V5", restore_zeros=True) == expected


def test_code_version_distinguishes_icd9_from_icd10():
    rows = make_text_frame("id code v", ("1", "V45.1", "9"), ("2", "V451", "ICD-10-CM"), ("3", "V451, I10", None))
    table = {"path": rows, "patient": "id", "code": "code", "code_version": "v", "code_separator": ","}
    records = read_records(make_reader_study({"dx": table}))
    assert list_events(records, "code") == ["dx/icd9:v451", "dx/icd10:v451", "dx/i10", "dx/v451"]
    matching_events = records.events.filter(build_code_matcher(pl.col("code"), "dx", ["icd9:V45*"])).collect()
    assert sorted(matching_events["patient"]) == [0, 2]


def test_outcome_events_are_true_false_or_unknown():
    assert read_outcomes("Yes", "no", "TRUE", "1.0", "0", "", "NA") == [True, False, True, True, False, None, None]
    assert read_outcomes("expired", "Home", "", yes="Expired") == [True, False, None]
    assert read_outcomes("2", "1.0", yes=2, no=1) == [True, False]
    with pytest.raises(DataError, match="row 2, column 'y': '2' is neither yes nor no"):
        read_outcomes("1", "2")


def test_yes_and_no_match_boolean_columns():
    def read_booleans(values):
        rows = pl.DataFrame({"id": [1, 2], "a": values, "b": values})
        table = {"path": rows, "patient": "id", "columns": ["a", "b"], "categories": "b"}
        return list_events(read_records(make_reader_study({"p": table})))

    assert read_booleans(["Yes", "no"]) == read_booleans([True, False]) == read_booleans(["TRUE", "False"])


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.datetimes(datetime(1971, 1, 1), datetime(2060, 1, 1)), max_size=4))
@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%dT%H:%M:%S.%f", "%Y/%m/%d %H:%M", "%d/%m/%Y %H:%M:%S", "%m/%d/%y %I:%M %p", "%d.%m.%Y", "%d %b %Y",
        "%A, %B %d, %Y", "%d%b%Y:%H:%M:%S", "%d-%b-%y", "%Y%m%d", "%Y%m%d%H%M%S", "%Y%m%d%H%M",
    ],
)  # fmt: skip
def test_date_formats_match_strptime(date_format, times):
    texts = [time.strftime(date_format) for time in (*times, datetime(2020, 3, 13, 12, 5))]
    assert list_events(read_times(*texts), "time") == [datetime.strptime(text, date_format) for text in texts]


def test_excel_serials_are_dates_only_in_plausible_range():
    assert list_events(read_times("43894", "43894.5"), "time") == [datetime(2020, 3, 4), datetime(2020, 3, 4, 12)]
    with pytest.raises(DataError, match="set 'time_unit'"):
        read_times("1440", "28800")


def test_ambiguous_date_order_raises_unless_declared():
    with pytest.raises(DataError, match=r"row 1, column 'at': '03/04/2020' could have.*date_format"):
        read_times("03/04/2020", "05/06/2020")
    with pytest.raises(DataError, match=r"row 2, column 'at': '04/13/2020' has the month first"):
        read_times("13/04/2020", "04/13/2020")
    assert list_events(read_times("03/04/2020", date_format="month-first"), "time") == [datetime(2020, 3, 4)]


def test_leading_two_digit_year_raises_unless_declared():
    texts = [f"{20 + day % 2}-03-{day:02}" for day in range(1, 25)]
    with pytest.raises(DataError, match="could have the year first"):
        read_times(*texts)
    assert list_events(read_times(*texts, date_format="year-first"), "time")[0] == datetime(2021, 3, 1)


def test_partially_converted_dates_raise():
    converted_dates = [f"2020-0{day}-03" for day in range(1, 10)]  # the 1st to 9th of March, converted as month-first
    with pytest.raises(DataError, match="swapped"):
        read_times(*converted_dates, *[f"{day}/03/2020" for day in range(13, 22)])


def test_utc_offsets_give_same_instant():
    texts = ["2020-03-29T01:30:00Z", "2020-03-29 01:30:00+00:00", "2020-03-29T03:30+02:00", "2020-03-28 20:30-0500"]
    assert set(list_events(read_times(*texts), "time")) == {datetime(2020, 3, 29, 1, 30)}


def test_mixed_naive_and_zoned_times_require_time_zone():
    texts = ["2020-07-01T10:00Z", "2020-07-01 12:00", "2020-03-29 02:30", "2020-01-01"]
    with pytest.raises(DataError, match=r"row 2, column 'at'.*time_zone ="):
        read_times(*texts)
    records = read_times(*texts, study={"time_zone": "Europe/Paris"})
    summer_time, skipped_time = datetime(2020, 7, 1, 10), datetime(2020, 3, 29, 1, 30)
    day_end = datetime(2019, 12, 31, 23) + DAY_END
    assert list_events(records, "known_at") == [summer_time, summer_time, skipped_time, day_end]
    assert records.parse_time("2020-07-01 12:00", "at") == records.parse_time("2020-07-01T10:00Z", "at")


def test_date_only_value_among_timestamps_is_known_at_day_end():
    day = datetime(2020, 3, 4)
    assert list_events(read_times("2020-03-04"), "known_at") == [day]
    records = read_times("2020-03-04", "2020-03-04 00:00", "2020-03-04 08:00")
    assert list_events(records, "known_at") == [day + DAY_END, day, day + timedelta(hours=8)]


def test_few_unreadable_times_are_rejected_and_many_raise():
    records = read_times("2020-02-30", "2020-01-01 25:00", "", *["2020-01-01"] * 5)
    assert get_row_counts(records, "labs").rejected == {RejectReason.UNREADABLE_TIME: 2, RejectReason.NO_TIME: 1}
    with pytest.raises(DataError, match="'soon' is not a date"):
        read_times(*["soon"] * 4, *["2020-01-01"] * 20)


def test_offsets_accept_numbers_and_elapsed_times():
    records = read_times("-1", "1.5", "48:00", "00:07", time_unit="hours", missing=[-1])
    assert records.events.collect()["time"].to_list() == [-HOUR, 90 * MINUTE, 2 * DAY, 7 * MINUTE]


def test_typed_columns_match_their_text_form():
    rows = pl.DataFrame({"id": [7.0], "at": [date(2020, 3, 4)], "test": [50912.0], "value": [0.1]})
    records = read_records(make_reader_study({"labs": LABS | {"path": rows.cast({"value": pl.Float32})}}))
    assert list_events(records) == list_events(read_labs(("7", "2020-03-04", "50912", "0.1")))


def test_extract_terms_prefixes_negated_findings():
    expected = {"no chest", "no pain", "no chest pain", "no fever", "coughing", "bp", "seen", "by", "seen by"}
    assert set(extract_terms("No chest pain or fever, but coughing.\nBP 120/80, seen by A123")) == expected
    assert set(extract_terms("Denies nausea. Chest pain")) == {"no nausea", "chest", "pain", "chest pain"}
    assert read_codes("Chest pain", "", code=(), text="code") == ["dx/chest", "dx/chest pain", "dx/pain"]
