"""Reject patient ids that stand for several people because sites number their patients independently."""

from collections.abc import Iterator, Sequence

import polars as pl

from chartcast.core.codes import normalize_header
from chartcast.core.diagnostics import Count
from chartcast.core.errors import DataError
from chartcast.core.reason_codes import Code
from chartcast.readers.heuristics.id_reuse import (
    FACT_PREFIX,
    MIN_REUSED_IDS,
    IdReuse,
    classify_identity_column,
    find_id_reuse,
)
from chartcast.readers.parsers.categorical import build_missing_tokens, parse_booleans, parse_texts
from chartcast.readers.parsers.times import ParsedTimes
from chartcast.readers.raw.batch_loader import ROW_NUMBER
from chartcast.readers.raw.column_selection import SelectedColumns


def check_id_reuse(tables: Sequence[SelectedColumns]) -> None:
    """Check the `tables` that have a column of sites, or several files, for ids that each site gives to another person.

    Raises:
        DataError: A table shows such ids. The error's key is its `patient`.
    """
    if any(columns.raw_table.config.ids_span_sites for columns in tables):
        return
    for columns in tables:
        if not columns.may_show_id_reuse or len(columns.patient_ids) < MIN_REUSED_IDS:
            continue
        for site_column, site in _iterate_sites(columns):
            patient = columns.patient_column.expand_to_rows(columns.patient_ids.rank("dense"))
            pairs = pl.concat(part.select(id=patient, site=site).unique() for part in columns.raw_table.parts).unique()
            if not pairs.drop_nulls()["id"].is_duplicated().any():
                continue
            times = _get_row_times(columns)
            reuse = find_id_reuse(
                columns.raw_table.select_columns(site=site, **_build_evidence_columns(columns, site_column)),
                has_dates=bool(times and times.time_axis == "dates"),
                has_patient_list=any(map(_is_patient_list, tables)),
            )
            if reuse:
                raise _make_reuse_error(columns, site_column, reuse)


def _iterate_sites(columns: SelectedColumns) -> Iterator[tuple[str | None, pl.Expr]]:
    """Yield the name of each column that may hold sites, or None for the table's files, with each row's site."""
    raw_table, site = columns.raw_table, columns.study.validation.site
    names = [site.column] if site and site.table == raw_table.name and site.column in raw_table else []
    names += [name for name in raw_table.inspected_columns if classify_identity_column(name) == "site"]
    for name in {normalize_header(name): name for name in names}.values():
        yield name, _parse_texts(columns, name)
    if len(raw_table.origin.files) > 1:
        first_rows = pl.Series([first_row for first_row, _ in raw_table.origin.files], dtype=pl.UInt32)
        yield None, pl.lit(first_rows).search_sorted(pl.col(ROW_NUMBER), side="right")


def _build_evidence_columns(columns: SelectedColumns, site_column: str | None) -> dict[str, pl.Expr]:
    """Return the columns that `find_id_reuse` takes, except `site`."""
    raw_table, config = columns.raw_table, columns.raw_table.config
    names: dict[str, str | None] = {
        kind: name
        for name in raw_table.inspected_columns
        if (kind := classify_identity_column(name)) != "site" and kind
    }
    names |= {key: name for key, name in {"birth": config.birth, "age": config.age}.items() if name}
    names["visit"] = config.visit or config.order
    if site_column and config.is_static and not (config.code or config.known_at):
        facts = [*config.columns, *(role.column for role in columns.role_columns)]
        names |= {FACT_PREFIX + name: name for name in facts}
    expressions = {key: _parse_texts(columns, name) for key, name in names.items() if name}
    expressions["id"] = columns.patient_column.expand_to_rows(columns.patient_ids)
    if times := _get_row_times(columns):
        expressions["start"] = times.column.expand_to_rows(times.local_time)
    for outcome in columns.study.task.list_fatal_outcomes():
        if (role := outcome.event_column) and role in columns.role_columns:
            expressions["died"] = parse_booleans(raw_table[role.column], role, build_missing_tokens(config.missing))
        elif (role := outcome.time_column) and role in columns.role_columns:
            death_times = columns.times[role.key]
            expressions["died"] = death_times.column.expand_to_rows(death_times.local_time).is_not_null()
    return expressions


def _get_row_times(columns: SelectedColumns) -> ParsedTimes | None:
    """Return the table's `time` column or, without one, its index dates."""
    index_column = columns.study.task.index_column
    is_index_table = index_column in columns.role_columns
    return columns.times.get("time") or (columns.times[index_column.key] if index_column and is_index_table else None)


def _parse_texts(columns: SelectedColumns, name: str) -> pl.Expr:
    return parse_texts(columns.raw_table[name], build_missing_tokens(columns.raw_table.config.missing))


def _is_patient_list(columns: SelectedColumns) -> bool:
    row_count = sum(part.height for part in columns.raw_table.parts)
    return columns.raw_table.config.is_static and 0 < row_count == columns.patient_ids.n_unique()


def _make_reuse_error(columns: SelectedColumns, site_column: str | None, reuse: IdReuse) -> DataError:
    raw_table, (id_column,) = columns.raw_table, columns.raw_table.config.patient_columns
    sites = f"with several values of '{site_column}'" if site_column else "in several files"
    path_advice = "" if site_column else " Name the site in each 'path', as in \"visits-{site}.csv\"."
    return DataError(
        t"{raw_table.source.name}: sites appear to give the same id to different people. "
        t"{Count('shared_ids', reuse.shared_count)} ids occur {sites}, and "
        t"{Count('reused_ids', reuse.evidence_count)} of them {reuse.evidence}.{path_advice} "
        t'Set patient = ["{site_column or "site"}", "{id_column}"] in every table. If an id is one person at every '
        t"site, set ids_span_sites = true under [tables.{raw_table.name}].",
        code=Code.AMBIGUOUS_ID,
        location=raw_table.origin.locate_column(id_column),
        key=raw_table.format_key("patient"),
    )
