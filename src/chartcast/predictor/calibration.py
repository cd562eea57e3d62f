"""Probability calibration by Platt scaling, with a Gaussian prior centered on the identity map."""

from dataclasses import dataclass

import numpy as np

from chartcast.core.glm import fit_logistic, sigmoid
from chartcast.core.targets import Targets

MIN_EVENTS = 30
"""A target group with fewer held-out events, or fewer non-events, keeps the identity map."""

# Prior standard deviations of the changes in (intercept, slope). The internal prior is tight because a model fitted by
# maximum likelihood is already calibrated in the large on its training patients, who outnumber the held-out ones.
INTERNAL_PRIOR_SD = np.array([0.25, 0.2])
EXTERNAL_PRIOR_SD = np.array([3, 0.5])

_MIN_SLOPE_CHANGE = -0.9
"""Keeps the slope positive, so that calibration preserves the ranking of patients."""


@dataclass(frozen=True)
class Calibration:
    """Platt scaling, `slope * logit + intercept`. The targets of one target group share their parameters.

    Attributes:
        slope: Shape (target_count,).
        intercept: Shape (target_count,).
    """

    slope: np.ndarray
    intercept: np.ndarray

    @classmethod
    def fit(cls, logits: np.ndarray, targets: Targets, prior_sd: np.ndarray = INTERNAL_PRIOR_SD) -> Calibration:
        """Compute the maximum a posteriori slope and intercept of each target group.

        Args:
            logits: Predictions for rows that the members were not trained on, shape (row_count, target_count).
            targets: Targets of the same rows. Their weights set the strength of the data against the prior, so they
                should come from `apply_effective_weights`.
            prior_sd: Prior standard deviations of the changes in intercept and slope, shape (2,).

        Returns:
            The fitted calibration.
        """
        group_parameters = []
        for group in targets.groups:
            is_observed = targets.is_observed[:, group]
            group_logits, labels, weights = (
                array[:, group][is_observed] for array in (logits, targets.values, targets.weight)
            )
            group_parameters.append(_fit_platt_scaling(group_logits, labels, weights, prior_sd))
        slope, intercept = np.array(group_parameters)[targets.group_index].T
        return cls(slope, intercept)

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        """Return the calibrated `logits`, shape (..., target_count)."""
        return self.slope * logits + self.intercept

    def compose(self, other: Calibration) -> Calibration:
        """Return the calibration that applies this one and then `other`."""
        return Calibration(other.slope * self.slope, other(self.intercept))


def _fit_platt_scaling(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, prior_sd: np.ndarray
) -> tuple[float, float]:
    """Return the slope and the intercept of one target group."""
    if min(labels.sum(), (~labels).sum()) < MIN_EVENTS:
        return 1, 0
    # A change of slope about this pivot leaves the mean risk unchanged, so the two priors do not conflict.
    variance = sigmoid(logits) * sigmoid(-logits)
    pivot = np.average(logits, weights=weights * variance)
    design_matrix = np.column_stack([np.ones_like(logits), logits - pivot])
    coefficients, _ = fit_logistic(design_matrix, labels, offset=logits, weights=weights, prior_sd=prior_sd)
    slope_change = max(coefficients[1], _MIN_SLOPE_CHANGE)
    return 1 + slope_change, coefficients[0] - slope_change * pivot
