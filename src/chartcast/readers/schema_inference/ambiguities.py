"""Draft the keys that resolve what `check` would otherwise reject: reused ids, transfers and discharge codes."""

from dataclasses import replace

import polars as pl

from chartcast.core.codes import normalize_header
from chartcast.core.study.settings import to_list
from chartcast.core.time import DAY
from chartcast.readers.heuristics.discharge_codes import (
    MAX_ASSUMED_VISIT_LENGTH,
    may_hold_discharge_codes,
    measure_code_timing,
)
from chartcast.readers.heuristics.id_reuse import classify_identity_column, find_id_reuse
from chartcast.readers.heuristics.transfers import find_transfers
from chartcast.readers.parsers.categorical import YES_TOKENS
from chartcast.readers.schema_inference import column_patterns as patterns
from chartcast.readers.schema_inference.column_patterns import find_best_match, matches_any
from chartcast.readers.schema_inference.table_samples import TableSample, sort_samples
from chartcast.readers.schema_inference.toml_writer import TomlSection

_ADMISSION = (r"admi|arriv", r"start")


def add_sites_to_ids(samples: list[TableSample]) -> tuple[list[TableSample], list[str]]:
    """Make the patient id of all `samples` compound if one of them shows that sites reuse ids.

    Returns:
        The samples, and a note if ids are reused but a table has no column of sites.
    """
    has_patient_list = any(max(sample.patient_ids.value_counts.values(), default=0) == 1 for sample in samples)
    candidates = ((sample, name) for sample in samples for name in _list_site_columns(sample))
    site = next((name for sample, name in candidates if _shows_id_reuse(sample, name, has_patient_list)), None)
    if site is None:
        return samples, []
    site_columns = [
        min(_list_site_columns(sample), key=lambda name: normalize_header(name) != normalize_header(site), default="")
        for sample in samples
    ]
    if not all(site_columns):
        tables = ", ".join(sample.name for sample, name in zip(samples, site_columns, strict=True) if not name)
        return samples, [f"CHECK: each '{site}' reuses ids. Export it in {tables} too, and add it to each 'patient'."]
    samples = [replace(sample, site_column=name) for sample, name in zip(samples, site_columns, strict=True)]
    return sort_samples(samples), []


def _list_site_columns(sample: TableSample) -> list[str]:
    return [name for name in sample.list_columns() if classify_identity_column(name) == "site"]


def _shows_id_reuse(sample: TableSample, site: str, has_patient_list: bool) -> bool:
    names = {str(kind): name for name in sample.list_columns() if (kind := classify_identity_column(name))}
    visit = find_best_match(sample.list_columns(), patterns.VISIT)
    sources = {**names, "id": sample.patient_column, "site": site, "visit": visit}
    rows = pl.DataFrame(
        [pl.Series(key, sample.columns[name].cells, pl.String) for key, name in sources.items() if name]
    )
    dates = [name for name in sample.list_columns("date") if not matches_any(name, patterns.BIRTH + patterns.DEATH)]
    if start := find_best_match(dates, patterns.TIME):
        rows = rows.with_columns(start=sample.parse_dates(start))
    if died := find_best_match(sample.list_columns("number", "category"), patterns.DEATH):
        rows = rows.with_columns(died=pl.Series(sample.columns[died].cells, dtype=pl.String).is_in([*YES_TOKENS, "1"]))
    return find_id_reuse(rows, has_dates=bool(start), has_patient_list=has_patient_list) is not None


def draft_visit_keys(samples: list[TableSample], sections: dict[str, TomlSection]) -> None:
    """Add `merge_gap`, `known_at_visit_end` and the keys of a visits table to `sections`, where `samples` need them."""
    if not (admissions := _find_admissions(samples, sections)):
        return
    visit_sample, start, end = admissions
    visit_section = sections[visit_sample.name]
    visits = _read_times(visit_sample, visit_section, start=start, end=end).drop_nulls("start")
    for sample in samples:
        section = sections[sample.name]
        if not _has_backdated_codes(sample, section, visits):
            continue
        if end is None:
            section.notes.append(
                "CHECK: the codes carry the admission date. If they were known by then, set known_at = "
                f'"{section.entries["time"]}". Otherwise they leak the outcome: export the time of discharge.'
            )
            continue
        _draft_visits_table(visit_sample, visit_section, start, end)
        if section is not visit_section:
            comment = "CHECK: the codes carry the admission date, so they appear to be assigned at discharge"
            section.add_entry("known_at_visit_end", True, comment)
            if "visit" not in visit_section.entries:
                section.entries.pop("visit", None)  # without ids to join on, rows are matched to visits by time
    if "end" in visit_section.entries:
        draft_merge_gap(visit_sample, visit_section, start, end)


def draft_merge_gap(sample: TableSample, section: TomlSection, start: str, end: str | None) -> None:
    """Add `merge_gap` to `section` if the visits in `sample`, from column `start` to `end`, include transfers."""
    visits = _read_times(sample, section, start=start, end=end).drop_nulls("start")
    if transfers := find_transfers(visits):
        comment = f'CHECK: merges {transfers.transfer_count:,} likely transfers; "0h" keeps them as separate visits'
        section.add_entry("merge_gap", transfers.merge_gap, comment)


def _find_admissions(
    samples: list[TableSample], sections: dict[str, TomlSection]
) -> tuple[TableSample, str, str | None] | None:
    """Return the table of admissions, with its columns of start and end dates."""
    visit_samples = [sample for sample in samples if {"end", "order"} & sections[sample.name].entries.keys()]
    if visit_samples:
        sample, entries = visit_samples[0], sections[visit_samples[0].name].entries
        is_dated = len(visit_samples) == 1 and "end" in entries and "time_unit" not in entries
        return (sample, entries["time"], entries["end"]) if is_dated else None
    for sample in samples:
        dates = sample.list_columns("date")
        end = find_best_match(dates, patterns.END)
        is_admissions_table = end and (matches_any(end, ["disch"]) or sample is samples[0])
        start = find_best_match(dates, _ADMISSION if is_admissions_table else _ADMISSION[:1])
        if start and start != end:
            return sample, start, end
    return None


def _read_times(sample: TableSample, section: TomlSection, **columns: str | None) -> pl.DataFrame:
    times_of_day = section.entries.get("time_of_day", {})
    times = {
        key: sample.parse_dates(name, times_of_day.get(name)) if name else pl.lit(None, pl.Int64)
        for key, name in columns.items()
    }
    patients = pl.Series("patient", sample.patient_ids.cells, pl.String)
    return patients.to_frame().with_columns(**times).drop_nulls("patient")


def _has_backdated_codes(sample: TableSample, section: TomlSection, visits: pl.DataFrame) -> bool:
    entries = section.entries
    if not {"code", "time"} <= entries.keys() or {"value", "known_at", "end", "time_unit"} & entries.keys():
        return False
    if not may_hold_discharge_codes(sample.name, tuple(to_list(entries["code"]))):
        return False
    time, start = pl.col("time"), pl.col("start")
    codes = _read_times(sample, section, time=entries["time"]).drop_nulls()
    codes = codes.with_columns(known_at=time, latest_time=pl.when(time % DAY == 0).then(time + DAY - 1).otherwise(time))
    end = pl.col("end").fill_null(start + MAX_ASSUMED_VISIT_LENGTH)
    # In a visit that ends on its first day, codes that are dated correctly would look the same.
    visits = visits.with_columns(end=end, predict_at=end).filter(pl.col("end") > start)
    return measure_code_timing(codes, visits, has_dates=True).is_backdated


def _draft_visits_table(sample: TableSample, section: TomlSection, start: str, end: str) -> None:
    """Declare the table of admissions as the visits table. Its columns stay known from the admission."""
    if "end" in section.entries:
        return
    visit = find_best_match(sample.list_columns(), patterns.VISIT)
    section.add_entry("time", start)
    section.add_entry("end", end, "codes that are assigned at discharge are known from this time")
    section.add_entry("visit", visit)
    section.comments["columns"] = ""
    section.add_entry("known_at_start", section.entries.get("columns"), "CHECK: each must be known on admission")
