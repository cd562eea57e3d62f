"""Parallel execution of independent jobs: sequentially, in threads, or on another executor such as a cluster."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar, copy_context
from threading import Event, Lock, Semaphore
from typing import Any

from threadpoolctl import threadpool_limits

from chartcast.core.cancellation import cancel_when
from chartcast.core.progress import track_progress

type JobResults = Generator[tuple[int, Any]]
"""Each job's index and result, in order of completion. Closing the generator cancels the remaining jobs."""
type Executor = Callable[[Callable[[Any], Any], Sequence[Any]], JobResults]
"""Applies a function to each job."""

_executor: ContextVar[Executor | None] = ContextVar("executor", default=None)
_free_cores: ContextVar[Semaphore | None] = ContextVar("free_cores", default=None)
"""Set inside a job that runs in parallel with others, and therefore holds one core."""

_blas_lock = Lock()
_blas_limits = ExitStack()
_blas_user_count = 0


def count_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return os.process_cpu_count() or 1


def count_available_cores() -> int:
    """Return the number of cores that the calling job may use: 1 if it runs in parallel with other jobs."""
    return 1 if _free_cores.get() else count_cores()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread inside the block.

    The matrix products here are small, and busy-waiting BLAS threads slow down other work. The limit is process-wide,
    so it is reference-counted: the original limit is restored when the last of any overlapping blocks exits.
    """
    global _blas_user_count
    with _blas_lock:
        # Applied by every block, since another BLAS library may have been loaded after the first.
        _blas_limits.enter_context(threadpool_limits(1, "blas"))
        _blas_user_count += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_user_count -= 1
            if not _blas_user_count:
                _blas_limits.close()


@contextmanager
def use_executor(executor: Executor) -> Iterator[None]:
    """Make `map_jobs` run jobs on `executor` inside the block, in the current context only."""
    with _executor.set(executor):
        yield


def is_local_executor() -> bool:
    """Return whether `map_jobs` runs jobs in this process."""
    return _executor.get() is None


@contextmanager
def acquire_core(free_cores: Semaphore) -> Iterator[None]:
    """Wait for one of `free_cores` and hold it inside the block. Nested jobs share the same semaphore."""
    with free_cores, _free_cores.set(free_cores):
        yield


def map_jobs[Job, Result](
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    description: str,
    *,
    parallel: bool = False,
    on_finish: Callable[[Job, Result], None] = lambda job, result: None,
) -> list[Result]:
    """Apply a function to every job on the current executor.

    Args:
        function: Computes one job's result. It may run in another process, where side effects in memory are lost, so
            it must return everything that it produces.
        jobs: Arguments of `function`. A job that draws random numbers carries its own seed.
        description: Label of the progress bar.
        parallel: Whether to use threads when jobs run in this process. Suits a `function` that mostly releases the GIL.
        on_finish: Called in the calling thread with each job and its result, in order of completion.

    Returns:
        The results in the order of `jobs`.
    """
    if len(jobs) == 1:
        on_finish(jobs[0], result := function(jobs[0]))
        return [result]
    execute = _executor.get() or (_run_in_threads if parallel and count_cores() > 1 else _run_sequentially)
    results: list[Any] = [None] * len(jobs)
    with closing(execute(function, jobs)) as completed:
        for index, result in track_progress(completed, description, len(jobs)):
            on_finish(jobs[index], result)
            results[index] = result
    return results


def fill_rows(array: Any, compute_rows: Callable[[slice], Any], batch_size: int) -> None:
    """Fill an array in place, in batches of rows, on the free cores of this machine.

    Args:
        array: Output array, shape (row_count, ...).
        compute_rows: Returns the values for a slice of rows. It should mostly release the GIL.
        batch_size: Number of rows in each slice.
    """

    def fill_batch(start: int) -> None:
        array[start : start + batch_size] = compute_rows(slice(start, start + batch_size))

    starts = range(0, len(array), batch_size)
    execute = _run_in_threads if len(starts) > 1 else _run_sequentially
    deque(execute(fill_batch, starts), maxlen=0)


def _run_sequentially[Job](function: Callable[[Job], Any], jobs: Sequence[Job]) -> JobResults:
    for index, job in enumerate(jobs):
        yield index, function(job)


def _run_in_threads[Job](function: Callable[[Job], Any], jobs: Sequence[Job]) -> JobResults:
    # A job runs only while it holds a core, and releases the core while it waits for nested jobs. At any depth of
    # nesting, running jobs therefore never outnumber the cores, and the last fold's members get the idle cores.
    parent_cores, cancelled = _free_cores.get(), Event()
    free_cores = parent_cores or Semaphore(count_cores())

    def run_job(job: Job) -> Any:
        with acquire_core(free_cores), cancel_when(cancelled.is_set):
            return function(job)

    with _release_core(parent_cores) if parent_cores else limit_blas_threads():
        pool = ThreadPoolExecutor(count_cores(), "chartcast-job")
        try:
            indices = {pool.submit(copy_context().run, run_job, job): index for index, job in enumerate(jobs)}
            for future in as_completed(indices):
                yield indices[future], future.result()
        finally:
            cancelled.set()
            pool.shutdown(cancel_futures=True)


@contextmanager
def _release_core(free_cores: Semaphore) -> Iterator[None]:
    free_cores.release()
    try:
        yield
    finally:
        free_cores.acquire()
