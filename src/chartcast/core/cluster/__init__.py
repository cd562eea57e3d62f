"""Execution of jobs on a Dask cluster, as an executor for `map_jobs`."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from chartcast.core.cluster.address import validate_address
from chartcast.core.diagnostics import Parameter
from chartcast.core.errors import ParameterError, make_missing_extra_error
from chartcast.core.parallel import use_executor
from chartcast.core.storage.temp_directory import TempDirectory, use_temp_root


@contextmanager
def use_cluster(address: str | None, shared: str | Path | None = None) -> Iterator[None]:
    """Make `map_jobs` run jobs on a Dask cluster inside the block.

    Args:
        address: Address of the scheduler, or None to run jobs in this process.
        shared: Directory for temporary files that every worker can access at the same path. Defaults to the system's
            temporary directory.

    Raises:
        ParameterError: If `address` or `shared` is invalid, or `shared` is given without `address`.
        SetupError: If the `cluster` extra is missing, or the cluster is unreachable, unencrypted or incompatible.
    """
    if address is None:
        if shared is not None:
            raise ParameterError(t"{Parameter('shared')} requires {Parameter('cluster')}, a Dask scheduler's address.")
        yield
        return
    address = validate_address(address)
    if shared is not None and not Path(shared).is_dir():
        raise ParameterError(
            t"{Parameter('shared')} must be an existing directory that every worker can access, got '{shared}'."
        )
    try:
        from chartcast.core.cluster.client import connect_cluster
    except ImportError:
        raise make_missing_extra_error("A cluster", "cluster") from None
    with use_temp_root(shared or tempfile.gettempdir()):
        worker_directory = TempDirectory()  # owned by the client, so that a killed worker's files are also removed
        try:
            with connect_cluster(address, worker_directory.path) as cluster, use_executor(cluster.execute_jobs):
                yield
        finally:
            shutil.rmtree(worker_directory.path, ignore_errors=True)  # also cancels the jobs running on workers
