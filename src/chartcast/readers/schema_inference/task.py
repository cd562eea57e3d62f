"""Draft the task and validation sections. The outcome is only suggested, since a wrong one trains without error."""

from dataclasses import dataclass

import polars as pl

from chartcast.core.time import UNITS, parse_duration
from chartcast.readers.parsers.categorical import NO_TOKENS, YES_TOKENS
from chartcast.readers.schema_inference import column_patterns as patterns
from chartcast.readers.schema_inference.column_patterns import find_best_match, matches_any
from chartcast.readers.schema_inference.table_samples import TableSample
from chartcast.readers.schema_inference.toml_writer import TomlSection

EACH_VISIT_COMMENT = "CHECK: predicts at the end of each visit"
FATAL_COMMENT = "a death, which competes with other outcomes"
HORIZON_COMMENT = "CHECK: how far ahead to predict"
TIME_UNIT_COMMENT = "CHECK: assumed, since the column name has no unit"

_HORIZONS = ("1d", "7d", "30d", "90d", "1y", "5y", "10y")
_DEATH_VALUE = (r"^(dead|died|death|deceased|expired)$",)


@dataclass(frozen=True)
class OutcomeCandidate:
    """Columns that look like an outcome. At least one of the two is set.

    Attributes:
        sample: The table that has them.
        event_column: Binary event indicator.
        time_column: Time of the event. With an event indicator, the time of the event or of censoring.
    """

    sample: TableSample
    event_column: str | None
    time_column: str | None


def find_outcome(samples: list[TableSample]) -> OutcomeCandidate | None:
    """Return the likely outcome in the first of `samples` that has one, or None."""
    for sample in samples:
        candidates = [name for name in sample.list_columns() if matches_any(name, patterns.LEAK)]
        candidates = [name for name in candidates if sample.is_constant_per_patient(name)]
        binary_columns = [name for name in candidates if len(sample.columns[name].value_counts) == 2]
        if event := find_best_match(binary_columns, patterns.OUTCOME):
            times = [name for name in candidates if name != event and sample.columns[name].kind in ("date", "number")]
            # The time is also the censoring time, so patients without the event must have one too.
            complete_times = [name for name in times if _is_nearly_complete(sample, name)]
            return OutcomeCandidate(sample, event, find_best_match(complete_times, patterns.FOLLOW_UP))
        if (time := find_best_match(sample.list_columns("date"), patterns.DEATH)) in candidates:
            return OutcomeCandidate(sample, None, time)
    return None


def _is_nearly_complete(sample: TableSample, name: str) -> bool:
    value_counts = sample.columns[name].value_counts
    return value_counts.total() - value_counts["-1"] > 0.9 * sample.patient_ids.value_counts.total()


def make_outcome_suggestion(name: str, table: str) -> TomlSection:
    """Return a commented-out section for the outcome `name` in `table`, with a note on how to confirm it."""
    note = "CHECK: the outcome is never selected automatically. To confirm this one, uncomment the lines below."
    section = TomlSection(f"task.outcomes.{name}", is_suggestion=True, notes=[note])
    section.add_entry("table", table)
    return section


def draft_task_sections(
    samples: list[TableSample], table_sections: dict[str, TomlSection], outcome: OutcomeCandidate | None
) -> list[TomlSection]:
    """Infer the prediction time, horizons, outcome and validation scheme.

    Args:
        samples: The tables, with the likeliest table of patients first.
        table_sections: The drafted section of each table, by table name.
        outcome: The likely outcome, if any.

    Returns:
        The task, outcome and validation sections.
    """
    task, patient_table = TomlSection("task"), samples[0]
    task.add_entry("kind", "risk")
    drafted_tables = [section.entries for section in table_sections.values()]
    time_units = [entries["time_unit"] for entries in drafted_tables if "time_unit" in entries]
    index_date = find_best_match(patient_table.list_columns("date"), patterns.INDEX_DATE)
    if any("order" in entries for entries in drafted_tables):
        task.add_entry("predict_at", "each-visit")
        task.notes.append('To predict the diagnoses of each visit, see kind = "diagnoses" in the documentation.')
    elif index_date and patient_table.is_constant_per_patient(index_date):
        predict_at = {"table": patient_table.name, "column": index_date}
        task.add_entry("predict_at", predict_at, 'CHECK: add after = "24h" to predict later')
    elif any("end" in entries for entries in drafted_tables):
        task.add_entry("predict_at", "each-visit", EACH_VISIT_COMMENT)
    elif time_units or not any(sample.list_columns("date") for sample in samples):
        offset = _choose_prediction_offset(samples, table_sections)
        task.add_entry("predict_at", offset, "CHECK: offset from time zero; only records known by then are inputs")
    else:
        task.notes.append('CHECK: set the prediction time, such as predict_at = { table = "..", column = ".." }.')
    if outcome is None:
        outcome_section = _draft_placeholder_outcome(patient_table)
    else:
        outcome_section = _draft_outcome(outcome, task, time_units[0] if time_units else "days")
    return [task, outcome_section, _draft_validation(patient_table)]


def _choose_prediction_offset(samples: list[TableSample], table_sections: dict[str, TomlSection]) -> str:
    """Return time zero if over a tenth of some table's rows precede it, otherwise an offset that includes records."""
    time_units = []
    for sample in samples:
        entries = table_sections[sample.name].entries
        if "time_unit" in entries:
            value_counts = sample.columns[entries["time"]].value_counts
            negative_count = sum(count for value, count in value_counts.items() if value.startswith("-"))
            if 10 * negative_count > value_counts.total():
                return "0d"
            time_units.append(entries["time_unit"])
    if not time_units:
        return "0d"
    return "24h" if time_units[0] in ("hours", "minutes") else "30d"


def _draft_placeholder_outcome(patient_table: TableSample) -> TomlSection:
    note = "CHECK: no outcome column was detected. Complete and uncomment the lines below."
    section = TomlSection("task.outcomes.outcome", is_suggestion=True, notes=[note])
    section.add_entry("table", patient_table.name)
    section.add_entry("event", "COLUMN", "a yes/no column")
    return section


def _draft_outcome(outcome: OutcomeCandidate, task: TomlSection, default_unit: str) -> TomlSection:
    """Return the outcome's section, and add the horizons that suit it to `task`."""
    event, time, columns = outcome.event_column, outcome.time_column, outcome.sample.columns
    event_counts = dict(sorted(columns[event].value_counts.items())) if event else {}
    death_value = find_best_match(event_counts, _DEATH_VALUE)
    is_death = matches_any(event or time or "", patterns.DEATH) or death_value
    section = make_outcome_suggestion("death" if is_death else "outcome", outcome.sample.name)
    frequencies = " and ".join(f"{count:,} are {value}" for value, count in event_counts.items())
    section.add_entry("event", event, f"of the sampled rows, {frequencies}")
    if not event_counts.keys() <= {*YES_TOKENS, *NO_TOKENS, "0", "1"}:
        minority_value = min(event_counts, key=event_counts.__getitem__)
        section.add_entry("yes", death_value or minority_value, "CHECK: the value that means that the event occurred")
    section.add_entry("time", time, "time of the event" + (", or else the end of follow-up" if event else ""))
    if time and columns[time].kind == "number":
        unit = patterns.infer_time_unit(time)
        section.add_entry("time_unit", unit or default_unit, "" if unit else TIME_UNIT_COMMENT)
        task.add_entry("horizons", _choose_horizons(columns[time].numbers * float(UNITS[unit or default_unit])))
    elif time:
        task.add_entry("horizons", ["1y"], HORIZON_COMMENT)
    else:
        _draft_at_risk_until(outcome.sample, section, default_unit)
    if time and is_death:
        section.add_entry("fatal", True, FATAL_COMMENT)
    elif time:
        task.notes.append(f"CHECK: give the outcome fatal = true if it is {FATAL_COMMENT}.")
    if time and not event:
        task.notes.append("CHECK: add follow_up, the date or the column up to which outcomes are complete.")
    return section


def _draft_at_risk_until(sample: TableSample, section: TomlSection, default_unit: str) -> None:
    offsets = [name for name in sample.list_columns("number") if matches_any(name, patterns.OFFSET)]
    if discharge := find_best_match([*sample.list_columns("date"), *offsets], ["disch"]):
        section.add_entry("at_risk_until", discharge, "patients discharged by the prediction time are not scored")
        section.add_entry("time_unit", default_unit if discharge in offsets else None)


def _choose_horizons(follow_up_microseconds: pl.Series) -> list[str]:
    """Return the two longest horizons for which at least 15% of patients were followed."""
    max_horizon = follow_up_microseconds.quantile(0.85) or 0
    return [horizon for horizon in _HORIZONS if parse_duration(horizon) <= max_horizon][-2:] or [_HORIZONS[0]]


def _draft_validation(patient_table: TableSample) -> TomlSection:
    section = TomlSection("validation")
    section.add_entry("folds", 5)
    id_columns = [name for name in patient_table.list_columns() if patient_table.columns[name].is_id]
    section.add_entry("group", find_best_match(id_columns, patterns.PERSON), "keeps each person's visits in one fold")
    if split := find_best_match(patient_table.list_columns(), patterns.SPLIT):
        section.notes.append(f'To use the predefined split, replace folds with split = "{split}" and test = [..].')
    return section
