"""Robust scaling of numeric features, which implausible values do not affect."""

from dataclasses import dataclass

import numpy as np

from chartcast.core.jit import compile_kernel
from chartcast.core.privacy import MIN_PATIENTS

MAX_SCALED_VALUE = 5.0


@dataclass(frozen=True)
class RobustScaler:
    """Subtracts the median, divides by a median absolute deviation (MAD), and compresses the tails with arcsinh.

    Attributes:
        center: Median of each column, shape (column_count,).
        scale: 1.5 times the median of the nonzero absolute deviations, shape (column_count,). Both attributes are zero
            for a column in which fewer than `MIN_PATIENTS` persons differ from the median.
    """

    center: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray, person: np.ndarray) -> RobustScaler:
        """Fit on one random value per person and column, so that a person with many rows cannot set a stored value.

        Args:
            values: Unscaled values, NaN where missing, shape (row_count, column_count).
            person: Person index, shape (row_count,).

        Returns:
            The fitted scaler.
        """
        order = np.lexsort((np.random.default_rng(0).random(len(person)), person))
        samples, sample_counts = _sample_one_value_per_person(values, order, person[order])
        samples.sort(axis=1)
        center = _get_medians(samples, sample_counts)
        deviations = np.abs(samples - center[:, None])
        # Without the zero deviations, the scale is positive even where most persons have the same value.
        deviations[deviations == 0] = np.nan
        deviations.sort(axis=1)
        deviation_counts = np.isfinite(deviations).sum(axis=1)
        scale = 1.5 * _get_medians(deviations, deviation_counts)
        is_usable = deviation_counts >= MIN_PATIENTS
        return cls(np.where(is_usable, center, 0), np.where(is_usable, scale, 0))

    def __getitem__(self, columns: np.ndarray) -> RobustScaler:
        return RobustScaler(self.center[columns], self.scale[columns])

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Return `values` scaled along the last axis, as float32 within ±`MAX_SCALED_VALUE`. NaN is preserved."""
        standardized, limit = values - self.center, np.sinh(MAX_SCALED_VALUE)
        standardized /= np.where(self.scale > 0, self.scale, np.inf)
        return np.arcsinh(np.clip(standardized, -limit, limit, out=standardized).astype(np.float32))

    def inverse_transform(self, scaled: np.ndarray) -> np.ndarray:
        """Return the values `scaled` in their original units."""
        return self.center + self.scale * np.sinh(scaled)


def _get_medians(sorted_rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the upper median of the first `counts` values of each row."""
    return sorted_rows[np.arange(len(sorted_rows)), counts // 2].astype(np.float64)


@compile_kernel
def _sample_one_value_per_person(
    values: np.ndarray, order: np.ndarray, sorted_person: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    column_count = values.shape[1]
    samples = np.full((column_count, (np.diff(sorted_person) != 0).sum() + 2), np.nan, np.float32)
    counts, last_person = np.zeros(column_count, np.int64), np.full(column_count, -1, np.int64)
    for index, row in enumerate(order):
        for column in range(column_count):
            if last_person[column] != sorted_person[index] and not np.isnan(values[row, column]):
                samples[column, counts[column]] = values[row, column]
                counts[column] += 1
                last_person[column] = sorted_person[index]
    return samples, counts
