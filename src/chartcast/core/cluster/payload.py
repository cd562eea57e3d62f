"""The serialized form of a job, and its execution on a worker.

Dask logs the arguments of a failed task, and spills results to the worker's local disk when memory is low. A payload
therefore omits its fields from its repr, never raises, and encrypts its result with a key that exists only in memory.
"""

import os
import pickle
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from threading import Semaphore
from typing import Any

import cloudpickle
from cryptography.fernet import Fernet
from distributed import get_worker

from chartcast.core.cancellation import cancel_when
from chartcast.core.diagnostics import Message, Parameter
from chartcast.core.errors import ChartcastError, SetupError
from chartcast.core.parallel import acquire_core, limit_blas_threads
from chartcast.core.storage.temp_directory import use_temp_root
from chartcast.core.versions import get_build_info


@dataclass(frozen=True)
class WorkerRequirements:
    """What a worker must have in common with the client.

    Attributes:
        build_info: The client's `get_build_info()`.
        directory: Shared temporary directory that the worker must be able to read and write.
    """

    build_info: dict[str, str]
    directory: Path

    def find_mismatch(self) -> Message | None:
        """Return a description of the first requirement that the calling process fails, or None."""
        worker_build_info = get_build_info()
        differences = "; ".join(
            f"{name} is {worker_build_info.get(name)} on the worker and {version} on the client"
            for name, version in self.build_info.items()
            if worker_build_info.get(name) != version
        )
        if differences:
            return f"Results could differ between machines: {differences}. Install the same versions on every machine."
        if not os.access(self.directory, os.R_OK | os.W_OK):
            return (
                t"A worker cannot access a private directory in {self.directory.parent}. Set {Parameter('shared')} to "
                t"a directory that every worker can access at the same path, and run the workers as your own user."
            )
        return None


@dataclass(frozen=True, repr=False)
class JobPayload:
    """Everything that a worker needs to run one job.

    Attributes:
        requirements: Checked on the worker before the job runs.
        pickled_function: The function to call.
        pickled_job: Its argument.
        encryption_key: Fernet key for the result.
    """

    requirements: WorkerRequirements
    pickled_function: bytes
    pickled_job: bytes
    encryption_key: bytes

    def run_job(self) -> bytes:
        """Run the job, and return its result or its exception encrypted for `decrypt_result`."""
        try:
            plaintext = cloudpickle.dumps((self._compute_result(), None))
        except (ChartcastError, MemoryError) as error:
            plaintext = cloudpickle.dumps((None, error))
        except BaseException:  # not every exception can be pickled, and pickling drops the traceback
            plaintext = cloudpickle.dumps((None, RuntimeError(f"A job failed on a worker:\n{traceback.format_exc()}")))
        return Fernet(self.encryption_key).encrypt(plaintext)

    def _compute_result(self) -> Any:
        if mismatch := self.requirements.find_mismatch():  # this worker may have joined after the initial check
            raise SetupError(mismatch)
        function: Callable[[Any], Any] = pickle.loads(self.pickled_function)
        directory = self.requirements.directory
        with (
            limit_blas_threads(),
            acquire_core(_get_worker_cores()),
            cancel_when(lambda: not directory.exists()),
            use_temp_root(directory),
        ):
            return function(pickle.loads(self.pickled_job))


@cache
def _get_worker_cores() -> Semaphore:
    """Return the semaphore shared by all jobs on this worker, including nested jobs, which stay on the worker."""
    return Semaphore(get_worker().state.nthreads)


def decrypt_result(ciphertext: bytes, encryption_key: bytes) -> Any:
    """Decrypt `ciphertext` with `encryption_key`, and return the job's result or raise its exception."""
    result, error = pickle.loads(Fernet(encryption_key).decrypt(ciphertext))
    if error:
        raise error
    return result
