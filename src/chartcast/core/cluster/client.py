"""Submission of jobs to a Dask scheduler, which retries a job if its worker dies."""

import logging
import secrets
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import cloudpickle
from cryptography.fernet import Fernet
from distributed import Client, Future, KilledWorker

from chartcast.core.cluster.address import validate_address
from chartcast.core.cluster.payload import JobPayload, WorkerRequirements, decrypt_result
from chartcast.core.errors import ChartcastError, SetupError
from chartcast.core.parallel import JobResults
from chartcast.core.progress import log
from chartcast.core.reason_codes import Code
from chartcast.core.versions import get_build_info

CONNECT_TIMEOUT_SECONDS = 5
RESTART_TIMEOUT_SECONDS = 60
"""How long to wait for a worker to join after the cluster has lost all of its workers."""


@contextmanager
def connect_cluster(address: str, directory: Path) -> Iterator[Cluster]:
    """Connect to a Dask scheduler and check its workers.

    Args:
        address: Validated address of the scheduler.
        directory: Shared directory for the workers' temporary files.

    Yields:
        The cluster. The connection is closed when the block exits.

    Raises:
        SetupError: If the scheduler is unreachable, or `Cluster.check_workers` fails.
    """
    remedy = "Check that it is running, and check Dask's TLS settings"
    with _translate_dask_errors(f"Cannot reach a Dask scheduler at {address}", remedy):
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    # Dask logs long tracebacks for a lost scheduler, which is reported here as one error.
    dask_logger = logging.getLogger("distributed.client")
    was_disabled, dask_logger.disabled = dask_logger.disabled, True
    try:
        with closing(client):
            cluster = Cluster(client, address, WorkerRequirements(get_build_info(), directory))
            cluster.check_workers()
            yield cluster
    finally:
        dask_logger.disabled = was_disabled


@dataclass(frozen=True)
class Cluster:
    """A connection to a Dask cluster.

    Attributes:
        client: The connected Dask client.
        address: Address of the scheduler, for error messages.
        requirements: What each worker must satisfy to run a job.
        encryption_key: Fernet key with which workers encrypt results.
    """

    client: Client
    address: str
    requirements: WorkerRequirements
    encryption_key: bytes = field(default_factory=Fernet.generate_key, repr=False)

    def check_workers(self) -> None:
        """Raise SetupError unless there is at least one worker and every worker satisfies `requirements`."""
        thread_count = self._wait_for_threads(timeout_seconds=0)
        remedy = "Install the same version on each worker, with the 'cluster' extra"
        with _translate_dask_errors("The workers cannot run chartcast", remedy):
            mismatches = self.client.run(self.requirements.find_mismatch)
        for worker_address, mismatch in mismatches.items():
            if mismatch:
                raise SetupError(t"{worker_address}: {mismatch}")
        log.info("The cluster has %d workers, with %d threads in total.", len(mismatches), thread_count)

    def execute_jobs(self, function: Callable[[Any], Any], jobs: Sequence[Any]) -> JobResults:
        """Run jobs on the workers.

        Each payload is self-contained, so no data is lost when a worker dies. The scheduler keeps payloads in memory,
        so only one more is submitted than the workers have threads.

        Args:
            function: Computes one job's result. It is serialized with cloudpickle.
            jobs: Arguments of `function`.

        Yields:
            Each job's index and result, in order of completion.

        Raises:
            SetupError: If the scheduler or all workers are lost, or a job repeatedly kills its worker.
        """
        pickled_function, pending_jobs = cloudpickle.dumps(function), deque(enumerate(jobs))
        job_indices: dict[Future, int] = {}
        completed: SimpleQueue[Future] = SimpleQueue()
        try:
            while pending_jobs or job_indices:
                capacity = self._wait_for_threads(RESTART_TIMEOUT_SECONDS) + 1 - len(job_indices)
                for _ in range(min(capacity, len(pending_jobs))):
                    index, job = pending_jobs.popleft()
                    future = self._submit_job(pickled_function, job)
                    future.add_done_callback(completed.put)
                    job_indices[future] = index
                with suppress(Empty):
                    future = completed.get(timeout=1)
                    ciphertext = self._fetch_result(future)
                    future.release()
                    yield job_indices.pop(future), decrypt_result(ciphertext, self.encryption_key)
        finally:
            for future in job_indices:
                future.release()

    def _submit_job(self, pickled_function: bytes, job: object) -> Future:
        payload = JobPayload(self.requirements, pickled_function, cloudpickle.dumps(job), self.encryption_key)
        with self._translate_scheduler_errors(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self.client.submit(JobPayload.run_job, payload, key=f"chartcast-{secrets.token_hex(16)}")

    def _fetch_result(self, future: Future) -> bytes:
        while True:
            with self._translate_scheduler_errors(), suppress(TimeoutError):
                try:
                    return future.result(timeout=10 * RESTART_TIMEOUT_SECONDS)
                except KilledWorker:
                    raise SetupError(
                        "A job failed because every worker that ran it died. Give the workers more memory or fewer "
                        "threads.",
                        code=Code.CLUSTER_FAILURE,
                    ) from None
            # The result was lost with its worker. Dask recomputes it, provided that a worker remains.
            self._wait_for_threads(timeout_seconds=0)

    def _wait_for_threads(self, timeout_seconds: float) -> int:
        """Return the total number of worker threads, as soon as there is a worker."""
        deadline = time.monotonic() + timeout_seconds
        while True:
            with self._translate_scheduler_errors():
                thread_counts = self.client.nthreads()
            for worker_address in thread_counts:
                validate_address(worker_address)
            if thread_counts:
                return sum(thread_counts.values())
            if time.monotonic() >= deadline:
                message = f"The cluster has no workers. Start one with: dask worker {self.address}"
                raise SetupError(message, code=Code.CLUSTER_FAILURE)
            time.sleep(0.5)

    def _translate_scheduler_errors(self) -> AbstractContextManager[None]:
        problem = f"The scheduler at {self.address} disconnected or rejected a job"
        return _translate_dask_errors(problem, "Check its log, and run again")


@contextmanager
def _translate_dask_errors(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except ChartcastError:
        raise
    except Exception as error:  # Dask raises many types. A job's own exceptions are returned in its result instead
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise SetupError(f"{problem} ({cause}). {remedy}.", code=Code.CLUSTER_FAILURE) from None
