"""Label dependence in multi-label prediction: a second stage that corrects each logit by those of the other labels."""

from dataclasses import dataclass, replace

import numpy as np

from chartcast.predictor.calibration import Calibration


@dataclass(frozen=True)
class LabelDependence:
    """An affine map of all logits, plus a term in the summed odds of the competing labels.

    Attributes:
        linear: Weights of shape (target_count + 1, target_count). The last row is the intercept.
        competing_weights: Weight of each label's competing logit, shape (target_count,). Every visit has some cause,
            so a high probability of the other labels is evidence against a label.
    """

    linear: np.ndarray
    competing_weights: np.ndarray

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        """Return the corrected `logits`, shape (..., target_count)."""
        return logits @ self.linear[:-1] + self.linear[-1] + self.competing_weights * compute_competing_logits(logits)

    def compute_slopes(self, logits: np.ndarray, target_index: int) -> np.ndarray:
        """Compute the partial derivatives of the corrected logits with respect to one input logit.

        Args:
            logits: Input logits at which to differentiate, shape (..., target_count).
            target_index: Index of the input logit.

        Returns:
            Derivatives of shape (..., target_count).
        """
        is_other = np.arange(len(self.competing_weights)) != target_index
        odds_fraction = np.exp(np.minimum(logits[..., [target_index]] - compute_competing_logits(logits), 0))
        return self.linear[target_index] + self.competing_weights * is_other * odds_fraction

    def compose(self, correction: Calibration) -> LabelDependence:
        """Return the map that applies this one and then `correction`."""
        linear = np.vstack([self.linear[:-1] * correction.slope, correction(self.linear[-1])])
        return replace(self, linear=linear, competing_weights=self.competing_weights * correction.slope)


def compute_competing_logits(logits: np.ndarray) -> np.ndarray:
    """Return the leave-one-out log-sum-exp of `logits` over the last axis: the log of the other labels' summed odds."""
    log_zero = np.full((*logits.shape[:-1], 1), -np.inf)
    prefix_sums, suffix_sums = (
        np.logaddexp.accumulate(np.concatenate([log_zero, ordered[..., :-1]], -1), -1)
        for ordered in (logits, logits[..., ::-1])
    )
    return np.logaddexp(prefix_sums, suffix_sums[..., ::-1])
