"""Data that spills to disk must give the same results as data that stays in memory."""

import gc
import pickle
from contextlib import contextmanager
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support.exports import LABS, list_events, make_reader_study, make_text_frame
from support.factories import get_simulation, make_simulated_study, replace_study_keys

import chartcast
from chartcast import synthetic
from chartcast.core import cohort as cohort_module
from chartcast.core.errors import DataError, StorageError
from chartcast.core.features import FeatureOptions
from chartcast.core.history import EventFile, History
from chartcast.core.reason_codes import ParseNote, RejectReason
from chartcast.core.storage import spill_store
from chartcast.core.storage.temp_directory import use_temp_root
from chartcast.features.cohort_statistics import take_snapshot
from chartcast.features.vocabulary import Vocabulary
from chartcast.readers import read_records
from chartcast.readers.raw import batch_loader, timestamp_encoding
from chartcast.readers.raw.column_selection import open_columns
from chartcast.readers.sources import compression, dialect
from chartcast.readers.table_resolver import TableResolver
from chartcast.workflow.dataset import Dataset
from chartcast.workflow.meds_export import write_meds

PATIENT_COUNT = 60


@pytest.fixture
def temp_root(tmp_path):
    (directory := tmp_path / "spill").mkdir()
    with use_temp_root(directory):
        yield directory


@pytest.fixture
def force_spill(temp_root, monkeypatch):
    """A context manager that lowers the size limits until a small export spills in parts of `part_cells` cells."""

    @contextmanager
    def lower_limits(part_cells):
        with monkeypatch.context() as patch:
            patch.setattr(spill_store, "MAX_IN_MEMORY_CELLS", part_cells // 2)
            patch.setattr(spill_store, "MAX_PART_CELLS", part_cells)
            patch.setattr(batch_loader, "ROW_BATCH_SIZE", part_cells // 10)
            yield

    return lower_limits


def make_irregular_tables():
    """Return tables of shuffled rows, in which only the last rows determine the date order and the decimal mark."""
    rng = np.random.default_rng(0)
    ids = list(map(str, range(1, PATIENT_COUNT + 1)))

    def choose_one(*choices):
        return choices[rng.integers(len(choices))]

    labs = [
        (
            choose_one(patient_id, f"{patient_id}.0", f" {patient_id}"),
            f"0{rng.integers(1, 10)}/0{rng.integers(1, 10)}/2020",
            choose_one("urea", "Urea ", "sodium", "comment"),
            choose_one("1,234", "5,678", "7", "8", "9", "<2", "NEG", None),
            choose_one("mmol/l", "mmol/L", "mmol/l", "mg/dl", None),
            choose_one("final", "final", "final", "cancelled"),
        )
        for patient_id in rng.choice(ids, 900)
    ]
    labs += [*labs[:20], (None, "01/01/2020", "urea", "1", None, "final"), ("1", "soon", "urea", "1", None, "final")]
    labs += [("2", "13/01/2020", "urea", "5,2", None, "final"), ("2", "01/13/2020", "urea", "5.2", None, "cancelled")]
    vitals = pl.DataFrame(
        {
            "id": rng.integers(1, PATIENT_COUNT + 1, 700),
            "at": [date(2020, 1, 1) + timedelta(days=int(day)) if day else None for day in rng.integers(0, 50, 700)],
            "pulse": [choose_one(60.5, 72.0, -1.0, None, float("nan")) for _ in range(700)],
            "awake": [choose_one(True, False, None) for _ in range(700)],
        }
    )
    visits = [
        (patient_id, f"v{patient_id}-{month}", f"2020-0{month}-01", choose_one(f"2020-0{month}-05", None))
        for month in (1, 2)
        for patient_id in ids
    ]
    diagnoses = [
        (patient_id, f"v{patient_id}-{choose_one(1, 2, 3)}", choose_one("I10;E11.9", "i10", "K25.0;"))
        for patient_id in rng.choice(ids, 200)
    ]
    patients = [(patient_id, "1950-01-01", sex) for sex in (None, "F") for patient_id in ids[5:]]
    return {
        "patients": {
            "path": make_text_frame("id born sex", *patients),
            "patient": "id",
            "columns": "sex",
            "birth": "born",
        },
        "labs": LABS
        | {"path": make_text_frame("id at test value unit status", *labs), "unit": "unit"}
        | {"where": {"status": "final"}, "ignore": ["comment"]},
        "vitals": {"path": vitals, "patient": "id", "time": "at", "columns": ["pulse", "awake"], "missing": ["-1"]},
        "visits": {
            "path": make_text_frame("id visit in out", *visits),
            "patient": "id",
            "visit": "visit",
            "time": "in",
            "end": "out",
        },
        "dx": {"path": make_text_frame("id visit icd", *diagnoses), "patient": "id", "visit": "visit"}
        | {"code": "icd", "code_separator": ";"},
    }


def test_sharded_read_matches_in_memory_read(force_spill, temp_root):
    study = make_reader_study(make_irregular_tables())
    expected = read_records(study)
    assert not list(temp_root.iterdir())
    with force_spill(1000):
        actual = read_records(study)
    assert len(actual.shards) > 5
    assert len(expected.row_counts[1].rejected) >= 6
    assert ParseNote.OTHER_UNIT in expected.row_counts[1].parse_notes
    assert repr(actual.row_counts) == repr(expected.row_counts)
    assert actual.read_schema == expected.read_schema
    assert list_events(actual) == list_events(expected)
    assert_frame_equal(actual.patients, expected.patients)
    assert_frame_equal(actual.visits, expected.visits)


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("patients", [("55", "1950-01-01", "M"), ("10", "1950-01-01", "M")], "row 111, column 'sex'"),
        ("labs", [("9", "01/14/2020", "urea", "1", None, "final")], "row 925, column 'at'"),
        ("labs", [("9", "01/01/2020", "urea", "1.5", None, "final")], "a decimal mark or a thousands separator"),
        ("labs", [("9", "never", "urea", "1", None, "final")] * 200, "201 of 8"),
        ("labs", [("1.23457E+11", "01/01/2020", "urea", "1", None, "final")], "row 925, column 'id'"),
    ],
)
def test_sharded_read_raises_same_error_and_leaves_no_files(force_spill, temp_root, name, rows, message):
    tables = make_irregular_tables()
    valid_rows = tables[name]["path"]
    tables[name]["path"] = pl.concat([valid_rows, make_text_frame(" ".join(valid_rows.columns), *rows)])

    def read_diagnostic():
        with pytest.raises(DataError, match=message) as raised:
            read_records(make_reader_study(tables))
        return raised.value.diagnostic

    expected = read_diagnostic()
    with force_spill(1000):
        assert read_diagnostic() == expected
    gc.collect()
    assert not list(temp_root.iterdir())


def test_block_reading_preserves_rows_and_row_numbers(tmp_path, monkeypatch):
    lines = [
        "A title",
        "",
        "id,at,test,value",
        *(f"x^{index},2020-01-01,urea,{index}\n\nx^{index},2020-01-02" for index in range(9)),
    ]
    (path := tmp_path / "labs.csv").write_text("\n".join(lines))
    study = make_reader_study({"labs": LABS | {"path": path}})
    expected = read_records(study)
    monkeypatch.setattr(compression, "BLOCK_BYTES", 1)
    monkeypatch.setattr(dialect, "_SAMPLE_BYTES", 1)
    actual = read_records(study)
    assert (actual.row_counts, list_events(actual)) == (expected.row_counts, list_events(expected))
    assert expected.row_counts[0].rejected == {RejectReason.EMPTY_ROW: 9, RejectReason.NO_CODE: 9}
    path.write_text("\n".join([*lines, "7,2020-01-01,urea,1,5"]))
    with pytest.raises(DataError, match="row 31 has more cells"):
        read_records(study)


TIMESTAMPS = [datetime(2020, 4, 4) + timedelta(seconds=131.25 * index) for index in range(1500)]
# Within these dates daylight saving time ends in the Chatham Islands, at 03:45, which is inside an hour bucket.
CHATHAM = {"time_zone": "Pacific/Chatham"}


def make_timestamp_study(times, **keys):
    rows = pl.DataFrame({"id": "1", "at": times, "test": "urea", "value": list(map(str, range(len(times))))})
    return make_reader_study({"labs": LABS | {"path": rows}}, **keys)


@pytest.mark.parametrize(
    "format_or_zone",
    ["%F %T%.f", "%FT%H:%M", "%FT%T%.3fZ", "%F %T+05:45", "%Y/%m/%d %I:%M:%S %p", "%d %b %Y %T", None, "Asia/Kolkata"],
)
def test_hour_bucket_encoding_preserves_timestamps(force_spill, monkeypatch, format_or_zone):
    times = pl.Series([*TIMESTAMPS, None, datetime(2020, 5, 1)])
    if format_or_zone and "%" in format_or_zone:
        irregular_times = pl.Series(["2020-05-02", "2020-05-02 24:10", "2020-05-02 10:61"])
        times = pl.concat([times.dt.to_string(format_or_zone), irregular_times])
    elif format_or_zone:
        times = times.dt.replace_time_zone(format_or_zone).dt.cast_time_unit("ns")
    expected = read_records(study := make_timestamp_study(times, **CHATHAM))
    monkeypatch.setattr(timestamp_encoding, "MIN_DISTINCT_TIMESTAMPS", 450)
    with force_spill(1000):
        actual = read_records(study)
        distinct_times = open_columns(TableResolver(study, None), "labs", [], [], None).times["time"].local_time
    assert list_events(actual) == list_events(expected)
    assert (actual.row_counts, actual.read_schema) == (expected.row_counts, expected.read_schema)
    assert (len(distinct_times) < 700) == (format_or_zone != "%d %b %Y %T")


def test_error_shows_decoded_timestamp(force_spill, monkeypatch):
    monkeypatch.setattr(timestamp_encoding, "MIN_DISTINCT_TIMESTAMPS", 10)
    times = [*(f"{time.isoformat()}Z" for time in TIMESTAMPS), "2020-05-02 10:07:09"]
    with force_spill(1000), pytest.raises(DataError, match="row 1501, column 'at': '2020-05-02 10:07:09' has no time"):
        read_records(make_timestamp_study(times))


def make_study_with_rule_and_last_record():
    rule = {"name": "anaemic", "table": "labs", "codes": ["haemoglobin"], "at_most": 14}
    ulcer = {"table": "diagnoses", "codes": ["K2*"], "earlier": "allow"}
    task = {"include": [rule], "follow_up": "last-record", "outcomes": {"bleed": ulcer}, "horizons": ["30d"]}
    return replace_study_keys(make_simulated_study("survival"), task=task)


@pytest.mark.parametrize(
    "study",
    [make_simulated_study("survival"), make_simulated_study("diagnoses"), make_study_with_rule_and_last_record()],
)
def test_sharded_cohort_and_audit_match_in_memory(force_spill, study):
    expected = chartcast.check(study)
    with force_spill(8000):
        actual = chartcast.check(study)
    actual_cohort, expected_cohort = actual.dataset.cohort, expected.dataset.cohort
    assert isinstance(actual_cohort.history.store, EventFile)
    assert actual_cohort.history.variables == expected_cohort.history.variables
    np.testing.assert_equal(actual_cohort.history.events, expected_cohort.history.events)
    np.testing.assert_equal(actual_cohort.outcomes, expected_cohort.outcomes)
    np.testing.assert_equal(actual_cohort.visits, expected_cohort.visits)
    assert_frame_equal(actual_cohort.rows, expected_cohort.rows)
    assert_frame_equal(actual.variables, expected.variables)
    assert (actual.post_death_counts, actual.leaks) == (expected.post_death_counts, expected.leaks)


def test_sharded_audit_computes_exact_quantiles(force_spill):
    rng = np.random.default_rng(0)
    values = {f"test {size}": np.append(rng.integers(0, 9, size), [500, -500.5]) for size in (0, 1, 38, 39, 40, 900)}
    rows = [(f"p{index}", "0", test, str(number)) for test in values for index, number in enumerate(values[test])]
    labs = LABS | {"path": make_text_frame("id at test value", *rows), "time_unit": "days"}
    with force_spill(1000):
        audit = chartcast.check(make_reader_study({"labs": labs}))
    for row in audit.variables.iter_rows(named=True):
        numbers = values[row["variable"].removeprefix("labs/")]
        assert (row["min"], row["median"], row["max"]) == (numbers.min(), np.median(numbers), numbers.max())
        assert row["odd"] == (2 if len(numbers) > 3 else 0)


@pytest.mark.parametrize("task", ["survival", "diagnoses"])
def test_sharded_training_and_scoring_match_without_loading_all_events(force_spill, temp_root, monkeypatch, task):
    monkeypatch.setattr(cohort_module, "MAX_SHARD_ROWS", 100)
    study, new_tables = make_simulated_study(task, thin="30d"), get_simulation(task, 300, seed=1).tables
    expected = chartcast.train(study, folds=0).predictor.predict(new_tables, explain=True)
    # A kernel fails on an EventFile, so any code that asks for all events at once fails the test.
    monkeypatch.setattr(History, "events", property(lambda history: history.store))
    with force_spill(8000):
        result = chartcast.train(study, folds=0)
        assert list(temp_root.glob("*/*"))
        assert_frame_equal(result.predictor.predict(new_tables, explain=True), expected, check_exact=True)
    del result
    gc.collect()
    assert not list(temp_root.iterdir())


def test_sharded_meds_export_matches_in_memory(force_spill, tmp_path):
    write_meds(Dataset.load(make_simulated_study("survival")), tmp_path / "in_memory")
    with force_spill(20_000):
        write_meds(Dataset.load(make_simulated_study("survival")), tmp_path / "sharded")
    for pattern in ("data/train/*.parquet", "data/held_out/*.parquet", "metadata/codes.parquet"):
        expected, actual = (pl.read_parquet(tmp_path / name / pattern) for name in ("in_memory", "sharded"))
        assert_frame_equal(actual, expected, check_row_order=False)


def test_pickled_cohort_omits_events_and_copy_keeps_event_file(force_spill):
    with force_spill(8000):
        cohort = Dataset.load(make_simulated_study("survival")).cohort
    path, rows = cohort.history.store.path, np.array([3, 4, 90])
    assert len(pickle.dumps(cohort.history)) < path.stat().st_size / 10
    copy = pickle.loads(pickle.dumps(cohort))
    np.testing.assert_equal(copy.load_shard(rows).history.events, cohort.load_shard(rows).history.events)
    del copy
    gc.collect()
    assert len(cohort.load_shard(rows).history.events.time) == cohort.history.count_events(cohort["patient"][rows])
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(StorageError, match=r"Cannot read a temporary file.*truncated"):
        cohort.load_shard(rows)


def test_split_shards_limits_events_and_keeps_persons_whole(monkeypatch):
    study = make_simulated_study("survival")
    patients = study.tables["patients"].path.with_columns(person=pl.int_range(pl.len()) % 30)
    study = replace_study_keys(study, validation={"group": {"table": "patients", "column": "person"}})
    cohort = Dataset.load(study, get_simulation("survival").tables | {"patients": patients}).cohort
    vocabulary = Vocabulary.fit(cohort, FeatureOptions())
    expected = take_snapshot(cohort, vocabulary)
    monkeypatch.setattr(cohort_module, "MAX_SHARD_EVENTS", 3000)
    assert len(shards := cohort.split_shards()) > 3
    assert sum(len(np.unique(cohort["group"][rows])) for rows in shards) == 30
    assert Vocabulary.fit(cohort, FeatureOptions()) == vocabulary
    actual = take_snapshot(cohort, vocabulary)
    np.testing.assert_equal(actual.numbers, expected.numbers)
    np.testing.assert_equal(actual.codes.toarray(), expected.codes.toarray())


@pytest.mark.parametrize("task", ["risk", "diagnoses"])
def test_simulation_written_in_batches_matches_its_tables(tmp_path, monkeypatch, task):
    monkeypatch.setattr(synthetic, "PATIENT_BATCH_SIZE", 100)
    simulation = chartcast.simulate(250, task)
    simulation.save(tmp_path)
    for name, table in simulation.tables.items():
        assert (tmp_path / f"{name}.csv").read_text() == table.write_csv()
    assert simulation.tables["patients"]["id"].n_unique() == simulation.truth["patient"].n_unique() == 250
    if task == "risk":
        assert read_records(simulation.study).events.collect().height / 250 == pytest.approx(100, abs=5)
    else:
        assert simulation.tables["admissions"]["admission"].is_unique().all()
