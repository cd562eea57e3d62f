"""Cooperative cancellation of jobs that run in other threads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_cancellation_checks: ContextVar[tuple[Callable[[], bool], ...]] = ContextVar("cancellation_checks", default=())


class JobCancelled(BaseException):
    """Raised in a job whose result is no longer needed.

    KeyboardInterrupt reaches only the main thread. This is its counterpart in job threads.
    """


@contextmanager
def cancel_when(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """Make `raise_if_cancelled` raise inside the block, and in nested jobs, once `is_cancelled` returns True."""
    with _cancellation_checks.set((*_cancellation_checks.get(), is_cancelled)):
        raise_if_cancelled()
        yield


def raise_if_cancelled() -> None:
    """Raise JobCancelled if the current job or any enclosing job has been cancelled."""
    if any(is_cancelled() for is_cancelled in _cancellation_checks.get()):
        raise JobCancelled
