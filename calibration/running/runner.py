"""Spreads shards of work over worker processes, and returns the results in order."""

import contextlib
import itertools
import os
import queue
import sys
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from quantkit.calibration.errors import QuantkitError, RuntimeFailure
from quantkit.calibration.files import PathLike
from quantkit.calibration.running import process
from quantkit.calibration.running.program import Program
from quantkit.calibration.samples.sample import Sample
from quantkit.kernels import Array

DEFAULT_TIMEOUT = 120.0
# Shards are cut by the samples alone, so results never depend on the number of workers.
_SHARD_SAMPLES = 16
_SHARD_BYTES = 2 << 20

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


class Runner:
    """The workers and the scratch folder of one command."""

    def __init__(
        self,
        jobs: int | None = None,
        timeout: float | None = None,
        progress: bool | None = None,
        runtime_python: PathLike | None = None,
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
        self._scratch = tempfile.TemporaryDirectory(prefix="quantkit-", ignore_cleanup_errors=True)
        self._names = itertools.count()
        self._threads = ThreadPoolExecutor(self.jobs)
        self._workers: list[process.Worker] = []
        self._free: dict[_Home, queue.LifoQueue[process.Worker]] = defaultdict(queue.LifoQueue)
        # They import their runtime while the caller reads the model.
        for _ in range(min(self.jobs, 2)):
            self._free[_OWN_HOME].put(self._hire(_OWN_HOME))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is not None and sum(free.qsize() for free in list(self._free.values())) < len(self._workers):
            for worker in self._workers:
                worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            if worker.alive:
                with contextlib.suppress(RuntimeFailure):
                    worker.ask("forget", [], None, self.timeout)
            process.give_back(worker)
        self._scratch.cleanup()

    def _hire(self, home: _Home) -> process.Worker:
        worker = process.borrow(*home)
        self._workers.append(worker)
        return worker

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
                answers = [worker.ask(job, members, payload, self.timeout) for worker, members in team]
                return answers[0] if len(answers) == 1 else [item for answer in answers for item in answer]

            yield ask

    def scratch_file(self, suffix: str = "") -> Path:
        return Path(self._scratch.name, f"{next(self._names)}{suffix}")

    def discard(self, program: Program) -> None:
        """Free the disk space of a scratch model. Windows refuses while a worker still has it open."""
        with contextlib.suppress(OSError):
            os.unlink(program.path)

    def ask(self, job: str, programs: Sequence[Program], payload: Any) -> Any:
        with self._asking(job, programs) as ask:
            return ask(payload)

    def map(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """Apply the function on `jobs` threads, reading only a little ahead. It may call `ask`, but not `map`."""
        pending: deque[Future[_Result]] = deque()
        try:
            for item in items:
                pending.append(self._threads.submit(function, item))
                if len(pending) > 2 * self.jobs:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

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
            yield from self.map(lambda shard: (shard, self.ask(job, programs, [s.message for s in shard])), shards)
            return
        with self._asking(job, programs) as ask:  # One interpreter holds the state of the whole stream.
            for shard in shards:
                yield shard, ask([sample.message for sample in shard])

    def predict(self, programs: Sequence[Program], samples: Iterable[Sample]) -> Iterator[tuple[Sample, list[Outputs]]]:
        """Each sample with every program's outputs for it, as real values."""
        for shard, by_program in self.run("predict", programs, samples):
            for position, sample in enumerate(shard):
                yield sample, [outputs[position] for outputs in by_program]
