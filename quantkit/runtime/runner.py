"""Spreads shards of work over worker processes, and returns the results in order."""

import contextlib
import itertools
import logging
import math
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

import numpy as np

from quantkit.errors import QuantkitError, writing_scratch
from quantkit.files import PathLike
from quantkit.kernels import Array
from quantkit.runtime import process
from quantkit.runtime.futures import awaited
from quantkit.runtime.pool import DEFAULT_KIND, WorkerKind, WorkerPool
from quantkit.runtime.program import Entry, Program, Sample
from quantkit.runtime.remote import Remote

DEFAULT_TIMEOUT = 120.0
"""Seconds for one call. Less would cut off large models on slow machines, and more would hide a hang for longer."""
# Shards are cut by the samples and the model alone, so results never depend on the number of workers. Larger ones cost
# fewer messages. Smaller ones share the work more evenly, and hold less in memory.
_MAX_SHARD_SAMPLES = 16
_MAX_SHARD_BYTES = 2 << 20
# A shard is no more than this share of the samples before it, so that a few samples still reach every worker.
_MAX_SHARD_SHARE = 1 / 8
# But a message takes about as long as ops that read and write this many values, so a small model's are not shared out.
_MIN_SHARD_VALUES = 2_000_000
# A decoder takes a few bytes and returns megabytes, so its logits count towards a shard's size too. With this many to
# the byte, a full shard returns about 130 MB.
_LOGITS_PER_BYTE = 16
# The jobs that an executor may run. The others read local files, or measure this machine.
_PORTABLE_JOBS = ("observe", "predict")
# An executor does not say how many workers it has. This many shards keep a small cluster busy.
_MIN_SHARDS_IN_FLIGHT = 32
# Workers that start before they are needed. A small model never needs more, and further ones start on demand.
_EARLY_WORKERS = 2

_log = logging.getLogger(__name__)

Outputs = list[list[Array]]
"""What a model gave for one sample: for each call, each output."""
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def available_cores() -> int:
    """How many cores this process may use, which in a container can be fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _logit_count(entry: Entry) -> int:
    """How many logits one call of a decoder returns; 0 for any other model."""
    return 0 if entry.logits is None else math.prod(entry.outputs[entry.logits].shape)


def shards_of(samples: Iterable[Sample], program: Program | None = None) -> Iterator[list[Sample]]:
    """Cut the samples into runs that are each one message to a worker, which will run that program."""
    least_calls = _MIN_SHARD_VALUES / program.values if program and program.values else 0
    shard: list[Sample] = []
    size = calls = 0
    for before, sample in enumerate(samples):
        shard.append(sample)
        calls += len(sample.calls)
        size += sample.nbytes
        if program:
            size += sum(_logit_count(program.entries[call.entry]) for call in sample.calls) // _LOGITS_PER_BYTE
        has_its_share = len(shard) >= before * _MAX_SHARD_SHARE and calls >= least_calls
        if has_its_share or len(shard) >= _MAX_SHARD_SAMPLES or size >= _MAX_SHARD_BYTES:
            yield shard
            shard = []
            size = calls = 0
    if shard:
        yield shard


def map_in_order(
    threads: Executor, ahead: int, function: Callable[[_Item], _Result], items: Iterable[_Item]
) -> Iterator[_Result]:
    """Like `threads.map`, but it reads only `ahead` items beyond the result that the caller has reached."""
    pending: deque[Future[_Result]] = deque()
    try:
        for item in items:
            pending.append(threads.submit(function, item))
            if len(pending) > ahead:
                yield awaited(pending.popleft())
        while pending:
            yield awaited(pending.popleft())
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
        self._in_flight = max(self.jobs, _MIN_SHARDS_IN_FLIGHT)
        # Threads only send messages and wait for replies: from the executor, or from the local workers.
        self._remote_threads = ThreadPoolExecutor(self._in_flight)
        self._threads = ThreadPoolExecutor(self.jobs)
        with writing_scratch():
            self._scratch = tempfile.TemporaryDirectory(prefix="quantkit-", ignore_cleanup_errors=True)
        self._file_numbers = itertools.count()
        self._pool = WorkerPool()
        self._pool.start_early(min(self.jobs, _EARLY_WORKERS))
        _log.info("Using up to %d worker(s), with scratch files in %s", self.jobs, self._scratch.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._remote:
            self._remote.abandon()
        self._pool.close(kill_busy=error is not None)
        for threads in (self._remote_threads, self._threads):
            threads.shutdown(cancel_futures=True)
        self._pool.release(self.timeout)
        self._scratch.cleanup()
        if isinstance(error, OSError) and error.errno in process.NO_SPACE:
            with writing_scratch():
                raise error

    @contextlib.contextmanager
    def _asking(self, job: str, programs: Sequence[Program]) -> Iterator[Callable[[Any], Any]]:
        """Hold a worker for each runtime among the programs, and yield a function that sends them a payload.

        If there are several, the job must answer with one item for each program, and their answers are joined.
        """
        with contextlib.ExitStack() as stack:
            assigned = []
            for kind, group in itertools.groupby(programs, WorkerKind.running):
                worker = stack.enter_context(self._pool.worker(kind))
                assigned.append((worker, list(group)))

            def ask(payload: Any) -> Any:
                answers = [self._ask_worker(worker, job, group, payload) for worker, group in assigned]
                return answers[0] if len(answers) == 1 else list(itertools.chain.from_iterable(answers))

            yield ask

    def _ask_worker(self, worker: process.Worker, job: str, programs: Sequence[Program], payload: Any) -> Any:
        request = process.request_for(job, programs, payload, self.timeout) | {"scratch": self._scratch.name}
        return process.result_of(worker.exchange(request), programs)

    def _remote_for(self, job: str, programs: Sequence[Program]) -> Remote | None:
        """The executor, if it can do this job. Its workers are sure to have only LiteRT."""
        on_litert = all(WorkerKind.running(program) == DEFAULT_KIND for program in programs)
        return self._remote if job in _PORTABLE_JOBS and on_litert else None

    def scratch_file(self, suffix: str = "") -> Path:
        """A path that no file has yet. Whatever is written there goes when the command ends."""
        return Path(self._scratch.name, f"{next(self._file_numbers)}{suffix}")

    def unload(self, program: Program) -> None:
        """Free the memory of a model that will not run again soon. A worker keeps its last models otherwise."""
        self._pool.unload(program, self.timeout)

    def discard(self, program: Program) -> None:
        """Free the memory and disk space of a scratch model. Windows refuses while a busy worker has it open."""
        self.unload(program)
        with contextlib.suppress(OSError):
            os.unlink(program.path)

    def ask(self, job: str, programs: Sequence[Program], payload: Any) -> Any:
        """Have a worker run one of the functions of worker/jobs.py on the programs, and return its result."""
        if remote := self._remote_for(job, programs):
            return remote.ask(job, programs, payload, self.timeout)
        with self._asking(job, programs) as ask:
            return ask(payload)

    def map(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """Apply the function on `jobs` threads, reading only a little ahead. It may call `ask`, but not `map`."""
        return map_in_order(self._threads, 2 * self.jobs, function, items)

    def together(self, first: Callable[[], _Item], second: Callable[[], _Result]) -> tuple[_Item, _Result]:
        """The results of two pieces of arithmetic. Another thread takes the second, if one is free in time."""
        if self.jobs == 1:
            return first(), second()
        # numpy's handling of overflows is set for each thread.
        other = self._threads.submit(np.errstate(**np.geterr())(second))
        result = first()
        return result, second() if other.cancel() else awaited(other)

    def run(
        self, job: str, programs: Sequence[Program], samples: Iterable[Sample]
    ) -> Iterator[tuple[list[Sample], Any]]:
        """Each shard of samples with the job's result for it."""
        shards = shards_of(samples, programs[0] if programs else None)
        first = next(shards, None)
        if first is None:
            return
        shards = itertools.chain([first], shards)
        if not any(sample.in_stream for sample in first):

            def answered(shard: list[Sample]) -> tuple[list[Sample], Any]:
                return shard, self.ask(job, programs, [sample.message for sample in shard])

            if self._remote_for(job, programs):
                yield from map_in_order(self._remote_threads, self._in_flight, answered, shards)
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
