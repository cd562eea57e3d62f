"""Output handling that the train, compare and validate commands share."""

from pathlib import Path
from typing import TYPE_CHECKING

from chartcast.cli.terminal import print_text

if TYPE_CHECKING:
    import polars as pl


def check_output_directory(output_directory: Path, force: bool) -> None:
    """Raise before any work is done if `output_directory` cannot take a result. `force` permits overwriting one."""
    from chartcast.core.storage.atomic_write import RESULT_ENTRIES, check_result_directory

    check_result_directory(output_directory, RESULT_ENTRIES, force)


def print_metrics(metrics: pl.DataFrame, output_directory: Path) -> None:
    """Print the AUROC of each summary row of `metrics`, and the path of the report in `output_directory`."""
    from chartcast.report.formatting import format_auroc_lines

    for line in format_auroc_lines(metrics):
        print_text(line)
    print_text(f"Report: {output_directory / 'report.html'}")
