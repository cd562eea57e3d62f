"""A table of window aggregates, for the rows of a cohort or for the steps of their sequences."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from chartcast.core.features import ColumnStatistic, FeatureColumn, Matrix
from chartcast.core.history import History, VariableKind, compute_age
from chartcast.core.parallel import fill_rows
from chartcast.core.state import State
from chartcast.core.time import NEVER, format_duration
from chartcast.features.aggregations import Statistic, WindowKind, aggregate_values
from chartcast.features.code_features import CodeStatistic, build_code_matrix
from chartcast.features.cutoffs import Cutoffs
from chartcast.features.feature_names import AGE_FEATURE
from chartcast.features.feature_specs import FeatureSpec, to_spec_array
from chartcast.features.scaler import RobustScaler
from chartcast.features.vocabulary import Vocabulary

_CELL_BATCH_SIZE = 200_000

# The kernels' two integer enums have overlapping values, so columns carry one enum that distinguishes all of them.
_NUMBER_COLUMN_STATISTICS = {
    Statistic.COUNT: ColumnStatistic.COUNT,
    Statistic.SUM: ColumnStatistic.SUM,
    Statistic.MEAN: ColumnStatistic.MEAN,
    Statistic.MIN: ColumnStatistic.MIN,
    Statistic.MAX: ColumnStatistic.MAX,
    Statistic.FIRST: ColumnStatistic.FIRST,
    Statistic.LAST: ColumnStatistic.LAST,
    Statistic.CHANGE: ColumnStatistic.CHANGE,
    Statistic.SD: ColumnStatistic.SD,
    Statistic.SLOPE: ColumnStatistic.SLOPE,
    Statistic.DAYS_SINCE_LAST: ColumnStatistic.DAYS_SINCE_LAST,
}
_CODE_COLUMN_STATISTICS = {
    CodeStatistic.IS_PRESENT: ColumnStatistic.IS_PRESENT,
    CodeStatistic.LOG_COUNT: ColumnStatistic.LOG_COUNT,
    CodeStatistic.RECENCY: ColumnStatistic.RECENCY,
    CodeStatistic.DURATION: ColumnStatistic.DURATION,
    CodeStatistic.IS_NEW: ColumnStatistic.IS_NEW,
}
_LEVEL_STATISTICS = frozenset(
    {ColumnStatistic.MEAN, ColumnStatistic.MIN, ColumnStatistic.MAX, ColumnStatistic.LAST, ColumnStatistic.VALUE}
)

type Context = dict[str, np.ndarray]
"""Features of a cutoff itself rather than of its events, such as age, by stored name. Each has shape (row_count,)."""


def compute_context(history: History, cutoffs: Cutoffs) -> Context:
    """Return the context features that every task has: the age of the patients in `history` at `cutoffs`."""
    return {AGE_FEATURE: compute_age(history.birth[cutoffs.patient], cutoffs.time)}


@dataclass(frozen=True)
class SummaryTable:
    """Computes scaled numeric aggregates, context features and sparse code aggregates, in that column order.

    Attributes:
        vocabulary: The input variables.
        windows: `WindowKind` and length of each window, shape (window_count, 2).
        number_specs: Vocabulary index, window index and `Statistic` of each numeric aggregate, shape (column_count, 3).
        code_specs: Vocabulary index and `CodeStatistic` of each code aggregate, shape (column_count, 2).
        context_names: Stored names of the context features.
        recency_time_constant: Time in microseconds at which a code's recency equals 0.5.
        scaler: Scaler of the numeric aggregates and the context features.
    """

    vocabulary: Vocabulary
    windows: np.ndarray
    number_specs: np.ndarray
    code_specs: np.ndarray
    context_names: list[str]
    recency_time_constant: int
    scaler: RobustScaler

    @classmethod
    def fit(
        cls,
        spec: FeatureSpec,
        vocabulary: Vocabulary,
        recency_time_constant: int,
        history: History,
        cutoffs: Cutoffs,
        context: Context,
        person: np.ndarray,
    ) -> SummaryTable:
        """Fit the scaler on every candidate column, and drop the numeric columns that vary among too few persons.

        Args:
            spec: The candidate columns.
            vocabulary: The input variables.
            recency_time_constant: Time in microseconds at which a code's recency equals 0.5.
            history: Events of the training patients.
            cutoffs: Patient and cutoff time of each training row.
            context: Context features at `cutoffs`.
            person: Person index, shape (row_count,).

        Returns:
            The fitted table.
        """
        windows = list(dict.fromkeys(window for by_window in spec.numbers.values() for window in by_window))
        number_specs = [
            (index, windows.index(window), statistic)
            for index, variable in enumerate(vocabulary.numbers)
            for window, statistics in spec.numbers.get(variable.kind, {}).items()
            for statistic in statistics
        ]
        code_specs = [
            (index, statistic)
            for index, variable in enumerate(vocabulary.codes)
            for statistic in (spec.codes if variable.kind == VariableKind.CODE else [CodeStatistic.IS_PRESENT])
        ]
        candidates = cls(
            vocabulary=vocabulary,
            windows=to_spec_array(windows, 2),
            number_specs=to_spec_array(number_specs, 3),
            code_specs=to_spec_array(code_specs, 2),
            context_names=[name for name in context if name not in spec.excluded_context],
            recency_time_constant=recency_time_constant,
            scaler=RobustScaler(np.empty(0), np.empty(0)),
        )
        scaler = RobustScaler.fit(candidates._compute_numbers(history, cutoffs, context, np.asarray), person)
        is_informative = scaler.scale > 0
        aggregate_mask, context_mask = np.split(is_informative, [len(number_specs)])
        return replace(
            candidates,
            number_specs=candidates.number_specs[aggregate_mask],
            context_names=[candidates.context_names[index] for index in np.flatnonzero(context_mask)],
            scaler=scaler[is_informative],
        )

    def transform(self, history: History, cutoffs: Cutoffs, context: Context) -> Matrix:
        """Return one row of features for each of `cutoffs`, from the events in `history` and from `context`."""
        code_indices = self.vocabulary.map_code_indices(history)
        codes = build_code_matrix(history.events, cutoffs, code_indices, self.code_specs, self.recency_time_constant)
        return Matrix(self._compute_numbers(history, cutoffs, context, self.scaler.transform), codes)

    def _compute_numbers(
        self, history: History, cutoffs: Cutoffs, context: Context, scale_values: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Aggregate in float64 in small batches, so that only the float32 result is held for all rows."""
        number_indices = self.vocabulary.map_number_indices(history)
        column_count = len(self.number_specs) + len(self.context_names)

        def compute_batch(rows: slice) -> np.ndarray:
            batch = cutoffs.take(rows)
            aggregates = aggregate_values(history.events, batch, number_indices, self.windows, self.number_specs)
            return scale_values(np.column_stack([aggregates, *(context[name][rows] for name in self.context_names)]))

        numbers = np.empty((len(cutoffs.time), column_count), np.float32)
        with np.errstate(over="ignore"):
            fill_rows(numbers, compute_batch, _CELL_BATCH_SIZE // (column_count + 1) + 1)
        return numbers

    @cached_property
    def cache_key(self) -> Hashable:
        """A value that is equal only for tables whose `transform` gives identical results."""
        state = self.state()
        return repr((state.values, self.vocabulary.to_stored())), *(array.tobytes() for array in state.arrays.values())

    @cached_property
    def number_columns(self) -> list[FeatureColumn]:
        """The metadata of the numeric aggregates and the context features."""
        windows = [_describe_window(WindowKind(kind), length) for kind, length in self.windows.tolist()]
        aggregates = [
            FeatureColumn(self.vocabulary.numbers[index].name, _NUMBER_COLUMN_STATISTICS[statistic], windows[window])
            for index, window, statistic in self.number_specs.tolist()
        ]
        return aggregates + [FeatureColumn(name, ColumnStatistic.VALUE) for name in self.context_names]

    @cached_property
    def level_indices(self) -> np.ndarray:
        """The indices of the `number_columns` that hold a variable's level, as opposed to its frequency or recency."""
        return np.flatnonzero([column.statistic in _LEVEL_STATISTICS for column in self.number_columns])

    @cached_property
    def code_columns(self) -> list[FeatureColumn]:
        """The metadata of the code aggregates."""
        return [
            FeatureColumn(self.vocabulary.codes[index].name, _CODE_COLUMN_STATISTICS[statistic])
            for index, statistic in self.code_specs.tolist()
        ]

    def state(self) -> State:
        """Return the form that is stored in a model file."""
        arrays = {"windows": self.windows, "numbers": self.number_specs, "codes": self.code_specs}
        arrays |= {"centre": self.scaler.center, "spread": self.scaler.scale}
        return State({"context": self.context_names, "pace": self.recency_time_constant}, arrays)

    @classmethod
    def restore(cls, state: State, vocabulary: Vocabulary) -> SummaryTable:
        """Return the table that was fitted with `vocabulary` and stored as `state`.

        Raises:
            ValueError: If a stored array or value is invalid. The kernels index by them without bounds checks.
        """
        arrays, time_constant = state.arrays, state.values["pace"]
        windows, number_specs, code_specs = arrays["windows"], arrays["numbers"], arrays["codes"]
        _validate_layout("windows", windows, 2)
        _validate_indices("numbers", number_specs, (len(vocabulary.numbers), len(windows), len(Statistic)))
        _validate_indices("codes", code_specs, (len(vocabulary.codes), len(CodeStatistic)))
        if (np.diff(code_specs[:, 0]) < 0).any():
            raise ValueError("array 'codes' is not sorted by vocabulary index")
        if not 0 <= time_constant < NEVER:
            raise ValueError(f"recency time constant 'pace' is {time_constant}, expected 0 to {NEVER - 1}")
        scaler = RobustScaler(arrays["centre"], arrays["spread"])
        return cls(vocabulary, windows, number_specs, code_specs, state.values["context"], time_constant, scaler)


def _validate_layout(name: str, array: np.ndarray, width: int) -> None:
    if array.shape[1:] != (width,) or array.dtype != np.int64:
        raise ValueError(f"array '{name}' is {array.dtype} of shape {array.shape}, expected int64 (n, {width})")


def _validate_indices(name: str, array: np.ndarray, upper_bounds: tuple[int, ...]) -> None:
    _validate_layout(name, array, len(upper_bounds))
    is_valid = ((array >= 0) & (array < upper_bounds)).all(axis=1)
    if not is_valid.all():
        raise ValueError(f"array '{name}' has indices {array[~is_valid][0].tolist()}, expected below {upper_bounds}")


def _describe_window(kind: WindowKind, length: int) -> str:
    if kind == WindowKind.NEW:
        return "since the previous step"
    if kind == WindowKind.EXPONENTIAL:
        return f"exponentially weighted over {format_duration(length)}"
    return "" if length == NEVER else f"last {format_duration(length)}"
