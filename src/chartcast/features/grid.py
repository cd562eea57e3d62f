"""The regular grid: each measurement averaged in equal time bins, the last of which ends at the prediction time."""

from dataclasses import dataclass

import numpy as np

from chartcast.core.features import ColumnStatistic, FeatureColumn
from chartcast.core.history import EventArrays, History, VariableKind
from chartcast.core.jit import compile_kernel
from chartcast.core.state import State
from chartcast.core.time import format_duration
from chartcast.features.alignment import align_dtw, carry_forward, fit_templates
from chartcast.features.cutoffs import Cutoffs, allocate_event_buffer, select_visible_events
from chartcast.features.scaler import RobustScaler
from chartcast.features.time_bins import TimeBins
from chartcast.features.vocabulary import Vocabulary


@dataclass(frozen=True)
class Grid:
    """Resamples irregular measurements to a regular, scaled time series.

    Attributes:
        vocabulary: The measurements, one per channel.
        time_bins: Width and number of bins.
        scaler: Scaler of each measurement.
        templates: DTW templates, shape (variable_count, bin_count).
    """

    vocabulary: Vocabulary
    time_bins: TimeBins
    scaler: RobustScaler
    templates: np.ndarray

    @classmethod
    def fit(
        cls, history: History, cutoffs: Cutoffs, person: np.ndarray, vocabulary: Vocabulary, time_bins: TimeBins
    ) -> Grid:
        """Fit the scaler and the DTW templates.

        Args:
            history: Events of the training patients.
            cutoffs: Patient and cutoff time of each training row.
            person: Person index, shape (row_count,).
            vocabulary: Input variables, of which only the measurements are used.
            time_bins: Width and number of bins.

        Returns:
            The fitted grid.
        """
        measurements, bin_count = _select_measurements(vocabulary), time_bins.bin_count
        means = _compute_unscaled_means(history, cutoffs, measurements, time_bins)
        scaler = RobustScaler.fit(means.reshape(len(means) * bin_count, -1), np.repeat(person, bin_count))
        return cls(measurements, time_bins, scaler, fit_templates(scaler.transform(means), person))

    def compute_means(self, history: History, cutoffs: Cutoffs) -> np.ndarray:
        """Return the result of `compute_bin_means` for `history` at `cutoffs`, scaled."""
        return self.scaler.transform(_compute_unscaled_means(history, cutoffs, self.vocabulary, self.time_bins))

    def fill_gaps(self, bin_means: np.ndarray, *, aligned: bool) -> np.ndarray:
        """Return `bin_means` with empty bins imputed: by DTW if `aligned`, and otherwise by forward fill."""
        return align_dtw(bin_means, self.templates) if aligned else carry_forward(bin_means)

    def list_channels(self, statistic: ColumnStatistic) -> list[FeatureColumn]:
        """Return the metadata of one channel per measurement, each of which holds `statistic`."""
        return [FeatureColumn(variable.name, statistic) for variable in self.vocabulary.numbers]

    def list_flat_columns(self, statistic: ColumnStatistic) -> list[FeatureColumn]:
        """Return the metadata of the flattened grid, oldest bin first, whose cells hold `statistic`."""
        lags = [format_duration(self.time_bins.width * index) for index in reversed(range(self.time_bins.bin_count))]
        channels = self.list_channels(statistic)
        return [channel._replace(window=f"bin ending {lag} before") for lag in lags for channel in channels]

    def state(self) -> State:
        """Return the form that is stored in a model file."""
        return State(arrays={"centre": self.scaler.center, "spread": self.scaler.scale, "templates": self.templates})

    @classmethod
    def restore(cls, state: State, vocabulary: Vocabulary, time_bins: TimeBins) -> Grid:
        """Return the grid that was fitted with `vocabulary` and `time_bins` and stored as `state`."""
        measurements, arrays = _select_measurements(vocabulary), state.arrays
        templates = arrays["templates"].reshape(len(measurements.numbers), time_bins.bin_count)
        return cls(measurements, time_bins, RobustScaler(arrays["centre"], arrays["spread"]), templates)


def _select_measurements(vocabulary: Vocabulary) -> Vocabulary:
    return Vocabulary([variable for variable in vocabulary.numbers if variable.kind == VariableKind.MEASUREMENT], [])


def _compute_unscaled_means(
    history: History, cutoffs: Cutoffs, vocabulary: Vocabulary, time_bins: TimeBins
) -> np.ndarray:
    number_indices = vocabulary.map_number_indices(history)
    return compute_bin_means(history.events, cutoffs, number_indices, len(vocabulary.numbers), *time_bins)


@compile_kernel
def compute_bin_means(
    events: EventArrays,
    cutoffs: Cutoffs,
    number_indices: np.ndarray,
    variable_count: int,
    bin_width: int,
    bin_count: int,
) -> np.ndarray:
    """Average the visible values in each time bin. Bins are right-closed, and the oldest is closed on both sides.

    Args:
        events: Events of all patients in `cutoffs`.
        cutoffs: Patient and cutoff time of each row.
        number_indices: Channel of each variable of the history, or -1 to skip it.
        variable_count: Number of channels.
        bin_width: Width of a bin in microseconds.
        bin_count: Number of bins.

    Returns:
        Means of shape (row_count, bin_count, variable_count), oldest bin first, NaN where a bin is empty.
    """
    grid, counts = np.zeros((len(cutoffs.time), bin_count, variable_count)), np.empty((bin_count, variable_count))
    event_buffer = allocate_event_buffer(events, cutoffs)
    for row in range(len(grid)):
        counts[:] = 0
        for event in select_visible_events(events, cutoffs, row, event_buffer):
            variable, lag = number_indices[events.variable[event]], cutoffs.time[row] - events.time[event]
            if variable >= 0 and lag <= bin_width * bin_count:
                bin_index = max(bin_count - 1 - lag // bin_width, 0)
                grid[row, bin_index, variable] += min(max(events.number[event], -1e30), 1e30)
                counts[bin_index, variable] += 1
        grid[row] /= counts
    return grid
