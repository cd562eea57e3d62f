"""Draft the [tables.*] sections of a study."""

import re

import polars as pl

from chartcast.core.ranks import compute_two_sided_auroc
from chartcast.readers.schema_inference import column_patterns as patterns
from chartcast.readers.schema_inference.ambiguities import draft_visit_keys
from chartcast.readers.schema_inference.column_patterns import find_best_match, matches_any
from chartcast.readers.schema_inference.table_samples import SampledColumn, TableSample
from chartcast.readers.schema_inference.task import TIME_UNIT_COMMENT, OutcomeCandidate
from chartcast.readers.schema_inference.toml_writer import TomlSection

_MAX_INPUT_AUROC = 0.95
_MIN_ROWS_PER_CLASS = 20


def draft_table_sections(
    samples: list[TableSample], outcome: OutcomeCandidate | None, prefix: str
) -> dict[str, TomlSection]:
    """Infer the time, code and input columns of each table.

    Args:
        samples: The tables, with the likeliest table of patients first.
        outcome: The likely outcome. It is excluded from the inputs, as are columns that leak it.
        prefix: Text prepended to each path.

    Returns:
        One section for each table, by table name. That of an event table without times is commented out.
    """
    sections = {}
    for sample in samples:
        section = sections[sample.name] = TomlSection(f"tables.{sample.name}")
        location = sample.location | {"path": prefix + sample.location["path"]}
        for key, value in location.items():
            section.add_entry(key, value)
        if sample.site_column:
            comment = "CHECK: sites appear to give the same id to different people"
            section.add_entry("patient", [sample.site_column, sample.patient_column], comment)
        else:
            section.add_entry("patient", sample.patient_column)
        is_static = sample.has_one_row_per_patient and (
            sample is samples[0] or not _find_code_column(sample, sample.list_columns())
        )
        if not is_static:
            _draft_times(sample, section)
        _draft_inputs(sample, section, outcome, is_static=is_static)
    draft_visit_keys(samples, sections)
    has_visits_table = sum("end" in section.entries or "order" in section.entries for section in sections.values()) == 1
    for sample in samples:
        section = sections[sample.name]
        entries = section.entries
        has_times = "time" in entries or "order" in entries or ("visit" in entries and has_visits_table)
        if not has_times and ("visit" in entries or not sample.has_one_row_per_patient):
            section.is_suggestion = True
            section.notes.append("CHECK: no time column was detected. To use this table, uncomment it and set 'time'.")
    return sections


def _draft_times(sample: TableSample, section: TomlSection) -> None:
    visit = find_best_match(sample.list_columns(), patterns.VISIT)
    dates = [name for name in sample.list_columns("date") if not matches_any(name, patterns.BIRTH + patterns.DEATH)]
    offsets = [name for name in sample.list_columns("number", "duration") if matches_any(name, patterns.OFFSET)]
    candidates = dates or offsets
    starts = [name for name in candidates if not matches_any(name, patterns.END + patterns.KNOWN_AT)]
    # A date that is constant within a patient, such as the admission date, is not the time of each row.
    varying_starts = [name for name in starts if not sample.is_constant_per_patient(name)]
    time = find_best_match(varying_starts or starts or candidates, patterns.TIME)
    other_times = [name for name in candidates if name != time]
    section.add_entry("time", time)
    if time and not dates:
        unit = "hours" if sample.columns[time].kind == "duration" else patterns.infer_time_unit(time)
        default_unit = "minutes" if matches_any(time, ["offset"]) else "days"
        section.add_entry("time_unit", unit or default_unit, "" if unit else TIME_UNIT_COMMENT)
    section.add_entry("known_at", find_best_match(other_times, patterns.KNOWN_AT), "when each row became available")
    if visit and sample.columns[visit].is_unique and not time and sample.columns[visit].kind == "number":
        section.add_entry("order", visit, "CHECK: there are no dates, so this is assumed to increase with each visit")
        return
    section.add_entry("visit", visit)
    if visit and sample.columns[visit].is_unique:
        section.add_entry("end", find_best_match(other_times, patterns.END), "a visit's columns are known at its end")
    if dates:
        _draft_times_of_day(sample, section)


def _draft_times_of_day(sample: TableSample, section: TomlSection) -> None:
    dates = [section.entries[key] for key in ("time", "known_at", "end") if key in section.entries]
    times = sample.list_columns("duration")
    pairs = {date: time for date in dates for time in times if patterns.is_date_time_pair(date, time)}
    section.add_entry("time_of_day", pairs, "the column that holds the time of day of each date")


def _find_code_column(sample: TableSample, names: list[str]) -> str | None:
    kinds = {name: sample.columns[name].kind for name in names}
    candidates = [name for name in names if kinds[name] in ("category", "number")]
    candidates = [name for name in candidates if not matches_any(name, patterns.VERSION)]
    if code := find_best_match(candidates, patterns.EXPLICIT_CODE):
        return code
    categorical = [name for name in names if kinds[name] == "category" and not matches_any(name, patterns.UNIT)]
    if len(names) <= 16 and (code := find_best_match(categorical, patterns.CODE)):
        return code
    is_long_format = len(names) <= 6 and not sample.has_one_row_per_patient and find_best_match(names, patterns.VALUE)
    return categorical[0] if is_long_format and categorical else None


def _draft_inputs(
    sample: TableSample, section: TomlSection, outcome: OutcomeCandidate | None, *, is_static: bool
) -> None:
    entries = section.entries
    unassigned = [name for name in sample.list_columns("number", "category", "text") if name not in entries.values()]
    code = None if is_static else _find_code_column(sample, unassigned)
    text_columns = [name for name in unassigned if sample.columns[name].kind == "text"]
    if code:
        _draft_codes(sample, section, code, [name for name in unassigned if name != code])
    elif text_columns and not is_static:
        section.add_entry("text", text_columns[0], "free text, read as words and word pairs")
    if not (code or "text" in entries) or "order" in entries:
        assigned = {*entries.get("code", ()), code, entries.get("value"), *text_columns}
        _draft_columns(sample, section, [name for name in unassigned if name not in assigned], outcome)
    if is_static:
        birth = find_best_match(sample.list_columns("date"), patterns.BIRTH)
        section.add_entry("birth", birth, "used to compute the age at each prediction time")
    value_columns = [*entries.get("columns", ()), *filter(None, [entries.get("value")])]
    if any(_has_sentinel(sample.columns[name]) for name in value_columns):
        section.add_entry("missing", [-1], "CHECK: -1 appears to mean a missing value")


def _draft_codes(sample: TableSample, section: TomlSection, code: str, unassigned: list[str]) -> None:
    stem = re.sub(r"\d+$", "", code)
    numbered_columns = [name for name in unassigned if stem != code and re.fullmatch(re.escape(stem) + r"\d+", name)]
    section.add_entry("code", [code, *numbered_columns] if numbered_columns else code)
    alternatives = [name for name in unassigned if sample.columns[name].kind == "category"]
    if alternatives and not matches_any(code, patterns.EXPLICIT_CODE):
        section.notes.append(f"CHECK: 'code' is uncertain. Other candidates: {', '.join(alternatives)}.")
    code_values = sample.columns[code].value_counts
    if matches_any(code, patterns.ICD_CODE):
        separator = next((character for character in ",;|" if any(character in cell for cell in code_values)), None)
        section.add_entry("code_separator", separator, "some cells hold several codes")
        section.add_entry("code_version", find_best_match(unassigned, patterns.VERSION))
        has_short_codes = any(re.fullmatch(r"\d\d?", cell) for cell in code_values)
        section.add_entry("restore_zeros", has_short_codes, "CHECK: ICD-9 codes appear to lack zeros, as 41 for 041")
        return
    value_candidates = (name for name in unassigned if not matches_any(name, patterns.UNIT + patterns.ID))
    value = find_best_match(value_candidates, patterns.VALUE)
    if not value or numbered_columns:
        return
    if sample.columns[value].kind == "number" or matches_any(value, patterns.EXPLICIT_VALUE):
        section.add_entry("value", value)
        section.add_entry("unit", find_best_match(unassigned, patterns.UNIT))
        section.add_entry("amounts", matches_any(value, patterns.AMOUNT), "doses are summed, and no record means zero")
        id_codes = sorted(cell for cell in code_values if matches_any(cell, patterns.PATIENT))
        section.add_entry("ignore", id_codes, "an id must not be an input")


def _draft_columns(
    sample: TableSample, section: TomlSection, unassigned: list[str], outcome: OutcomeCandidate | None
) -> None:
    event_column = outcome.event_column if outcome and outcome.sample is sample else None
    inputs, excluded_by_reason = [], dict[str, list[str]]()
    for name in unassigned:
        if reason := _find_exclusion_reason(sample, sample.columns[name], event_column):
            excluded_by_reason.setdefault(reason, []).append(name)
        else:
            inputs.append(name)
    comment = "" if "time" in section.entries else "CHECK: each must be known at the prediction time"
    section.add_entry("columns", inputs, comment)
    numeric_inputs = [name for name in inputs if sample.columns[name].kind == "number"]
    categories = [name for name in numeric_inputs if matches_any(name, patterns.CATEGORY)]
    section.add_entry("categories", categories, "numeric codes of categories")
    section.notes += [f"Excluded as {reason}: {', '.join(names)}." for reason, names in excluded_by_reason.items()]


def _find_exclusion_reason(sample: TableSample, column: SampledColumn, event_column: str | None) -> str | None:
    if column.name == event_column:
        return "the likely outcome"
    if matches_any(column.name, patterns.LEAK):
        return "likely leaks, whose names suggest that they are known only after the prediction time"
    distinct_count = len(column.value_counts)
    is_category = matches_any(column.name, patterns.CATEGORY) and distinct_count < 50
    has_high_cardinality = column.kind == "category" and distinct_count > max(50, column.value_counts.total() / 2)
    is_identifier = column.is_id or matches_any(column.name, patterns.IDENTIFYING + patterns.SPLIT)
    if has_high_cardinality or (is_identifier and not is_category):
        return "ids, names or splits"
    if event_column and _compute_univariate_auroc(column, sample.columns[event_column]) > _MAX_INPUT_AUROC:
        return f"likely leaks, each with an AUROC above {_MAX_INPUT_AUROC} for {event_column}"
    return None


def _compute_univariate_auroc(column: SampledColumn, event: SampledColumn) -> float:
    """Return the two-sided AUROC of a number, of a sparse number's missingness, or of a category's event rate."""
    rows = pl.DataFrame({"cell": column.cells, "number": column.numbers, "event": event.cells}).drop_nulls("event")
    rows = rows.with_columns(pl.col("event") == min(event.value_counts))
    positive_count = int(rows["event"].sum())
    if min(positive_count, rows.height - positive_count) < _MIN_ROWS_PER_CLASS:
        return 0.5
    if column.kind == "number":
        is_dense = rows["number"].count() > 0.9 * rows.height
        score = pl.col("number").fill_null(strategy="mean") if is_dense else pl.col("number").is_null()
    elif len(column.value_counts) > positive_count / 2:  # the event rates of so many categories would overfit
        return 0.5
    else:
        score = pl.col("event").mean().over("cell")
    return compute_two_sided_auroc(rows.select(score.rank()).to_series().to_numpy(), rows["event"].to_numpy())


def _has_sentinel(column: SampledColumn) -> bool:
    """Return whether nearly all negative values of a continuous column are -1."""
    negative_count = len(column.numbers.filter(column.numbers < 0))
    return len(column.value_counts) > 10 and column.value_counts["-1"] > max(2, 0.95 * negative_count)
