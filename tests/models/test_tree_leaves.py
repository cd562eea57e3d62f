"""Trees can split off rare values that enough persons have, and size their leaves in persons."""

import numpy as np
import pytest
from scipy import sparse

from chartcast.core.features import Examples, Features, Matrix
from chartcast.core.sharded_dataset import FeatureShard, ShardedDataset
from chartcast.core.targets import Targets
from chartcast.models import get_model_class


def make_examples(numbers, codes, values, person):
    table = Matrix(numbers.astype(np.float32), sparse.csr_array(codes.astype(np.float32)))
    targets = Targets(values, np.ones(values.shape, np.float32), np.zeros(values.shape[1], np.int64))
    return Examples(Features.from_table(table), targets, person)


@pytest.mark.parametrize("shard_count", [1, 4])
@pytest.mark.parametrize("kind", ["code", "measured", "missing", "nonzero"])
def test_trees_split_on_value_of_eleven_persons_outside_bin_sample(kind, shard_count):
    person = np.arange(3600)
    is_carrier = np.isin(person, np.flatnonzero((person % 3 != 0) & (person % 4 != 0))[:11])
    column = {"measured": (1, np.nan), "missing": (np.nan, 1), "nonzero": (-1, 0), "code": (0, 0)}[kind]
    numbers, codes = np.where(is_carrier, *column)[:, None], is_carrier[:, None] & (kind == "code")
    examples = make_examples(numbers, codes, (is_carrier | (person % 10 == 0))[:, None], person)
    shard_rows = (np.flatnonzero(person % shard_count == index) for index in range(shard_count))
    dataset = ShardedDataset(
        [FeatureShard(rows, examples.features[rows]) for rows in shard_rows], examples.targets, person
    )
    trees = get_model_class("trees")
    logits = trees.fit(trees.Settings(rounds=100), dataset, examples, 0).predict(examples.features)
    assert logits[is_carrier].min() > logits[~is_carrier].max() + 1


@pytest.mark.parametrize("model_name", ["trees", "forest"])
@pytest.mark.parametrize(("rows_per_person", "interval_count"), [(10, 1), (1, 10)])
def test_leaf_size_counts_persons_not_cells(model_name, rows_per_person, interval_count):
    """A code that 15 persons have covers 150 cells, but cannot fill a leaf of 30 persons."""
    person = np.repeat(np.arange(300), rows_per_person)
    is_carrier = person < 15
    values = np.zeros((len(person), interval_count), bool)
    values[:, -1] = is_carrier | (person % 5 == 0)
    examples = make_examples(np.zeros((len(person), 1)), is_carrier[:, None], values, person)
    model_class = get_model_class(model_name)
    settings = model_class.Settings(rounds=30, min_leaf=30)
    logits = model_class.fit(settings, ShardedDataset.from_examples(examples), examples, 0).predict(examples.features)
    assert np.ptp(logits, axis=0).max() == 0
