"""A Dask cluster as an executor."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

from quantkit.errors import QuantkitError

# How long to wait for a first worker, which may be starting at the same time as we are.
_CONNECT_SECONDS = 30


@contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    """Connect to a scheduler that has a worker. No retries are needed, since Dask reruns a dead worker's tasks."""
    try:
        import dask.config
        from distributed import Client
    except ImportError as error:
        raise QuantkitError('--scheduler needs Dask. From a clone of quantkit, run: pip install ".[dask]"') from error
    # Tasks carry a model on purpose, and only when a worker lacks it.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
        try:
            client = Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise QuantkitError(f"Cannot reach the scheduler {address}: {error}. Check the address.") from error
        with client:
            try:
                client.wait_for_workers(1, _CONNECT_SECONDS)
            except TimeoutError as error:
                raise QuantkitError(f"The scheduler {address} has no workers. Start one with `dask worker`.") from error
            yield client.get_executor(pure=False)
