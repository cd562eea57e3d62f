"""Hyperparameter search on the inner folds, with Optuna's tree-structured Parzen estimator (TPE).

References:
    Bergstra, Bardenet, Bengio and Kégl (2011), "Algorithms for hyper-parameter optimization".
"""

import logging
import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from chartcast.core.errors import make_missing_extra_error
from chartcast.core.parallel import map_jobs
from chartcast.core.progress import track_progress
from chartcast.models import get_model_class
from chartcast.models.base import SearchSpace
from chartcast.predictor import ModelSpec, SelectionStep
from chartcast.workflow.model_selection.feature_selection import MIN_Z_SCORE
from chartcast.workflow.training_set import TrainingSet

if TYPE_CHECKING:
    import optuna

MAX_TRIAL_MEMBERS = 2

_LOG_FILTER_LOCK = threading.Lock()
"""Folds are tuned in parallel threads, and `logging` can skip a filter if another is removed while it runs them."""


def tune_hyperparameters(
    training_set: TrainingSet, spec: ModelSpec, trial_count: int
) -> tuple[ModelSpec, list[SelectionStep]]:
    """Run a hyperparameter search over the keys of the model's search space that `spec` does not set.

    Args:
        training_set: The training patients.
        spec: The model and its fixed hyperparameters.
        trial_count: Number of trials, in addition to the defaults.

    Returns:
        `spec` with the hyperparameters of the best trial if its out-of-fold loss is significantly lower than that of
        the defaults, and the selection step. There is no step if `trial_count` is 0 or there is nothing to search.

    Raises:
        SetupError: If Optuna is not installed.
    """
    full_space, fixed_keys = get_model_class(spec.name).search_space, spec.settings.model_fields_set
    search_space = {key: search_range for key, search_range in full_space.items() if key not in fixed_keys}
    if not (trial_count and search_space):
        return spec, []
    startup_trial_count = min(max(trial_count // 3, 3), 10)
    search = _create_optuna_study(training_set.seed, startup_trial_count)
    member_count = min(spec.settings.members or MAX_TRIAL_MEMBERS, MAX_TRIAL_MEMBERS)

    def predict_out_of_fold(hyperparameters: dict[str, Any]) -> np.ndarray:
        return training_set.fit_members(spec.with_settings(members=member_count, **hyperparameters)).logits

    # The random startup trials are independent, so they run in parallel. Each later trial depends on all earlier ones.
    startup_trials = [_sample_trial(search, search_space) for _ in range(min(startup_trial_count, trial_count))]
    training_set.get_features(spec.settings.get_feature_set())  # fill the cache before the trials read it concurrently
    jobs, title = [{}, *(trial.params for trial in startup_trials)], f"Tuning {spec.name}"
    default_logits, *startup_logits = map_jobs(predict_out_of_fold, jobs, title, parallel=training_set.cohort.is_small)
    z_scores: dict[int, float] = {}

    def record_trial(trial: optuna.Trial, logits: np.ndarray) -> None:
        gain = training_set.compute_gain(default_logits, logits)
        z_scores[trial.number] = gain.z_score
        search.tell(trial, gain.fraction)

    for trial, logits in zip(startup_trials, startup_logits, strict=True):
        record_trial(trial, logits)
    remaining_count = trial_count - len(startup_trials)
    for _ in track_progress(range(remaining_count), title, remaining_count):
        trial = _sample_trial(search, search_space)
        record_trial(trial, predict_out_of_fold(trial.params))

    # The best of several trials nearly always has a positive gain by chance.
    is_selected = z_scores[search.best_trial.number] > MIN_Z_SCORE
    best_values = ", ".join(f"{key} = {value:.3g}" for key, value in search.best_params.items())
    description = f"{spec.name}, best of {trial_count} trials: {best_values}"
    step = SelectionStep("Hyperparameter search", description, is_selected, search.best_value)
    return spec.with_settings(**search.best_params) if is_selected else spec, [step]


def _create_optuna_study(seed: int, startup_trial_count: int) -> optuna.Study:
    """Create an in-memory study without printing Optuna's notice of it, and without changing Optuna's verbosity."""
    try:
        import optuna
    except ImportError:
        raise make_missing_extra_error("Hyperparameter search", "tuning") from None
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=startup_trial_count)
    storage_logger, thread_id = logging.getLogger(optuna.storages.InMemoryStorage.__module__), threading.get_ident()

    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread_id

    with _LOG_FILTER_LOCK:
        storage_logger.addFilter(is_from_other_thread)
        try:
            return optuna.create_study(direction="maximize", sampler=sampler)
        finally:
            storage_logger.removeFilter(is_from_other_thread)


def _sample_trial(search: optuna.Study, search_space: SearchSpace) -> optuna.Trial:
    trial = search.ask()
    for key, (low, high, is_log_scale) in search_space.items():
        suggest_value: Any = trial.suggest_int if isinstance(low, int) else trial.suggest_float
        suggest_value(key, low, high, log=is_log_scale)
    return trial
