"""Training checks that the times of a risk task determine its labels without bias."""

from collections.abc import Callable, Iterator
from string.templatelib import Template

import numpy as np
import polars as pl

from chartcast.core.cohort import Status
from chartcast.core.diagnostics import Count, Diagnostic, Location, Severity
from chartcast.core.errors import StudyError
from chartcast.core.precision import get_earliest_time
from chartcast.core.reason_codes import Code
from chartcast.core.study.risk_task import LAST_RECORD
from chartcast.core.time import NEVER, format_duration, parse_duration
from chartcast.tasks.joins import join_row_column
from chartcast.tasks.occurrences import denotes_discharge
from chartcast.tasks.outcomes import DEATH_TIME_TOLERANCE, OutcomeResolver

_MIN_AMBIGUOUS_PATIENTS = 5
_MAX_AMBIGUOUS_FRACTION = 0.05
"""Largest tolerated number of rows whose order of events is unknown, as a fraction of the rows with an event."""


def is_material(patients: pl.Series, row_count: int) -> bool:
    """Return whether `patients`, which has one element for each doubtful row among `row_count`, can bias a risk."""
    return len(patients) > _MAX_AMBIGUOUS_FRACTION * row_count and patients.n_unique() >= _MIN_AMBIGUOUS_PATIENTS


def check_last_record_censoring(resolver: OutcomeResolver) -> None:
    """Reject informative censoring: with events after the last record, only event-free follow-up is truncated.

    Raises:
        StudyError: `follow_up` is "last-record", and an outcome of `resolver` occurs later.
    """
    if not (resolver.config.ends_at_last_record and resolver.config.horizons):
        return
    for name, outcome in resolver.config.outcomes.items():
        occurrences = resolver.select_occurrences(name).join(resolver.last_record_times, on="patient")
        if outcome.event:
            occurrences = occurrences.join(resolver.rows.drop_nulls("predict_at"), on="patient", how="semi")
        late_occurrences = occurrences.filter(pl.col("earliest_time") > pl.col("last_record"))
        if late_occurrences.height:
            patient_count = Count("patients", late_occurrences["patient"].n_unique())
            raise StudyError(
                t"follow_up is '{LAST_RECORD}', but {patient_count} patients have '{name}' after their last record. "
                t"Censoring at the last record would bias the risk. Set 'follow_up' to the column or date up to which "
                t"outcomes are complete.",
                code=Code.BIASED_FOLLOW_UP,
                location=Location(outcome.table),
                key="task.follow_up",
            )


def diagnose_late_events(resolver: OutcomeResolver, included_rows: np.ndarray) -> Iterator[Diagnostic]:
    """Yield a warning for each outcome of `resolver` with events after the end of follow-up in `included_rows`.

    Raises:
        StudyError: `follow_up` is a column, and most events are after it.
    """
    for name, status in zip(resolver.config.predicted_outcomes, resolver.outcomes.status.T, strict=True):
        times = resolver.event_times[name]
        is_late = pl.select(get_earliest_time(pl.lit(times.event_time)) > times.censoring_time).to_series()
        late_count = is_late.gather(included_rows).sum()
        if (role := resolver.config.follow_up_column) and late_count > (status[included_rows] == Status.EVENT).sum():
            raise StudyError(
                f"Most events of '{name}' are dated after column '{role.column}', so censoring at that column "
                "would bias the risk. Set 'follow_up' to the column or date up to which outcomes are complete.",
                code=Code.BIASED_FOLLOW_UP,
                location=Location(role.table, column=role.column),
                key="task.follow_up",
            )
        if late_count:
            message = f"Some records of {name} are dated after the end of follow-up, and were not counted."
            yield Diagnostic(Code.EVENTS_AFTER_FOLLOW_UP, message, key="task.follow_up")


def diagnose_event_order(resolver: OutcomeResolver, get_eligible: Callable[[], np.ndarray]) -> Iterator[Diagnostic]:
    """Yield a note for each outcome whose order against the prediction time or a competing event was assumed.

    Args:
        resolver: The outcomes of the candidate rows.
        get_eligible: Returns the mask of the candidate rows that meet the eligibility criteria.

    Raises:
        StudyError: The assumption applies to a material fraction of the events.
    """
    config = resolver.config
    horizon = max(map(parse_duration, config.horizons), default=NEVER)
    for name, status, time in zip(config.predicted_outcomes, *(array.T for array in resolver.outcomes), strict=True):
        is_event = (status == Status.EVENT) & (time <= horizon)
        for key, is_assumed, finding, remedy in _iterate_assumptions(resolver, name, is_event):
            if not is_assumed.any():
                continue
            patients = resolver.rows["patient"].filter(is_assumed & get_eligible())
            message = t"For {Count('patients', patients.n_unique())} patients, {finding}"
            location, key_path = Location(config.outcomes[name].table), f"task.outcomes.{name}.{key}"
            if is_material(patients, int((is_event & get_eligible()).sum())):
                message += t" Under [task.outcomes.{name}], {remedy}"
                raise StudyError(message, code=Code.OUTCOME_ORDER, location=location, key=key_path)
            if len(patients):
                message += t" That affects few events, so the default order applies."
                yield Diagnostic(Code.OUTCOME_ORDER, message, Severity.INFO, location=location, key=key_path)


def _iterate_assumptions(
    resolver: OutcomeResolver, name: str, is_event: np.ndarray
) -> Iterator[tuple[str, np.ndarray, Template, str]]:
    """Yield the key, the row mask, the finding and the remedy of each order that the outcome `name` assumes."""
    config, times = resolver.config, resolver.event_times[name]
    if (is_assumed := times.is_order_assumed) is not None:
        if role := config.outcomes[name].event_column:
            is_assumed &= join_row_column(resolver.rows, resolver.records, role).fill_null(False)
        yield (
            "same_day",
            is_assumed.to_numpy(),
            t"'{name}' has only a date, which is that of the prediction time, and no record shows which came first.",
            'set same_day = "after" to count these events, or "before" to treat them as earlier events.',
        )
    if name in config.fatal_outcomes and config.horizons and resolver.records.read_schema.has_timestamps:
        yield from _iterate_deaths_after_discharge(resolver, name)
    if config.outcomes[name].ties or _has_evident_order(resolver, name):
        return
    for other in config.list_competing_events(name):
        if not _has_evident_order(resolver, other):
            is_tied = get_earliest_time(pl.lit(resolver.event_times[other].event_time)) <= times.event_time
            yield (
                "ties",
                pl.select(is_tied.fill_null(False)).to_series().to_numpy() & is_event,
                t"the times of '{name}' and its competing event '{other}' do not show which came first.",
                'set ties = "outcome" to count these events, or "competing" to count the competing event.',
            )


def _iterate_deaths_after_discharge(
    resolver: OutcomeResolver, name: str
) -> Iterator[tuple[str, np.ndarray, Template, str]]:
    """A death in hospital is often timed a little after its discharge, because two systems record them."""
    config, outcome, tolerance = resolver.config, resolver.config.outcomes[name], format_duration(DEATH_TIME_TOLERANCE)
    status, time = (array[:, config.predicted_outcomes.index(name)] for array in resolver.outcomes)
    death_time = pl.select(get_earliest_time(pl.lit(resolver.event_times[name].event_time))).to_series()
    time_to_death = (death_time - resolver.rows["predict_at"]).fill_null(NEVER).to_numpy()
    if not outcome.same_day:
        yield (
            "same_day",
            (status == Status.EVENT) & (time_to_death <= DEATH_TIME_TOLERANCE) & resolver.is_at_visit_end.to_numpy(),
            t"'{name}' is timed within {tolerance} after the discharge at which the prediction is made.",
            'set same_day = "before" if they died in hospital, or "after" to count these events.',
        )
    if not outcome.ties:
        has_discharge = any(map(resolver.is_discharge, config.list_competing_events(name)))
        is_ended = (status == Status.COMPETING_EVENT) & has_discharge
        is_ended |= (status == Status.CENSORED) & bool(config.follow_up_column)
        yield (
            "ties",
            is_ended
            & (time_to_death <= time + DEATH_TIME_TOLERANCE)
            & (time <= max(map(parse_duration, config.horizons))),
            t"'{name}' is timed within {tolerance} after the discharge or the end of follow-up.",
            'set ties = "outcome" to count these events, or "competing" not to count them.',
        )


def _has_evident_order(resolver: OutcomeResolver, name: str) -> bool:
    """Return whether `name` is a death or a discharge. An outcome on the same day as either counts."""
    return name in resolver.config.fatal_outcomes or denotes_discharge(resolver.study, name)
