"""The base models of `auto`, chosen from the cohort size and the compute budget."""

from typing import Any

from chartcast.core.cohort import Cohort
from chartcast.models import ModelSettings
from chartcast.models.base import INNER_FOLD_COUNT
from chartcast.predictor import ModelSpec
from chartcast.workflow.model_config import AutoSettings, ModelConfig

MEMBER_ROWS_PER_BUDGET = 75_000
"""Member count times cohort rows that a budget of 1 allows, for the trees and for each network."""
LOW_LEARNING_RATE = 0.03
"""For the trees, if the budget allows: more boosting rounds with smaller steps reduce the variance."""
MIN_NETWORK_ROWS = 1_000
TRIALS_PER_BUDGET = 5


def list_model_specs(config: ModelConfig, cohort: Cohort) -> list[ModelSpec]:
    """Return the base models of `config` for the training rows `cohort`. Only `auto` has more than one.

    The fastest model is first, because it is the probe model for the settings that all base models share.
    """
    settings = config.spec.settings
    if not isinstance(settings, AutoSettings):
        return [config.spec]
    member_row_budget = settings.budget * MEMBER_ROWS_PER_BUDGET
    member_settings = {"members": min(max(int(member_row_budget / len(cohort)), 2), INNER_FOLD_COUNT)}
    tree_settings = {"learning_rate": LOW_LEARNING_RATE} if member_row_budget >= INNER_FOLD_COUNT * len(cohort) else {}
    base_models: list[tuple[str, dict[str, Any]]] = [
        ("logistic", {"flexible": True}),
        ("trees", member_settings | tree_settings),
    ]
    if len(cohort) < MIN_NETWORK_ROWS:
        base_models.append(("logistic", {}))
    elif settings.budget >= 0.5:
        base_models.append(("lstm-concat", member_settings | {"static": "summaries", "flexible": True}))
        if cohort.visits:
            base_models.append(("time-lstm", member_settings))
        if settings.budget >= 2:
            base_models.append(("hybrid", member_settings))
    shared_settings = settings.model_dump(include=set(ModelSettings.model_fields), exclude_unset=True)
    return [ModelSpec.from_settings(name, model_settings | shared_settings) for name, model_settings in base_models]


def count_trials(config: ModelConfig) -> int:
    """Return the number of hyperparameter search trials for each base model of `config`.

    Unless the study sets `tune`, `auto` spends the part of its budget above 2 on trials.
    """
    settings = config.spec.settings
    if config.search.tune is None and isinstance(settings, AutoSettings):
        return max(int(TRIALS_PER_BUDGET * (settings.budget - 2)), 0)
    return config.search.tune or 0
