"""Sample the first rows of each table in a directory, and infer the type of each column and the patient id."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Literal

import polars as pl

from chartcast.core.codes import normalize_header
from chartcast.core.errors import ChartcastError
from chartcast.core.storage.spill_store import SpillStore
from chartcast.core.study.table import TableConfig, TableLocation
from chartcast.readers.parsers import dates
from chartcast.readers.parsers.categorical import MISSING_TOKENS, normalize_cell
from chartcast.readers.parsers.identifiers import ID_SEPARATOR
from chartcast.readers.parsers.times import parse_times, with_time_of_day
from chartcast.readers.raw.raw_table import RawTable
from chartcast.readers.schema_inference import column_patterns as patterns
from chartcast.readers.schema_inference.column_patterns import find_best_match, matches_any
from chartcast.readers.schema_inference.toml_writer import to_table_name
from chartcast.readers.sources import open_source
from chartcast.readers.sources.base import HIDDEN_PREFIX, TableSource, translate_read_errors
from chartcast.readers.sources.compression import split_name
from chartcast.readers.sources.excel import list_sheet_names, open_excel
from chartcast.readers.sources.files import FORMAT_READERS, find_files, is_table_file
from chartcast.readers.sources.sql import list_sqlite_tables, open_sqlite

type ColumnKind = Literal["empty", "date", "duration", "number", "category", "text"]

_ROW_SAMPLE_SIZE = 20_000
_VALUE_SAMPLE_SIZE = 300
_MIN_PER_PATIENT_FILES = 20
_NUMBER = re.compile(r"[<>≤≥]?=? ?[-+]?[\d.,]*\d(e[-+]?\d+)?( \S+|%)?")
_TIME_OF_DAY = re.compile(r"[t ]\d\d?:\d\d.*")
_DATE_COLUMN = (r"date|^dob$|^dod$",)
_DOCUMENTATION_FILE = (r"^(licen[cs]e|read ?me|sha\d+sums|changelog)",)
_PATIENT_TABLE = (r"patient|person|cohort|demograph|subject|baseline",)


@dataclass(frozen=True)
class SampledColumn:
    """The first cells of a column.

    Attributes:
        name: Header of the column.
        cells: Normalized text of each cell, or None if it is missing.
    """

    name: str
    cells: list[str | None]

    @cached_property
    def value_counts(self) -> Counter[str]:
        """The frequency of each value that is not missing."""
        return Counter(filter(None, self.cells))

    @cached_property
    def numbers(self) -> pl.Series:
        """The cells as floats, with nulls for those that are not numeric."""
        return pl.Series(self.cells, dtype=pl.String).str.replace(",", ".").cast(pl.Float64, strict=False)

    @cached_property
    def kind(self) -> ColumnKind:
        """The majority type among the cells with the most frequent values."""
        has_date_name, kind_counts = matches_any(self.name, _DATE_COLUMN), Counter[ColumnKind]()
        for value, count in self.value_counts.most_common(_VALUE_SAMPLE_SIZE):
            kind_counts[_classify_value(value, has_date_name=has_date_name)] += count
        return kind_counts.most_common(1)[0][0] if kind_counts else "empty"

    @property
    def is_id(self) -> bool:
        """Whether it is an identifier. A name that only ends in "id", like "uric acid", needs many integer values."""
        has_id_values = len(self.value_counts) > 50 and not any("." in value for value in self.value_counts)
        return (self.name.lower().endswith("id") and has_id_values) or matches_any(self.name, patterns.ID)

    @property
    def is_unique(self) -> bool:
        """Whether at most 1% of the values are duplicates."""
        return len(self.value_counts) >= 0.99 * self.value_counts.total()


def _classify_value(value: str, *, has_date_name: bool) -> ColumnKind:
    if has_date_name and re.fullmatch(r"\d{5}([.,]\d+)?", value):  # an Excel serial date
        return "date"
    if (has_date_name or not value.isdigit()) and dates.list_date_candidates(_TIME_OF_DAY.sub("", value)):
        return "date"
    if re.fullmatch(r"\d+:\d\d(:\d\d)?", value):
        return "duration"
    if _NUMBER.fullmatch(value):
        return "number"
    return "text" if len(value) > 80 and value.count(" ") > 12 else "category"


@dataclass(frozen=True)
class TableSample:
    """The first rows of a table.

    Attributes:
        name: Name of the table in the draft.
        location: Study keys that locate the table: `path`, and `sheet` or `table` if needed.
        columns: Sampled columns by header.
        frame: The same rows as they are stored.
        patient_column: Header of the patient id column, or "" if none was detected.
        site_column: Header of the column of sites, if it is part of the patient id.
    """

    name: str
    location: dict[str, str]
    columns: dict[str, SampledColumn]
    frame: pl.DataFrame
    patient_column: str = ""
    site_column: str = ""

    @cached_property
    def patient_ids(self) -> SampledColumn:
        """The patient ids, each joined with its site if that is part of the id."""
        ids = self.columns[self.patient_column]
        if not self.site_column:
            return ids
        pairs = zip(self.columns[self.site_column].cells, ids.cells, strict=True)
        return replace(ids, cells=[site and cell and site + ID_SEPARATOR + cell for site, cell in pairs])

    @property
    def has_one_row_per_patient(self) -> bool:
        """Whether the patient ids are unique."""
        return self.patient_ids.is_unique

    def list_columns(self, *kinds: ColumnKind) -> list[str]:
        """Return the headers of the columns of the given `kinds`, or of any kind, except those of the patient id."""
        names = [name for name in self.columns if name not in (self.patient_column, self.site_column)]
        return [name for name in names if not kinds or self.columns[name].kind in kinds]

    def is_constant_per_patient(self, name: str) -> bool:
        """Return whether each patient has at most one distinct value in the column `name`."""
        pairs = {pair for pair in zip(self.patient_ids.cells, self.columns[name].cells, strict=True) if all(pair)}
        return len(pairs) == len(dict(pairs))

    def parse_dates(self, name: str, time_of_day: str | None = None) -> pl.Series:
        """Return the column `name`, joined with any column `time_of_day`, in microseconds. Null where ambiguous."""
        config, source = TableConfig(patient=self.patient_column), TableSource(self.name, self.frame)
        try:
            raw_table = RawTable(self.name, config, source, SpillStore(), list(filter(None, (name, time_of_day))))
            column = with_time_of_day(raw_table[name], raw_table[time_of_day]) if time_of_day else raw_table[name]
            times = parse_times(column, "start", None, None, None)
        except ChartcastError:
            return pl.Series(dtype=pl.Int64).clear(self.frame.height)
        return raw_table.select_columns(times.column.expand_to_rows(times.local_time)).to_series()


def sample_tables(directory: Path) -> tuple[list[TableSample], list[str]]:
    """Sample the tables in `directory` and its immediate subdirectories.

    Returns:
        The tables that have a patient id, with the likeliest table of patients first, and the reason for skipping
        each other table.
    """
    samples: dict[str, TableSample] = {}
    skip_reasons = []
    for stem, path, first_file in _discover_files(directory):
        try:
            for name, selector in _list_tables_in_file(stem, directory / first_file):
                while name in samples:
                    name += "_2"
                samples[name] = _read_sample(directory, name, {"path": path} | selector)
        except ChartcastError as error:
            skip_reasons.append(str(error))
    usable_samples = []
    for sample in _detect_patient_columns(_merge_partitions(directory, list(samples.values()))):
        if sample.patient_column:
            usable_samples.append(sample)
        else:
            skip_reasons.append(f"{' '.join(sample.location.values())} has no column that looks like a patient id.")
    return sort_samples(usable_samples), skip_reasons


def sort_samples(samples: list[TableSample]) -> list[TableSample]:
    """Return `samples` with the likeliest table of patients first."""
    return sorted(samples, key=_rank_as_patient_table)


def _discover_files(directory: Path) -> Iterator[tuple[str, str, Path]]:
    """Yield each table's name, path or pattern, and first file. Many numbered files of one format are one table."""
    paths = (path for depth in ("*", "*/*") for path in directory.glob(depth) if is_table_file(path))
    groups: dict[tuple[bool, str], list[Path]] = {}
    for file in sorted(path.relative_to(directory) for path in paths):
        if not matches_any(file.stem, _DOCUMENTATION_FILE):
            groups.setdefault((len(file.parts) > 1, "".join(file.suffixes)), []).append(file)
    for (is_nested, extension), files in groups.items():
        numbered_files = [file for file in files if re.fullmatch(r"\D{0,8}\d+", split_name(file)[0])]
        if len(numbered_files) >= _MIN_PER_PATIENT_FILES:
            parents = sorted({file.parent.as_posix() for file in numbered_files})
            parent_pattern = parents[0] if len(parents) == 1 else _find_common_prefix(parents) + "*"
            yield "records", (f"{parent_pattern}/" if is_nested else "") + "{id}" + extension, numbered_files[0]
            files = sorted(set(files) - set(numbered_files))
        for file in files:
            yield split_name(file)[0], file.as_posix(), file


def _find_common_prefix(texts: list[str]) -> str:
    common_positions = takewhile(lambda characters: len(set(characters)) == 1, zip(*texts, strict=False))
    return "".join(characters[0] for characters in common_positions)


def _merge_partitions(directory: Path, samples: list[TableSample]) -> list[TableSample]:
    """Merge files that have the same columns and a common prefix, such as labs-2020.csv and labs-2021.csv."""
    samples_by_header: dict[tuple[str, ...], list[TableSample]] = {}
    for sample in samples:
        samples_by_header.setdefault(tuple(sample.columns), []).append(sample)
    merged_samples = []
    for group in samples_by_header.values():
        paths = [sample.location["path"] for sample in group]
        prefix = _find_common_prefix(paths)
        pattern = f"{prefix}*{''.join(Path(paths[0]).suffixes)}"
        has_common_stem = len(set(paths)) > 1 and len(Path(prefix).name) > 2
        if has_common_stem and set(find_files(directory, pattern)) == {directory / path for path in paths}:
            merged_samples.append(replace(group[0], name=to_table_name(prefix), location={"path": pattern}))
        else:
            merged_samples += group
    return merged_samples


def _list_tables_in_file(stem: str, file: Path) -> list[tuple[str, dict[str, str]]]:
    """Return the name of each table in `file`, with the study keys that select it."""
    reader = FORMAT_READERS.get(split_name(file)[1])
    if reader is open_sqlite:
        return [(to_table_name(name), {"table": name}) for name in list_sqlite_tables(file)]
    if reader is open_excel and len(sheet_names := list_sheet_names(file)) > 1:
        return [(to_table_name(name), {"sheet": name}) for name in sheet_names]
    return [(to_table_name(stem), {})]


def _read_sample(directory: Path, name: str, location: dict[str, str]) -> TableSample:
    source = open_source(location["path"], directory, name, TableLocation.model_validate(location))
    return sample_source(source, name, location)


def sample_source(source: TableSource, name: str, location: dict[str, str]) -> TableSample:
    """Return the first rows of `source` as the table `name`, which the study keys `location` select."""
    with translate_read_errors(source.name):
        frame = source.frame.lazy().head(_ROW_SAMPLE_SIZE).collect()
    columns = [
        SampledColumn(column.name.strip(), _normalize_cells(column))
        for column in frame
        if not (column.name.startswith(HIDDEN_PREFIX) or column.dtype.is_nested() or column.dtype == pl.Binary)
    ]
    return TableSample(name, location, {column.name: column for column in columns}, frame)


def _normalize_cells(column: pl.Series) -> list[str | None]:
    cells = column.to_list()
    normalized = {cell: normalize_cell(str(cell)) for cell in set(cells) - {None}}
    return [None if cell is None or normalized[cell] in MISSING_TOKENS else normalized[cell] for cell in cells]


def _detect_patient_columns(samples: list[TableSample]) -> list[TableSample]:
    """Choose each table's patient id by name, preferring a name that most tables share, or else by its values."""
    header_counts = Counter(normalize_header(name) for sample in samples for name in sample.columns)

    def find_by_name(sample: TableSample) -> str:
        names = [name for name in sample.columns if matches_any(name, patterns.PATIENT)]
        names = [name for name in names if sample.columns[name].value_counts]
        most_shared = max(names, key=lambda name: header_counts[normalize_header(name)], default="")
        return find_best_match(names, patterns.EXPLICIT_PATIENT) or most_shared

    samples = [replace(sample, patient_column=find_by_name(sample)) for sample in samples]
    known_ids = {value for sample in samples if sample.patient_column for value in sample.patient_ids.value_counts}

    def has_patient_ids(column: SampledColumn) -> bool:
        if not (column.is_id and column.value_counts):
            return False
        if known_ids:
            return len(column.value_counts.keys() & known_ids) > 0.8 * len(column.value_counts)
        return header_counts[normalize_header(column.name)] == len(samples)

    def find_by_values(sample: TableSample) -> str:
        return next((name for name, column in sample.columns.items() if has_patient_ids(column)), "")

    return [replace(sample, patient_column=sample.patient_column or find_by_values(sample)) for sample in samples]


def _rank_as_patient_table(sample: TableSample) -> tuple[bool, bool, int]:
    """Return a sort key that is lowest for the likeliest table of patients."""
    has_patient_table_name = matches_any(sample.name, _PATIENT_TABLE)
    return not sample.has_one_row_per_patient, not has_patient_table_name, -len(sample.patient_ids.value_counts)
