"""Time bins fitted to the span of the data, so that two days of intensive care work as well as ten years."""

from typing import NamedTuple

import numpy as np

from chartcast.core.cohort import Cohort
from chartcast.core.errors import StudyError
from chartcast.core.history import EventArrays
from chartcast.core.jit import compile_kernel
from chartcast.core.reason_codes import Code
from chartcast.core.time import ALWAYS, DAY, NEVER, format_duration, parse_duration
from chartcast.features.cutoffs import Cutoffs, allocate_event_buffer, select_visible_events

DEFAULT_BIN_COUNT = 24
MAX_BIN_COUNT = 2_000

_SUBDAILY_WIDTHS = ("1min", "5min", "15min", "30min", "1h", "2h", "4h", "6h", "12h")
_DAILY_OR_LONGER_WIDTHS = ("1d", "2d", "1w", "2w", "1mo", "2mo", "3mo", "6mo", "1y", "2y", "5y")
_ROUND_WIDTHS = [parse_duration(width) for width in _SUBDAILY_WIDTHS + _DAILY_OR_LONGER_WIDTHS]
_LAG_SAMPLE_SIZE = 10
"""Events sampled from each row. It is constant so that patients with long records do not dominate."""


class TimeBins(NamedTuple):
    """Equal time bins that end at the prediction time. Model files store the fields in this order.

    Attributes:
        width: Width of a bin in microseconds.
        bin_count: Number of bins.
    """

    width: int
    bin_count: int

    @property
    def span(self) -> int:
        """The total length of the bins in microseconds."""
        return self.width * self.bin_count

    @classmethod
    def fit(cls, cohort: Cohort, cutoffs: Cutoffs, width: str | None) -> TimeBins:
        """Fit bins that cover the lookback window or, if it is unlimited, 95% of the visible events.

        Args:
            cohort: One shard of the training rows.
            cutoffs: Cutoffs of the rows of `cohort`.
            width: A duration such as "6h". None selects the smallest round width that needs at most
                `DEFAULT_BIN_COUNT` bins.

        Returns:
            The fitted bins.

        Raises:
            StudyError: If more than `MAX_BIN_COUNT` bins are needed.
        """
        lags = _sample_event_lags(cohort.history.events, cutoffs)
        span = cohort.lookback or max(int(np.quantile(lags, 0.95)) if len(lags) else 0, 1)
        bin_width = parse_duration(width) if width else _choose_round_width(span, cohort.time_axis == "order")
        bin_count = -(-span // bin_width)
        if bin_count > MAX_BIN_COUNT:
            raise StudyError(
                f"A bin width of {format_duration(bin_width)} divides {format_duration(span)} of history into "
                f"{bin_count:,} bins, and the limit is {MAX_BIN_COUNT:,}. Set a wider 'bin' under [model], or a "
                "shorter 'lookback' under [task].",
                code=Code.LIMIT_EXCEEDED,
                key="model.bin",
            )
        return cls(bin_width, bin_count)

    @classmethod
    def restore(cls, width: int, bin_count: int) -> TimeBins:
        """Return the bins with the stored `width` and `bin_count`.

        Raises:
            ValueError: If either value, or their product, is out of range.
        """
        if not 0 < bin_count <= MAX_BIN_COUNT:
            raise ValueError(f"bin count is {bin_count}, expected 1 to {MAX_BIN_COUNT}")
        if not (width > 0 and width * bin_count < NEVER):
            raise ValueError(f"bin width is {width}, expected 1 to {(NEVER - 1) // bin_count}")
        return cls(width, bin_count)


def _choose_round_width(span: int, is_ordinal: bool) -> int:
    candidates = [width for width in _ROUND_WIDTHS if width >= DAY or not is_ordinal]
    return next((width for width in candidates if span <= width * DEFAULT_BIN_COUNT), candidates[-1])


@compile_kernel
def _sample_event_lags(events: EventArrays, cutoffs: Cutoffs) -> np.ndarray:
    """Return the time before the cutoff of a systematic sample of each row's timed events."""
    lags, lag_count = np.empty(_LAG_SAMPLE_SIZE * len(cutoffs.time), np.int64), 0
    event_buffer = allocate_event_buffer(events, cutoffs)
    for row in range(len(cutoffs.time)):
        times = events.time[select_visible_events(events, cutoffs, row, event_buffer)]
        times = times[times != ALWAYS]
        for index in range(_LAG_SAMPLE_SIZE if len(times) else 0):
            lags[lag_count] = cutoffs.time[row] - times[int((index + row % 7 / 7) / _LAG_SAMPLE_SIZE * len(times))]
            lag_count += 1
    return lags[:lag_count]
