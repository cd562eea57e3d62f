"""Normalization of rows: their patient, the time at which they are known, and the accounting of rejected rows."""

import json
from datetime import datetime

import polars as pl
import pytest
from support.exports import (
    DAY_END,
    LABS,
    get_role_values,
    get_row_counts,
    list_events,
    make_reader_study,
    make_text_frame,
    read_labs,
    to_datetime,
)

from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code, RejectReason
from chartcast.core.records import EVENT_SCHEMA, ReadSchema
from chartcast.core.time import DAY, YEAR
from chartcast.readers import read_records

DEATH_TASK = {
    "predict_at": {"table": "patients", "column": "index"},
    "horizons": "1y",
    "outcomes": {"death": {"table": "patients", "event": "died", "time": "last_contact"}},
}


def read_patients(*rows, header="id sex", **keys):
    table = {"path": make_text_frame(header, *rows), "patient": "id", "columns": "sex"} | keys
    return read_records(make_reader_study({"p": table}))


def test_duplicate_row_counts_once_and_repeated_result_twice():
    rows = [("1", "2020-01-01", "K", "4", "a"), ("1.0", "2020-01-01", "k ", "4.0", "a")]
    rows += [("1", "2020-01-01", "K", "4", "b"), ("1", "2020-01-01", "K", "5", "a")]
    for padding_count in (0, 600):  # small and large tables take different code paths
        padding_rows = [(f"p{index}", "2020-01-01", "K", "9", "a") for index in range(padding_count)]
        records = read_labs(*rows, *padding_rows, header="id at test value sample")
        assert list_events(records, "number")[:4] == [4, 4, 5, 9][: 3 + bool(padding_count)]
        assert get_row_counts(records, "labs").rejected == {RejectReason.DUPLICATE_ROW: 1}
        assert records.events.collect_schema() == EVENT_SCHEMA


def test_rows_without_patient_id_do_not_affect_inference():
    rows = [("", "(date)", "", "1,5"), (None,) * 4, ("Total", "", "", "9"), ("1", "2020-01-01", "K", "1.234")]
    records = read_labs(*rows)
    assert list_events(records, "patient", "number") == [("1", 1.234)]
    assert get_row_counts(records, "labs").rejected == {RejectReason.NO_PATIENT_ID: 2, RejectReason.EMPTY_ROW: 1}
    with pytest.raises(DataError, match="merged cells"):
        read_labs(rows[-1], *[(None, "2020-01-01", "K", "1")] * 60)


def test_where_filters_rows_before_parsing():
    rows = [("1", "2020-01-01", "K", "4", "Final"), ("2", "junk", "K", "5", "draft")]
    records = read_labs(*rows, header="id at test value status", where={"status": "final"})
    assert records.patients["id"].to_list() == ["1"]
    assert get_row_counts(records, "labs").rejected == {RejectReason.FILTERED: 1}


@pytest.mark.parametrize(
    ("format_id", "problem"), [("{:04}".format, "format the ids of 30 patients"), ("v{}".format, "share only")]
)
def test_tables_with_mismatched_ids_raise(format_id, problem):
    patient_rows = make_text_frame("id sex", *[(format_id(index), "F") for index in range(1, 31)])
    patients = {"path": patient_rows, "patient": "id", "columns": "sex"}
    labs = make_text_frame("id at test value", *[(str(index), "2020-01-01", "K", "4") for index in range(1, 31)])
    with pytest.raises(DataError, match=f"table 'patients' and table 'labs' {problem}"):
        read_records(make_reader_study({"patients": patients, "labs": LABS | {"path": labs}}))


def test_static_rows_merge_unless_they_conflict():
    records = read_patients(("1", "F", "a"), ("1", "f", "b"), ("2", "", "a"), ("2", "M", "a"), header="id sex x")
    assert list_events(records, "patient", "text", "known_at") == [("1", "f", "always"), ("2", "m", "always")]
    with pytest.raises(DataError, match=r"row 3, column 'sex': this patient has another value in .*row 1"):
        read_patients(("1", "F"), ("2", "F"), ("1", "M"))


def test_static_codes_are_timeless_and_ignored_codes_are_dropped():
    rows = [("1", "2020-01-01", "Height", "170"), ("1", "2020-01-02", "K", "4"), ("1", "2020-01-01", "RecordID", "1")]
    records = read_labs(*rows, static="hei*", ignore="recordid")
    assert list_events(records, "code", "known_at") == [("labs/k", datetime(2020, 1, 2)), ("labs/height", "always")]
    with pytest.raises(DataError, match="another value"):
        read_labs(*rows, ("1", "2021-01-01", "Height", "150"), static="height")


def test_known_at_is_never_before_time():
    stored_dates = {"a": "2020-01-05", "b": "", "c": "2020-01-01"}
    rows = [(patient_id, "2020-01-02", "K", "4", stored) for patient_id, stored in stored_dates.items()]
    records = read_labs(*rows, header="id at test value stored", known_at="stored")
    assert [known_at.day for known_at in list_events(records, "known_at")] == [5, 2, 2]


def test_birth_comes_from_date_or_dated_age():
    from_date = read_patients(("1", "F", "1950-03-04"), header="id sex born", birth="born")
    assert to_datetime(from_date.patients["birth"][0]) == datetime(1950, 3, 4)
    from_age = read_patients(("1", "F", "> 89", "2150"), header="id sex age year", age="age", age_at="year")
    assert to_datetime(from_age.patients["birth"][0] + 89 * YEAR) == datetime(2150, 1, 1)
    assert list_events(from_age, "code") == ["p.sex"]
    with pytest.raises(DataError, match="either century"):
        read_patients(("1", "F", "14/03/50"), header="id sex born", birth="born")


@pytest.fixture
def visits_table():
    rows = make_text_frame(
        "id visit from to route ward",
        ("1", "a", "2020-01-01 08:00", "2020-01-03", "ER", "W1"),
        ("1", "b", "2020-02-01 08:00", "", "GP", "W2"),
        ("1", "c", "2020-03-05 08:00", "2020-03-01", "GP", "W3"),
    )
    keys = {"visit": "visit", "time": "from", "end": "to", "columns": ["route", "ward"], "known_at_start": "route"}
    return {"path": rows, "patient": "id"} | keys


def test_visit_contents_are_known_at_visit_end(visits_table):
    rows = [("1", "a", "I10"), ("1", "b", "I21"), ("1", "z", "I50"), ("2", "a", "I63")]
    diagnoses = {"path": make_text_frame("id visit code", *rows), "patient": "id", "visit": "visit", "code": "code"}
    records = read_records(make_reader_study({"visits": visits_table, "dx": diagnoses}))
    end = datetime(2020, 1, 3) + DAY_END
    assert list_events(records, "code", "text", "known_at") == [
        ("visits.route", "er", datetime(2020, 1, 1, 8)),
        ("dx/i10", None, end),
        ("visits.ward", "w1", end),
        ("visits.route", "gp", datetime(2020, 2, 1, 8)),
    ]
    assert get_row_counts(records, "dx").rejected == {RejectReason.UNKNOWN_VISIT: 2, RejectReason.OPEN_VISIT: 1}
    assert get_row_counts(records, "visits").rejected == {RejectReason.END_BEFORE_START: 1}
    assert list(map(to_datetime, records.visits["end"])) == [end, None]


def test_known_at_visit_end_defers_codes_dated_at_admission(visits_table):
    rows = [("1", "a", "2020-01-01 08:00", "I10"), ("1", "", "2020-01-01 09:00", "I21")]
    codes = make_text_frame("id visit at code", *rows)
    table = {"path": codes, "patient": "id", "visit": "visit", "time": "at", "code": "code", "known_at_visit_end": True}
    records = read_records(make_reader_study({"visits": visits_table, "dx": table}))
    known_at = dict(list_events(records, "code", "known_at"))
    assert (known_at["dx/i10"], known_at["dx/i21"]) == (datetime(2020, 1, 3) + DAY_END, datetime(2020, 1, 1, 9))


def test_order_is_sorted_numerically():
    rows = make_text_frame("id n code", ("1", "100", "c"), ("1", "9", "a"), ("1", "10.0", "b"), ("2", "500", "a"))
    records = read_records(make_reader_study({"v": {"path": rows, "patient": "id", "order": "n", "code": "code"}}))
    assert records.read_schema.time_axis == "order"
    visit_days = records.visits.select("visit", pl.col("start") // DAY).rows()
    assert visit_days == [("9", 0), ("10", 1), ("100", 2), ("500", 0)]
    assert list_events(records, "code", "visit")[:3] == [("v/a", "9"), ("v/b", "10"), ("v/c", "100")]


def test_mixed_time_axes_raise():
    dates = LABS | {"path": make_text_frame("id at test value", ("1", "2020-01-01", "K", "4"))}
    offsets = LABS | {"path": make_text_frame("id at test value", ("1", "-3", "K", "4")), "time_unit": "days"}
    with pytest.raises(DataError, match=r"'b', column 'at' holds offsets.*'a', column 'at' holds dates"):
        read_records(make_reader_study({"a": dates, "b": offsets}))


def test_unreadable_outcome_time_raises():
    rows = [(str(index), "2020-01-01", "0", "2021-01-01") for index in range(99)] + [("x", "2020-01-01", "1", "May")]
    patients = {"path": make_text_frame("id index died last_contact", *rows), "patient": "id"}
    with pytest.raises(DataError, match="row 100, column 'last_contact'"):
        read_records(make_reader_study({"patients": patients}, DEATH_TASK))
    rows = [(str(index), "2020-01-01", "I10") for index in range(99)] + [("1", "May", "I63.9")]
    codes = make_text_frame("id at code", *rows)
    stroke = {"table": "dx", "codes": "I63*", "earlier": "exclude"}
    task = {"predict_at": "2019-01-01", "horizons": "1y", "follow_up": "2021-01-01", "outcomes": {"stroke": stroke}}
    with pytest.raises(DataError, match=r"row 100, column 'at'.*an outcome"):
        read_records(make_reader_study({"dx": {"path": codes, "patient": "id", "time": "at", "code": "code"}}, task))


@pytest.fixture
def training_data():
    """A study and its records, with day-first dates, decimal commas, a unit, and diagnoses dated at midnight."""
    patients = [(f"secret{index}", "13/01/2020 09:00", "F", "0", "20/01/2021", f"Person{index}") for index in range(12)]
    labs = [(patient_id, "13/01/2020 08:00", "urea", "5,2", "mmol/L") for patient_id, *_ in patients]
    labs += [("secret0", "13/01/2020 08:00", "raretest", "1", "rareunit")]
    patient_rows = make_text_frame("id index sex died last_contact person", *patients)
    diagnosis_rows = make_text_frame("id at code", ("secret0", "2020-01-01 00:00", "I10"))
    tables = {
        "patients": {"path": patient_rows, "patient": "id", "columns": "sex"},
        "labs": LABS | {"path": make_text_frame("id at test value unit", *labs), "unit": "unit"},
        "dx": {"path": diagnosis_rows, "patient": "id", "time": "at", "code": "code"},
    }
    study = make_reader_study(tables, DEATH_TASK, validation={"group": "person"})
    return study, read_records(study)


@pytest.fixture
def request_rows():
    return {
        "patients": [{"id": 7, "index": "03/04/2020 09:00", "sex": "M"}],
        "labs": [
            {"id": "7", "at": "02/04/2020 08:00", "test": "Urea", "value": "1,234", "unit": "mg/dL"},
            {"id": "7", "at": "02/04/2020 09:00", "test": "Urea", "value": 2.345},
        ],
        "dx": [{"id": 7, "at": "2020-04-03 00:00", "code": "I10"}],
    }


def test_read_schema_omits_ids_and_rare_variables(training_data):
    _, records = training_data
    serialized = json.dumps(records.read_schema.model_dump(mode="json"))
    assert "secret" not in serialized and "rare" not in serialized
    assert ReadSchema.model_validate_json(serialized) == records.read_schema


def test_scoring_uses_formats_from_read_schema(training_data, request_rows):
    study, records = training_data
    assert list_events(read_records(study, request_rows, records.read_schema), "code", "number", "known_at")[:3] == [
        ("labs/urea [mg/dl]", 1.234, datetime(2020, 4, 2, 8)),
        ("labs/urea", 2.345, datetime(2020, 4, 2, 9)),
        ("dx/i10", None, datetime(2020, 4, 3) + DAY_END),
    ]


def test_scoring_accepts_empty_table_but_not_absent_table_or_column(training_data, request_rows):
    study, records = training_data
    scoring_records = read_records(study, request_rows | {"labs": [], "dx": []}, records.read_schema)
    assert list_events(scoring_records, "code") == ["patients.sex"]
    with pytest.raises(DataError, match="no table 'dx'") as raised:
        read_records(study, request_rows | {"dx": None}, records.read_schema)
    assert raised.value.diagnostic.code is Code.MISSING_TABLE
    with pytest.raises(DataError, match="no column 'sex'"):
        read_records(study, request_rows | {"patients": [{"id": 7, "index": "2020-01-01"}]}, records.read_schema)
    with pytest.raises(DataError, match="no column 'died'"):
        read_records(study, request_rows, records.read_schema, with_outcomes=True)


def test_scoring_applies_time_zone_of_other_site(training_data, request_rows):
    study, records = training_data
    request_rows["labs"][0]["at"] = "2020-04-02T06:00Z"
    site_study = study.model_copy(update={"time_zone": "Europe/Paris"})
    site_records = read_records(site_study, request_rows, records.read_schema)
    assert list_events(site_records, "time")[:2] == [datetime(2020, 4, 2, 6), datetime(2020, 4, 2, 7)]


def test_patient_absent_from_static_tables_is_not_listed(training_data, request_rows):
    study, records = training_data
    request_rows["dx"][0]["id"] = 8
    patients = read_records(study, request_rows, records.read_schema).patients
    assert patients.select("id", "listed").rows() == [("7", True), ("8", False)]


def test_group_ids_keep_their_case(training_data):
    study, records = training_data
    assert get_role_values(records, "patients", study.list_validation_columns()[0])["secret3"] == "Person3"


def test_dictionary_adds_descriptions_without_merging_codes():
    entries = [("1", "Glucose", "Blood"), ("2", "Glucose", "Urine"), ("3", "Rare", "Blood")]
    dictionary = {"path": make_text_frame("item label fluid", *entries), "code": "item", "title": ["label", "fluid"]}
    rows = [(str(index), "2020-01-01", test, "5") for index in range(11) for test in "12"]
    read_schema = read_labs(*rows, ("1", "2020-01-01", "3", "5"), dictionary=dictionary).read_schema
    assert read_schema.descriptions == {"labs/1": "Glucose, Blood", "labs/2": "Glucose, Urine"}
    assert read_schema.describe_variable("labs/1 [g/l]") == "labs/1 [g/l] (Glucose, Blood)"


def test_many_distinct_codes_stay_in_long_format():
    rows = pl.select(id=pl.int_range(100_000) % 1000, code=pl.format("c{}", pl.int_range(100_000)))
    events = read_records(make_reader_study({"dx": {"path": rows, "patient": "id", "code": "code"}})).events.collect()
    assert events.shape == (100_000, len(EVENT_SCHEMA)) and events["code"].n_unique() == 100_000
