"""Every reading error has a code, a location and the study key that resolves it, and can be redacted."""

import polars as pl
import pytest
from support.exports import LABS, make_reader_study, make_text_frame, write_csv

from chartcast.core.diagnostics import LOG, Location
from chartcast.core.errors import DataError, ParameterError, StudyError
from chartcast.core.reason_codes import Code
from chartcast.readers import limits, read_records

SECRET = "zq81763"
VALID_LAB_ROW = {"id": SECRET, "at": "2020-01-01", "test": "k", "value": "4"}
LABEL_TASK = {"predict_at": "0d", "outcomes": {"y": {"table": "labs", "event": "y"}}}
STROKE_TASK = {
    "predict_at": "2019-01-01",
    "horizons": "1y",
    "follow_up": "2021-01-01",
    "outcomes": {"stroke": {"table": "labs", "codes": "I63", "earlier": "exclude"}},
}


def make_labs(columns, **keys):
    """Return a table `labs` in which `columns` replace, or add to, the columns of a valid row."""
    return {"labs": LABS | {"path": pl.DataFrame(VALID_LAB_ROW | columns)} | keys}


def make_patients(header, *rows, **keys):
    return {"patients": {"path": make_text_frame(header, *rows), "patient": "id"} | keys}


def make_location(table, row=None, column=None):
    return Location(table, f"table '{table}'", row, column)


def make_case(name, tables, code, location, key, *, task=None, cell=SECRET):
    """`cell` is the text from the records that the redacted message must not contain."""
    return pytest.param(tables, task, code, location, key, cell, id=name)


IDS = [f"{SECRET}{index}" for index in range(30)]
CASES = [
    make_case(
        "missing column", make_labs({SECRET: ["1"]}, value="result"),
        Code.MISSING_COLUMN, make_location("labs", column="result"), "tables.labs.value",
    ),
    make_case(
        "missing outcome column", make_labs({SECRET: ["1"]}),
        Code.MISSING_COLUMN, make_location("labs", column="y"), None, task=LABEL_TASK,
    ),
    make_case(
        "missing dictionary column",
        make_labs({"id": IDS}, dictionary={"path": make_text_frame(f"test {SECRET}"), "title": "label"}),
        Code.MISSING_COLUMN, make_location("labs", column="label"), "tables.labs.dictionary",
    ),
    make_case(
        "ambiguous column", make_labs({"Unit": ["g"], "UNIT": ["g"]}, unit="unit"),
        Code.AMBIGUOUS_SOURCE, make_location("labs", column="unit"), None,
    ),
    make_case("missing path", {"labs": LABS}, Code.MISSING_TABLE, Location("labs"), "tables.labs.path"),
    make_case(
        "nested column", make_labs({"value": [{SECRET: 1}]}),
        Code.INVALID_VALUE, make_location("labs", column="value"), None,
    ),
    make_case(
        "mostly missing ids", make_labs({"id": [SECRET, *[None] * 60]}),
        Code.INVALID_VALUE, make_location("labs", 2, "id"), "tables.labs.patient",
    ),
    make_case(
        "id lost digits", make_labs({"id": ["1", "1.23457E+11"]}),
        Code.INVALID_VALUE, make_location("labs", 2, "id"), None, cell="23457",
    ),
    make_case(
        "invalid order", make_labs({"at": ["1", SECRET]}, time=None, order="at"),
        Code.INVALID_VALUE, make_location("labs", 2, "at"), "tables.labs.order",
    ),
    make_case(
        "invalid code version", make_labs({"version": ["9", SECRET]}, code_version="version"),
        Code.INVALID_VALUE, make_location("labs", 2, "version"), "tables.labs.code_version",
    ),
    make_case(
        "invalid outcome", make_labs({"y": ["1", SECRET]}),
        Code.INVALID_VALUE, make_location("labs", 2, "y"), "task.outcomes", task=LABEL_TASK,
    ),
    make_case(
        "unreadable number", make_labs({"value": ["4", "(817.63)"]}),
        Code.INVALID_VALUE, make_location("labs", 2, "value"), "tables.labs.missing", cell="817",
    ),
    make_case(
        "unreadable date", make_labs({"at": ["2020-01-01", SECRET]}),
        Code.INVALID_VALUE, make_location("labs", 2, "at"), "tables.labs.date_format",
    ),
    make_case(
        "unreadable offset", make_labs({"at": ["1", SECRET]}, time_unit="days"),
        Code.INVALID_VALUE, make_location("labs", 2, "at"), "tables.labs.time_unit",
    ),
    make_case(
        "unreadable outcome date", make_labs({"at": [*["2020-01-01"] * 99, SECRET], "test": "I63"}),
        Code.INVALID_VALUE, make_location("labs", 100, "at"), "tables.labs.date_format", task=STROKE_TASK,
    ),
    make_case(
        "ambiguous decimal mark", make_labs({"value": ["4", "8,176"]}),
        Code.AMBIGUOUS_VALUE, make_location("labs", 2, "value"), "tables.labs.decimal", cell="176",
    ),
    make_case(
        "ambiguous date order", make_labs({"at": ["03/04/2020"]}),
        Code.AMBIGUOUS_VALUE, make_location("labs", 1, "at"), "tables.labs.date_format", cell="2020",
    ),
    make_case(
        "mixed date orders", make_labs({"at": ["13/04/2020", "04/13/2020"]}),
        Code.AMBIGUOUS_VALUE, make_location("labs", 2, "at"), "tables.labs.date_format", cell="2020",
    ),
    make_case(
        "possible year first", make_labs({"at": [f"21-03-{day:02}" for day in range(1, 25)]}),
        Code.AMBIGUOUS_VALUE, make_location("labs", 1, "at"), "tables.labs.date_format", cell="21-03",
    ),
    make_case(
        "partially converted dates", make_labs({"at": [*(f"2020-0{day}-03" for day in range(1, 7)), "13/03/2020"]}),
        Code.AMBIGUOUS_VALUE, make_location("labs", 7, "at"), None, cell="2020",
    ),
    make_case(
        "ambiguous century", make_patients("id born", (SECRET, "14/03/50"), birth="born"),
        Code.AMBIGUOUS_VALUE, make_location("patients", 1, "born"), None, cell="14/03",
    ),
    make_case(
        "missing time zone", make_labs({"at": ["2020-07-01T10:00Z", "2020-07-01 12:00"]}),
        Code.AMBIGUOUS_VALUE, make_location("labs", 2, "at"), "time_zone", cell="2020",
    ),
    make_case(
        "mixed time axes", make_labs({}) | {"vitals": make_labs({"at": ["3"]}, time_unit="days")["labs"]},
        Code.TIME_AXIS_MISMATCH, make_location("vitals", column="at"), "tables.vitals.time_unit",
    ),
    make_case(
        "differently formatted ids",
        make_patients("id", *[(f"0{patient_id}",) for patient_id in IDS]) | make_labs({"id": IDS}),
        Code.ID_MISMATCH, make_location("patients"), None,
    ),
    make_case(
        "disjoint ids",
        make_patients("id", *[(f"v{patient_id}",) for patient_id in IDS]) | make_labs({"id": IDS}),
        Code.ID_MISMATCH, make_location("labs", column="id"), "tables.labs.patient",
    ),
    make_case(
        "conflicting static column", make_patients("id sex", (SECRET, "F"), (SECRET, SECRET), columns="sex"),
        Code.CONFLICTING_VALUES, make_location("patients", 2, "sex"), "tables.patients.time",
    ),
    make_case(
        "conflicting static code", make_labs({"value": ["4", SECRET]}, static="k"),
        Code.CONFLICTING_VALUES, make_location("labs", 2, "value"), "tables.labs.static",
    ),
    make_case(
        "too many codes", make_labs({"test": IDS}),
        Code.LIMIT_EXCEEDED, make_location("labs", column="test"), "tables.labs.code",
    ),
    make_case(
        "too many columns", make_labs({name: ["1"] for name in IDS}),
        Code.LIMIT_EXCEEDED, make_location("labs"), None,
    ),
    make_case(
        "undated age", make_patients("id age", (SECRET, "70"), age="age") | make_labs({}),
        Code.INVALID_STUDY, make_location("patients", column="age"), "tables.patients.age_at",
    ),
]  # fmt: skip


@pytest.mark.parametrize(("tables", "task", "code", "location", "key", "cell"), CASES)
def test_error_has_code_location_and_key_and_redacts_cells(monkeypatch, tables, task, code, location, key, cell):
    monkeypatch.setattr(limits, "MAX_CODES", 20)
    monkeypatch.setattr(limits, "MAX_COLUMNS", 20)
    study = make_reader_study(tables, task)
    with pytest.raises(StudyError if code is Code.INVALID_STUDY else DataError) as raised:
        read_records(study)
    diagnostic = raised.value.diagnostic
    assert (diagnostic.code, diagnostic.location, diagnostic.key) == (code, location, key)
    assert cell not in diagnostic.render(LOG)


def test_overlong_row_error_has_file_and_row(tmp_path):
    path = write_csv(tmp_path / "labs.csv", VALID_LAB_ROW, [VALID_LAB_ROW.values(), [*VALID_LAB_ROW.values(), "5"]])
    with pytest.raises(DataError) as raised:
        read_records(make_reader_study({"labs": LABS | {"path": path}}))
    diagnostic = raised.value.diagnostic
    assert (diagnostic.code, diagnostic.location) == (Code.UNREADABLE_FILE, Location("labs", "labs.csv", 3))


def test_cell_error_redacts_name_of_per_patient_file(tmp_path):
    write_csv(tmp_path / "a1.csv", ["at", "test", "value"], [["2020-01-01", "k", "4"]])
    write_csv(tmp_path / f"{SECRET}.csv", ["at", "test", "value"], [["soon", "k", "4"]])
    with pytest.raises(DataError, match=rf"^{SECRET}\.csv, row 2, column 'at'") as raised:
        read_records(make_reader_study({"labs": LABS | {"path": tmp_path / "{id}.csv"}}))
    assert SECRET not in raised.value.diagnostic.render(LOG)


def test_absent_table_error_names_table(tmp_path):
    study = make_reader_study({"labs": LABS})
    for data, expected_key in (({}, None), (tmp_path, "tables.labs.path")):
        with pytest.raises(DataError) as raised:
            read_records(study, data)
        diagnostic = raised.value.diagnostic
        assert (diagnostic.code, diagnostic.location) == (Code.MISSING_TABLE, Location("labs"))
        assert diagnostic.key == expected_key


def test_invalid_data_argument_names_parameter(tmp_path):
    for data in ([VALID_LAB_ROW], tmp_path / "absent"):
        with pytest.raises(ParameterError) as raised:
            read_records(make_reader_study({"labs": LABS}), data)
        assert raised.value.diagnostic.parameters == ["data"]
        assert SECRET not in str(raised.value)
