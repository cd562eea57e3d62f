"""Label dependence: a second-stage logistic regression of each label on the predicted logits of all labels."""

import numpy as np

from chartcast.core.glm import fit_logistic
from chartcast.core.targets import Targets
from chartcast.predictor import SelectionStep
from chartcast.predictor.label_dependence import LabelDependence, compute_competing_logits
from chartcast.workflow.model_selection.feature_selection import MIN_Z_SCORE
from chartcast.workflow.training_set import TrainingSet

COEFFICIENT_PRIOR_SD = 0.2
MAX_LABELS = 200
_NEGLIGIBLE_PRIOR_SD = 1e-6


def fit_label_dependence(
    training_set: TrainingSet, logits: np.ndarray
) -> tuple[LabelDependence | None, list[SelectionStep]]:
    """Fit the dependence between labels, and select it if it significantly lowers the cross-validated loss.

    Args:
        training_set: The training patients.
        logits: Calibrated out-of-fold logits, NaN where there are none, shape (row_count, target_count).

    Returns:
        The label dependence, or None if it is not selected, and the selection step. There is no step unless the
        targets are 2 to `MAX_LABELS` labels, each in a separate target group.
    """
    targets = training_set.targets
    if not (1 < len(targets.group_index) == len(targets.groups) <= MAX_LABELS):
        return None, []
    has_logits = np.isfinite(logits[:, 0])
    has_several_folds = len(np.unique(training_set.inner_fold[has_logits])) > 1
    fold = np.where(has_logits, training_set.inner_fold if has_several_folds else training_set.cohort["group"] % 2, -1)

    def predict_out_of_fold(cross_label_prior_sd: float) -> np.ndarray:
        corrected_logits = np.full(logits.shape, np.nan)
        for fold_index in np.unique(fold[has_logits]):
            train_rows, is_held_out = np.flatnonzero(has_logits & (fold != fold_index)), fold == fold_index
            dependence = _fit_dependence_weights(logits[train_rows], targets[train_rows], cross_label_prior_sd)
            corrected_logits[is_held_out] = dependence(logits[is_held_out])
        return corrected_logits

    # The baseline also recalibrates each label, so that only information from the other labels counts as a gain.
    baseline_logits = predict_out_of_fold(_NEGLIGIBLE_PRIOR_SD)
    gain = training_set.compute_gain(baseline_logits, predict_out_of_fold(COEFFICIENT_PRIOR_SD))
    is_selected = gain.z_score > MIN_Z_SCORE
    step = SelectionStep("Label dependence", "each label corrected by the others", is_selected, gain.fraction)
    if not is_selected:
        return None, [step]
    rows = np.flatnonzero(has_logits)
    return _fit_dependence_weights(logits[rows], targets[rows], COEFFICIENT_PRIOR_SD), [step]


def _fit_dependence_weights(logits: np.ndarray, targets: Targets, cross_label_prior_sd: float) -> LabelDependence:
    """Regress each label on all logits and on its competing logit, with a normal prior centered on no correction."""
    label_count, competing_logits = logits.shape[1], compute_competing_logits(logits)
    linear, competing_weights = np.eye(label_count + 1, label_count), np.zeros(label_count)
    for label in range(label_count):
        is_observed, prior_sd = targets.is_observed[:, label], np.full(label_count + 2, cross_label_prior_sd)
        prior_sd[[label, -1]] = COEFFICIENT_PRIOR_SD, 1
        inputs = np.column_stack([logits, competing_logits[:, label]])
        input_means = np.average(inputs, axis=0, weights=targets.weight.max(axis=1))
        design = np.column_stack([inputs - input_means, np.ones(len(inputs))])[is_observed]
        values, offset = targets.values[is_observed, label], logits[is_observed, label]
        weights = targets.weight[is_observed, label]
        coefficients, _ = fit_logistic(design, values, offset=offset, weights=weights, prior_sd=prior_sd)
        linear[:-1, label] += coefficients[:label_count]
        linear[-1, label] = coefficients[-1] - input_means @ coefficients[:-1]
        competing_weights[label] = coefficients[label_count]
    return LabelDependence(linear, competing_weights)
