"""The worker processes that one command uses."""

import contextlib
import logging
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import CancelledError
from typing import NamedTuple

from quantkit.runtime import process
from quantkit.runtime.program import Program

_log = logging.getLogger(__name__)


class WorkerKind(NamedTuple):
    """The Python that a worker runs in, and the runtime that it loads."""

    python: str
    runtime: str

    @classmethod
    def running(cls, program: Program) -> "WorkerKind":
        return cls(program.python or sys.executable, program.runtime)


DEFAULT_KIND = WorkerKind(sys.executable, "litert")


class WorkerPool:
    """Starts workers as they are needed, and lends each to one thread at a time."""

    def __init__(self) -> None:
        self._workers: list[process.Worker] = []
        # The last one returned is lent first, since it is the likeliest to have the model loaded.
        self._free: dict[WorkerKind, list[process.Worker]] = defaultdict(list)
        # The garbage collector may give back an abandoned stream's worker on a thread that holds the lock already.
        self._lock = threading.RLock()
        self._closed = False

    def start_early(self, count: int) -> None:
        """Start workers now, so that they import their runtime while the caller does something else."""
        self._free[DEFAULT_KIND] += [self._start_worker(DEFAULT_KIND) for _ in range(count)]

    def _start_worker(self, kind: WorkerKind) -> process.Worker:
        if self._closed:  # A queued shard must not start a worker in place of one that was just killed.
            raise CancelledError
        if kind != DEFAULT_KIND:
            _log.info("Starting a worker for %s in %s", kind.runtime, kind.python)
        worker = process.borrow(kind.python, kind.runtime)
        self._workers.append(worker)
        return worker

    @contextlib.contextmanager
    def worker(self, kind: WorkerKind) -> Iterator[process.Worker]:
        """A worker that nobody else uses until the block ends."""
        with self._lock:
            worker = self._free[kind].pop() if self._free[kind] else self._start_worker(kind)
        try:
            yield worker
        finally:
            if worker.alive:
                with self._lock:
                    self._free[kind].append(worker)

    def unload(self, program: Program, timeout: float) -> None:
        """Make the free workers that hold this model let go of it."""
        with self._lock:
            for worker in self._free[WorkerKind.running(program)]:
                if program.loaded_path in worker.loaded:
                    worker.exchange(process.request_for("forget", [], None, timeout))

    def close(self, kill_busy: bool) -> None:
        """Start no more workers. With `kill_busy`, end them all if any is at work, so that no thread waits on one."""
        with self._lock:
            self._closed = True
            any_busy = sum(map(len, self._free.values())) < len(self._workers)
        if kill_busy and any_busy:
            for worker in self._workers:
                worker.kill()

    def release(self, timeout: float) -> None:
        """Make the workers unload their models, and keep them for the next command of this process."""
        for worker in self._workers:
            if worker.alive:
                worker.exchange(process.request_for("forget", [], None, timeout))
            process.give_back(worker)
