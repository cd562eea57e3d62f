"""Conversion of features and targets to batches of tensors."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from chartcast.core.features import Examples, Features, Matrix
from chartcast.core.targets import Targets

_MAX_DENSE_VALUES = 20_000_000


class Batch(NamedTuple):
    """The inputs of a network.

    Attributes:
        table: Shape (row_count, column_count).
        series: Shape (row_count, bin_count, channel_count).
        steps: Oldest first, then padding, shape (row_count, step_count, step_column_count).
        gaps: Time since the previous step, shape (row_count, step_count).
        lengths: Number of steps before the padding, shape (row_count,).
    """

    table: Tensor
    series: Tensor
    steps: Tensor
    gaps: Tensor
    lengths: Tensor


class TargetBatch(NamedTuple):
    """The targets of a `Batch`, as floating-point tensors of 0 and 1.

    Attributes:
        values: Shape (row_count, target_count).
        weight: Weight of each of `values` in the loss, 0 where it is not observed.
        step_values: Shape (row_count, step_count, target_count).
        step_weight: Weight of each of `step_values`. It is 0 at padding and at steps between visits.
    """

    values: Tensor
    weight: Tensor
    step_values: Tensor
    step_weight: Tensor


class InputDimensions(NamedTuple):
    """The sizes that a network is built for. Model files store the fields in this order.

    Attributes:
        table_width: Number of table columns.
        channel_count: Number of series channels.
        step_width: Number of columns in each step of a sequence.
        group_index: The target group of each target.
    """

    table_width: int
    channel_count: int
    step_width: int
    group_index: list[int]

    @classmethod
    def from_examples(cls, examples: Examples) -> Self:
        """Return the dimensions of `examples`."""
        features = examples.features
        # A layer needs at least one input, so `BatchLoader` pads an empty table or series with a column of zeros.
        table_width, channel_count = max(features.table.width, 1), max(features.series.shape[2], 1)
        return cls(table_width, channel_count, features.steps.width, examples.targets.group_index.tolist())


class BatchLoader:
    """Holds features on a device, and builds batches from them. On the CPU the features are not copied.

    Args:
        features: The rows to draw batches from.
        device: Where the features and the batches are stored.
        dtype: Floating-point type of the batches.
    """

    def __init__(self, features: Features, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.features, self.device, self.dtype = features, device, dtype
        row_count = len(features)
        table = features.table if features.table.width else replace(features.table, numbers=np.zeros((row_count, 1)))
        series = features.series if features.series.shape[2] else np.zeros((row_count, 1, 1))
        self.table = _DeviceMatrix(table, device, row_count)
        self.steps = _DeviceMatrix(features.steps, device, row_count)
        self.series, self.gaps = torch.as_tensor(series, device=device), self._to_tensor(features.gaps)

    def __len__(self) -> int:
        return len(self.features)

    def load_inputs(self, rows: np.ndarray) -> Batch:
        """Return the inputs of the row indices `rows`, padded to their longest sequence."""
        sequence, index = self._get_trimmed_sequence(rows), torch.as_tensor(rows, device=self.device)
        steps = self.steps[sequence.ravel().clip(0)].reshape(*sequence.shape, self.features.steps.width)
        inputs = (self.table[rows], self.series.index_select(0, index), steps, self.gaps[index, : sequence.shape[1]])
        table, series, steps, gaps = (tensor.to(self.dtype) for tensor in inputs)
        return Batch(table, series, steps, gaps, torch.as_tensor((sequence >= 0).sum(axis=1), device=self.device))

    def load_targets(self, targets: Targets, rows: np.ndarray) -> TargetBatch:
        """Build the targets of a batch.

        Args:
            targets: The targets of all of this loader's rows.
            rows: Indices of the rows in the batch.

        Returns:
            The targets. Each visit has its own labels if `targets` has visit labels. Otherwise, as on a risk task, the
            row's targets are repeated at every visit (target replication).
        """
        stride, is_valid = self.features.stride, self._get_trimmed_sequence(rows) >= 0
        step_index = np.arange(is_valid.shape[1])
        is_visit = is_valid & (step_index % stride == 0)
        values, weight = targets.values[rows], targets.weight[rows]
        step_values, step_weight = values[:, None] & is_visit[..., None], weight[:, None] * is_visit[..., None]
        if targets.visit_labels is not None and targets.visit_index is not None:
            first_visit = targets.visit_index[rows] - is_visit.sum(axis=1) + 1
            labels = targets.visit_labels[(first_visit[:, None] + step_index // stride) * is_visit]
            # A label that is unknown at the row's own visit has weight 0 there, but may be known at earlier visits.
            label_weight = np.where(weight > 0, weight, weight.max(axis=1, keepdims=True))
            step_values, step_weight = labels > 0, label_weight[:, None] * ((labels >= 0) & is_visit[..., None])
        return TargetBatch(*map(self._to_tensor, (values, weight, step_values, step_weight)))

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array).to(self.device, self.dtype)

    def _get_trimmed_sequence(self, rows: np.ndarray) -> np.ndarray:
        """Return the step indices of `rows`, without the columns that hold only padding."""
        sequence = self.features.sequence[rows]
        return sequence[:, (sequence >= 0).any(axis=0)]


class _DeviceMatrix:
    """A `Matrix` on a device. A large block of codes stays sparse until a batch needs it."""

    def __init__(self, matrix: Matrix, device: torch.device, example_count: int) -> None:
        self.numbers, self.sparse_codes = torch.as_tensor(matrix.numbers, device=device), matrix.codes
        # The step matrix is shared with other rows, so a few examples may use only a small part of it.
        should_densify = np.prod(matrix.codes.shape) <= _MAX_DENSE_VALUES and len(matrix.numbers) <= 50 * example_count
        self.dense_codes = torch.as_tensor(matrix.codes.toarray(), device=device) if should_densify else None

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        """Return `rows` as a dense tensor. A missing number becomes zero, which is the median after scaling."""
        index = torch.as_tensor(rows, device=self.numbers.device)
        if self.dense_codes is None:
            codes = torch.as_tensor(self.sparse_codes[rows].toarray())
        else:
            codes = self.dense_codes.index_select(0, index)
        return torch.cat([self.numbers.index_select(0, index).nan_to_num_(), codes.to(self.numbers)], 1)
