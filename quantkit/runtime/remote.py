"""Shards on an executor, whose workers may share no file system with the caller.

A task is a function of bytes, so that no executor looks inside it. Each of the executor's processes runs it in a
worker process of its own, and keeps the latest models so that each crosses the network about once.
"""

import contextlib
import functools
import io
import os
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.runtime import process
from quantkit.runtime.futures import awaited
from quantkit.runtime.program import Program
from quantkit.runtime.worker import wire

# A smaller model goes with every shard, which is quicker than asking whether it is needed.
_ALWAYS_SENT_BYTES = 1 << 20
# Shards that find a large model missing take turns, so that they do not all send it.
_UPLOADS_AT_ONCE = 2
# Enough for a float model and the candidates that are being compared with it. More would only fill the disk.
_KEPT_MODELS = 4
# How long to wait for a first worker, which may be starting at the same time as we are.
_CONNECT_SECONDS = 30


def _packed(message: Any) -> bytes:
    stream = io.BytesIO()
    wire.send(stream, message)
    return stream.getvalue()


class Remote:
    """Sends jobs to an executor, and a model's file only where it is missing."""

    def __init__(self, executor: Executor) -> None:
        if not callable(getattr(executor, "submit", None)):
            raise QuantkitError(f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}.")
        self._executor = executor
        self._uploads = threading.Semaphore(_UPLOADS_AT_ONCE)
        self._abandoned = threading.Event()

    def abandon(self) -> None:
        """Stop waiting for tasks. The executor is the caller's, so it is left running."""
        self._abandoned.set()

    def ask(self, job: str, programs: Sequence[Program], payload: Any, timeout: float) -> Any:
        """Run one job on the executor, and return its result."""
        request = process.request_for(job, programs, payload, timeout)
        small = [program for program in programs if os.path.getsize(program.loaded_path) <= _ALWAYS_SENT_BYTES]
        reply = self._send(request, small)
        if "missing" in reply:
            with self._uploads:
                reply = self._send(request, small)  # Another shard may have brought the models meanwhile.
                if "missing" in reply:
                    reply = self._send(request, programs)
        return process.result_of(reply, programs)

    def _send(self, request: dict[str, Any], attached: Sequence[Program]) -> dict[str, Any]:
        contents = {program.token: Path(program.loaded_path).read_bytes() for program in attached}
        task = _packed((request, contents))
        try:
            answer = awaited(self._executor.submit(run_task, task), self._abandoned)
        except Exception as error:
            raise QuantkitError(
                f"The executor failed: {type(error).__name__}: {error}",
                "Check that its workers are alive, and have this version of quantkit installed.",
            ) from error
        return wire.receive(io.BytesIO(answer))


class _ModelCache:
    """The model files that one of the executor's processes holds."""

    def __init__(self) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="quantkit-", ignore_cleanup_errors=True)
        self._users: Counter[str] = Counter()
        """How many tasks are using each model, from the least recently used to the most."""

    def path(self, token: str) -> Path:
        return Path(self.folder.name, f"{token}.tflite")

    @contextlib.contextmanager
    def holding(self, tokens: set[str], contents: dict[str, bytes]) -> Iterator[bool]:
        """Store the contents, and yield whether all the tokens' models are here. Those stay until the block ends."""
        with _lock:
            for token in contents.keys() - self._users.keys():
                self.path(token).write_bytes(contents[token])
                self._users[token] = 0
            held = tokens & self._users.keys()
            for token in held:
                self._users[token] = self._users.pop(token) + 1  # This also moves it to the end.
            self._evict()
        try:
            yield held == tokens
        finally:
            with _lock:
                self._users.subtract(held)

    def _evict(self) -> None:
        """Delete all but the latest few of the models that no task is using."""
        unused = [token for token, users in self._users.items() if not users]
        for token in unused[:-_KEPT_MODELS]:
            del self._users[token]
            with contextlib.suppress(OSError):
                self.path(token).unlink()


_lock = threading.Lock()


@functools.cache
def _cache_of(process_id: int) -> _ModelCache:
    """The id is the key, so that a forked process does not share its parent's folder."""
    return _ModelCache()


def run_task(task: bytes) -> bytes:
    """Runs on the executor: answer a request with a local worker, or say that a model is missing."""
    request, contents = wire.receive(io.BytesIO(task))
    with _lock:
        models = _cache_of(os.getpid())
    with models.holding({program["token"] for program in request["programs"]}, contents) as complete:
        if not complete:
            return _packed({"missing": True})
        for program in request["programs"]:
            program["path"] = str(models.path(program["token"]))
        worker = process.borrow(sys.executable)
        try:
            return _packed(worker.exchange(request | {"scratch": models.folder.name}))
        finally:
            process.give_back(worker)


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
