"""Stacking: a convex combination of the base models' logits, fitted on their out-of-fold predictions.

References:
    Wolpert (1992), "Stacked generalization".
    Breiman (1996), "Stacked regressions", for the constraint to non-negative weights.
"""

import numpy as np

from chartcast.core.glm import fit_logistic
from chartcast.core.targets import Targets
from chartcast.predictor import ModelSpec, SelectionStep
from chartcast.workflow.training_set import FittedMembers, TrainingSet

WEIGHT_PRIOR_SD = 0.2
"""Of the normal prior around equal weights. With few events, the ensemble remains close to an unweighted mean."""
MIN_WEIGHT = 0.05


def fit_stacking_weights(
    training_set: TrainingSet, base_models: list[FittedMembers]
) -> tuple[np.ndarray, np.ndarray, list[SelectionStep]]:
    """Fit stacking weights by penalized logistic regression, dropping base models with a weight below `MIN_WEIGHT`.

    Args:
        training_set: The training patients.
        base_models: The fitted base models with their out-of-fold logits.

    Returns:
        The non-negative weights, which sum to 1, shape (model_count,); the stacked out-of-fold logits, shape
        (row_count, target_count); and, if there are several base models, a selection step for each with its gain over
        the ensemble without it.
    """
    model_count, targets = len(base_models), training_set.targets
    if model_count == 1:
        return np.ones(1), base_models[0].logits, []
    logits = np.stack([base_model.logits for base_model in base_models], axis=-1)
    is_common_row = np.isfinite(logits[:, 0]).all(axis=-1)
    weights = _fit_convex_weights(targets, logits, is_common_row, np.ones(model_count, bool))

    def stack_common_rows(model_weights: np.ndarray) -> np.ndarray:
        return np.where(is_common_row[:, None], np.nan_to_num(logits) @ model_weights, np.nan)

    selection_steps = []
    for index, base_model in enumerate(base_models):
        ablated_weights = _fit_convex_weights(targets, logits, is_common_row, np.arange(model_count) != index)
        gain = training_set.compute_gain(stack_common_rows(ablated_weights), stack_common_rows(weights))
        description = f"{_format_model_name(base_model.spec)}: weight {weights[index]:.0%}"
        selection_steps.append(SelectionStep("Stacking", description, bool(weights[index]), gain.fraction))
    # A base model with fewer members has no logits for some rows, so the weights are renormalized over the others.
    available_weight = np.isfinite(logits) @ weights
    stacked_logits = np.nan_to_num(logits) @ weights / np.where(available_weight > 0, available_weight, np.nan)
    return weights, stacked_logits, selection_steps


def _format_model_name(spec: ModelSpec) -> str:
    is_flexible_logistic = spec.name == "logistic" and spec.settings.get_feature_set().has_hinge_features
    return "logistic, flexible" if is_flexible_logistic else spec.name


def _fit_convex_weights(
    targets: Targets, logits: np.ndarray, row_mask: np.ndarray, model_mask: np.ndarray
) -> np.ndarray:
    """Fit the weights of the models in `model_mask`, and refit without the lowest while it is below `MIN_WEIGHT`."""
    model_count = model_mask.sum()
    if model_count == 1:
        return model_mask.astype(np.float64)
    is_used, base_logits = targets.is_observed & row_mask[:, None], targets.compute_base_logits()
    centered_logits = (logits - base_logits[:, None])[is_used][:, model_mask]
    equal_weights = np.full(model_count, 1 / model_count)
    design = np.hstack([centered_logits, np.ones((len(centered_logits), 1))])
    offset = np.broadcast_to(base_logits, is_used.shape)[is_used] + centered_logits @ equal_weights
    prior_sd = np.append(np.full(model_count, WEIGHT_PRIOR_SD), 1)
    values, target_weights = targets.values[is_used], targets.weight[is_used]
    coefficients, _ = fit_logistic(design, values, offset=offset, weights=target_weights, prior_sd=prior_sd)
    weights = np.full(len(model_mask), np.inf)
    weights[model_mask] = equal_weights + coefficients[:-1]
    if weights.min() < MIN_WEIGHT:
        return _fit_convex_weights(targets, logits, row_mask, model_mask & (weights > weights.min()))
    return np.where(model_mask, weights, 0) / weights[model_mask].sum()
