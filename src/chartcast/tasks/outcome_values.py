"""Training checks for outcome cells that may not mean what they say: empty indicators and placeholder times."""

from collections.abc import Callable
from datetime import date

import numpy as np
import polars as pl

from chartcast.core.diagnostics import Count, Location
from chartcast.core.errors import StudyError
from chartcast.core.reason_codes import Code
from chartcast.core.time import to_microseconds
from chartcast.tasks.follow_up_checks import is_material
from chartcast.tasks.joins import join_row_column
from chartcast.tasks.outcomes import OutcomeResolver

_PLACEHOLDER_DATE_END = to_microseconds(date(1900, 1, 2))
"""Databases and spreadsheets write an unknown date as 1900-01-01, 1899-12-30, 1753-01-01 or 0001-01-01."""


def check_outcome_values(resolver: OutcomeResolver, get_eligible: Callable[[], np.ndarray]) -> None:
    """Check the cells that define each outcome.

    Args:
        resolver: The outcomes of the candidate rows.
        get_eligible: Returns the mask of the candidate rows that meet the eligibility criteria.

    Raises:
        StudyError: Many event indicators are empty, or many events have a placeholder for their time.
    """
    for name, outcome in resolver.config.outcomes.items():
        if outcome.event and not outcome.empty:
            _check_empty_indicators(resolver, name, get_eligible)
        if not (outcome.is_label or outcome.next_row):
            _check_placeholder_times(resolver, name)


def _check_empty_indicators(resolver: OutcomeResolver, name: str, get_eligible: Callable[[], np.ndarray]) -> None:
    """Excluding empty cells that mean no event would raise every risk."""
    role, rows = resolver.config.outcomes[name].event_column, resolver.rows
    assert role
    is_empty = join_row_column(rows, resolver.records, role).is_null()
    if not is_empty.any():
        return
    is_listed = rows["patient"].is_in(resolver.records.tables[role.table]["patient"].implode())
    is_listed &= pl.Series(get_eligible())
    patients = rows["patient"].filter(is_listed & is_empty)
    if is_material(patients, int(is_listed.sum())):
        raise StudyError(
            t"Column '{role.column}' is empty for {Count('empty_patients', patients.n_unique())} of "
            t"{Count('patients', rows['patient'].filter(is_listed).n_unique())} patients. Under "
            t'[task.outcomes.{name}], set empty = "no" if that means no event, or empty = "unknown" to exclude them.',
            code=Code.INCOMPLETE_OUTCOME,
            location=Location(role.table, column=role.column),
            key=f"task.outcomes.{name}.empty",
        )


def _check_placeholder_times(resolver: OutcomeResolver, name: str) -> None:
    """A placeholder in the past would exclude its patients for a prior event, and lower every risk."""
    occurrences, time = resolver.select_occurrences(name), pl.col("earliest_time")
    if resolver.records.read_schema.time_axis == "dates":
        suspects, description = occurrences.filter(time < _PLACEHOLDER_DATE_END), "1900-01-01 or earlier"
    elif name in resolver.config.fatal_outcomes:
        repeat_count = pl.len().over(time)
        suspects = occurrences.filter(time < 0).filter(repeat_count == repeat_count.max())
        description = "one negative value"
    else:
        return
    patient_count = occurrences["patient"].n_unique()
    if is_material(suspects["patient"].unique(), patient_count):
        table = resolver.config.outcomes[name].table
        raise StudyError(
            t"The time of '{name}' is {description} for {Count('placeholders', suspects['patient'].n_unique())} of "
            t"{Count('patients', patient_count)} patients, which looks like a placeholder. List that value in "
            t"'missing' under [tables.{table}], or remove those rows with 'where'.",
            code=Code.INCOMPLETE_OUTCOME,
            location=Location(table),
            key=f"tables.{table}.missing",
        )
