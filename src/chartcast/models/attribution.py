"""Feature attribution: Shapley values of a model's logits, for groups of features."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from chartcast.core.features import Features, Matrix
from chartcast.core.privacy import MIN_PATIENTS
from chartcast.core.sharded_dataset import ShardedDataset

PERMUTATION_COUNT = 4
"""Each permutation is also used in reverse (antithetic sampling), which makes pairwise interactions exact."""
_MIN_PREVALENCE = 0.05
_BACKGROUND_SAMPLE_SIZE = 2000
_COALITION_BATCH_SIZE = 512


class FeatureGroupIndex(NamedTuple):
    """The index of the feature group that each input belongs to. A group holds all features of one variable.

    Attributes:
        group_count: Number of feature groups.
        table: Group of each table column, shape (column_count,).
        series: Group of each series channel, shape (channel_count,).
        steps: Group of each step column, shape (step_column_count,).
        timing: Group of a sequence's length and gaps.
    """

    group_count: int
    table: np.ndarray
    series: np.ndarray
    steps: np.ndarray
    timing: int

    def build_table_indicator(self) -> sparse.csr_array:
        """Return the indicator matrix that sums table columns by group, shape (column_count, group_count)."""
        column_count = len(self.table)
        csr_arrays = np.ones(column_count), self.table, np.arange(column_count + 1)
        return sparse.csr_array(csr_arrays, (column_count, self.group_count))


class Attribution(NamedTuple):
    """An additive explanation: the base value and the contributions sum to the explained output.

    Attributes:
        base_value: The logits at the background inputs, shape (row_count, output_count).
        contributions: Shape (group_count, row_count, output_count).
    """

    base_value: np.ndarray
    contributions: np.ndarray


@dataclass(frozen=True)
class BackgroundMeans:
    """The mean inputs of the training patients, which stand for an absent feature group in a Shapley coalition.

    Attributes:
        table: Shape (column_count,).
        series: Shape (bin_count, channel_count).
        steps: Shape (stride, step_column_count), since a visit's step and the steps after it hold different features.
        gaps: Shape (stride,).
        length: The median number of steps, as a scalar array.
    """

    table: np.ndarray
    series: np.ndarray
    steps: np.ndarray
    gaps: np.ndarray
    length: np.ndarray

    @classmethod
    def fit(cls, train_set: ShardedDataset) -> BackgroundMeans:
        """Return the means over the last row of each person in a sample of `train_set`."""
        _, sample = train_set.load_sample(_BACKGROUND_SAMPLE_SIZE)
        last_rows = np.sort(len(sample) - 1 - np.unique(sample.person[::-1], return_index=True)[1])
        features = sample.features[last_rows[:: ceil(len(last_rows) / _BACKGROUND_SAMPLE_SIZE)]]
        lengths = (features.sequence >= 0).sum(axis=1)
        steps, gaps = np.zeros((features.stride, features.steps.width)), np.zeros(features.stride)
        for phase in range(features.stride):
            rows = np.flatnonzero(lengths > phase)
            last_step = lengths[rows] - 1 - (lengths[rows] - 1 - phase) % features.stride
            steps[phase] = _compute_safe_mean(features.steps[features.sequence[rows, last_step]].to_filled_dense())
            gaps[phase] = _compute_safe_mean(features.gaps[rows, last_step])
        table, series = _compute_safe_mean(features.table.to_filled_dense()), _compute_safe_mean(features.series)
        return cls(table, series, steps, gaps, np.array(np.quantile(lengths, 0.5, method="lower")))

    def build_sequence(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the steps and the gaps of the background sequence that has `length` steps."""
        index = np.arange(length)
        return self.steps[index % len(self.steps)], self.gaps[index % len(self.gaps)] * (index > 0)


def _compute_safe_mean(values: np.ndarray) -> np.ndarray:
    """Average over persons. A rare feature gets zero, so that no stored mean discloses a few patients' values."""
    is_common = (values != 0).sum(axis=0) >= max(MIN_PATIENTS, _MIN_PREVALENCE * len(values))
    return np.where(is_common, values.sum(axis=0, dtype=np.float64) / max(len(values), 1), 0)


def sample_shapley_values(
    predict: Callable[[Features], np.ndarray],
    features: Features,
    background: BackgroundMeans,
    groups: FeatureGroupIndex,
) -> Attribution:
    """Estimate Shapley values by permutation sampling.

    Along each permutation, one feature group at a time changes from its background value to the row's value. The
    permutations are fixed and each row is computed separately, so a row's result does not depend on other rows.

    Args:
        predict: Maps features to logits of shape (row_count, target_count).
        features: The rows to explain.
        background: The inputs that define the base value.
        groups: The feature group of each input.

    Returns:
        The base value and each feature group's contribution, which sum to the logits.
    """
    rng = np.random.default_rng(0)
    sampled = [rng.permutation(groups.group_count) for _ in range(PERMUTATION_COUNT)]
    permutations = np.array([*sampled, *(permutation[::-1] for permutation in sampled)])
    mean_row = _DenseRow.from_background(background, int(background.length))
    empty_coalition = np.zeros((1, groups.group_count), bool)
    base_value = predict(mean_row.build_coalition_features(mean_row, empty_coalition, groups, features))[0]

    contributions = np.zeros((groups.group_count, len(features), len(base_value)))
    for index in range(len(features)):
        row = _DenseRow.from_features(features[np.array([index])])
        background_row = _DenseRow.from_background(background, len(row.gaps))
        # A group that equals the background contributes zero. Skipping it saves the cost of the many absent codes.
        is_changed = row.flag_changed_groups(background_row, groups)
        row_permutations = permutations[is_changed[permutations]].reshape(len(permutations), -1)
        coalitions, coalition_index = _list_coalitions(row_permutations, groups.group_count)
        batches = np.array_split(coalitions, ceil(len(coalitions) / _COALITION_BATCH_SIZE))
        batch_features = (row.build_coalition_features(background_row, batch, groups, features) for batch in batches)
        logits = np.vstack(list(map(predict, batch_features)))[coalition_index]
        np.add.at(contributions[:, index], row_permutations, np.diff(logits, axis=1) / len(row_permutations))
        # Sequences of different lengths cannot be mixed, so the effect of the length is added separately.
        contributions[groups.timing, index] += logits[0, 0] - base_value
    return Attribution(np.tile(base_value, (len(features), 1)), contributions)


def _list_coalitions(permutations: np.ndarray, group_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct prefixes of `permutations` as masks, and the mask index of every prefix from length 0."""
    permutation_count, length = permutations.shape
    rank = np.full((permutation_count, group_count), length)
    np.put_along_axis(rank, permutations, np.arange(length), axis=1)
    masks = (rank[:, None] < np.arange(length + 1)[:, None]).reshape(-1, group_count)
    distinct_masks, mask_index = np.unique(masks, axis=0, return_inverse=True)
    return distinct_masks, mask_index.reshape(permutation_count, length + 1)


class _DenseRow(NamedTuple):
    """The features of one row as dense arrays, without padding."""

    table: np.ndarray
    series: np.ndarray
    steps: np.ndarray
    gaps: np.ndarray

    @classmethod
    def from_features(cls, row: Features) -> Self:
        is_valid = row.sequence[0] >= 0
        steps = row.steps[row.sequence[0, is_valid]].to_dense()
        return cls(row.table.to_dense()[0], row.series[0], steps, row.gaps[0, is_valid])

    @classmethod
    def from_background(cls, background: BackgroundMeans, length: int) -> Self:
        return cls(background.table, background.series, *background.build_sequence(length))

    def flag_changed_groups(self, background: _DenseRow, groups: FeatureGroupIndex) -> np.ndarray:
        is_changed = np.zeros(groups.group_count, bool)
        for values, means, group_index in zip(self, background, _list_group_indices(groups), strict=True):
            is_changed[np.broadcast_to(group_index, values.shape)[values != means]] = True
        return is_changed

    def build_coalition_features(
        self, background: _DenseRow, coalitions: np.ndarray, groups: FeatureGroupIndex, template: Features
    ) -> Features:
        """Build one row per coalition, with this row's values for its groups and `background` for the others."""
        table, series, steps, gaps = (
            np.where(coalitions[:, np.broadcast_to(group_index, values.shape)], values, means)
            for values, means, group_index in zip(self, background, _list_group_indices(groups), strict=True)
        )
        sequence = np.arange(gaps.size).reshape(gaps.shape)
        step_matrix = _to_matrix(steps.reshape(gaps.size, template.steps.width), template.steps)
        return Features(_to_matrix(table, template.table), series, step_matrix, sequence, gaps, template.stride)


def _list_group_indices(groups: FeatureGroupIndex) -> list[np.ndarray]:
    """Return the group indices in the field order of `_DenseRow`."""
    return [groups.table, groups.series, groups.steps, np.array(groups.timing)]


def _to_matrix(dense: np.ndarray, template: Matrix) -> Matrix:
    numbers, codes = np.split(dense, [template.numbers.shape[1]], axis=1)
    return Matrix(numbers, sparse.csr_array(codes))
