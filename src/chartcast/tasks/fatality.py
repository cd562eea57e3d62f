"""The training check that no label depends on a doubtful default of `fatal`.

The default comes from an outcome's name and is fixed by saved models. So this module never changes it: it either
confirms it, or requires the key.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import polars as pl

from chartcast.core.cohort import Outcomes, Status
from chartcast.core.diagnostics import Count, Location
from chartcast.core.errors import StudyError
from chartcast.core.reason_codes import Code
from chartcast.core.time import DAY, parse_duration
from chartcast.tasks.occurrences import is_visit_end
from chartcast.tasks.outcomes import OutcomeResolver

# Each pattern is matched against whole words.
_DEATH = re.compile(r"deaths?|dead|died|mortality")
_SUGGESTS_DEATH = re.compile(
    r".*death.*|dead|die[ds]?|dying|.*mortal.*|fatal.*|lethal|expir.*|deceas.*|demise|exitus|dod|surviv.*|os|suicide"
    r"|morgue|scd"
)
_NEGATION = re.compile(r"non?|not|nonfatal|without|free")
_COMPOSITE_OR_OTHER_SUBJECT = re.compile(
    r"or|and|plus|composite|combined|mace|near|brain|cell|graft|fo?etal|infant|neonatal|perinatal|child|spouse|donor"
)
_NON_FATAL = re.compile(
    r"discharged?|home|alive|(re)?admission|readmit(ted)?|(re)?hospitali[sz]ation|return|transfer|transplant(ation)?"
    r"|relapse|recurrence|progression|remission|recovery|stroke|infarction|mi|bleed(ing)?|fracture|infection|sepsis"
    r"|aki|diabetes|dialysis|intubation|surgery"
)
_MIN_SURVIVING_FRACTION = 0.2
"""Fraction of the patients with an event who must have later records, for the event to be evidently not a death."""
_MAX_POST_MORTEM_DELAY = 30 * DAY
"""How long after a death records can still appear, such as results and bills."""


def check_fatal_defaults(resolver: OutcomeResolver, get_eligible: Callable[[], np.ndarray]) -> None:
    """Check each outcome that does not set `fatal`.

    Args:
        resolver: The outcomes of the candidate rows.
        get_eligible: Returns the mask of the candidate rows that meet the eligibility criteria.

    Raises:
        StudyError: Some labels depend on `fatal`, and neither the name nor the data confirms its default.
    """
    config = resolver.config
    for name, outcome in config.outcomes.items():
        if not config.horizons or outcome.fatal is not None or _is_evident_from_study(resolver, name):
            continue
        is_changed = _compare_labels(resolver, _invert_fatal(resolver, name))
        if not is_changed.any() or (not _may_be_named_death(resolver, name) and _has_survivors(resolver, name)):
            continue
        if patient_count := resolver.rows["patient"].filter(is_changed & get_eligible()).n_unique():
            raise StudyError(
                t"The labels of {Count('patients', patient_count)} patients depend on whether '{name}' is a death, "
                t"which ends follow-up and competes with every other outcome. Under [task.outcomes.{name}], set "
                t"fatal = true if each of its events is a death, or fatal = false otherwise.",
                code=Code.AMBIGUOUS_STUDY,
                location=Location(outcome.table),
                key=f"task.outcomes.{name}.fatal",
            )


def _split_words(*texts: str | None) -> list[str]:
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", " ".join(filter(None, texts)))
    return re.findall("[a-z]+", re.sub("[/+&|]", " or ", text.lower()))


def _has_word(pattern: re.Pattern[str], words: Iterable[str]) -> bool:
    return any(map(pattern.fullmatch, words))


def _is_evident_from_study(resolver: OutcomeResolver, name: str) -> bool:
    config, words = resolver.config, _split_words(name)
    outcome, is_negated = config.outcomes[name], _has_word(_NEGATION, words)
    if name in config.fatal_outcomes:
        return _has_word(_DEATH, words) and not is_negated and not _has_word(_COMPOSITE_OR_OTHER_SUBJECT, words)
    event_words = words if outcome.event else words + _split_words(outcome.time)
    if _has_word(_NON_FATAL, words) and not is_negated and not _has_word(_SUGGESTS_DEATH, event_words):
        return True
    if _may_be_named_death(resolver, name):
        return False
    is_visit = outcome.next_row and outcome.table == resolver.study.visits_table
    is_discharge = is_visit_end(resolver.study, outcome) and not outcome.event
    # As a death, an only outcome that ends the record would keep its events and be refused, not relabelled.
    ends_record = len(config.outcomes) == 1 and config.ends_at_last_record and outcome.earlier == "exclude"
    return is_visit or is_discharge or ends_record


def _may_be_named_death(resolver: OutcomeResolver, name: str) -> bool:
    """Return whether the name or the definition of the outcome suggests a death, which later records cannot refute."""
    outcome = resolver.config.outcomes[name]
    words = _split_words(name, outcome.table, outcome.event or outcome.time, *outcome.yes, *outcome.codes)
    suggests_death = _has_word(_SUGGESTS_DEATH, words) and not _has_word(_NEGATION, words)
    return suggests_death or name in resolver.config.fatal_outcomes


def _invert_fatal(resolver: OutcomeResolver, name: str) -> OutcomeResolver:
    outcome = resolver.config.outcomes[name].model_copy(update={"fatal": name not in resolver.config.fatal_outcomes})
    config = resolver.config.model_copy(update={"outcomes": resolver.config.outcomes | {name: outcome}})
    return replace(resolver, config=config, study=resolver.study.model_copy(update={"task": config}))


def _compare_labels(first: OutcomeResolver, second: OutcomeResolver) -> np.ndarray:
    """Return the mask of the rows whose outcomes differ by the last horizon."""
    horizon = max(map(parse_duration, first.config.horizons))

    def truncate_outcomes(outcomes: Outcomes) -> np.ndarray:
        status = np.where(outcomes.time > horizon, Status.CENSORED, outcomes.status)
        return np.where(outcomes.status == Status.UNKNOWN, -1, [status, outcomes.time.clip(max=horizon)])

    return np.asarray((truncate_outcomes(first.outcomes) != truncate_outcomes(second.outcomes)).any(axis=(0, 2)))


def _has_survivors(resolver: OutcomeResolver, name: str) -> bool:
    """Return whether many patients have a record, another event or a known vital status well after `name`."""
    config = resolver.config
    later_times = [resolver.last_record_times.select("patient", later="last_record")]
    for other, outcome in config.outcomes.items():
        later_times.append(resolver.select_occurrences(other).select("patient", later="earliest_time"))
        if other in config.fatal_outcomes and outcome.event:
            later_times.append(resolver.rows.select("patient", later=resolver.event_times[other].censoring_time))
    first_events = resolver.select_occurrences(name).group_by("patient").agg(pl.col("time").min())
    patients = first_events.join(pl.concat(later_times).group_by("patient").max(), on="patient")
    margin = min(_MAX_POST_MORTEM_DELAY, min(map(parse_duration, config.horizons)) // 4)
    survivor_count = (patients["later"] > patients["time"] + margin).sum()
    return survivor_count > _MIN_SURVIVING_FRACTION * patients.height
