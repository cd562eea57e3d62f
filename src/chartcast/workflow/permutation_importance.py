"""Permutation importance (Breiman, 2001, "Random forests"), measured as the change in predicted risk."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from scipy import sparse

from chartcast.core.features import Features, FeatureSet, Matrix
from chartcast.features import CohortStatistics, get_display_name
from chartcast.features.featurizer import FeatureColumns
from chartcast.predictor.predictor import Predictor

MAX_PERMUTED_VARIABLES = 60


def compute_permutation_importance(
    predictor: Predictor, features: dict[FeatureSet, Features], seed: int, weight: np.ndarray | None = None
) -> dict[str, float]:
    """Compute the permutation importance of the most frequent variables. A variable's columns are permuted together.

    Args:
        predictor: The fitted predictor.
        features: Features of the evaluation rows, for each feature set of `predictor`.
        seed: Seed of the row permutation.
        weight: Sampling weight of each row, shape (row_count,). If they differ, replacement values are drawn in
            proportion to them, so that they have the population's distribution.

    Returns:
        The weighted mean absolute change in risk, by display name, for at most `MAX_PERMUTED_VARIABLES` variables.
    """
    columns = {feature_set: featurizer.columns for feature_set, featurizer in predictor.ensemble.featurizers.items()}
    rng, row_count = np.random.default_rng(seed), len(next(iter(features.values())))
    if weight is None or not np.ptp(weight):
        permutation = rng.permutation(row_count)
    else:
        permutation = rng.choice(row_count, row_count, p=weight / weight.sum())
    variables = _select_frequent_variables(predictor.statistics, columns.values())

    def stack_permuted_copies(feature_set: FeatureSet) -> Features:
        original = features[feature_set].unshare_steps()
        copies = (_permute_variable(original, columns[feature_set], variable, permutation) for variable in variables)
        return Features.stack([original, *copies])

    stacked_features = {feature_set: stack_permuted_copies(feature_set) for feature_set in features}
    original_risks, *permuted_risks = np.split(predictor.predict_risks(stacked_features), len(variables) + 1)
    return {
        get_display_name(variable): float(np.average(np.abs(risks - original_risks), axis=0, weights=weight).mean())
        for variable, risks in zip(variables, permuted_risks, strict=True)
    }


def _select_frequent_variables(statistics: CohortStatistics, column_sets: Iterable[FeatureColumns]) -> list[str]:
    coverage = dict[str, float]()
    for variable, fraction in zip(
        [*statistics.numbers, *statistics.vocabulary.codes], statistics.coverage, strict=True
    ):
        coverage[variable.code] = coverage.get(variable.code, 0) + fraction
    names = dict.fromkeys(column.source_variable for columns in column_sets for block in columns for column in block)
    return sorted(names, key=lambda name: -coverage.get(name, 1))[:MAX_PERMUTED_VARIABLES]


def _permute_variable(features: Features, columns: FeatureColumns, variable: str, permutation: np.ndarray) -> Features:
    table_mask, series_mask, step_mask = (
        np.array([column.source_variable == variable for column in block], bool) for block in columns
    )
    # Sequences differ in length, so every step takes its values from the last step of the permuted row.
    source_steps = np.zeros(len(features.steps.numbers), np.int64)
    if features.sequence.shape[1]:
        is_valid = features.sequence >= 0
        last_steps = features.sequence[permutation, is_valid[permutation].sum(axis=1) - 1]
        source_steps[features.sequence[is_valid]] = np.repeat(last_steps, is_valid.sum(axis=1))
    return replace(
        features,
        table=_replace_columns(features.table, features.table[permutation], table_mask),
        series=np.where(series_mask, features.series[permutation], features.series),
        steps=_replace_columns(features.steps, features.steps[source_steps], step_mask),
    )


def _replace_columns(original: Matrix, replacement: Matrix, column_mask: np.ndarray) -> Matrix:
    number_mask, code_mask = np.split(column_mask, [original.numbers.shape[1]])
    codes = original.codes
    if code_mask.any():
        codes = sparse.csr_array(original.codes * ~code_mask + replacement.codes * code_mask)
    return Matrix(np.where(number_mask, replacement.numbers, original.numbers), codes)
