"""The one loop that compares a model with its reference. quantize, compare, diagnosis and tune all ask it."""

import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

from quantkit.data.store import Subset
from quantkit.evaluation.answers import find_answers
from quantkit.evaluation.answers.outputs import FloatOutputs
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.matching import Aligned, align, with_real_values
from quantkit.evaluation.output_parts import Key, OutputParts, find_parts
from quantkit.evaluation.recording import Recorder
from quantkit.formats.parts import size_of
from quantkit.formats.programs import export_program
from quantkit.graph.model import Model
from quantkit.kernels import Array
from quantkit.kernels.measures import ErrorSums
from quantkit.progress import progress_bar
from quantkit.runtime.program import Entry, Program, Sample
from quantkit.runtime.runner import Outputs, Runner, shards_of
from quantkit.runtime.worker import wire

# Reference outputs that would take more disk than this are computed again for each candidate.
_CACHE_BYTES = 2 << 30
# The parts of the outputs are found from the first samples, whose outputs are all in memory at once.
SURVEY_SAMPLES = 32
_SURVEY_BYTES = 16 << 20

_Predictions = Iterator[tuple[Sample, list[Outputs]]]
_Predict = Callable[[Sequence[Program], Iterable[Sample]], _Predictions]


@dataclass(frozen=True)
class Compared:
    """What both models gave for one sample, as real values, with the outputs in the reference's order."""

    sample: Sample
    expected: Outputs
    actual: Outputs
    pairs: list[tuple[Key, Array, Array]]
    """The numeric outputs of all calls, with lists of detections paired by object."""
    sums: ErrorSums
    """Each field has a value for each of the evaluator's parts."""

    def by_call(self) -> list["Compared"]:
        """Each call of the sample's last entry point as a sample of its own. Any label is for the last of them."""
        earlier = zip(self.sample.calls[:-1], self.expected, self.actual, strict=False)
        alone = [
            replace(self, sample=Sample((call,), name=self.sample.name), expected=[expected], actual=[actual])
            for call, expected, actual in earlier
            if call.entry == self.sample.entry
        ]
        return [*alone, self]


class Watcher(Protocol):
    """Counts anything about two models beyond their SQNR, such as top-1 accuracy."""

    def add(self, compared: Compared) -> None:
        """Take in one sample."""


@dataclass(frozen=True)
class Evaluation:
    errors: Errors
    aligned: Aligned
    """How the candidate's ports were paired with the reference's."""
    _size: int | Model

    @property
    def size_bytes(self) -> int:
        """Of the candidate's file. If only a view of it ran, that has to be written now."""
        return self._size if isinstance(self._size, int) else size_of(self._size)


FindParts = Callable[["Evaluator"], OutputParts]


def parts_in(graph: Model, task: str | None = None, trusts_labels: bool = False) -> FindParts:
    """Finds the outputs' parts and their task, from the reference's graph and its first few answers."""

    def find(evaluator: Evaluator) -> OutputParts:
        parts = find_parts(evaluator.reference, graph, evaluator.survey)
        entries = []
        for number, subgraph in enumerate(graph.entry_subgraphs()):
            if survey := [(sample, outputs) for sample, outputs in evaluator.survey if number in sample.entries]:
                entries.append(FloatOutputs(parts, number, subgraph, survey, task is not None, trusts_labels))
        parts.answers = find_answers(entries, task)
        return parts

    return find


class Evaluator:
    """Measures candidates against one reference on one set of samples.

    If the samples are a collection, the reference runs only once and its outputs are kept on disk. A stream of
    samples, which may be of any length, serves one candidate and keeps nothing.
    """

    def __init__(
        self,
        runner: Runner,
        reference: Program,
        samples: Iterable[Sample],
        count: int | None = None,
        *,
        parts: FindParts = lambda evaluator: OutputParts(evaluator.reference.entries),
        view: Callable[[Model], Model] = lambda model: model,
    ) -> None:
        """`count` is how many samples a stream is expected to give, for the progress bar.

        By default each output is measured whole and row by row. `view` gives what the samples call of a model.
        """
        self.runner = runner
        self.reference: Program = reference
        self.view = view
        self._find_parts = parts
        self.samples = samples
        self._count = len(samples) if isinstance(samples, Sized) else count
        self._may_cache = isinstance(samples, Sized)
        self._earlier: Errors | None = None
        self.caches: dict[Hashable, Path] = {}
        """The references' outputs, by what ran on which samples. Evaluators with one table run each of those once."""

    @cached_property
    def parts(self) -> OutputParts:
        return self._find_parts(self)

    def on(self, samples: Iterable[Sample], reference: Program | None = None) -> "Evaluator":
        """One for other samples, or another file of the same float model. The figures of both can be compared."""
        reference = reference or self.reference
        other = Evaluator(self.runner, reference, samples, parts=lambda _: self.parts, view=self.view)
        other.caches = self.caches
        return other

    @cached_property
    def _cache_key(self) -> Hashable:
        if not isinstance(self.samples, Subset):
            return object()
        run = self.reference
        return run.token, run.runtime, run.python, run.xnnpack, run.entries, tuple(self.samples.items)

    @property
    def _cache(self) -> Path | None:
        return self.caches.get(self._cache_key)

    def cache_reference(self) -> bool:
        """Runs the reference if it has not run. Returns whether its outputs are kept."""
        if self._may_cache and self._cache is None:
            for _ in self._with_reference([], self.runner.predict):
                pass
            self.runner.unload(self.reference)
        return self._cache is not None

    def from_inside(self, samples: Iterable[Sample], entries: Sequence[Entry]) -> "Evaluator":
        """One for the last ops of a model, whose samples are the cached activations of this one's, in order."""
        assert self._cache is not None
        other = self.on(samples, replace(self.reference, entries=tuple(entries)))
        other.caches = {other._cache_key: self._cache}
        return other

    def like_reference(self, view: Model) -> Program:
        """Another float model's view as a file that is called, and run, as the reference is."""
        program = export_program(view, self.runner, self.reference.title)
        return replace(align(self.reference, program).program, xnnpack=self.reference.xnnpack)

    @cached_property
    def survey(self) -> list[tuple[Sample, Outputs]]:
        """The first few samples with the reference's outputs."""
        if isinstance(self.samples, Sized):
            predictions = self._with_reference([], self.runner.predict)
        else:
            stream = iter(self.samples)
            first = list(itertools.islice(stream, SURVEY_SAMPLES))
            self.samples = itertools.chain(first, stream)
            real = [with_real_values(sample, self.reference.entries) for sample in first]
            predictions = self.runner.predict([self.reference], real)
        found: list[tuple[Sample, Outputs]] = []
        room = dict.fromkeys(range(len(self.reference.entries)), _SURVEY_BYTES)
        for sample, (outputs,) in predictions:
            if len(found) < SURVEY_SAMPLES and room[sample.entry] > 0:
                found.append((sample, outputs))
                room[sample.entry] -= sum(value.nbytes for values in outputs for value in values)
            elif not self._may_cache:
                break  # Only a pass that fills the cache must go on to the end.
        return found

    def evaluate(self, candidate: Model | Program, watchers: Sequence[Watcher] = (), title: str = "") -> Evaluation:
        """Run one candidate on all workers. With a title, it shows a progress bar."""
        with progress_bar(title, self._count, self.runner.progress if title else False) as advance:
            return self._evaluate(candidate, self.parts, watchers, self.runner.predict, advance)

    def evaluate_each(self, builders: Iterable[Callable[[], Model]]) -> Iterator[Evaluation]:
        """Run many candidates, each on a worker of its own, so that each is loaded only once.

        A candidate is built when its turn comes, so that only a few are in memory at a time.
        """
        parts = self.parts
        self.cache_reference()
        return self.runner.map(lambda build: self._evaluate(build(), parts, (), self._predict_on_one_worker), builders)

    def _evaluate(
        self,
        candidate: Model | Program,
        parts: OutputParts,
        watchers: Sequence[Watcher],
        predict: _Predict,
        advance: Callable[[int], object] = lambda _: None,
    ) -> Evaluation:
        with ExitStack() as cleanup:
            unwritten = None
            if isinstance(candidate, Model):
                view = self.view(candidate)
                unwritten = None if view is candidate else candidate
                candidate = export_program(view, self.runner, "the quantized model")
                cleanup.callback(self.runner.discard, candidate)
            aligned = align(self.reference, candidate)
            recorder = Recorder(parts, self._earlier)
            for sample, (expected, outputs) in self._with_reference([aligned.program], predict):
                actual = aligned.outputs_like(sample, expected, outputs)
                pairs = parts.pairs(sample, expected, actual)
                sums = recorder.add(pairs)
                recorder.add_answers(sample, expected, actual)
                for watcher in watchers:
                    watcher.add(Compared(sample, expected, actual, pairs, ErrorSums(*sums.T)))
                advance(1)
            self._earlier = errors = recorder.errors()
            return Evaluation(errors, aligned, unwritten or os.path.getsize(candidate.path))

    def _with_reference(self, programs: Sequence[Program], predict: _Predict) -> _Predictions:
        """Each sample with the reference's outputs, followed by those of the programs."""
        samples = (with_real_values(sample, self.reference.entries) for sample in self.samples)
        if self._cache is not None:
            with self._cache.open("rb") as file:
                for sample, outputs in predict(programs, samples):
                    yield sample, [wire.receive(file), *outputs]
            return
        predictions = predict([self.reference, *programs], samples)
        yield from self._caching(predictions) if self._may_cache else predictions

    def _caching(self, predictions: _Predictions) -> _Predictions:
        path = self.runner.scratch_file()
        with path.open("wb") as file:
            for sample, outputs in predictions:
                if self._may_cache:
                    wire.send(file, outputs[0])
                    self._may_cache = file.tell() <= _CACHE_BYTES
                yield sample, outputs
        if self._may_cache:
            self.caches[self._cache_key] = path
        else:
            path.unlink()

    def _predict_on_one_worker(self, programs: Sequence[Program], samples: Iterable[Sample]) -> _Predictions:
        for shard in shards_of(samples, programs[0]):
            by_program = self.runner.ask("predict", programs, [sample.message for sample in shard])
            for place, sample in enumerate(shard):
                yield sample, [outputs[place] for outputs in by_program]
