"""Every source format yields the same events from one small table."""

import bz2
import csv
import gzip
import json
import lzma
import os
import secrets
import sqlite3
import zipfile
from contextlib import closing
from datetime import datetime
from decimal import Decimal
from functools import partial
from pathlib import Path

import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from support.exports import DEATH, LABS, get_row_counts, list_events, make_reader_study, write_csv

from chartcast.core.diagnostics import LOG, Location
from chartcast.core.errors import ChartcastError, DataError
from chartcast.core.reason_codes import Code, RejectReason
from chartcast.core.study import Study
from chartcast.readers import limits, read_records

HEADER = ["id", "at", "test", "value"]
ROWS = [
    ["007", datetime(2020, 3, 4, 8, 30), "Hämoglobin", 13.5],
    ["7", datetime(2020, 3, 14, 9, 0), 'K, "serum"', 1.234],
    ["A1", datetime(2020, 3, 15, 23, 59, 1), "µ-globulin", 1500.0],
]
EXPECTED = [(patient, time, f"labs/{test.lower()}", value) for patient, time, test, value in ROWS]
STANDARD_CSV = "id,at,test,value\n" + "".join(
    f'{patient},{time},"{test.replace('"', '""')}",{value}\n' for patient, time, test, value in ROWS
)


def read_path(path, **keys):
    return read_records(make_reader_study({"labs": LABS | {"path": path} | keys}))


def read_events(path, **keys):
    return list_events(read_path(path, **keys), "patient", "time", "code", "number")


def capture_diagnostic(path, **keys):
    with pytest.raises(DataError) as error:
        read_path(path, **keys)
    return error.value.diagnostic


def write_file(tmp_path, content, name="labs.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("separator", "line_ending"), [(",", "\n"), (";", "\r\n"), ("\t", "\r"), ("|", "\n")])
def test_dialect_is_detected(tmp_path, encoding, separator, line_ending):
    rows = [[*row[:3], str(row[3]).replace(".", "," if separator == ";" else ".")] for row in ROWS]
    path = write_csv(tmp_path / "x.txt", HEADER, rows, encoding, delimiter=separator, lineterminator=line_ending)
    assert read_events(path) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "Lab export, March\n\n" + STANDARD_CSV,
        '"Exported\nby: lab"\nsep=,\n' + STANDARD_CSV,
        STANDARD_CSV.replace("id,at,test,value", " ID,At ,TEST,Value"),
        STANDARD_CSV.replace("\n", ",\n") + "\n,,,,\n  \n",
        "".join(f"{index or ''},,{line}\n" for index, line in enumerate(STANDARD_CSV.splitlines())),
        STANDARD_CSV.replace(',"', ', "'),
        STANDARD_CSV + STANDARD_CSV + "(3 rows)",
    ],
    ids=["title", "quoted title", "header case", "empty cells", "index", "spaces", "concatenated"],
)
def test_nonstandard_csv_is_read(tmp_path, text):
    assert read_events(write_file(tmp_path, text)) == EXPECTED


@pytest.mark.parametrize(("test", "encoding"), [("é", "cp1252"), ('5" cuff', "utf-8"), ("防痹撮功", "utf-8")])
def test_dialect_detection_covers_late_rows(tmp_path, test, encoding):
    text = "id,at,test,value\n" + "1,2020-01-01,k,4\n" * 70_000 + f"2,2020-01-01,{test},5\n3,2020-01-01,k,6\n"
    records = read_path(write_file(tmp_path, text.encode(encoding)))
    assert list_events(records, "code") == ["labs/k", f"labs/{test}", "labs/k"]


@pytest.mark.parametrize("leading_row_count", [0, 10_001])
def test_long_cell_is_read_and_csv_field_size_limit_is_restored(tmp_path, leading_row_count):
    limit = csv.field_size_limit()
    rows = [[index, "2020-01-01", "K", index, ""] for index in range(leading_row_count + 2)]
    rows[leading_row_count][-1] = "x" * (limit + 1)
    records = read_path(write_csv(tmp_path / "labs.csv", [*HEADER, "note"], rows, "utf-16"))
    assert sorted(list_events(records, "number")) == list(range(len(rows)))
    assert get_row_counts(records, "labs").read == len(rows)
    assert csv.field_size_limit() == limit


def test_csv_field_size_limit_is_restored_after_error(tmp_path):
    limit = csv.field_size_limit()
    diagnostic = capture_diagnostic(write_file(tmp_path, STANDARD_CSV + '8,2020-01-01,"K,4\n'))
    assert (diagnostic.code, csv.field_size_limit()) == (Code.UNREADABLE_FILE, limit)


def test_csv_field_size_limit_is_untouched_for_short_cells(tmp_path, monkeypatch):
    monkeypatch.delattr(csv, "field_size_limit")
    assert read_events(write_file(tmp_path, STANDARD_CSV.encode("utf-16"))) == EXPECTED


def test_where_on_streamed_file_preserves_row_counts_and_row_numbers(tmp_path):
    tests = [" K" if index % 1000 == 0 else ["Na", None][index % 2] for index in range(200_000)]
    rows = [[index, "2020-01-01", test, index] for index, test in enumerate(tests)]
    records = read_path(write_csv(tmp_path / "labs.csv", HEADER, rows), where={"test": "k"})
    assert sorted(list_events(records, "number")) == list(range(0, 200_000, 1000))
    assert get_row_counts(records, "labs").rejected == {RejectReason.FILTERED: 199_800}
    rows[150_000][1] = "03/04/2020"
    diagnostic = capture_diagnostic(write_csv(tmp_path / "labs.csv", HEADER, rows), where={"test": "k"})
    assert diagnostic.location == Location("labs", "labs.csv", 150_002, "at")


def test_configured_encoding_is_used(tmp_path):
    path = write_file(tmp_path, "id,at,test,value\n1,2020-01-01,Калий,4\n".encode("cp1251"))
    assert list_events(read_path(path, encoding="cp1251"), "code") == ["labs/калий"]


@pytest.mark.parametrize(("extension", "module"), [("gz", gzip), ("GZ", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_csv_is_read(tmp_path, extension, module):
    assert (
        read_events(write_file(tmp_path, module.compress(STANDARD_CSV.encode()), f"labs.csv.{extension}")) == EXPECTED
    )


def test_zip_ignores_hidden_files(tmp_path):
    with zipfile.ZipFile(tmp_path / "labs.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("export/labs.csv", STANDARD_CSV)
        archive.writestr("__MACOSX/export/._labs.csv", "resource fork")
    assert read_events(tmp_path / "labs.zip") == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labs.csv", "", "labs.csv is empty"),
        ("labs.csv", STANDARD_CSV + "8,2020-01-01,K,4,5\n", "labs.csv, row 5 has more cells than the header"),
        ("labs.csv", STANDARD_CSV + '8,2020-01-01,"K,4\n9,2020-01-01,K,4\n', "Cannot read labs.csv"),
        ("labs.csv", "Title\n" + STANDARD_CSV + "1.2E+11,2020-01-01,K,4\n", "labs.csv, row 6, column 'id'"),
        ("labs.csv", "id,at,test,result\n", "labs.csv has no column 'value'. It has: id, at, test, result"),
        ("labs.csv", "id,at,test,value,value\n", "2 columns named 'value'"),
        ("labs.csv", "id;at;test;value\n1;2020-01-01;K;1.234\n", "decimal ="),
        ("labs.csv.gz", gzip.compress(STANDARD_CSV.encode())[:-12], "Cannot read labs.csv.gz"),
        ("labs.parquet", STANDARD_CSV, "Cannot read labs.parquet"),
        ("labs.xlsx", STANDARD_CSV, "Cannot read labs.xlsx"),
        ("labs.sqlite", STANDARD_CSV, "Cannot read labs.sqlite"),
        ("labs.dta", STANDARD_CSV, "Cannot read labs.dta"),
    ],
    ids=range(12),
)
def test_error_names_file_without_its_directory(tmp_path, name, content, message):
    with pytest.raises(ChartcastError, match=message) as error:
        read_path(write_file(tmp_path, content, name))
    assert str(tmp_path) not in str(error.value)


@pytest.mark.parametrize(
    ("name", "content", "keys", "code", "key"),
    [
        ("labs.csv", "", {}, Code.UNREADABLE_FILE, None),
        ("labs.csv", b"id\n\x81\x8d\x90\x9d\xd8\xd8\xd8\xd8", {}, Code.UNREADABLE_FILE, "tables.labs.encoding"),
        ("labs.xlsx", STANDARD_CSV, {}, Code.UNREADABLE_FILE, None),
        ("labs.xlsx.gz", STANDARD_CSV, {}, Code.UNREADABLE_FILE, "tables.labs.path"),
        ("labs.sqlite", "", {}, Code.MISSING_TABLE, "tables.labs.table"),
        ("labs.sqlite", "", {"query": "SELECT"}, Code.UNREADABLE_FILE, "tables.labs.query"),
    ],
    ids=["empty", "binary", "not a workbook", "compressed workbook", "no table", "invalid query"],
)
def test_source_error_has_code_table_and_key(tmp_path, name, content, keys, code, key):
    diagnostic = capture_diagnostic(write_file(tmp_path, content, name), **keys)
    assert (diagnostic.code, diagnostic.location.table, diagnostic.key) == (code, "labs", key)


def test_missing_file_error_has_path_key(tmp_path):
    diagnostic = capture_diagnostic(tmp_path / "labs.csv")
    assert (diagnostic.code, diagnostic.key) == (Code.MISSING_TABLE, "tables.labs.path")
    dictionary = {"path": tmp_path / "codes.csv", "title": "name"}
    assert (
        capture_diagnostic(write_file(tmp_path, STANDARD_CSV), dictionary=dictionary).key
        == "tables.labs.dictionary.path"
    )


def test_input_over_limit_is_rejected(tmp_path, monkeypatch):
    with pytest.raises(ChartcastError, match="bytes in one line"):
        read_path(write_file(tmp_path, STANDARD_CSV + "x" * 2 * limits.MAX_LINE_BYTES))
    with pytest.raises(ChartcastError, match="more than 20,000 columns"):
        read_path(write_file(tmp_path, ",".join([*HEADER, *map(str, range(limits.MAX_COLUMNS))]) + "\n"))
    with pytest.raises(ChartcastError, match="expands to over"):
        read_path(write_file(tmp_path, gzip.compress(b"\n" * (1 << 20)) * 70, "labs.csv.gz"))
    monkeypatch.setattr(limits, "MAX_CODES", 2)
    with pytest.raises(ChartcastError, match="more than 2 codes in 'test'"):
        read_path(write_file(tmp_path, STANDARD_CSV))


def test_frames_and_parquet_are_read(tmp_path):
    rows = pl.DataFrame(ROWS, schema=HEADER, orient="row")
    rows.write_parquet(tmp_path / "labs.parquet")
    pandas_frame = pd.DataFrame(ROWS, columns=HEADER)
    mixed_frame = pandas_frame.assign(value=["13,5", 1.234, 1500]).astype({"test": "category"}).set_index("id")
    for source in (rows, rows.lazy(), tmp_path / "labs.parquet", pandas_frame, mixed_frame):
        assert read_events(source) == EXPECTED


@pytest.mark.parametrize("extension", ["dta", "sav", "zsav", "xpt"])
def test_stata_spss_and_sas_transport_files_are_read(tmp_path, extension):
    pyreadstat, path = pytest.importorskip("pyreadstat"), tmp_path / f"labs.{extension}"
    writers = {"zsav": partial(pyreadstat.write_sav, compress=True), "xpt": pyreadstat.write_xport}
    write_frame = writers.get(extension) or getattr(pyreadstat, f"write_{extension}")
    write_frame(pd.DataFrame(ROWS, columns=HEADER), str(path))
    assert read_events(path) == EXPECTED


@pytest.mark.parametrize("extension", ["xls", "ods", "sas7bdat"])
def test_fixture_files_are_read(extension):
    """The test dependencies cannot write these. xlwt, odfpy and ReadStat wrote ROWS, the last with times as text."""
    assert read_events(Path(__file__).parent / "formats" / f"labs.{extension}") == EXPECTED


def test_excel_with_title_merged_ids_and_other_sheets_is_read(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "book.xlsx", {"default_date_format": "dd/mm/yyyy hh:mm"}) as workbook:
        workbook.add_worksheet("Read me").write(0, 0, "Nothing here")
        sheet = workbook.add_worksheet("Results")
        sheet.merge_range(0, 1, 0, 4, "Laboratory results")
        extra_rows = [[None, datetime(2020, 4, 1, 8), 50912, "<5"], [None, datetime(2020, 4, 2, 8), "K", 4]]
        sheet.merge_range(5, 1, 6, 1, "")
        for index, row in enumerate([HEADER, *ROWS, *extra_rows]):
            sheet.write_row(2 + index, 1, row)
    records = read_path(tmp_path / "book.xlsx")
    merged_event = ("A1", datetime(2020, 4, 1, 8), "labs/50912", 5)
    assert list_events(records, "patient", "time", "code", "number") == [*EXPECTED, merged_event]
    assert get_row_counts(records, "labs").rejected == {RejectReason.NO_PATIENT_ID: 1}


@pytest.mark.parametrize(("keys", "code"), [({}, Code.AMBIGUOUS_SOURCE), ({"sheet": "x"}, Code.MISSING_TABLE)])
def test_sheet_error_redacts_sheet_names(tmp_path, keys, code):
    with xlsxwriter.Workbook(tmp_path / "book.xlsx") as workbook:
        for name in ("Ann Smith", "Bo Jones"):
            workbook.add_worksheet(name).write_row(0, 0, HEADER)
    diagnostic = capture_diagnostic(tmp_path / "book.xlsx", **keys)
    assert (diagnostic.code, diagnostic.key) == (code, "tables.labs.sheet")
    assert "Smith" in diagnostic.render() and "Smith" not in diagnostic.render(LOG)


@pytest.mark.parametrize("file_count", [3, 30])
def test_pattern_reads_one_file_per_patient(tmp_path, file_count):
    for index in range(file_count):
        header = ["at", "test", "value"] if index else ["Value", "test", "at"]
        row = ["2020-01-01", "K", index] if index else [index, "K", "2020-01-01"]
        write_csv(tmp_path / f"ward-{index % 2}" / f"{index:03}.txt", header, [row], lineterminator="\r\n")
    pattern = tmp_path / "ward-*" / "{id}.txt"
    expected = [(f"{index:03}", index) for index in range(file_count)]
    assert list_events(read_path(pattern), "patient", "number") == expected
    (tmp_path / "ward-0/002.txt").write_bytes(b"at,test,value\r\n2020-01-01,K,1\r\n03/04/2020,K,1")
    assert capture_diagnostic(pattern).location == Location("labs", "002.txt", 3, "at")
    (tmp_path / "ward-0/002.txt").write_text("at,test\n2020-01-01,K\n")
    diagnostic = capture_diagnostic(pattern)
    assert (diagnostic.code, diagnostic.location) == (Code.MISSING_COLUMN, Location("labs", "002.txt", column="value"))


def test_scoring_finds_table_in_another_format_or_by_table_name(tmp_path):
    study = make_reader_study({"labs": LABS | {"path": write_file(tmp_path, STANDARD_CSV, "results.csv")}})
    read_schema, stored_study = read_records(study).read_schema, Study.from_dict(study.to_sanitized_dict())
    for name in ("Results.parquet", "labs.parquet"):
        (directory := tmp_path / f"with-{name}").mkdir()
        pl.DataFrame(ROWS, schema=HEADER, orient="row").write_parquet(directory / name)
        records = read_records(stored_study, directory, read_schema)
        assert list_events(records, "patient", "time", "code", "number") == EXPECTED


def test_sqlite_quotes_names_and_is_read_only(tmp_path):
    path, sql_like_name = tmp_path / "export #1.sqlite", 'x"; DROP TABLE labs; --'
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE labs (id, at, test, value)")
        rows = [[patient, str(time), test, value] for patient, time, test, value in ROWS]
        database.executemany("INSERT INTO labs VALUES (?, ?, ?, ?)", rows)
        database.execute('CREATE VIEW "x""; DROP TABLE labs; --" AS SELECT * FROM labs')
    assert read_events(path) == read_events(path, table=sql_like_name) == EXPECTED
    assert read_events(path, query="SELECT * FROM labs WHERE test LIKE 'K%'; ") == EXPECTED[1:2]
    assert capture_diagnostic(path, query="DELETE FROM labs RETURNING *").code is Code.UNREADABLE_FILE
    assert read_events(path) == EXPECTED


def test_sanitized_study_has_no_server_address_or_query():
    study = make_reader_study({"labs": LABS | {"path": "postgresql://ann@db.internal/ehr", "query": "SELECT secret"}})
    assert not any(word in json.dumps(study.to_sanitized_dict()) for word in ("ann@", "internal", "secret"))


@pytest.mark.parametrize("address", ["postgresql://ann:hunter2@db/ehr", "postgresql://db/ehr?password=hunter2"])
def test_password_in_study_is_rejected_and_not_shown(address):
    with pytest.raises(ChartcastError, match="PGPASSWORD") as error:
        make_reader_study({"labs": LABS | {"path": address}})
    assert "hunter2" not in str(error.value)


@pytest.fixture
def postgres():
    """The address of a server, and a temporary schema that holds the labs table."""
    address = os.environ.get("CHARTCAST_POSTGRES") or pytest.skip("CHARTCAST_POSTGRES does not name a server")
    psycopg, schema = pytest.importorskip("psycopg"), f"test_{secrets.token_hex(4)}"
    with psycopg.connect(address, autocommit=True) as database:
        database.execute(f"CREATE SCHEMA {schema}")
        database.execute(f"CREATE TABLE {schema}.labs (id text, at timestamp, test text, value numeric)")
        rows = [[*row[:3], Decimal(str(row[3]))] for row in ROWS]
        database.cursor().executemany(f"INSERT INTO {schema}.labs VALUES (%s, %s, %s, %s)", rows)
        database.execute(f"CREATE SEQUENCE {schema}.counter")
        yield address, schema
        database.execute(f"DROP SCHEMA {schema} CASCADE")


def test_postgres_quotes_names_and_is_read_only(postgres):
    address, schema = postgres
    assert read_events(address, table=f"{schema}.labs") == EXPECTED
    timezone_query = (
        f"SELECT id, at AT TIME ZONE 'UTC' AS at, test, value::float8 FROM {schema}.labs WHERE test LIKE 'K%'"
    )
    assert read_events(address, query=timezone_query) == EXPECTED[1:2]
    assert capture_diagnostic(address, table=f'{schema}.labs"; DROP TABLE labs; --').code is Code.MISSING_TABLE
    with pytest.raises(ChartcastError, match="read-only"):
        read_path(address, query=f"SELECT *, nextval('{schema}.counter') FROM {schema}.labs")


def test_omop_is_read_from_postgres(postgres):
    address, schema = postgres
    with pytest.importorskip("psycopg").connect(address, autocommit=True) as database:
        database.execute(f"SET search_path TO {schema}")
        database.execute("CREATE TABLE person AS SELECT 1 person_id, 8507 gender_concept_id, 1950 year_of_birth")
        database.execute("CREATE TABLE death (person_id integer, death_date date)")
        database.execute(
            "CREATE TABLE measurement AS SELECT 1 person_id, 7 measurement_concept_id, "
            "DATE '2020-03-04' measurement_date, 1.250 value_as_number"
        )
    data = {"layout": "omop", "path": address, "database_schema": schema}
    events = list_events(read_records(Study.from_dict({"data": data, "task": DEATH})), "code", "number", "text")
    assert events == [("labs/7", 1.25, None), ("patients.sex", None, "male")]


def test_wrong_password_is_not_shown(postgres, monkeypatch):
    if not os.environ.get("PGPASSWORD"):
        pytest.skip("the server requires no password")
    monkeypatch.setenv("PGPASSWORD", "hunter2")
    with pytest.raises(ChartcastError, match="PGPASSWORD") as error:
        read_path(postgres[0], table=f"{postgres[1]}.labs")
    assert "hunter2" not in str(error.value)
