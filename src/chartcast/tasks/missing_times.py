"""Rows that are lost for a missing time: the check for selection bias, and inverse probability weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from chartcast.core.diagnostics import Count, Location
from chartcast.core.errors import StudyError
from chartcast.core.reason_codes import Code, ExclusionReason
from chartcast.core.study import ColumnRef, RoleColumn
from chartcast.tasks.attrition import Selection
from chartcast.tasks.joins import join_patient_column
from chartcast.tasks.outcomes import OutcomeResolver

_MAX_RELATIVE_BIAS = 0.05
_MIN_Z_SCORE = 2.58
"""Below this (a two-sided p of 0.01), missingness that is unrelated to the outcome could explain the difference."""
_MAX_MISSING_INDEX_FRACTION = 0.5
"""Above this, a missing index date means that the index event did not happen, as for an operation."""


@dataclass(frozen=True)
class _Missingness:
    """Which candidate rows lack one kind of time. Each series has one value per candidate row.

    Attributes:
        description: The kind of time, for the message.
        is_in_population: Whether the row belongs to the population that the cohort should represent.
        is_missing: By predicted outcome, whether the row's label is lost for a missing time.
        has_event: By outcome, whether the row has an event, or null if that is unknown.
        key: The study key that can supply the time for patients without an event, if any.
    """

    description: str
    is_in_population: pl.Series
    is_missing: dict[str, pl.Series]
    has_event: dict[str, pl.Series]
    key: str | None = None


def handle_missing_times(
    selection: Selection, resolver: OutcomeResolver, get_eligible: Callable[[], np.ndarray]
) -> Selection:
    """Apply `task.missing_times`.

    Args:
        selection: The candidate rows.
        resolver: Their outcomes.
        get_eligible: Returns the mask of the candidate rows that meet the eligibility criteria.

    Returns:
        `selection`. For "weight", the incomplete rows are excluded, and the column `weight` is the inverse probability
        of complete times among the rows with the same events.

    Raises:
        StudyError: Missingness depends on an outcome and biases its risk, and the study does not accept or correct it.
    """
    if resolver.config.missing_times == "exclude":
        return selection
    total_weight = pl.Series(np.ones(resolver.rows.height))
    for missingness in (*_iterate_missing_starts(resolver), *_iterate_missing_ends(resolver, get_eligible)):
        weights = {name: (~is_missing).cast(pl.Float64) for name, is_missing in missingness.is_missing.items()}
        if resolver.config.missing_times == "weight":
            weight = _compute_inverse_probability_weights(missingness)
            weights, total_weight = dict.fromkeys(weights, weight), total_weight * weight
            selection = selection.with_columns(weight=total_weight)
        for name, weight in weights.items():
            _check_selection_bias(resolver, missingness, name, weight)
    selection = exclude_undated_events(selection, resolver, pl.lit(total_weight == 0))
    return selection.exclude(ExclusionReason.NO_FOLLOW_UP.describe(), pl.lit(total_weight == 0))


def exclude_undated_events(selection: Selection, resolver: OutcomeResolver, is_lost: pl.Expr) -> Selection:
    """Return `selection` without the rows for which `is_lost` is true and `resolver` has an event without a time."""
    for name, times in resolver.event_times.items():
        is_undated = times.has_event & times.event_time.is_null() & times.censoring_time.is_null()
        if is_undated.any():
            selection = selection.exclude(
                ExclusionReason.UNKNOWN_EVENT_TIME.describe(outcome=name), is_lost & is_undated
            )
    return selection


def _iterate_missing_starts(resolver: OutcomeResolver) -> Iterator[_Missingness]:
    """Yield the missingness of the index date and of the start of observation, if there is any."""
    config, rows = resolver.config, resolver.rows
    has_index_date = rows["index_date"].is_not_null()
    starts: list[tuple[RoleColumn, pl.Series, pl.Series]] = []
    if (role := config.index_column) and resolver.study.tables[role.table].is_static:
        is_listed = rows["patient"].is_in(resolver.records.tables[role.table]["patient"].implode())
        is_missing = is_listed & ~has_index_date
        if is_missing.sum() <= _MAX_MISSING_INDEX_FRACTION * rows["patient"].filter(is_listed).n_unique():
            starts.append((role, is_listed, is_missing))
    if isinstance(config.observed_from, ColumnRef):
        role = config.observed_from.with_role("start")
        starts.append(
            (role, has_index_date, has_index_date & join_patient_column(rows, resolver.records, role).is_null())
        )
    for role, is_in_population, is_missing in starts:
        if is_missing.any():
            # A next row is defined only relative to a prediction time.
            names = [name for name in config.predicted_outcomes if not config.outcomes[name].next_row]
            has_event = {name: _mark_patients_with_event(resolver, name) for name in names}
            yield _Missingness(f"'{role.column}'", is_in_population, dict.fromkeys(names, is_missing), has_event)


def _iterate_missing_ends(resolver: OutcomeResolver, get_eligible: Callable[[], np.ndarray]) -> Iterator[_Missingness]:
    """Yield the missingness of event and censoring times, if there is any."""
    config, event_times = resolver.config, resolver.event_times
    is_missing, has_event = dict[str, pl.Series](), dict[str, pl.Series]()
    for name in config.predicted_outcomes:
        causes = {cause: event_times[cause] for cause in (name, *config.list_competing_events(name))}
        masks = (times.has_event.is_not_null() & times.censoring_time.is_null() for times in causes.values())
        is_missing[name] = pl.select(pl.any_horizontal(masks)).to_series()
        has_event |= {cause: times.has_event for cause, times in causes.items()}
    # Rows with an event before the prediction time stay in the population, because undated events include such rows.
    if any(mask.any() for mask in is_missing.values()):
        yield _Missingness("The event or censoring time", pl.Series(get_eligible()), is_missing, has_event, "follow_up")


def _mark_patients_with_event(resolver: OutcomeResolver, name: str) -> pl.Series:
    """Return whether each row's patient has the outcome `name` at any time, or null if that is unknown."""
    if role := resolver.config.outcomes[name].event_column:
        flags = resolver.records.tables[role.table].group_by("patient").agg(has_event=pl.col(role.key).max())
        return resolver.rows.join(flags, on="patient", how="left", maintain_order="left")["has_event"]
    return resolver.rows["patient"].is_in(resolver.select_occurrences(name)["patient"].implode())


def _compute_inverse_probability_weights(missingness: _Missingness) -> pl.Series:
    """Return 0 for an incomplete row, and otherwise the inverse of the complete fraction of rows with its events."""
    is_complete = ~pl.any_horizontal(pl.lit(False), *missingness.is_missing.values())
    strata = {f"has_event:{name}": has_event for name, has_event in missingness.has_event.items()}
    rows = pl.DataFrame(strata | {"is_in_population": missingness.is_in_population})
    weight = pl.when("is_complete").then(1 / pl.col("is_complete").mean().over(rows.columns)).otherwise(0.0)
    return rows.with_columns(is_complete=is_complete).select(weight).to_series()


def _check_selection_bias(resolver: OutcomeResolver, missingness: _Missingness, name: str, weight: pl.Series) -> None:
    """Raise an error if the frequency of `name` under `weight` differs from its frequency in the population."""
    has_event, is_missing = pl.col("has_event"), pl.col("is_missing")
    rows = resolver.rows.select("patient", has_event=missingness.has_event[name], weight=weight)
    rows = (
        rows.filter(missingness.is_in_population).drop_nulls("has_event").with_columns(is_missing=pl.col("weight") == 0)
    )
    if not (rows["weight"].sum() and rows["has_event"].any()):
        return
    frequency, weighted_frequency = rows.select(
        has_event.mean(), (has_event * pl.col("weight")).sum().alias("weighted") / pl.col("weight").sum()
    ).row(0)
    if abs(weighted_frequency / frequency - 1) <= _MAX_RELATIVE_BIAS:
        return
    patients = rows.group_by("patient").agg(has_event.any(), is_missing.any())
    with_event, without_event = (patients.filter(has_event == value)["is_missing"] for value in (True, False))
    if _compute_z_score(with_event, without_event) < _MIN_Z_SCORE:
        return
    key, remedy = _choose_remedy(missingness, name, with_event, without_event)
    raise StudyError(
        t"{missingness.description} is missing for {Count('missing_with_event', int(with_event.sum()))} of "
        t"{Count('with_event', len(with_event))} patients with '{name}', and for "
        t"{Count('missing_without_event', int(without_event.sum()))} of {Count('without_event', len(without_event))} "
        t"without it. Excluding them would make the risk too {'low' if weighted_frequency < frequency else 'high'}. "
        t'{remedy} If they do not belong to the population, set missing_times = "exclude" under [task].',
        code=Code.INCOMPLETE_OUTCOME,
        location=Location(resolver.config.outcomes[name].table),
        key=key,
    )


def _compute_z_score(first: pl.Series, second: pl.Series) -> float:
    """Return the z score of the difference between the proportions of two Boolean series, with Yates's correction."""
    if not (len(first) and len(second)):
        return 0
    first_count, second_count = int(first.sum()), int(second.sum())
    pooled, scale = (first_count + second_count) / (len(first) + len(second)), 1 / len(first) + 1 / len(second)
    difference = abs(first_count / len(first) - second_count / len(second)) - scale / 2
    return float(difference / np.sqrt(pooled * (1 - pooled) * scale)) if difference > 0 else 0


def _choose_remedy(
    missingness: _Missingness, name: str, with_event: pl.Series, without_event: pl.Series
) -> tuple[str, str]:
    """Return the key and the sentence that resolve the bias. Weights need complete rows in both classes."""
    if without_event.all() and missingness.key:
        remedy = f"Set '{missingness.key}' under [task] to the column or date up to which outcomes are complete."
        return f"task.{missingness.key}", remedy
    if with_event.all() or without_event.all():
        return f"task.outcomes.{name}", "Supply the missing times, or predict a binary label that needs none."
    remedy = 'Set missing_times = "weight" under [task] to represent them by the patients with the same outcome.'
    return "task.missing_times", remedy
