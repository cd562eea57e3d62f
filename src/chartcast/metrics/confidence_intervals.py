"""95% confidence intervals by a cluster bootstrap, and tests of paired differences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from chartcast.core.parallel import limit_blas_threads

CRITICAL_Z = NormalDist().inv_cdf(0.975)
"""Half the width of a two-sided 95% confidence interval, in standard errors."""
MIN_REPLICATES = 200
MAX_REPLICATES = 1000
_BOOTSTRAP_CELL_BUDGET = 5_000_000


@dataclass(frozen=True)
class Estimate:
    """A point estimate with its 95% confidence interval.

    Attributes:
        value: The point estimate.
        low: Lower confidence limit, or NaN.
        high: Upper confidence limit, or NaN.
        replicates: The value in each bootstrap sample. Estimates on the same rows use the same samples, so their
            replicates are paired.
    """

    value: float
    low: float = np.nan
    high: float = np.nan
    replicates: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False)

    @classmethod
    def from_replicates(cls, value: float, replicates: np.ndarray) -> Estimate:
        """Return `value` with the percentile interval of `replicates`, or with none unless most of them are finite."""
        finite_replicates = replicates[np.isfinite(replicates)]
        if not np.isfinite(value) or len(finite_replicates) <= len(replicates) / 2:
            return cls(float(value), replicates=replicates)
        low, high = np.quantile(finite_replicates, [0.025, 0.975], method="weibull")
        return cls(float(value), float(low), float(high), replicates)


@dataclass(frozen=True)
class Difference:
    """A paired difference with its 95% Wald interval.

    Attributes:
        value: The first estimate minus the second.
        low: Lower confidence limit.
        high: Upper confidence limit.
        p_value: Two-sided p-value for a difference of zero.
    """

    value: float
    low: float
    high: float
    p_value: float

    @classmethod
    def from_standard_error(cls, value: float, standard_error: float) -> Difference:
        """Return the difference `value` with the interval and p-value of a z-test with `standard_error`."""
        if standard_error > 0:
            p_value = 2 * NormalDist().cdf(-abs(value) / standard_error)
        else:
            p_value = 1.0 if value == 0 else np.nan
        margin = CRITICAL_Z * standard_error
        return cls(float(value), float(value - margin), float(value + margin), p_value)

    @classmethod
    def from_estimates(cls, first: Estimate, second: Estimate) -> Difference:
        """Return `first` minus `second`, with the standard error of their paired bootstrap replicates."""
        differences = first.replicates - second.replicates
        differences = differences[np.isfinite(differences)]
        standard_error = differences.std(ddof=1) if len(differences) > 1 else np.nan
        return cls.from_standard_error(first.value - second.value, standard_error)


class CaseControlDesign(NamedTuple):
    """A sample in which the numbers of cases and controls were fixed in advance.

    Attributes:
        event: Whether each row has the event, shape (row_count,). A person with any such row is a case.
        sizes: The numbers of cases and controls in the whole sample, of which the rows may be a subgroup.
    """

    event: np.ndarray
    sizes: tuple[int, int]


def choose_replicate_count(cell_count: int) -> int:
    """Return the number of bootstrap replicates for `cell_count` predictions, which is lower for large samples."""
    return int(np.clip(_BOOTSTRAP_CELL_BUDGET // max(cell_count, 1), MIN_REPLICATES, MAX_REPLICATES))


def bootstrap_metrics(
    names: Sequence[str],
    compute_metrics: Callable[[np.ndarray], Sequence[float]],
    person: np.ndarray,
    replicate_count: int,
    design: CaseControlDesign | None = None,
) -> dict[str, Estimate]:
    """Estimate metrics by a cluster bootstrap, which resamples persons with all their rows. The seed is fixed.

    Args:
        names: Names of the metrics.
        compute_metrics: Maps the multiplicity of each row, shape (row_count,), to the metrics in the order of `names`.
        person: Person index, shape (row_count,).
        replicate_count: Number of bootstrap samples. With 0, the estimates have no intervals.
        design: If given, cases and controls are resampled separately.

    Returns:
        An estimate for each of `names`.
    """
    persons, person_index = np.unique(person, return_inverse=True)
    person_count, rng, replicates = len(persons), np.random.default_rng(0), np.empty((replicate_count, len(names)))
    strata: list[tuple[np.ndarray, int]] = []
    if design:
        is_case = np.bincount(person_index, design.event) > 0
        strata = list(zip(map(np.flatnonzero, (is_case, ~is_case)), design.sizes, strict=True))
    with np.errstate(divide="ignore", invalid="ignore"), limit_blas_threads():
        values = compute_metrics(np.ones(len(person)))
        for index in range(replicate_count):
            draws = _draw_stratified_sample(rng, strata) if strata else rng.integers(person_count, size=person_count)
            person_weights = np.bincount(draws, minlength=person_count)
            replicates[index] = compute_metrics(person_weights.astype(np.float64)[person_index])
    return {
        name: Estimate.from_replicates(value, metric_replicates)
        for name, value, metric_replicates in zip(names, values, replicates.T, strict=True)
    }


def _draw_stratified_sample(rng: np.random.Generator, strata: list[tuple[np.ndarray, int]]) -> np.ndarray:
    """Resample each stratum of a given size, and return the draws that fall on its listed persons."""
    draws = [rng.choice(persons, rng.binomial(size, min(len(persons) / max(size, 1), 1))) for persons, size in strata]
    return np.concatenate(draws)
