"""`map_jobs` in threads on one machine."""

import threading
import time
from contextlib import ExitStack

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from chartcast.core import parallel
from chartcast.core.errors import CohortError
from chartcast.core.parallel import count_available_cores, limit_blas_threads, map_jobs
from chartcast.core.progress import track_progress

CORE_COUNT = 3
TIMEOUT_SECONDS = 30


@pytest.fixture(autouse=True)
def fixed_core_count(monkeypatch):
    monkeypatch.setattr(parallel, "count_cores", lambda: CORE_COUNT)


def map_in_threads(function, jobs, **options):
    return map_jobs(function, jobs, "", parallel=True, **options)


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_on_finish_follows_completion_order_and_results_follow_job_order():
    second_job_finished, completed = threading.Event(), []

    def run_job(job):
        return 10 * job * (job == 2 or second_job_finished.wait(TIMEOUT_SECONDS))

    def record_result(job, result):
        completed.append((job, result))
        second_job_finished.set()

    assert map_in_threads(run_job, [1, 2], on_finish=record_result) == [10, 20]
    assert completed == [(2, 20), (1, 10)]


def test_nested_jobs_never_outnumber_cores():
    running_threads, running_counts = set(), []

    def run_inner_job(_):
        running_threads.add(threading.get_ident())
        time.sleep(0.01)
        running_counts.append(len(running_threads))
        running_threads.remove(threading.get_ident())
        return count_available_cores()

    assert map_in_threads(lambda _: map_in_threads(run_inner_job, range(5)), range(5)) == [[1] * 5] * 5
    assert max(running_counts) <= CORE_COUNT == count_available_cores()


def test_nested_jobs_of_last_job_use_idle_cores():
    barrier = threading.Barrier(CORE_COUNT, timeout=TIMEOUT_SECONDS)

    def run_outer_job(job_count):
        return map_in_threads(lambda _: barrier.wait(), range(job_count))

    _, arrival_indices = map_in_threads(run_outer_job, [0, CORE_COUNT])
    assert sorted(arrival_indices) == list(range(CORE_COUNT))


@pytest.mark.parametrize("error", [KeyboardInterrupt(), CohortError("No inputs.")], ids=repr)
def test_error_cancels_running_nested_and_pending_jobs(error):
    inner_job_started, finished = threading.Event(), []

    def run_inner_job(_):
        for _ in track_progress(range(100 * TIMEOUT_SECONDS), "", 100 * TIMEOUT_SECONDS):
            inner_job_started.set()
            time.sleep(0.01)
        finished.append("inner")

    def run_outer_job(index):
        if index == 0:
            inner_job_started.wait(TIMEOUT_SECONDS)
            raise error
        map_in_threads(run_inner_job, range(2))
        finished.append("outer")

    with pytest.raises(type(error)):
        map_in_threads(run_outer_job, range(10))
    assert not finished
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("chartcast-job")]


def test_blas_limit_is_restored_after_last_overlapping_block():
    pytest.importorskip("numpy")
    with threadpool_limits(2, "blas"), ExitStack() as first_block, ExitStack() as second_block:
        if get_blas_thread_counts() != {2}:
            pytest.skip("the thread count of this BLAS library cannot be set")
        first_block.enter_context(limit_blas_threads())
        second_block.enter_context(limit_blas_threads())
        first_block.close()
        assert get_blas_thread_counts() == {1}
        second_block.close()
        assert get_blas_thread_counts() == {2}
