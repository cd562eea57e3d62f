"""The package logger, and progress bars on standard error that also act as cancellation points."""

import logging
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING

from chartcast.core.cancellation import raise_if_cancelled

if TYPE_CHECKING:
    from rich.progress import Progress


log = logging.getLogger("chartcast")


def track_progress[T](steps: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Iterate with a progress bar if standard error is a terminal. Bars can be nested.

    Args:
        steps: Items to iterate over.
        description: Label of the bar.
        total: Expected number of items.

    Yields:
        The items of `steps`.

    Raises:
        JobCancelled: Before the next item, if the current job has been cancelled.
    """
    for step in _iterate_with_bar(steps, description, total) if sys.stderr.isatty() else steps:
        raise_if_cancelled()
        yield step


def _iterate_with_bar[T](steps: Iterable[T], description: str, total: int) -> Iterator[T]:
    display = _get_progress_display()
    task_id = display.add_task(description, total=total)
    display.start()
    try:
        for step in steps:
            yield step
            display.advance(task_id)
    finally:
        display.remove_task(task_id)
        if not display.tasks:
            display.stop()


@cache
def _get_progress_display() -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
