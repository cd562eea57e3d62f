"""Cost of reading a synthetic export in each file format, and the public data sets in each standard data model."""

import gzip
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import polars as pl
import pyreadstat
from accuracy import EXAMPLES_DIRECTORY
from measurement import BenchmarkContext, Cost, compute_median_cost, print_table, run_commands

ROW_COUNT = 3_500_000
MAX_SLOW_FORMAT_ROWS = 350_000
ROWS_PER_PATIENT = 400
TEST_COUNT = 40
FILTERS = [("", ""), (f", keeping one test in {TEST_COUNT}", ', where = { test = ["test 0"] }')]
"""Pairs of a label suffix and a `where` key."""
DATA_DIRECTORY_NAMES = {
    "mimic-iv-diagnoses": "mimic-iv-demo",
    "eicu": "eicu-demo",
    "meds": "meds-mimic-demo",
    "fhir": "fhir-mimic-demo",
    "omop": "omop-synthea",
}
"""Name of the data directory by example study."""
STUDY_TEMPLATE = """
[tables]
patients = {{ path = "patients.csv", patient = "id", columns = "age" }}
labs = {{ path = "{file_name}", patient = "id", time = "time", code = "test", value = "value"{where} }}

[task]
predict_at = "2020-01-03"
outcomes.death = {{ table = "patients", event = "died" }}
"""


def _simulate_labs(row_count: int) -> pl.DataFrame:
    rng, test_names = np.random.default_rng(0), pl.Series([f"test {index}" for index in range(TEST_COUNT)])
    return pl.DataFrame(
        {
            "id": np.arange(row_count) // ROWS_PER_PATIENT,
            "time": np.datetime64("2020-01-01", "ms") + rng.integers(0, 2880, row_count) * np.timedelta64(1, "m"),
            "test": test_names.gather(rng.integers(0, TEST_COUNT, row_count)),
            "value": rng.gamma(9, 10, row_count).round(1),
        }
    )


def _encode_csv(labs: pl.DataFrame, encoding: str = "utf-8", **dialect: object) -> bytes:
    return labs.write_csv(datetime_format="%F %T", **dialect).encode(encoding)


def _write_zip(labs: pl.DataFrame, path: Path) -> None:
    with ZipFile(path, "w", ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("labs.csv", _encode_csv(labs))


def _write_sqlite(labs: pl.DataFrame, path: Path) -> None:
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE labs (id, time, test, value)")
        database.executemany("INSERT INTO labs VALUES (?, ?, ?, ?)", labs.cast({"time": pl.String}).iter_rows())


type Writer = Callable[[pl.DataFrame, Path], object]

FAST_FORMATS: dict[str, Writer] = {
    "labs.csv": lambda labs, path: path.write_bytes(_encode_csv(labs)),
    "labs.csv.gz": lambda labs, path: path.write_bytes(gzip.compress(_encode_csv(labs), 1)),
    "labs.zip": _write_zip,
    "labs-utf-16.tsv": lambda labs, path: path.write_bytes(_encode_csv(labs, "utf-16", separator="\t")),
    "labs.parquet": pl.DataFrame.write_parquet,
}
SLOW_FORMATS: dict[str, Writer] = {
    "labs.sqlite": _write_sqlite,
    "labs.xlsx": pl.DataFrame.write_excel,
    "labs.sav": pyreadstat.write_sav,
}


def measure_readers(context: BenchmarkContext, data_root: Path | None) -> None:
    """Print the cost of reading each format, scaled by `context`, and each public data set in `data_root`, if given."""
    header = ["File", "Rows", "MB on disk", "Seconds to read", "Peak MB"]
    caption = "A lab table with four columns. Times exclude interpreter start-up and imports."
    print_table(caption, header, _measure_formats(context))
    if not data_root:
        print("\nSkipped the standard data models: --data was not given.")
        return
    rows = []
    for study_name, directory_name in DATA_DIRECTORY_NAMES.items():
        cost = _measure_read(context, EXAMPLES_DIRECTORY / f"{study_name}.toml", data_root / directory_name)
        rows.append([f"`examples/{study_name}.toml`", *cost.to_cells()])
    print_table("The public data sets, as published.", ["Study", "Seconds to read", "Peak MB"], rows)


def _measure_formats(context: BenchmarkContext) -> Iterator[list[object]]:
    study = context.directory / "study.toml"
    (context.directory / "patients.csv").write_text("id,age,died\n0,60,0\n")
    slow_row_count = min(context.scale_count(MAX_SLOW_FORMAT_ROWS), MAX_SLOW_FORMAT_ROWS)
    for file_name, write_file in (FAST_FORMATS | SLOW_FORMATS).items():
        row_count = slow_row_count if file_name in SLOW_FORMATS else context.scale_count(ROW_COUNT)
        write_file(_simulate_labs(row_count), path := context.directory / file_name)
        for label_suffix, where in FILTERS if file_name == "labs.csv.gz" else FILTERS[:1]:
            study.write_text(STUDY_TEMPLATE.format(file_name=file_name, where=where))
            cost = _measure_read(context, study, context.directory)
            yield [file_name + label_suffix, f"{row_count:,}", f"{path.stat().st_size / 2**20:,.0f}", *cost.to_cells()]
        path.unlink()


def _measure_read(context: BenchmarkContext, study: Path, data: Path) -> Cost:
    """Measure `read_records` with this interpreter, which has the extras that some formats need."""
    seconds_path = context.directory / "seconds"
    code = (
        "import pathlib, sys, time; from chartcast import Study; from chartcast.readers import read_records; "
        "start = time.perf_counter(); read_records(Study.load(sys.argv[1]), sys.argv[2]); "
        "pathlib.Path(sys.argv[3]).write_text(str(time.perf_counter() - start))"
    )

    def measure_once() -> Cost:
        process_cost = run_commands([sys.executable, "-c", code, study, data, seconds_path])
        return Cost(float(seconds_path.read_text()), process_cost.megabytes)

    return compute_median_cost([measure_once() for _ in range(context.repeat_count)])
