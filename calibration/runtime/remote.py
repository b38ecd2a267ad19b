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
from concurrent.futures import CancelledError, Executor, Future, wait
from pathlib import Path
from typing import Any

from quantkit.calibration.runtime import process
from quantkit.calibration.runtime.program import Program
from quantkit.calibration.runtime.worker import wire
from quantkit.errors import QuantkitError

# A smaller model goes with every shard, which is quicker than asking whether it is needed.
_ALWAYS_SENT_BYTES = 1 << 20
_UPLOADS_AT_ONCE = 2
_KEPT_MODELS = 4
_POLL_SECONDS = 0.2


def _packed(message: Any) -> bytes:
    stream = io.BytesIO()
    wire.send(stream, message)
    return stream.getvalue()


class Remote:
    """The caller's end."""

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
        request = process.request_for(job, programs, payload, timeout)
        small = [program for program in programs if os.path.getsize(program.path) <= _ALWAYS_SENT_BYTES]
        reply = self._send(request, small)
        if "missing" in reply:
            with self._uploads:
                reply = self._send(request, small)  # Another shard may have brought the models meanwhile.
                if "missing" in reply:
                    reply = self._send(request, programs)
        return process.result_of(reply, programs)

    def _send(self, request: dict[str, Any], attached: Sequence[Program]) -> dict[str, Any]:
        task = _packed((request, {program.token: Path(program.path).read_bytes() for program in attached}))
        try:
            answer = self._awaited(self._executor.submit(run_task, task))
        except Exception as error:
            raise QuantkitError(
                f"The executor failed: {type(error).__name__}: {error}\n"
                "Check that its workers are alive, and have this version of quantkit installed."
            ) from error
        return wire.receive(io.BytesIO(answer))

    def _awaited(self, future: Future[bytes]) -> bytes:
        while not future.done():
            if self._abandoned.is_set():
                future.cancel()
                raise CancelledError
            wait([future], _POLL_SECONDS)
        return future.result()


class _Models:
    """The model files that one of the executor's processes holds."""

    def __init__(self) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="quantkit-", ignore_cleanup_errors=True)
        self._users: Counter[str] = Counter()  # In the order of last use.

    def path(self, token: str) -> Path:
        return Path(self.folder.name, f"{token}.tflite")

    @contextlib.contextmanager
    def holding(self, tokens: set[str], contents: dict[str, bytes]) -> Iterator[bool]:
        """Whether all are here. If so, they stay until the block ends."""
        with _lock:
            for token in contents.keys() - self._users.keys():
                self.path(token).write_bytes(contents[token])
                self._users[token] = 0
            held = tokens & self._users.keys()
            for token in held:
                self._users[token] = self._users.pop(token) + 1
            for token in [token for token, users in self._users.items() if not users][:-_KEPT_MODELS]:
                del self._users[token]
                with contextlib.suppress(OSError):
                    self.path(token).unlink()
        try:
            yield held == tokens
        finally:
            with _lock:
                self._users.subtract(held)


_lock = threading.Lock()


@functools.cache
def _models_of(process_id: int) -> _Models:
    return _Models()


def run_task(task: bytes) -> bytes:
    """The executor's end."""
    request, contents = wire.receive(io.BytesIO(task))
    with _lock:
        models = _models_of(os.getpid())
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
