"""The steps of a sequence: a patient's latest visits or, for a risk task, the time bins that contain events."""

from typing import NamedTuple

import numpy as np

from chartcast.core.cohort import Cohort, Visits
from chartcast.core.features import FeatureSet
from chartcast.core.history import EventArrays
from chartcast.core.jit import compile_kernel
from chartcast.core.time import ALWAYS, DAY
from chartcast.features.cutoffs import Cutoffs, compute_lookback_start, find_first_unknown
from chartcast.features.feature_names import TIME_SINCE_INDEX_FEATURE
from chartcast.features.tabular import Context, compute_context
from chartcast.features.time_bins import TimeBins

DEFAULT_VISIT_COUNT = 5


class Steps(NamedTuple):
    """The distinct steps of a cohort's sequences.

    Attributes:
        cutoffs: Cutoff of each step, at the step's time, so that it sees no event of a later step.
        context: Context features of each step. The gap is not among them, because the model variants of Kuang et al.
            (2019) differ in how the network receives it.
        row_index: For each step, one cohort row whose sequence contains it.
        sequence: As in `Features`.
        gaps: As in `Features`.
        stride: As in `Features`.
    """

    cutoffs: Cutoffs
    context: Context
    row_index: np.ndarray
    sequence: np.ndarray
    gaps: np.ndarray
    stride: int = 1


def build_steps(cohort: Cohort, cutoffs: Cutoffs, time_bins: TimeBins, feature_set: FeatureSet) -> Steps:
    """Build each row's sequence, from visits if the cohort has them and otherwise from time bins.

    Args:
        cohort: One shard of a cohort.
        cutoffs: Cutoffs of the rows of `cohort`.
        time_bins: Width and number of bins. Its span also sets the unit of the gaps.
        feature_set: Sets the maximum number of steps, and whether earlier diagnoses are inputs.

    Returns:
        The steps, and each row's sequence of them.
    """
    if cohort.visits:
        steps = _build_visit_steps(cohort, cohort.visits, cutoffs, feature_set)
    else:
        steps = _build_bin_steps(cohort, cutoffs, time_bins, feature_set.max_steps or time_bins.bin_count)
    # The denominators of Kuang et al. (2019) suit gaps of up to about a year, so a shorter span is rescaled to 365.
    gap_unit = np.inf if cohort.time_axis == "order" else min(DAY, time_bins.span / 365)
    return steps._replace(gaps=np.where(steps.sequence >= 0, steps.gaps / gap_unit, 0).astype(np.float32))


def _build_visit_steps(cohort: Cohort, visits: Visits, cutoffs: Cutoffs, feature_set: FeatureSet) -> Steps:
    # A visit's diagnoses, and its labs when predicting at admission, become known only after its prediction time. In
    # the next visit's step they would bypass the forget gate, however long the gap, so they get a separate step just
    # after the visit ends. In the setting of Kuang et al. (2019) no input is late, and there is one step per visit.
    has_late_inputs = feature_set.earlier_diagnoses or not visits.at_discharge
    stride = 2 if has_late_inputs and cohort.time_axis != "order" else 1
    step_times = np.column_stack([visits.prediction_time, visits.end + 1])[:, :stride].ravel()
    step_gaps = np.column_stack([visits.gap, np.zeros_like(visits.gap)])[:, :stride].ravel()

    visit_index, max_earlier_visits = cohort["position"], (feature_set.max_steps or DEFAULT_VISIT_COUNT) - 1
    lengths = stride * np.minimum(visits.number[visit_index], max_earlier_visits) + 1
    first_steps, offsets = stride * visit_index - lengths + 1, np.arange(stride * max_earlier_visits + 1)
    is_valid = offsets < lengths[:, None]
    step_indices = np.where(is_valid, first_steps[:, None] + offsets, 0)
    used_steps, first_use, inverse = np.unique(step_indices[is_valid], return_index=True, return_inverse=True)
    sequence = np.full(step_indices.shape, -1)
    sequence[is_valid] = inverse

    row_index = np.nonzero(is_valid)[0][first_use]
    is_first = (visits.number[used_steps // stride] == 0) & (used_steps % stride == 0)
    time, previous_time = step_times[used_steps], np.where(is_first, ALWAYS, step_times[used_steps - 1])
    step_cutoffs = Cutoffs(cutoffs.patient[row_index], time, compute_lookback_start(cohort, time), previous_time)
    context = compute_context(cohort.history, step_cutoffs)
    return Steps(step_cutoffs, context, row_index, sequence, step_gaps[step_indices], stride)


def _build_bin_steps(cohort: Cohort, cutoffs: Cutoffs, time_bins: TimeBins, max_steps: int) -> Steps:
    bin_ends = cutoffs.time[:, None] - time_bins.width * np.arange(time_bins.bin_count - 1, -1, -1)
    is_step = _flag_nonempty_bins(cohort.history.events, cutoffs, bin_ends)
    is_step[:, -1] = True  # the prediction time is always a step, so that the time since the last event is an input
    is_step &= np.cumsum(is_step[:, ::-1], axis=1)[:, ::-1] <= max_steps
    row_index, time = np.nonzero(is_step)[0], bin_ends[is_step]
    is_first = np.diff(row_index, prepend=-1) != 0
    previous_time = np.where(is_first, ALWAYS, np.roll(time, 1))

    is_valid = np.arange(min(max_steps, time_bins.bin_count)) < is_step.sum(axis=1)[:, None]
    sequence, gaps = np.full(is_valid.shape, -1), np.zeros(is_valid.shape)
    sequence[is_valid], gaps[is_valid] = np.arange(len(time)), np.where(is_first, 0, time - previous_time)

    step_cutoffs = Cutoffs(cutoffs.patient[row_index], time, cutoffs.lookback_start[row_index], previous_time)
    context = compute_context(cohort.history, step_cutoffs)
    context[TIME_SINCE_INDEX_FEATURE] = cohort["elapsed"][row_index] / DAY
    return Steps(step_cutoffs, context, row_index, sequence, gaps)


@compile_kernel
def _flag_nonempty_bins(events: EventArrays, cutoffs: Cutoffs, bin_ends: np.ndarray) -> np.ndarray:
    """Flag the bins in which an event within the lookback became known. The oldest bin has no lower bound."""
    is_nonempty = np.zeros(bin_ends.shape, np.bool_)
    for row in range(len(bin_ends)):
        timed_segment = 2 * cutoffs.patient[row] + 1
        start = events.bounds[timed_segment]
        for bin_index in range(bin_ends.shape[1]):
            stop = find_first_unknown(events, timed_segment, bin_ends[row, bin_index])
            is_nonempty[row, bin_index] = stop > start and events.time[start:stop].max() >= cutoffs.lookback_start[row]
            start = stop
    return is_nonempty
