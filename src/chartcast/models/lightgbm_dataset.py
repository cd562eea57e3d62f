"""Conversion of examples to LightGBM datasets.

A cell is one (row, interval) pair of a target group. Each observed cell becomes one LightGBM row, with the interval
index as its last column: the person-period format of discrete-time survival analysis.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, override

import lightgbm
import numpy as np
from scipy import sparse

from chartcast.core.features import Features, Matrix
from chartcast.core.jit import compile_kernel
from chartcast.core.privacy import MIN_PATIENTS
from chartcast.core.sharded_dataset import ShardedDataset
from chartcast.models.base import MAX_NEGATIVES

MIN_NEGATIVES_PER_POSITIVE = 4
_TOTAL_BIN_COUNT = 12_000
_MAX_SAMPLED_VALUES = 10_000_000
_VALUE_CLASS_COUNT = 4
_VALUE_BATCH_SIZE = 2_000_000
"""The number of feature values in one batch of expanded rows."""


def expand_intervals(table: Matrix, is_selected: np.ndarray) -> np.ndarray | sparse.csr_matrix:
    """Repeat each row for each of its selected intervals, and append the interval index.

    Args:
        table: The features of each row.
        is_selected: Mask of cells, shape (row_count, interval_count).

    Returns:
        Shape (selected_count, table.width + 1). It is sparse if `table` has many code columns.
    """
    rows, intervals = np.nonzero(is_selected)
    interval_column = intervals[:, None].astype(np.float32)
    if table.codes.shape[1] <= max(table.numbers.shape[1], 200):
        selection = slice(None) if is_selected.shape[1] == 1 and is_selected.all() else rows
        return np.hstack([table.numbers[selection], table.codes.toarray()[selection], interval_column])
    blocks = [sparse.csr_array(table.numbers)[rows], table.codes[rows], sparse.csr_array(interval_column)]
    return sparse.csr_matrix(sparse.hstack(blocks))


def select_observed_cells(dataset: ShardedDataset, values: np.ndarray, target_group: np.ndarray) -> np.ndarray:
    """Select the values of the observed cells of one target group.

    Args:
        dataset: Supplies the mask of observed targets and the order of the shards.
        values: An array that broadcasts to (row_count, target_count).
        target_group: Indices of the group's targets.

    Returns:
        One value per observed cell, in the row order of `build_dataset`.
    """
    is_observed = dataset.targets.is_observed
    rows = np.concatenate([shard.rows for shard in dataset.shards])
    return np.broadcast_to(values, is_observed.shape)[:, target_group][rows][is_observed[:, target_group][rows]]


def iterate_expanded_batches(table: Matrix, interval_count: int) -> Iterator[np.ndarray | sparse.csr_matrix]:
    """Yield the rows of `table` in batches of bounded size, with each row expanded to `interval_count` intervals."""
    row_count = len(table.numbers)
    batch_size = _VALUE_BATCH_SIZE // (interval_count * (table.width + 1)) + 1
    for start in range(0, row_count, batch_size):
        batch = table if row_count <= batch_size else table[np.arange(start, min(start + batch_size, row_count))]
        yield expand_intervals(batch, np.ones((len(batch.numbers), interval_count), bool))


def count_cells_per_person(dataset: ShardedDataset, target_group: np.ndarray) -> float:
    """Return the mean number of observed cells per person in `target_group`, which converts persons to LightGBM rows.

    An event ends a person's cells. If the mean among persons with an event is lower, it is returned instead, so that a
    leaf of only such persons does not need more of them.
    """
    is_observed = dataset.targets.is_observed[:, target_group]
    _, person_index = np.unique(dataset.person, return_inverse=True)
    cell_counts = np.bincount(person_index, is_observed.sum(axis=1))
    has_event = np.bincount(person_index, (is_observed & dataset.targets.values[:, target_group]).any(axis=1)) > 0
    return float(min((cell_counts[mask].mean() for mask in (cell_counts > 0, has_event) if mask.any()), default=1))


def collect_rare_values(dataset: ShardedDataset) -> Matrix:
    """Collect rows from all shards, so that every value class of every column occurs in `MIN_PATIENTS` persons.

    The classes are negative, zero, positive and missing. LightGBM cannot split off a class that the sample for its bin
    edges lacks, and a sample misses rare codes and rarely measured numbers.

    Args:
        dataset: The training examples.

    Returns:
        A few rows of the feature table. A class that fewer persons have occurs in all of them.
    """
    tables, person_counts = [], None
    for shard in dataset.shards:
        table = shard.load_features().table
        if person_counts is None:
            person_counts = np.zeros((table.width, _VALUE_CLASS_COUNT), np.int64)
        codes, person = table.codes, dataset.person[shard.rows].astype(np.int64)
        order = np.argsort(person, kind="stable")
        is_selected = _select_rare_rows(
            table.numbers, codes.data, codes.indices, codes.indptr, order, person, person_counts
        )
        tables.append(table[np.flatnonzero(is_selected)])
    return Matrix.stack(tables)


@compile_kernel
def _select_rare_rows(
    numbers: np.ndarray,
    code_values: np.ndarray,
    code_columns: np.ndarray,
    row_starts: np.ndarray,
    order: np.ndarray,
    person: np.ndarray,
    person_counts: np.ndarray,
) -> np.ndarray:
    """Return the mask of rows that add a person to a class with under `MIN_PATIENTS`, and update `person_counts`."""
    is_selected, last_person = np.zeros(len(numbers), np.bool_), np.full(person_counts.shape, -1)
    number_count = numbers.shape[1]
    for row in order:
        for index in range(number_count + row_starts[row + 1] - row_starts[row]):
            if index < number_count:
                column, value = index, numbers[row, index]
            else:
                entry = row_starts[row] + index - number_count
                column, value = number_count + code_columns[entry], code_values[entry]
            value_class = (value <= 0) + 2 * (value >= 0)  # 0 if missing
            if person_counts[column, value_class] < MIN_PATIENTS and last_person[column, value_class] != person[row]:
                person_counts[column, value_class] += 1
                last_person[column, value_class] = person[row]
                is_selected[row] = True
    return is_selected


def fit_bin_edges(
    dataset: ShardedDataset, rare_values: Matrix, target_group: np.ndarray, parameters: dict[str, Any]
) -> lightgbm.Dataset:
    """Find each column's histogram bin edges on a sample, because finding them is slower than applying them.

    Args:
        dataset: The training examples. Only the first shard is sampled.
        rare_values: The result of `collect_rare_values`, which is added to the sample.
        target_group: Indices of the group's targets.
        parameters: LightGBM parameters.

    Returns:
        A constructed dataset, to pass to `build_dataset` as `reference`.
    """
    first_shard, is_observed = dataset.shards[0], dataset.targets.is_observed[:, target_group]
    table, shard_mask = first_shard.load_features().table, is_observed[first_shard.rows]
    sample_size = min(max(is_observed.sum() // 3, 1000), _MAX_SAMPLED_VALUES // table.width)
    rows = np.arange(0, len(shard_mask), max(shard_mask.size // sample_size, 1))
    parameters = parameters | {
        # The columns of a wide table are redundant, so each needs fewer bins. Bins cost time at every split.
        "max_bin": int(np.clip(_TOTAL_BIN_COUNT // table.width, 15, 63)),
        "feature_pre_filter": False,  # the filter would drop columns that are too rare for a leaf only in the sample
        "bin_construct_sample_cnt": _MAX_SAMPLED_VALUES,  # LightGBM must not subsample the rare values
    }
    is_sampled = np.ones((len(rows) + len(rare_values.numbers), len(target_group)), bool)
    is_sampled[len(rows) :, 1:] = False
    sample = expand_intervals(Matrix.stack([table[rows], rare_values]), is_sampled)
    return lightgbm.Dataset(sample, params=parameters).construct()


def build_dataset(dataset: ShardedDataset, target_group: np.ndarray, reference: lightgbm.Dataset) -> lightgbm.Dataset:
    """Bin the observed cells of one target group, one shard at a time. Only one byte per value stays in memory.

    Args:
        dataset: The examples to convert.
        target_group: Indices of the group's targets.
        reference: The dataset whose bin edges are used.

    Returns:
        A constructed dataset without labels.
    """
    load_table = lru_cache(1)(lambda index: dataset.shards[index].load_features().table)
    masks = (dataset.targets.is_observed[shard.rows][:, target_group] for shard in dataset.shards)
    batch_size = _VALUE_BATCH_SIZE // reference.num_feature() + 1
    sequences: list[lightgbm.Sequence] = [
        _ShardSequence(partial(load_table, index), is_observed, batch_size) for index, is_observed in enumerate(masks)
    ]
    return lightgbm.Dataset(sequences, reference=reference, params=reference.get_params()).construct()


class _ShardSequence(lightgbm.Sequence):
    """The observed cells of one shard. LightGBM reads the shards in order, one slice at a time."""

    def __init__(self, load_table: Callable[[], Matrix], is_observed: np.ndarray, batch_size: int) -> None:
        self.load_table, self.batch_size = load_table, batch_size
        self.rows, self.intervals = (indices.astype(np.int32) for indices in np.nonzero(is_observed))

    @override
    def __len__(self) -> int:
        return len(self.rows)

    @override
    def __getitem__(self, indices: Any) -> np.ndarray:
        table = self.load_table()[self.rows[indices]]
        return np.column_stack([table.numbers, table.codes.toarray(), self.intervals[indices].astype(np.float32)])


def downsample_negatives(dataset: ShardedDataset, seed: int) -> tuple[ShardedDataset, np.ndarray]:
    """Keep every positive cell and, in a target group with very many negative cells, a random sample of those.

    The other negatives would add training time and little information.

    Args:
        dataset: The training examples.
        seed: Seed of the sample.

    Returns:
        The dataset with the dropped cells marked unobserved, and the sampling rate of shape (target_count,).
    """
    targets = dataset.targets
    positive_count, negative_count = (
        np.bincount(targets.group_index, (targets.is_observed & is_in_class).sum(axis=0))
        for is_in_class in (targets.values, ~targets.values)
    )
    max_negative_count = np.maximum(MAX_NEGATIVES, MIN_NEGATIVES_PER_POSITIVE * positive_count)
    sampling_rate = np.minimum(max_negative_count / np.maximum(negative_count, 1), 1)[targets.group_index]
    is_sampled = np.random.default_rng(seed).random(targets.is_observed.shape, np.float32) < sampling_rate
    weight = targets.weight * (targets.values | is_sampled)
    return replace(dataset, targets=replace(targets, weight=weight)), sampling_rate


def winsorize_features(dataset: ShardedDataset) -> ShardedDataset:
    """Return `dataset` with each table column clipped to bounds that at least `MIN_PATIENTS` persons reach.

    LightGBM's model text lists the range of every column, which would otherwise disclose one patient's value. No leaf
    is small enough to separate the clipped values, so prediction needs no clipping.
    """
    shard_extremes = [_find_extreme_values(examples.features.table, examples.person) for examples in dataset]
    upper, negated_lower, code_upper = (
        np.sort(np.hstack(extremes))[:, -MIN_PATIENTS] for extremes in zip(*shard_extremes, strict=True)
    )
    upper = np.where(np.isinf(upper), np.nan, upper)  # a column that too few persons have becomes missing

    def clip_features(features: Features) -> Features:
        codes = features.table.codes.copy()
        np.minimum(codes.data, code_upper[codes.indices], out=codes.data)
        numbers = np.minimum(np.maximum(features.table.numbers, np.negative(negated_lower)), upper)
        return Features.from_table(Matrix(numbers, codes))

    return dataset.map_features(clip_features)


def _find_extreme_values(table: Matrix, person: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the top values of the numeric columns, of their negation, and of the code columns."""
    order = np.argsort(person, kind="stable")
    upper, negated_lower = (_find_top_values(table.numbers, order, person[order], sign) for sign in (1, -1))
    codes = table.codes[order].tocsc()
    return upper, negated_lower, _find_sparse_top_values(codes.data, codes.indptr, person[order][codes.indices])


@compile_kernel
def _find_top_values(values: np.ndarray, order: np.ndarray, sorted_person: np.ndarray, sign: int) -> np.ndarray:
    """Return each column's `MIN_PATIENTS` largest per-person maxima of `sign * values`, padded with -inf."""
    top_values = np.full((values.shape[1], MIN_PATIENTS), -np.inf, np.float32)  # ascending within each column
    person_max = np.full(values.shape[1], -np.inf, np.float32)
    for index, row in enumerate(order):
        for column in range(len(person_max)):
            value = np.float32(sign) * values[row, column]
            person_max[column] = value if value > person_max[column] else person_max[column]
        if index + 1 == len(order) or sorted_person[index + 1] != sorted_person[index]:
            for column in range(len(person_max)):
                rank = 0
                while rank < MIN_PATIENTS and person_max[column] > top_values[column, rank]:
                    top_values[column, max(rank - 1, 0)] = top_values[column, rank]
                    top_values[column, rank] = person_max[column]
                    rank += 1
            person_max[:] = -np.inf
    return top_values


@compile_kernel
def _find_sparse_top_values(values: np.ndarray, column_starts: np.ndarray, person: np.ndarray) -> np.ndarray:
    """Apply `_find_top_values` to each column of a CSC matrix. The result is at least zero."""
    top_values = np.zeros((len(column_starts) - 1, MIN_PATIENTS), np.float32)
    for column in range(len(top_values)):
        entries = slice(column_starts[column], column_starts[column + 1])
        column_values = values[entries].reshape(-1, 1)
        column_top_values = _find_top_values(column_values, np.arange(len(column_values)), person[entries], 1)
        for rank in range(MIN_PATIENTS):
            top_values[column, rank] = max(column_top_values[0, rank], 0)
    return top_values
