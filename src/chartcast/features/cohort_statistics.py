"""Summary statistics of a cohort at its prediction times, and data drift checks against them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from chartcast.core.cohort import Cohort
from chartcast.core.history import EventArrays, Variable, VariableKind
from chartcast.core.jit import compile_kernel
from chartcast.core.parallel import map_jobs
from chartcast.core.privacy import MIN_PATIENTS, round_count
from chartcast.core.state import State
from chartcast.core.time import ALWAYS
from chartcast.features.aggregations import Statistic, aggregate_values
from chartcast.features.code_features import CodeStatistic, build_code_matrix
from chartcast.features.cutoffs import Cutoffs, allocate_event_buffer, get_cutoffs, select_visible_events
from chartcast.features.feature_names import AGE_FEATURE
from chartcast.features.feature_specs import FULL_HISTORY, to_spec_array
from chartcast.features.tabular import compute_context
from chartcast.features.vocabulary import Vocabulary

AGE = Variable(AGE_FEATURE, "", VariableKind.FACT)
QUANTILE_LEVELS = (0.02, 0.25, 0.5, 0.75, 0.98)
MIN_ROUTINE_COVERAGE = 0.95
"""A variable with at least this coverage in training is reported as missing even when a single patient is scored."""


class Snapshot(NamedTuple):
    """The unscaled state of each row at its prediction time.

    Attributes:
        numbers: Latest value of each numeric variable (the total, for an amount) in its original unit, followed by age,
            shape (row_count, number_count + 1).
        codes: 1 where a code has occurred, shape (row_count, code_count).
        has_history: True where at least one timed event is visible, shape (row_count,).
    """

    numbers: np.ndarray
    codes: sparse.csr_array
    has_history: np.ndarray

    def take(self, rows: np.ndarray) -> Snapshot:
        """Return the snapshot of `rows`."""
        return Snapshot(*(array[rows] for array in self))


def take_snapshot(cohort: Cohort, vocabulary: Vocabulary) -> Snapshot:
    """Return the snapshot of every row of `cohort`, with the variables of `vocabulary` as columns."""

    def summarize_shard(rows: np.ndarray) -> Snapshot:
        return _take_shard_snapshot(cohort.load_shard(rows), vocabulary)

    shard_rows = cohort.split_shards()
    snapshots = map_jobs(summarize_shard, shard_rows, "Summarising", parallel=True)
    if len(snapshots) == 1:
        return snapshots[0]
    numbers, codes, has_history = zip(*snapshots, strict=True)
    stacked = Snapshot(np.vstack(numbers), sparse.vstack(codes, format="csr"), np.concatenate(has_history))
    del snapshots, numbers  # reordering makes another copy
    return stacked.take(np.argsort(np.concatenate(shard_rows)))


def _take_shard_snapshot(shard: Cohort, vocabulary: Vocabulary) -> Snapshot:
    history, cutoffs = shard.history, get_cutoffs(shard)
    number_specs = [
        (index, 0, Statistic.SUM if variable.kind == VariableKind.AMOUNT else Statistic.LAST)
        for index, variable in enumerate(vocabulary.numbers)
    ]
    number_indices, windows = vocabulary.map_number_indices(history), np.array([FULL_HISTORY])
    numbers = aggregate_values(history.events, cutoffs, number_indices, windows, to_spec_array(number_specs, 3))
    code_specs = to_spec_array([(index, CodeStatistic.IS_PRESENT) for index in range(len(vocabulary.codes))], 2)
    codes = build_code_matrix(history.events, cutoffs, vocabulary.map_code_indices(history), code_specs, 1)
    numbers = np.column_stack([numbers, compute_context(history, cutoffs)[AGE_FEATURE]])
    return Snapshot(numbers, codes, _has_timed_events(history.events, cutoffs))


@dataclass(frozen=True)
class CohortStatistics:
    """Aggregates over the persons of a cohort, each taken at the person's last row.

    Attributes:
        vocabulary: The variables that are summarized.
        quantiles: Result of `compute_safe_quantiles` for each of `numbers`, shape (number_count, quantile_count).
        coverage: Fraction of persons who have each of `numbers`, followed by the fraction who have each code.
            Both use rounded counts, in which a small count is 1.
    """

    vocabulary: Vocabulary
    quantiles: np.ndarray
    coverage: np.ndarray

    @classmethod
    def fit(cls, cohort: Cohort, vocabulary: Vocabulary) -> CohortStatistics:
        """Return the statistics of `cohort` for the variables of `vocabulary`."""
        snapshot = take_snapshot(cohort.take(cohort.find_last_rows()), vocabulary)
        quantiles = np.array([compute_safe_quantiles(values) for values in snapshot.numbers.T])
        counts = np.append(np.isfinite(snapshot.numbers).sum(axis=0), snapshot.codes.sum(axis=0)).astype(np.int64)
        # A model file stores the coverage, and an exact fraction would give both counts.
        rounded = np.array([round_count(count) or min(count, 1) for count in [*counts, len(snapshot.numbers)]])
        return cls(vocabulary, quantiles, rounded[:-1] / rounded[-1])

    @property
    def numbers(self) -> list[Variable]:
        """The numeric variables, followed by age."""
        return [*self.vocabulary.numbers, AGE]

    @property
    def medians(self) -> np.ndarray:
        """The median of each of `numbers`."""
        return self.quantiles[:, QUANTILE_LEVELS.index(0.5)]

    def flag_outliers(self, snapshot: Snapshot) -> np.ndarray:
        """Return a mask of the numbers in `snapshot` so far from the training range that a unit or entry is suspect."""
        low, high = self.quantiles[:, 0], self.quantiles[:, -1]
        width = np.where(high > low, high - low, np.inf)
        lower_bound = np.where((low > 0) & (high > low), np.maximum(low / 5, low - 4 * width), low - 4 * width)
        return (snapshot.numbers < lower_bound) | (snapshot.numbers > high + 4 * width)

    def find_scale_mismatches(self, snapshot: Snapshot) -> list[str]:
        """Return the names of the variables whose median in `snapshot` is outside the outer training quantiles."""
        return [
            variable.name
            for variable, values, (low, *_, high) in zip(self.numbers, snapshot.numbers.T, self.quantiles, strict=True)
            if high > low and np.isfinite(values).sum() >= 5 and not low <= np.nanmedian(values) <= high
        ]

    def find_missing_variables(self, snapshot: Snapshot) -> list[str]:
        """Return the names of the variables that were common in training and are absent from all of `snapshot`.

        A likely cause is that the variable was renamed.
        """
        is_absent = np.append(np.isnan(snapshot.numbers).all(axis=0), snapshot.codes.sum(axis=0) == 0)
        is_expected = (self.coverage * len(snapshot.numbers) > 20) | (self.coverage >= MIN_ROUTINE_COVERAGE)
        variables = [*self.numbers, *self.vocabulary.codes]
        return [variables[index].name for index in np.flatnonzero(is_absent & is_expected)]

    def state(self) -> State:
        """Return the form that is stored in a model file."""
        return State(self.vocabulary.to_stored(), {"quantiles": self.quantiles, "coverage": self.coverage})

    @classmethod
    def restore(cls, state: State) -> CohortStatistics:
        """Return the statistics that were stored as `state`."""
        return cls(Vocabulary.restore(state.values), state.arrays["quantiles"], state.arrays["coverage"])


def compute_safe_quantiles(values: np.ndarray) -> np.ndarray:
    """Compute quantiles that disclose no individual's extreme value.

    Args:
        values: One value per person. Values that are not finite are ignored.

    Returns:
        The quantiles at `QUANTILE_LEVELS`, to three significant digits, with each rank clipped to at least
        `MIN_PATIENTS` from either end. All NaN if there are too few values for that.
    """
    sorted_values = np.sort(values[np.isfinite(values)])
    value_count = len(sorted_values)
    if value_count < 2 * MIN_PATIENTS - 1:
        return np.full(len(QUANTILE_LEVELS), np.nan)
    ranks = np.clip((np.array(QUANTILE_LEVELS) * value_count).astype(int), MIN_PATIENTS - 1, value_count - MIN_PATIENTS)
    return np.array([float(f"{value:.3g}") for value in sorted_values[ranks]])


@compile_kernel
def _has_timed_events(events: EventArrays, cutoffs: Cutoffs) -> np.ndarray:
    has_timed_events, event_buffer = np.zeros(len(cutoffs.time), np.bool_), allocate_event_buffer(events, cutoffs)
    for row in range(len(has_timed_events)):
        visible_events = select_visible_events(events, cutoffs, row, event_buffer)
        has_timed_events[row] = len(visible_events) > 0 and events.time[visible_events[-1]] != ALWAYS
    return has_timed_events
