"""Which aggregates each kind of feature table contains."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chartcast.core.features import StepInputs
from chartcast.core.history import VariableKind
from chartcast.core.time import NEVER
from chartcast.features.aggregations import Statistic, Window, WindowKind
from chartcast.features.code_features import CodeStatistic
from chartcast.features.feature_names import VISIT_TIMING_FEATURES
from chartcast.features.time_bins import TimeBins

FULL_HISTORY = Window(WindowKind.WITHIN, NEVER)
SINCE_PREVIOUS_STEP = Window(WindowKind.NEW, 0)

type WindowStatistics = dict[Window, tuple[Statistic, ...]]
type NumberStatistics = dict[VariableKind, WindowStatistics]


class FeatureSpec(NamedTuple):
    """The candidate columns of a `SummaryTable`.

    Attributes:
        numbers: Statistics in each window, for each kind of numeric variable.
        codes: Statistics of timed codes. A static code has only `IS_PRESENT`.
        excluded_context: Names of the context features that are not candidates.
    """

    numbers: NumberStatistics
    codes: tuple[CodeStatistic, ...]
    excluded_context: tuple[str, ...] = ()


_FACT_STATISTICS: NumberStatistics = {VariableKind.FACT: {FULL_HISTORY: (Statistic.LAST, Statistic.COUNT)}}

_STEP_STATISTICS: dict[StepInputs, WindowStatistics] = {
    "paper": {SINCE_PREVIOUS_STEP: (Statistic.MEAN, Statistic.MIN, Statistic.MAX)},
    # After imputation, the paper's inputs cannot distinguish a normal result from a missing one, or recent from old.
    "timed": {
        SINCE_PREVIOUS_STEP: (Statistic.MEAN, Statistic.MIN, Statistic.MAX, Statistic.COUNT, Statistic.DAYS_SINCE_LAST)
    },
    # The last value is carried forward, so the network does not have to keep it in its hidden state.
    "levels": {
        SINCE_PREVIOUS_STEP: (Statistic.MIN, Statistic.MAX, Statistic.COUNT),
        FULL_HISTORY: (Statistic.LAST, Statistic.DAYS_SINCE_LAST),
    },
}


def make_static_spec(*, with_means: bool) -> FeatureSpec:
    """Return Static-I of Tan et al. (2018): static facts, earlier diagnoses and total doses.

    With `with_means`, return Static-II, which adds the mean of each measurement.
    """
    numbers: NumberStatistics = {**_FACT_STATISTICS, VariableKind.AMOUNT: {FULL_HISTORY: (Statistic.SUM,)}}
    if with_means:
        numbers[VariableKind.MEASUREMENT] = {FULL_HISTORY: (Statistic.MEAN,)}
    return FeatureSpec(numbers, (CodeStatistic.IS_PRESENT,), excluded_context=VISIT_TIMING_FEATURES)


def make_step_spec(inputs: StepInputs) -> FeatureSpec:
    """Return the spec of a sequence step: the measurement aggregates named by `inputs`, facts, amounts and codes."""
    timed_statistics: NumberStatistics = {
        VariableKind.MEASUREMENT: _STEP_STATISTICS[inputs],
        VariableKind.AMOUNT: {SINCE_PREVIOUS_STEP: (Statistic.SUM,)},
    }
    return FeatureSpec(_FACT_STATISTICS | timed_statistics, (CodeStatistic.IS_PRESENT, CodeStatistic.IS_NEW))


def make_summary_spec(time_bins: TimeBins, *, by_visit: bool) -> FeatureSpec:
    """Build the default tabular spec: all statistics of the full history, and fewer of its recent windows.

    Args:
        time_bins: Its span sets the lengths of the recent windows.
        by_visit: Whether rows are visits. The most recent window is then the time since the previous visit.

    Returns:
        The feature spec.
    """
    latest_window = SINCE_PREVIOUS_STEP if by_visit else Window(WindowKind.WITHIN, time_bins.span // 6)
    recent_windows = [Window(WindowKind.WITHIN, time_bins.span // 2), latest_window]
    exponential_window = Window(WindowKind.EXPONENTIAL, time_bins.span // 8)
    measurements: WindowStatistics = {
        FULL_HISTORY: tuple(Statistic),
        **dict.fromkeys(recent_windows, (Statistic.COUNT, Statistic.MEAN, Statistic.MIN, Statistic.MAX)),
        exponential_window: (Statistic.MEAN,),
    }
    amounts: WindowStatistics = {
        FULL_HISTORY: (Statistic.SUM, Statistic.COUNT, Statistic.LAST, Statistic.DAYS_SINCE_LAST),
        **dict.fromkeys([*recent_windows, exponential_window], (Statistic.SUM,)),
    }
    numbers = _FACT_STATISTICS | {VariableKind.MEASUREMENT: measurements, VariableKind.AMOUNT: amounts}
    codes = (CodeStatistic.IS_PRESENT, CodeStatistic.LOG_COUNT, CodeStatistic.RECENCY, CodeStatistic.DURATION)
    return FeatureSpec(numbers, (*codes, CodeStatistic.IS_NEW) if by_visit else codes)


def to_spec_array(specs: Sequence[tuple[int, ...]], width: int) -> np.ndarray:
    """Return `specs` as the int64 array that the kernels expect, of shape (len(specs), `width`) even when empty."""
    return np.array(specs, np.int64).reshape(-1, width)
