"""Delayed entry (left truncation): rows whose observation starts after the prediction time."""

import numpy as np

from chartcast.core.cohort import Cohort
from chartcast.core.errors import StudyError
from chartcast.core.reason_codes import Code
from chartcast.core.study import RiskTaskConfig, Study
from chartcast.core.time import format_duration, parse_duration

_MAX_UNOBSERVED_FRACTION = 0.05
"""Largest fraction of the first horizon that may pass before any row is under observation."""


def get_max_entry_delay(study: Study, config: RiskTaskConfig, *, is_training: bool) -> int:
    """Return how many microseconds after its prediction time a row may come under observation.

    Args:
        study: The study.
        config: Its task.
        is_training: False for prediction, which accepts late entrants only if `delayed_entry` is set to true: a risk
            from the prediction time does not apply to a patient who is known to have survived until entry.

    Returns:
        Just under the last horizon with delayed entry, and otherwise 0.
    """
    if not (config.horizons and config.observed_from):
        return 0
    is_enabled = config.delayed_entry
    if is_enabled is None:
        is_enabled = is_training and not _depends_on_history(study, config)
    return max(map(parse_duration, config.horizons)) - 1 if is_enabled else 0


def check_early_risk_set(cohort: Cohort, config: RiskTaskConfig) -> None:
    """Check that `cohort` has rows under observation soon after the prediction time.

    Raises:
        StudyError: All rows enter late, so the hazard before their entry cannot be estimated.
    """
    if not (config.horizons and len(cohort)):
        return
    first_entry = int(np.min(cohort.entry))
    if first_entry > _MAX_UNOBSERVED_FRACTION * min(map(parse_duration, config.horizons)):
        raise StudyError(
            f"No patient is under observation in the first {format_duration(first_entry)} after the prediction time, "
            "so the risk in that period cannot be estimated. Set 'predict_at' to a time at or after 'observed_from'.",
            code=Code.BIASED_FOLLOW_UP,
            key="task.predict_at",
        )


def _depends_on_history(study: Study, config: RiskTaskConfig) -> bool:
    """Return whether inputs, eligibility or outcomes need records from before entry, which would appear empty."""
    timed_tables = {name for name, table in study.tables.items() if not table.is_static or table.known_at}
    return bool(
        config.washout
        or config.predict_at.on
        or config.needs_visits
        or config.list_timed_tables()
        or any(rule.table in timed_tables for rule in config.include)
        or any(study.tables[name].input_columns for name in timed_tables)
    )
