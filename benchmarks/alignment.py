"""Speed of dynamic time warping (DTW) to a template, compared with the C implementation in dtaidistance."""

from collections.abc import Iterator
from timeit import repeat

import numpy as np
from dtaidistance import dtw
from measurement import BenchmarkContext, print_table

from chartcast.features.alignment import align_dtw

VARIABLE_COUNT = 20


def measure_alignment(context: BenchmarkContext) -> None:
    """Print the time per series for several lengths and densities, with the input size scaled by `context`."""
    print_table(
        "Microseconds per series on one core, minimum of five passes. dtaidistance runs `warping_path_fast` with its "
        "symmetric step pattern. chartcast also removes missing bins and fills the output grid.",
        ["Length", "Bins observed", "dtaidistance", "chartcast", "Speedup"],
        _measure_rows(context.scale_count(2_000)),
    )


def _measure_rows(row_count: int) -> Iterator[list[object]]:
    rng = np.random.default_rng(0)
    for length in (20, 48):
        for observed_fraction in (0.25, 0.5, 0.9):
            grid = rng.normal(size=(row_count, length, VARIABLE_COUNT)).astype(np.float32)
            grid[:, 1:][rng.random(grid[:, 1:].shape) > observed_fraction] = np.nan
            reference_us, chartcast_us = _time_alignments(grid, rng.normal(size=(VARIABLE_COUNT, length)))
            speedup = reference_us / chartcast_us
            yield [length, f"{observed_fraction:.0%}", f"{reference_us:.1f}", f"{chartcast_us:.2f}", f"{speedup:.0f}"]


def _time_alignments(grid: np.ndarray, templates: np.ndarray) -> tuple[float, float]:
    """Return the microseconds per series of dtaidistance and of chartcast."""
    all_series = [row[~np.isnan(row)].astype(np.float64) for row in grid[:, :, 0]]

    def align_with_reference() -> list[object]:
        return [dtw.warping_path_fast(series, templates[0]) for series in all_series]

    reference_seconds = min(repeat(align_with_reference, number=1))
    chartcast_seconds = min(repeat(lambda: align_dtw(grid, templates), number=1))
    return 1e6 * reference_seconds / len(grid), 1e6 * chartcast_seconds / len(grid) / VARIABLE_COUNT
