"""Spreads shards of work over worker processes, and returns the results in order."""

import contextlib
import itertools
import os
import queue
import sys
import tempfile
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from quantkit.calibration.runtime import process
from quantkit.calibration.runtime.program import Program
from quantkit.calibration.runtime.remote import Remote
from quantkit.calibration.runtime.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.files import PathLike
from quantkit.kernels import Array

DEFAULT_TIMEOUT = 120.0
# Shards are cut by the samples alone, so results never depend on the number of workers.
_SHARD_SAMPLES = 16
_SHARD_BYTES = 2 << 20
# The other jobs read local files, or measure this machine.
_PORTABLE_JOBS = ("observe", "predict")
_LEAST_SHARDS_IN_FLIGHT = 32

Outputs = list[list[Array]]
"""What a model gave for one sample: for each call, each output."""
_Home = tuple[str, str]
"""The Python that a worker runs in, and the runtime that it loads."""
_OWN_HOME = (sys.executable, "litert")
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def shards_of(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    shard: list[Sample] = []
    size = 0
    for sample in samples:
        shard.append(sample)
        size += sample.nbytes
        if len(shard) == _SHARD_SAMPLES or size >= _SHARD_BYTES:
            yield shard
            shard, size = [], 0
    if shard:
        yield shard


def _no_scratch(error: OSError) -> QuantkitError:
    return QuantkitError(f"Cannot write scratch files: {error.strerror}. Free some space, or set TMPDIR elsewhere.")


def _in_order(
    threads: Executor, ahead: int, function: Callable[[_Item], _Result], items: Iterable[_Item]
) -> Iterator[_Result]:
    pending: deque[Future[_Result]] = deque()
    try:
        for item in items:
            pending.append(threads.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


class Runner:
    """The workers and the scratch folder of one command."""

    def __init__(
        self,
        jobs: int | None = None,
        timeout: float | None = None,
        progress: bool | None = None,
        runtime_python: PathLike | None = None,
        executor: Executor | None = None,
    ) -> None:
        if jobs is not None and jobs < 1:
            raise QuantkitError(f"jobs must be 1 or more, not {jobs}.")
        if timeout is not None and not 0 < timeout < 1e6:
            raise QuantkitError(f"timeout must be between 0 and a million seconds, not {timeout}.")
        self.jobs = jobs or available_cores()
        self.timeout = timeout or DEFAULT_TIMEOUT
        self.progress = progress
        self.runtime_python = runtime_python
        """The Python that the user named for running the quantized model."""
        self._remote = None if executor is None else Remote(executor)
        self._in_flight = max(self.jobs, _LEAST_SHARDS_IN_FLIGHT)
        self._couriers = ThreadPoolExecutor(self._in_flight)  # They only wait for the executor.
        try:
            self._scratch = tempfile.TemporaryDirectory(prefix="quantkit-", ignore_cleanup_errors=True)
        except OSError as error:
            raise _no_scratch(error) from error
        self._names = itertools.count()
        self._threads = ThreadPoolExecutor(self.jobs)
        self._workers: list[process.Worker] = []
        self._hiring, self._closed = threading.Lock(), False
        self._free: dict[_Home, queue.LifoQueue[process.Worker]] = defaultdict(queue.LifoQueue)
        # They import their runtime while the caller reads the model.
        for _ in range(min(self.jobs, 2)):
            self._free[_OWN_HOME].put(self._hire(_OWN_HOME))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._hiring:
            self._closed = True
        if self._remote:
            self._remote.abandon()
        if error is not None and sum(free.qsize() for free in list(self._free.values())) < len(self._workers):
            for worker in self._workers:
                worker.kill()
        for threads in (self._couriers, self._threads):
            threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            if worker.alive:
                worker.exchange(process.request_for("forget", [], None, self.timeout))
            process.give_back(worker)
        self._scratch.cleanup()
        if isinstance(error, OSError) and error.errno in process.NO_SPACE:
            raise _no_scratch(error) from error

    def _hire(self, home: _Home) -> process.Worker:
        with self._hiring:
            if self._closed:  # A queued shard must not start a worker in place of one that was just killed.
                raise CancelledError
            self._workers.append(process.borrow(*home))
            return self._workers[-1]

    @contextlib.contextmanager
    def _worker(self, home: _Home) -> Iterator[process.Worker]:
        try:
            worker = self._free[home].get_nowait()
        except queue.Empty:
            worker = self._hire(home)
        try:
            yield worker
        finally:
            if worker.alive:
                self._free[home].put(worker)

    @contextlib.contextmanager
    def _asking(self, job: str, programs: Sequence[Program]) -> Iterator[Callable[[Any], Any]]:
        """Holds a worker for each runtime among the programs. Several answer together, with one item per program."""
        with contextlib.ExitStack() as stack:
            groups = itertools.groupby(programs, lambda program: (program.python or sys.executable, program.runtime))
            team = [(stack.enter_context(self._worker(home)), list(members)) for home, members in groups]

            def ask(payload: Any) -> Any:
                answers = [self._ask_worker(worker, job, members, payload) for worker, members in team]
                return answers[0] if len(answers) == 1 else [item for answer in answers for item in answer]

            yield ask

    def _ask_worker(self, worker: process.Worker, job: str, programs: Sequence[Program], payload: Any) -> Any:
        request = process.request_for(job, programs, payload, self.timeout) | {"scratch": self._scratch.name}
        return process.result_of(worker.exchange(request), programs)

    def _remote_for(self, job: str, programs: Sequence[Program]) -> Remote | None:
        """The executor's workers are sure to have only the runtime that quantkit depends on."""
        at_home = all((program.python or sys.executable, program.runtime) == _OWN_HOME for program in programs)
        return self._remote if job in _PORTABLE_JOBS and at_home else None

    def scratch_file(self, suffix: str = "") -> Path:
        return Path(self._scratch.name, f"{next(self._names)}{suffix}")

    def discard(self, program: Program) -> None:
        """Free the disk space of a scratch model. Windows refuses while a worker still has it open."""
        with contextlib.suppress(OSError):
            os.unlink(program.path)

    def ask(self, job: str, programs: Sequence[Program], payload: Any) -> Any:
        if remote := self._remote_for(job, programs):
            return remote.ask(job, programs, payload, self.timeout)
        with self._asking(job, programs) as ask:
            return ask(payload)

    def map(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """Apply the function on `jobs` threads, reading only a little ahead. It may call `ask`, but not `map`."""
        return _in_order(self._threads, 2 * self.jobs, function, items)

    def run(
        self, job: str, programs: Sequence[Program], samples: Iterable[Sample]
    ) -> Iterator[tuple[list[Sample], Any]]:
        """Each shard of samples with the job's result for it."""
        shards = shards_of(samples)
        first = next(shards, None)
        if first is None:
            return
        shards = itertools.chain([first], shards)
        if not any(sample.in_stream for sample in first):

            def answered(shard: list[Sample]) -> tuple[list[Sample], Any]:
                return shard, self.ask(job, programs, [sample.message for sample in shard])

            if self._remote_for(job, programs):
                yield from _in_order(self._couriers, self._in_flight, answered, shards)
            else:
                yield from self.map(answered, shards)
            return
        with self._asking(job, programs) as ask:  # One local interpreter holds the state of the whole stream.
            for shard in shards:
                yield shard, ask([sample.message for sample in shard])

    def predict(self, programs: Sequence[Program], samples: Iterable[Sample]) -> Iterator[tuple[Sample, list[Outputs]]]:
        """Each sample with every program's outputs for it, as real values."""
        for shard, by_program in self.run("predict", programs, samples):
            for position, sample in enumerate(shard):
                yield sample, [outputs[position] for outputs in by_program]
