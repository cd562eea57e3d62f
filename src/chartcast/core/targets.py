"""Model targets: binary values with a weight each."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from chartcast.core.glm import compute_cross_entropy, sigmoid


@dataclass(frozen=True, repr=False)
class Targets:
    """Weighted binary targets.

    Attributes:
        values: Boolean targets, shape (row_count, target_count).
        weight: Weight of each target in the loss, with the shape of `values`: the row's sampling weight times its
            exposure in the hazard interval. It is 0 where the target is not observed.
            Training rescales it with `apply_effective_weights`.
        group_index: Target group of each target, ascending from 0, shape (target_count,). The discrete-time hazards of
            one cause in successive intervals form a group and share a model.
        visit_labels: Labels of every visit as 1, 0 or -1 (unknown), shape (visit_count, target_count). None unless the
            earlier steps of a sequence have labels.
        visit_index: Index of each row in `visit_labels`, shape (row_count,), or None.
    """

    values: np.ndarray
    weight: np.ndarray
    group_index: np.ndarray
    visit_labels: np.ndarray | None = None
    visit_index: np.ndarray | None = None

    def __getitem__(self, rows: np.ndarray) -> Self:
        visit_index = None if self.visit_index is None else self.visit_index[rows]
        return replace(self, values=self.values[rows], weight=self.weight[rows], visit_index=visit_index)

    @cached_property
    def is_observed(self) -> np.ndarray:
        """True where the target counts in the loss, with the shape of `values`."""
        return self.weight > 0

    @property
    def groups(self) -> list[np.ndarray]:
        """The target indices of each target group."""
        return [np.flatnonzero(self.group_index == index) for index in range(self.group_index.max() + 1)]

    @property
    def group_indicator(self) -> np.ndarray:
        """The one-hot matrix that sums the targets of each group, shape (target_count, group_count)."""
        return np.eye(self.group_index.max() + 1, dtype=np.float32)[self.group_index]

    @property
    def has_event(self) -> np.ndarray:
        """True for rows with at least one positive target, shape (row_count,)."""
        return self.values.sum(axis=1) > 0

    def compute_base_logits(self) -> np.ndarray:
        """Return each target's marginal log odds, shape (target_count,).

        Each rate is shrunk slightly towards the rate of its target group, so that no logit is infinite.
        """
        positive_counts = (self.values * self.weight).sum(axis=0, dtype=np.float64)
        observed_counts = self.weight.sum(axis=0, dtype=np.float64)
        group_positive_counts = np.bincount(self.group_index, positive_counts)
        group_rates = (group_positive_counts + 0.5) / (np.bincount(self.group_index, observed_counts) + 1)
        rates = (positive_counts + group_rates[self.group_index]) / (observed_counts + 1)
        return np.log(rates / (1 - rates))

    def sum_residuals(self, logits: np.ndarray) -> np.ndarray:
        """Return the weighted residuals of `logits`, summed within each group, shape (row_count, group_count)."""
        return ((self.values - sigmoid(logits)) * self.weight) @ self.group_indicator

    def compute_row_losses(self, logits: np.ndarray) -> np.ndarray:
        """Return the cross-entropy of `logits`, weighted and summed over each row's targets, shape (row_count,)."""
        return (compute_cross_entropy(logits, self.values) * self.weight).sum(axis=1)

    def compute_mean_loss(self, logits: np.ndarray) -> float:
        """Return the weighted mean over rows of the cross-entropy of `logits`, or 0 if no target is observed."""
        total_weight = self.weight.max(axis=1).sum(dtype=np.float64)
        return float(self.compute_row_losses(logits).sum() / (total_weight or 1))
