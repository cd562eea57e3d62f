"""Imputation of the regular grid: dynamic time warping (DTW) onto a template, or forward fill.

The alignment is that of Tan et al. (2018), "A Hybrid Residual Network and Long Short-Term Memory Method for Peptic
Ulcer Bleeding Mortality Prediction". For DTW, see Sakoe and Chiba (1978), "Dynamic programming algorithm optimization
for spoken word recognition".
"""

import numpy as np

from chartcast.core.jit import compile_inline, compile_kernel
from chartcast.core.privacy import MIN_PATIENTS

MIN_COMPLETE_SERIES = 30
_LANE_COUNT = 32
"""Number of series that are warped together, interleaved in memory so that the inner loop uses SIMD instructions."""


def fit_templates(grid: np.ndarray, person: np.ndarray) -> np.ndarray:
    """Fit each variable's DTW template from the last row of each person.

    A template is the bin-wise mean of the complete series. With fewer than `MIN_COMPLETE_SERIES` of those, it is the
    mean of all observed values. A bin with fewer than `MIN_PATIENTS` persons gets the median, which is zero.

    Args:
        grid: Scaled bin means, NaN where a bin is empty, shape (row_count, bin_count, variable_count).
        person: Person index, shape (row_count,).

    Returns:
        Templates of shape (variable_count, bin_count).
    """
    last_rows = len(person) - 1 - np.unique(person[::-1], return_index=True)[1]
    grid = grid[last_rows]
    is_observed = ~np.isnan(grid)
    is_complete = is_observed.all(axis=1, keepdims=True)
    is_used = np.where(is_complete.sum(axis=0) >= MIN_COMPLETE_SERIES, is_complete, is_observed)
    person_counts = is_used.sum(axis=0)
    means = np.where(is_used, grid, 0).sum(axis=0, dtype=np.float64) / np.maximum(person_counts, 1)
    return np.ascontiguousarray(np.where(person_counts >= MIN_PATIENTS, means, 0).T)


@compile_kernel
def align_dtw(grid: np.ndarray, templates: np.ndarray) -> np.ndarray:
    """Warp the observed bins of every series to its template's length by asymmetric dynamic time warping (DTW).

    The local cost is the squared distance. The step pattern allows only (1, 0) and (1, 1): the template always
    advances, and the series either repeats its value or advances too.

    Args:
        grid: Scaled bin means, NaN where a bin is empty, shape (row_count, bin_count, variable_count).
        templates: Result of `fit_templates`, shape (variable_count, bin_count).

    Returns:
        An array with the shape of `grid` and no NaN. A series without observations is replaced by its template.
    """
    row_count, bin_count, variable_count = grid.shape
    aligned = np.empty_like(grid)
    for first_row in range(0, row_count, _LANE_COUNT):
        lane_count = min(_LANE_COUNT, row_count - first_row)
        series, advances = np.zeros(bin_count * lane_count), np.empty((bin_count, bin_count * lane_count), np.bool_)
        for variable in range(variable_count):
            lengths = _pack_observed_values(grid[first_row : first_row + lane_count, :, variable], series)
            _compute_warping_paths(series, lengths, templates[variable], advances)
            offsets = np.maximum(lengths - 1, 0) * lane_count + np.arange(lane_count)
            for step in range(bin_count - 1, -1, -1):
                for lane in range(lane_count):
                    if lengths[lane]:
                        aligned[first_row + lane, step, variable] = series[offsets[lane]]
                        offsets[lane] -= lane_count * advances[step, offsets[lane]]
                    else:
                        aligned[first_row + lane, step, variable] = templates[variable, step]
    return aligned


@compile_inline
def _pack_observed_values(block: np.ndarray, series: np.ndarray) -> np.ndarray:
    """Write each lane's j-th observed value to `series[j * lane_count + lane]`, and return each lane's count."""
    lane_count, bin_count = block.shape
    lengths = np.empty(lane_count, np.int64)
    for lane in range(lane_count):
        length = 0
        for step in range(bin_count):
            series[length * lane_count + lane] = block[lane, step]
            length += not np.isnan(block[lane, step])
        lengths[lane] = length
    return lengths


@compile_inline
def _compute_warping_paths(series: np.ndarray, lengths: np.ndarray, template: np.ndarray, advances: np.ndarray) -> None:
    """Set `advances[i, j * lane_count + lane]` if the optimal path to template step i and value j comes from j - 1."""
    bin_count, lane_count, min_length, max_length = len(template), len(lengths), lengths.min(), lengths.max()
    # The cost of value j is at index j + 1, because index 0 is the start of the path.
    previous_costs = np.full((bin_count + 1) * lane_count, np.inf)
    costs = np.full((bin_count + 1) * lane_count, np.inf)
    previous_costs[:lane_count] = 0
    for i in range(bin_count):
        # Outside this band, no lane has a path that reaches both ends.
        low, high = max(0, min_length - bin_count + i) * lane_count, min(i + 1, max_length) * lane_count
        band = slice(low + lane_count, high + lane_count)
        advance_costs, repeat_costs = previous_costs[low:high], previous_costs[band]
        _update_costs(template[i], series[low:high], advance_costs, repeat_costs, costs[band], advances[i, low:high])
        previous_costs[:lane_count] = np.inf
        previous_costs, costs = costs, previous_costs


@compile_kernel  # the loop is not vectorized if it is inlined
def _update_costs(
    template_value: float,
    values: np.ndarray,
    advance_costs: np.ndarray,
    repeat_costs: np.ndarray,
    costs: np.ndarray,
    advances: np.ndarray,
) -> None:
    for cell in range(len(costs)):
        advances[cell] = advance_costs[cell] <= repeat_costs[cell]
        costs[cell] = min(advance_costs[cell], repeat_costs[cell]) + (template_value - values[cell]) ** 2


@compile_kernel
def carry_forward(grid: np.ndarray) -> np.ndarray:
    """Impute empty bins by last observation carried forward (LOCF, forward fill).

    Args:
        grid: Scaled bin means, NaN where a bin is empty, shape (row_count, bin_count, variable_count).

    Returns:
        A copy of `grid` without NaN. Bins before the first observation get the median, which is zero.
    """
    filled = grid.copy()
    for row in range(grid.shape[0]):
        for step in range(grid.shape[1]):
            for variable in range(grid.shape[2]):
                if np.isnan(grid[row, step, variable]):
                    filled[row, step, variable] = filled[row, step - 1, variable] if step else 0
    return filled
