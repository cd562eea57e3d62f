"""Fitting a `Predictor` to a training set. Every cross-validation fold and the final model use this one function."""

from datetime import UTC, datetime

import numpy as np

from chartcast.core.cohort import Cohort
from chartcast.core.time import DAY, to_microseconds
from chartcast.features import CohortStatistics
from chartcast.features.cohort_statistics import compute_safe_quantiles
from chartcast.models.attribution import BackgroundMeans
from chartcast.predictor import Ensemble, Member, ModelSpec, Predictor, SelectionStep
from chartcast.workflow.model_config import AUTO, ModelConfig
from chartcast.workflow.model_selection.auto import count_trials, list_model_specs
from chartcast.workflow.model_selection.feature_selection import select_bin_width, select_text_features
from chartcast.workflow.model_selection.label_dependence import fit_label_dependence
from chartcast.workflow.model_selection.stacking import fit_stacking_weights
from chartcast.workflow.model_selection.subgroup_search import fit_subgroup_corrections
from chartcast.workflow.model_selection.tuning import tune_hyperparameters
from chartcast.workflow.training_set import TrainingSet


def fit_predictor(training_set: TrainingSet, config: ModelConfig) -> Predictor:
    """Run model selection and fit the ensemble, using only the training set and its inner folds.

    The stages are feature selection, hyperparameter search, member fitting, stacking, subgroup corrections,
    calibration and label dependence.

    Args:
        training_set: The training patients.
        config: The model, its hyperparameters, and the searches to run.

    Returns:
        The fitted predictor.

    Raises:
        NoInputsError: If a model has no usable feature.
    """
    cohort, ensemble = training_set.cohort, _fit_ensemble(training_set, config)
    vocabulary = next(iter(ensemble.featurizers.values())).vocabulary
    statistics = CohortStatistics.fit(cohort, vocabulary)
    backgrounds = {
        feature_set: BackgroundMeans.fit(training_set.get_features(feature_set)[1])
        for feature_set in ensemble.featurizers
    }
    return Predictor(
        config.name,
        training_set.task.study.remove_frames(),
        training_set.read_schema,
        ensemble,
        statistics,
        _compute_max_gap(cohort),
        _has_real_dates(cohort),
        backgrounds,
    )


def _fit_ensemble(training_set: TrainingSet, config: ModelConfig) -> Ensemble:
    specs, selection_steps = _select_model_specs(training_set, config)
    base_models = [training_set.fit_members(spec) for spec in specs]
    weights, logits, stacking_steps = fit_stacking_weights(training_set, base_models)
    selection_steps += stacking_steps
    members = [
        Member(base_model.spec, model, float(weight) / len(base_model.models))
        for base_model, weight in zip(base_models, weights, strict=True)
        for model in base_model.models
        if weight
    ]
    if subgroups := config.search.subgroups:
        corrections, logits, subgroup_steps = fit_subgroup_corrections(training_set, specs[0], logits, subgroups)
        members += corrections
        selection_steps += subgroup_steps
    calibration, label_dependence = training_set.fit_calibration(logits), None
    if config.search.related:
        label_dependence, dependence_steps = fit_label_dependence(training_set, calibration(logits))
        selection_steps += dependence_steps
    featurizers = {member.feature_set: training_set.get_features(member.feature_set)[0] for member in members}
    return Ensemble(featurizers, members, calibration, label_dependence, selection_steps)


def _select_model_specs(training_set: TrainingSet, config: ModelConfig) -> tuple[list[ModelSpec], list[SelectionStep]]:
    """Return the base models after feature selection and hyperparameter search."""
    specs = list_model_specs(config, training_set.cohort)
    text_settings, text_steps = select_text_features(training_set, specs[0]) if config.spec.name == AUTO else ({}, [])
    series_specs = (spec for spec in specs if spec.settings.get_feature_set().series != "none")
    probe_model = next(series_specs, specs[0]).with_settings(**text_settings)
    bin_settings, bin_steps = select_bin_width(training_set, probe_model, config.search.bins)

    tuned_specs, selection_steps = [], [*text_steps, *bin_steps]
    for spec in specs:
        untuned_spec = spec.with_settings(**text_settings, **bin_settings)
        tuned_spec, search_steps = tune_hyperparameters(training_set, untuned_spec, count_trials(config))
        tuned_specs.append(tuned_spec)
        selection_steps += search_steps
    return tuned_specs, selection_steps


def _has_real_dates(cohort: Cohort) -> bool:
    """Return False for offsets, and for dates that de-identification has shifted into the future."""
    now = to_microseconds(datetime.now(UTC))
    return cohort.time_axis == "dates" and bool(np.quantile(cohort["predict_at"], 0.99) < now)


def _compute_max_gap(cohort: Cohort) -> int | None:
    """Return 1.5 times the highest safe quantile of the gap between visits, rounded up to whole days."""
    if not cohort.visits or cohort.time_axis == "order":
        return None
    gap_days = compute_safe_quantiles(cohort["elapsed"][cohort.find_last_rows()] / DAY)[-1]
    return int(np.ceil(1.5 * gap_days)) * DAY if gap_days > 0 else None
