"""Excel and OpenDocument workbooks."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl

from chartcast.core.codes import normalize_name
from chartcast.core.diagnostics import Location, PatientValue
from chartcast.core.errors import DataError, suggest_closest
from chartcast.core.reason_codes import Code
from chartcast.readers import limits
from chartcast.readers.sources.base import TableSource, make_empty_source_error, translate_read_errors
from chartcast.readers.sources.dataframes import build_series
from chartcast.readers.sources.read_options import MAX_HEADER_SEARCH_ROWS, ReadOptions, make_column_names

type _CellRange = tuple[tuple[int, int], tuple[int, int]]

_EXTENSIONS_WITH_MERGED_CELLS = (".xlsx", ".xlsm", ".xls")  # calamine reports merged cells only for these


def open_excel(path: Path, options: ReadOptions) -> TableSource:
    """Return the sheet of the workbook `path` that `options` names, or that best matches its requested columns."""
    has_merged_cells = path.suffix.lower() in _EXTENSIONS_WITH_MERGED_CELLS
    with _open_workbook(path) as workbook:
        sheet_name = _select_sheet(workbook, path, options)
        sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=has_merged_cells)
        rows = sheet.to_python(skip_empty_area=False)
        source_name = path.name if len(workbook.sheet_names) == 1 else f"{path.name} (sheet {sheet.name})"
    if not rows:
        raise make_empty_source_error(source_name)
    header_index = options.find_header_index(rows)
    if has_merged_cells:
        _fill_merged_cells(rows, sheet.merged_cell_ranges, header_index)
    data_rows = rows[header_index + 1 :]
    columns = [
        build_series(name, [None if row[index] == "" else row[index] for row in data_rows])
        for index, name in enumerate(make_column_names(rows[header_index], source_name))
    ]
    return TableSource(source_name, pl.DataFrame(columns), header_index + 2)


def list_sheet_names(path: Path) -> list[str]:
    """Return the names of the sheets in the workbook `path`."""
    with _open_workbook(path) as workbook:
        return list(workbook.sheet_names)


@contextmanager
def _open_workbook(path: Path) -> Iterator[Any]:
    from python_calamine import CalamineError, CalamineWorkbook

    with translate_read_errors(path.name, CalamineError, zipfile.BadZipFile):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                uncompressed_size = sum(entry.file_size for entry in archive.infolist())
            limits.check_expansion(path.stat().st_size, uncompressed_size, path.name)
        with CalamineWorkbook.from_path(path) as workbook:
            yield workbook


def _fill_merged_cells(rows: list[list[Any]], merged_ranges: Sequence[_CellRange], header_index: int) -> None:
    # A merged cell is stored only in its top row. Other empty cells are not filled: their patient is unknown.
    for (top, column), (bottom, _) in merged_ranges:
        if top > header_index and column < len(rows[0]):
            for row in rows[top + 1 : bottom + 1]:
                row[column] = rows[top][column]


def _select_sheet(workbook: Any, path: Path, options: ReadOptions) -> str:
    """Return the configured sheet, else the one named as the table, else the one with the most requested columns."""
    sheet_names: list[str] = workbook.sheet_names
    configured_name = options.location.sheet
    for name in sheet_names:
        if normalize_name(name) == normalize_name(configured_name or options.table_name):
            return name
    # Sheet names are content of the file, and may be the names or ids of patients.
    location, key = Location(source=path.name), options.qualify_key("sheet")
    if configured_name:
        suggestion = PatientValue(f" {suggest_closest(configured_name, sheet_names)}", placeholder="")
        message = t"{path.name} has no sheet '{configured_name}'.{suggestion}"
        raise DataError(message, code=Code.MISSING_TABLE, location=location, key=key)
    if len(sheet_names) == 1:
        return sheet_names[0]
    match_counts = [_count_header_matches(workbook, name, options) for name in sheet_names]
    if match_counts.count(max(match_counts)) > 1:
        listed_names = PatientValue(f": {', '.join(sheet_names)}", placeholder="")
        message = t"{path.name} has {len(sheet_names)} sheets{listed_names}. {options.format_advice('sheet')}"
        raise DataError(message, code=Code.AMBIGUOUS_SOURCE, location=location, key=key)
    return sheet_names[match_counts.index(max(match_counts))]


def _count_header_matches(workbook: Any, sheet_name: str, options: ReadOptions) -> int:
    sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)
    return max(map(options.count_requested_columns, sheet.to_python(nrows=MAX_HEADER_SEARCH_ROWS)), default=0)
