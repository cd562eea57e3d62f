"""Logistic regression (a binomial GLM) on a few columns, for Platt scaling, stacking and calibration metrics."""

import numpy as np

_MAX_NEWTON_ITERATIONS = 50
_STEP_TOLERANCE = 1e-8
_MIN_HALVED_STEP = 0.1


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Return the logistic function of `logits`, which are clipped below so that float32 does not overflow."""
    return 1 / (1 + np.exp(-np.maximum(logits, -80)))


def logit(probability: np.ndarray, margin: float = 1e-9) -> np.ndarray:
    """Return the log-odds of `probability`, clipped to [`margin`, 1 - `margin`] so that they are finite."""
    probability = np.clip(probability, margin, 1 - margin)
    return np.log(probability / (1 - probability))


def compute_cross_entropy(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the elementwise binary cross-entropy (log loss) of `logits` against `targets` in [0, 1]."""
    # Several times faster than np.logaddexp, which is not vectorized with SIMD instructions.
    return np.log1p(np.exp(-np.abs(logits))) + np.maximum(logits, 0) - logits * targets


def fit_logistic(
    design: np.ndarray,
    targets: np.ndarray,
    *,
    offset: np.ndarray | float = 0,
    weights: np.ndarray | float = 1,
    prior_sd: np.ndarray | float = 100,
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a logistic regression by Newton's method with step halving.

    The result is the maximum a posteriori (MAP) estimate under a zero-mean normal prior, which is an L2 penalty.

    Args:
        design: Design matrix, shape (row_count, column_count). No intercept column is added.
        targets: Outcomes in [0, 1], shape (row_count,).
        offset: Fixed term added to the logits, a scalar or shape (row_count,).
        weights: Sample weights, a scalar or shape (row_count,).
        prior_sd: Prior standard deviation of the coefficients, a scalar or shape (column_count,).

    Returns:
        The coefficients, shape (column_count,), and the Hessian of the negative log posterior at the last iteration,
        shape (column_count, column_count). Its inverse approximates their covariance.
    """
    precision = np.broadcast_to(np.asarray(prior_sd, np.float64) ** -2, design.shape[1])

    def compute_loss(candidate: np.ndarray) -> float:
        logits = offset + design @ candidate
        return np.sum(weights * compute_cross_entropy(logits, targets)) + precision @ candidate**2 / 2

    coefficients = np.zeros(design.shape[1])
    for _ in range(_MAX_NEWTON_ITERATIONS):
        probability = sigmoid(offset + design @ coefficients)
        hessian = (design.T * (weights * probability * (1 - probability))) @ design + np.diag(precision)
        negative_gradient = design.T @ (weights * (targets - probability)) - precision * coefficients
        step = np.linalg.solve(hessian, negative_gradient)
        while np.abs(step).max() > _MIN_HALVED_STEP and compute_loss(coefficients + step) > compute_loss(coefficients):
            step /= 2
        coefficients += step
        if np.abs(step).max() < _STEP_TOLERANCE:
            break
    return coefficients, hessian
