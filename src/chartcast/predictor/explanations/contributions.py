"""Conversion of the members' attributions on the logit scale to contributions to a risk.

Attributions are propagated through stacking, calibration and discrete-time hazards by Aumann-Shapley values (integrated
gradients) on the straight path from the base value's logits to the patient's. A variable's contribution is its logit
attribution times the mean gradient of the risk on that path.
"""

import numpy as np

from chartcast.core.features import Features, FeatureSet
from chartcast.core.glm import sigmoid
from chartcast.models.attribution import Attribution, BackgroundMeans, FeatureGroupIndex
from chartcast.predictor.ensemble import Ensemble
from chartcast.tasks import Task

_QUADRATURE_NODE_COUNT = 48
"""Keeps the error of Gauss-Legendre quadrature under 1e-12 for logits up to 20 apart."""


def compute_contributions(
    ensemble: Ensemble,
    task: Task,
    features: dict[FeatureSet, Features],
    backgrounds: dict[FeatureSet, BackgroundMeans],
    group_indices: dict[FeatureSet, FeatureGroupIndex],
) -> Attribution:
    """Attribute risks to feature groups.

    Args:
        ensemble: The fitted ensemble.
        task: Converts the probabilities of the targets to risks.
        features: The rows to explain, for each feature set.
        backgrounds: Mean training features, which define the base value.
        group_indices: The feature group of each feature column.

    Returns:
        Base risks of shape (row_count, output_count), and contributions of shape (group_count, row_count,
        output_count). Together they sum to the predicted risks.
    """
    attributions = []
    for member in ensemble.members:
        feature_set = member.feature_set
        attribution = member.model.compute_attributions(
            features[feature_set], backgrounds[feature_set], group_indices[feature_set]
        )
        attributions.append(attribution)
    # Stacking and calibration are affine, so their gradient is constant on the path.
    base_logits = ensemble.stack_logits([base for base, _ in attributions])
    logit_contributions = ensemble.stack_logits([base + terms for base, terms in attributions]) - base_logits
    gradients = _compute_mean_gradients(ensemble, task, base_logits, base_logits + logit_contributions.sum(axis=0))
    base_risks = task.compute_risks(sigmoid(ensemble.apply_label_dependence(base_logits)))
    return Attribution(base_risks, np.einsum("vrt,tro->vro", logit_contributions, gradients))


def _compute_mean_gradients(ensemble: Ensemble, task: Task, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Average d(risk)/d(logit) from the logits `start` to `end`, shape (target_count, row_count, output_count)."""
    nodes, weights = np.polynomial.legendre.leggauss(_QUADRATURE_NODE_COUNT)
    logits = start + (nodes[:, None, None] + 1) / 2 * (end - start)
    probabilities = sigmoid(ensemble.apply_label_dependence(logits))
    risks, dependence = task.compute_risks(probabilities), ensemble.label_dependence
    gradients = []
    for target_index, unit_vector in enumerate(np.eye(start.shape[1])):
        # A risk is linear in any one probability, and label dependence couples only labels whose probabilities are
        # the risks themselves. So a finite difference of any size gives the exact derivative.
        logit_slopes = dependence.compute_slopes(logits, target_index) if dependence else unit_vector
        step = logit_slopes * probabilities * (1 - probabilities)
        gradients.append(np.tensordot(weights / 2, task.compute_risks(probabilities + step) - risks, 1))
    return np.array(gradients)
