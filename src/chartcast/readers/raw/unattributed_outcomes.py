"""Detection of outcome rows without a patient id, whose patients would otherwise count as event-free."""

from collections.abc import Iterator

import polars as pl

from chartcast.core.codes import build_code_matcher
from chartcast.core.diagnostics import Count
from chartcast.core.reason_codes import Code
from chartcast.core.study import Study
from chartcast.readers.parsers.codes import parse_codes
from chartcast.readers.raw.batch_loader import ROW_NUMBER
from chartcast.readers.raw.raw_table import RawTable

_MAX_TOLERATED_ROWS = 3
"""This many rows without an id can be totals or footnotes."""


def check_outcome_ids(study: Study, raw_table: RawTable, has_no_id: pl.Expr) -> None:
    """Check that the rows of `raw_table` that `has_no_id` marks hold few of the events of each outcome of `study`.

    Raises:
        DataError: They hold more than the table's `max_unreadable` of one outcome's rows.
    """
    config = raw_table.config
    for is_outcome in _list_outcome_masks(study, raw_table):
        lost_count = raw_table.count_rows(is_outcome & has_no_id)
        if lost_count <= _MAX_TOLERATED_ROWS:
            continue
        if lost_count > config.max_unreadable * (outcome_count := raw_table.count_rows(is_outcome)):
            raise raw_table.origin.make_cell_error(
                raw_table.find_first(is_outcome & has_no_id, pl.col(ROW_NUMBER)),
                config.patient_columns[-1],
                t"the patient id is missing in {Count('rows', lost_count)} of the "
                t"{Count('outcome_rows', outcome_count)} rows that record an outcome, so their patients would count as "
                t"event-free. Supply the ids. If these are not patients of the cohort, raise 'max_unreadable' under "
                t"[tables.{raw_table.name}].",
                code=Code.INCOMPLETE_OUTCOME,
                key=raw_table.format_key("max_unreadable"),
            )


def _list_outcome_masks(study: Study, raw_table: RawTable) -> Iterator[pl.Expr]:
    """Yield the event rows of each outcome for which the absence of a row means no event."""
    if raw_table.name == study.task.diagnoses_table:
        yield _mark_coded_rows(raw_table, ("*",))
    for outcome in study.task.list_outcomes():
        if outcome.table != raw_table.name or outcome.event:
            continue
        if outcome.codes:
            yield _mark_coded_rows(raw_table, outcome.codes)
        elif (time_column := outcome.time or raw_table.config.time) and not _lists_patients(raw_table):
            yield raw_table[time_column].cells.is_not_null()


def _lists_patients(raw_table: RawTable) -> bool:
    """A row of the table of patients that has no id is missing from the cohort, together with its outcome."""
    return raw_table.config.is_static and bool(raw_table.config.input_columns)


def _mark_coded_rows(raw_table: RawTable, patterns: tuple[str, ...]) -> pl.Expr:
    config, matches = raw_table.config, []
    for column in config.code_columns:
        codes = parse_codes(raw_table[column])
        if config.code_separator or config.text:
            matches.append(codes.list.eval(build_code_matcher(pl.element(), raw_table.name, patterns)).list.any())
        else:
            matches.append(build_code_matcher(codes, raw_table.name, patterns))
    return pl.any_horizontal(matches).fill_null(False)
