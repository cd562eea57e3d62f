"""Training examples in shards, so that a model is fitted in the same way whether or not they all fit in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from chartcast.core.features import Examples, Features, Matrix
from chartcast.core.storage.temp_directory import TempDirectory
from chartcast.core.targets import Targets

type FeatureTransform = Callable[[Features], Features]


@dataclass(frozen=True)
class SpilledFeatures:
    """Features in a temporary file.

    Attributes:
        temp_directory: Directory that contains the file, held so that it is not removed.
        path: Path of the file.
        transforms: Applied in order each time that the features are read.
    """

    temp_directory: TempDirectory
    path: Path
    transforms: tuple[FeatureTransform, ...] = ()

    @classmethod
    def write(cls, features: Features, temp_directory: TempDirectory) -> Self:
        """Write `features` to a new file in `temp_directory`, and return a handle to it."""
        with temp_directory.create_file() as path, path.open("wb") as file:
            for matrix in (features.table, features.steps):
                codes = matrix.codes
                for array in (matrix.numbers, codes.data, codes.indices, codes.indptr, codes.shape):
                    np.save(file, array, allow_pickle=False)
            for array in (features.series, features.sequence, features.gaps, features.stride):
                np.save(file, array, allow_pickle=False)
        return cls(temp_directory, path)

    def read(self) -> Features:
        """Return the features in memory, with `transforms` applied."""
        with self.temp_directory.translate_read_errors(), self.path.open("rb") as file:
            read_array = partial(np.load, file)

            def read_matrix() -> Matrix:
                numbers, data, indices, indptr, shape = (read_array() for _ in range(5))
                return Matrix(numbers, sparse.csr_array((data, indices, indptr), shape))

            table, steps = read_matrix(), read_matrix()
            series, sequence, gaps, stride = (read_array() for _ in range(4))
        features = Features(table, series, steps, sequence, gaps, int(stride))
        for transform in self.transforms:
            features = transform(features)
        return features


class FeatureShard(NamedTuple):
    """The features of a subset of rows. All rows of one person are in the same shard.

    Attributes:
        rows: Ascending indices of the rows in the dataset, shape (shard_row_count,).
        storage: The features, in memory or on disk.
    """

    rows: np.ndarray
    storage: Features | SpilledFeatures

    def load_features(self) -> Features:
        """Return the features in memory."""
        return self.storage.read() if isinstance(self.storage, SpilledFeatures) else self.storage

    def map_features(self, transform: FeatureTransform) -> FeatureShard:
        """Return a shard with `transform` applied: immediately in memory, and lazily on disk."""
        if isinstance(self.storage, SpilledFeatures):
            return FeatureShard(self.rows, replace(self.storage, transforms=(*self.storage.transforms, transform)))
        return FeatureShard(self.rows, transform(self.storage))


@dataclass(frozen=True)
class ShardedDataset:
    """Sharded features with in-memory targets. Iteration loads the examples of one shard at a time.

    Attributes:
        shards: A partition of the rows, with their features.
        targets: Targets of all rows.
        person: Person index of each row, shape (row_count,).
    """

    shards: list[FeatureShard]
    targets: Targets
    person: np.ndarray

    @classmethod
    def from_examples(cls, examples: Examples) -> Self:
        """Return a dataset that holds `examples` as one in-memory shard."""
        return cls([FeatureShard(np.arange(len(examples)), examples.features)], examples.targets, examples.person)

    def __len__(self) -> int:
        return len(self.person)

    def __iter__(self) -> Iterator[Examples]:
        return map(self.load_shard, self.shards)

    def __getitem__(self, rows: np.ndarray) -> ShardedDataset:
        """Return the dataset restricted to the ascending indices `rows`."""
        new_index, shards = np.full(len(self), -1), []
        new_index[rows] = np.arange(len(rows))
        for shard in self.shards:
            selected = np.flatnonzero(new_index[shard.rows] >= 0)
            if len(selected):
                storage = shard.map_features(partial(_select_rows, selected)).storage
                shards.append(FeatureShard(new_index[shard.rows[selected]], storage))
        return ShardedDataset(shards, self.targets[rows], self.person[rows])

    def load_shard(self, shard: FeatureShard) -> Examples:
        """Return the examples of `shard`, one of `shards`, in memory."""
        return Examples(shard.load_features(), self.targets[shard.rows], self.person[shard.rows])

    def map_features(self, transform: FeatureTransform) -> ShardedDataset:
        """Return a dataset with `transform` applied. It must be row-wise, and may run each time a shard is read."""
        return replace(self, shards=[shard.map_features(transform) for shard in self.shards])

    def predict(self, predict_logits: Callable[[Features], np.ndarray]) -> np.ndarray:
        """Return the result of `predict_logits` on every shard, in row order, shape (row_count, target_count)."""
        logits = np.empty(self.targets.values.shape)
        for shard in self.shards:
            logits[shard.rows] = predict_logits(shard.load_features())
        return logits

    def load_sample(self, min_row_count: int) -> tuple[np.ndarray, Examples]:
        """Load the first shards into memory.

        Args:
            min_row_count: Whole shards are loaded until they total this many rows, or none remain.

        Returns:
            The ascending indices of the loaded rows, and their examples.
        """
        shard_count = np.searchsorted(np.cumsum([len(shard.rows) for shard in self.shards]), min_row_count) + 1
        shards = self.shards[:shard_count]
        if len(shards) == 1:
            return shards[0].rows, self.load_shard(shards[0])
        rows = np.concatenate([shard.rows for shard in shards])
        features = Features.stack([shard.load_features().unshare_steps() for shard in shards])
        order = np.argsort(rows)
        sorted_rows = rows[order]
        return sorted_rows, Examples(features[order], self.targets[sorted_rows], self.person[sorted_rows])


def _select_rows(rows: np.ndarray, features: Features) -> Features:
    return features[rows]
