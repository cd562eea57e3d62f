"""Data drift checks: how new patients differ from the training cohort."""

import re
import unicodedata
from collections import defaultdict

import numpy as np

from chartcast.core.cohort import Cohort
from chartcast.core.diagnostics import Diagnostic, PatientValue, Severity
from chartcast.core.history import VariableKind
from chartcast.core.reason_codes import Code
from chartcast.core.text import format_truncated_list
from chartcast.features import CohortStatistics
from chartcast.features.cohort_statistics import Snapshot

_MIN_REQUIRED_COVERAGE = 0.99
"""From this training coverage on, too few patients lacked a variable for the model to learn what its absence means."""


def build_row_notes(
    statistics: CohortStatistics, cohort: Cohort, snapshot: Snapshot, common_note: str | None
) -> list[str | None]:
    """Build the `note` column of scored rows. A note depends only on its own patient, not on the rest of the batch.

    Args:
        statistics: Quantiles and coverage of the training cohort.
        cohort: The new patients.
        snapshot: Their latest values, one row for each row of `cohort`.
        common_note: Text that starts the note of every row, if any.

    Returns:
        For each row of `cohort`, its notes separated by semicolons, or None.
    """
    notes, row_count = defaultdict[int, list[str]](list), len(cohort)
    if common_note:
        notes.update({row: [common_note] for row in range(row_count)})
    variables = [*statistics.vocabulary.numbers, *statistics.vocabulary.codes]
    if any(variable.kind not in (VariableKind.FACT, VariableKind.CATEGORY) for variable in variables):
        for row in np.flatnonzero(~snapshot.has_history).tolist():
            notes[row].append("no history: scored from static facts")
    numeric_names = [variable.name for variable in statistics.numbers]
    for row, column in np.argwhere(statistics.flag_outliers(snapshot)).tolist():
        notes[row].append(f"{numeric_names[column]} is far outside the training range")
    is_missing = np.isnan(snapshot.numbers) & (statistics.coverage[: len(numeric_names)] >= _MIN_REQUIRED_COVERAGE)
    for row in np.flatnonzero(is_missing.any(axis=1) & snapshot.has_history).tolist():
        missing_names = [numeric_names[column] for column in np.flatnonzero(is_missing[row])]
        notes[row].append(f"lacks what nearly all training patients had: {format_truncated_list(missing_names)}")
    return ["; ".join(notes[row]) if row in notes else None for row in range(row_count)]


def diagnose_drift(statistics: CohortStatistics, cohort: Cohort, snapshot: Snapshot) -> list[Diagnostic]:
    """Compare new patients as a group with the training cohort.

    Args:
        statistics: Quantiles and coverage of the training cohort.
        cohort: The new patients.
        snapshot: Their latest values, one row for each row of `cohort`.

    Returns:
        Warnings of scale mismatches and of missing or renamed variables, and a note on unknown inputs.
    """
    last_rows = cohort.find_last_rows()
    snapshot = snapshot if len(last_rows) == len(cohort) else snapshot.take(last_rows)
    diagnostics = []
    for name in statistics.find_scale_mismatches(snapshot):
        message = f"{name} is on another scale than in training. Check its unit: these risks may be wrong."
        diagnostics.append(Diagnostic(Code.SCALE_MISMATCH, message))
    if missing := format_truncated_list(statistics.find_missing_variables(snapshot)):
        message = f"Common in training, but absent here: {missing}. Check their names: these risks may be wrong."
        diagnostics.append(Diagnostic(Code.MISSING_VARIABLES, message))
    if renamed := format_truncated_list(_find_renamed_variables(statistics, cohort)):
        message = f"Some results of {renamed} seem to be named differently than in training, and were not used."
        diagnostics.append(Diagnostic(Code.RENAMED_VARIABLES, message))
    if unknown := _find_unknown_inputs(statistics, cohort):
        # A rare code can identify a patient.
        names = PatientValue(f": {format_truncated_list(unknown)}", placeholder="")
        note = t"Variables that are not inputs of this model were not used ({len(unknown):,} in total){names}."
        diagnostics.append(Diagnostic(Code.UNKNOWN_INPUTS, note, Severity.INFO))
    return diagnostics


def _find_renamed_variables(statistics: CohortStatistics, cohort: Cohort) -> list[str]:
    """Return the numeric inputs that also occur under a name that differs only in punctuation or character width."""
    input_codes = {variable.code for variable in statistics.vocabulary.numbers}
    unknown_codes = {
        _strip_punctuation(variable.code)
        for variable in cohort.history.variables
        if variable.kind < VariableKind.CODE and variable.code not in input_codes
    }
    return sorted(code for code in input_codes if _strip_punctuation(code) in unknown_codes) if unknown_codes else []


def _strip_punctuation(code: str) -> str:
    return re.sub(r"[\s.,;:_'\"-]", "", unicodedata.normalize("NFKC", code))


def _find_unknown_inputs(statistics: CohortStatistics, cohort: Cohort) -> list[str]:
    """Return the variables of `cohort` that the model does not read. Every real export has some."""
    history, vocabulary = cohort.history, statistics.vocabulary
    is_unknown = (vocabulary.map_number_indices(history) < 0) & (vocabulary.map_code_indices(history) < 0).all(axis=1)
    return [history.variables[index].name for index in np.flatnonzero(is_unknown)]
