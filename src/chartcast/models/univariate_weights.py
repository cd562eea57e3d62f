"""Univariate feature weights, which keep many uninformative columns from outweighing a few informative ones."""

import numpy as np

from chartcast.core.effective_weights import compute_clustering_effects
from chartcast.core.sharded_dataset import ShardedDataset

MAX_WEIGHT_RATIO = 10.0
"""The cap on one weight relative to another, so that a feature that matters only in an interaction can be learned."""
_SAMPLE_SIZE = 30_000
"""With many more rows, nearly every column would be significant."""


def compute_univariate_weights(train_set: ShardedDataset) -> tuple[np.ndarray, np.ndarray]:
    """Weight each table column by its largest score statistic over the target groups, which is about 1 for noise.

    Args:
        train_set: The training examples, of which a sample is used.

    Returns:
        The column means and the weights, each of shape (column_count,). The mean square of the weights is 1.
    """
    _, sample = train_set.load_sample(_SAMPLE_SIZE)
    table, targets, row_count = sample.features.table.fill_missing(), sample.targets, len(sample)
    residuals = targets.sum_residuals(targets.compute_base_logits())
    robust_sd = residuals.std(axis=0) * compute_clustering_effects(residuals, sample.person) ** 0.5
    residuals = ((residuals - residuals.mean(axis=0)) / (robust_sd + 1e-9)).astype(np.float32)

    means = table.multiply_transposed(np.ones((row_count, 1), np.float32))[:, 0] / row_count
    centered_norms = np.sqrt(np.maximum(table.sum_squares() - row_count * means**2, 0)) + 1e-3
    score_statistics = np.abs(table.multiply_transposed(residuals)).max(axis=1) / centered_norms
    weights = np.clip(score_statistics, 1, MAX_WEIGHT_RATIO)
    return means, weights / np.sqrt(np.square(weights).mean())
