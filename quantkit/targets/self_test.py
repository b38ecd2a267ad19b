"""Makes the self-test of a C array: chooses a generated input by measurement, and finds the tolerance that it needs.

Kernels that round one value differently change the roundings of every later layer, so the outputs end up about as far
apart as they do when the input is jittered by a step. The tolerance is therefore measured with such jitter, which needs
no second set of kernels, and with LiteRT's two sets where they run the file. The best input is the one that shows the
most faults planted in the weights.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from mmap import mmap
from typing import TypeVar

import numpy as np

from quantkit.errors import RuntimeFailure
from quantkit.formats.c_inputs import Pattern
from quantkit.formats.c_self_test import Expectation, Vectors
from quantkit.formats.exporter import model_bytes
from quantkit.formats.importer import import_model
from quantkit.formats.programs import source_program
from quantkit.formats.source import Source
from quantkit.graph.lookup_tables import decoded, has_tables
from quantkit.graph.model import Edges, Model, Tensor
from quantkit.graph.stand_ins import needs_stand_ins
from quantkit.graph.traversal import walk
from quantkit.kernels import Array
from quantkit.ops import recurrent
from quantkit.ops.table import weight_spec
from quantkit.runtime.program import Call, Entry, Port, Program, Sample
from quantkit.runtime.runner import Runner
from quantkit.targets import self_test_ports as ports
from quantkit.targets.runtimes import moved_to

# An input of full size saturates many models, and white noise is averaged away by others, so both are varied.
_SHARES = (1.0, 0.25, 0.5, 0.06)
_PATCHES = (1, 8, 3, 20)
_CANDIDATES = 32
_FINALISTS = 3
# How many jittered inputs and planted faults each candidate gets, and each finalist.
_SCREENING = (3, 3)
_FINAL = (12, 8)
# Micro's reference kernels do this many multiplications in a few seconds. A larger model gets fewer candidates.
_WORK = 2e9
_FEWEST_CANDIDATES = 4
_MAX_BYTES = 64 << 20
# So many calls let a state of some length reach the outputs.
_CALLS_WITH_STATE = 16
# The tolerance is this many times the largest change that was seen, and one step more.
_MARGIN = 2
# Float sums in another order, or with fused multiply-adds, differ by far less than this share of the largest value.
_FLOAT_STEP = 1e-4
_LEAST_FLOAT_STEP = 1e-30
# A choice does not move a little before it jumps, so its margin has to be in the jitter.
_JITTER_FOR_CHOICES = 4
# A planted fault zeroes this share of one layer's stored weights. Zero is valid in every encoding.
_FAULT_SHARE = 1 / 8

_Item = TypeVar("_Item")


class NoSelfTest(Exception):
    """Its message is the reason."""


@dataclass(frozen=True)
class Trial:
    """A self-test, and what it made of the planted faults."""

    vectors: Vectors
    outputs: int
    """How many the model has, compared or not."""
    excesses: tuple[float, ...]
    """For each fault, how many times the tolerance it moved the outputs."""
    saturated: int
    """How many outputs hold only probabilities of 0 and 1. Those hide any fault that keeps the winner."""

    @property
    def noticed(self) -> int:
        return sum(excess > 1 for excess in self.excesses)

    @property
    def merit(self) -> tuple[float, ...]:
        compared = len(self.vectors.expectations)
        return self.noticed > 0, compared, -self.saturated, self.noticed, float(np.median(self.excesses))


def make_self_test(content: bytes | mmap, runtime: str, multiplications: int, runner: Runner) -> Trial:
    """`runtime` is micro or litert, and has run the file before."""
    if len(content) > _MAX_BYTES or multiplications > _WORK:
        raise NoSelfTest("the model is too large for a microcontroller")
    bench = _Bench(content[:], runtime, runner)
    affordable = _WORK / (max(multiplications, 1) * bench.calls * (1 + sum(_SCREENING)))
    count = int(np.clip(affordable, _FEWEST_CANDIDATES, _CANDIDATES))
    screened = runner.map(bench.screen, itertools.islice(bench.candidates(), count))
    ranked = sorted(filter(None, screened), key=lambda trial: trial.merit, reverse=True)
    finalists = [trial.vectors.patterns for trial in ranked[: _FINALISTS if count > _FEWEST_CANDIDATES else 1]]
    best = max(filter(None, runner.map(bench.examine, finalists)), key=lambda trial: trial.merit, default=None)
    if best is None:
        raise NoSelfTest("the model failed on the generated inputs, or gave values that are not finite")
    if not best.noticed:
        raise NoSelfTest("on no generated input did damaged weights change the outputs by more than rounding does")
    return best


class _Bench:
    """A file, with its copies that have a fault."""

    def __init__(self, content: bytes, runtime: str, runner: Runner) -> None:
        source = Source("the quantized model", content)
        model = import_model(source)
        if runtime != "micro" and (needs_stand_ins(model) or has_tables(model)):
            raise NoSelfTest("LiteRT cannot run this model, and TFLite Micro did not")
        program = source_program(source, model, runner)
        entry = _as_stored(program.entries[0])
        subgraph = model.subgraphs[entry.subgraph]
        edges = Edges(subgraph)
        if odd := [port for port in entry.inputs if port.dtype not in ports.TYPES]:
            raise NoSelfTest(f"an input is {odd[0].dtype}")
        if not entry.inputs:
            raise NoSelfTest("the model has no input")
        inputs = zip(program.entries[0].inputs, subgraph.inputs, strict=True)
        self._domains = [ports.domain_of(port, tensor, edges) for port, tensor in inputs]

        self._ports = program.entries[0].outputs
        self._chosen = ports.chosen_outputs(subgraph, edges)
        self._steps = {
            position: ports.output_step(tensor, edges)
            for position, tensor in enumerate(subgraph.outputs)
            if tensor.dtype in ports.TYPES and tensor.size
            # No tolerance covers the values that a choice selects.
            if not (position in self._chosen and (tensor.is_float or tensor.affine))
        }
        if not self._steps:
            raise NoSelfTest(
                "no output can be compared. Ranked lists cannot, since a near tie reorders them on any other kernels"
            )
        self._jitter = 2.0 ** (-8 if ports.rounds_to_8_bits(model) else -12)
        self._jitter_steps = _JITTER_FOR_CHOICES if self._chosen & self._steps.keys() else 1

        self._runner = runner
        self.calls = 1 if program.state == "none" else _CALLS_WITH_STATE
        on_litert = replace(program, entries=(entry,), xnnpack=False)
        self._program = moved_to(on_litert, runtime, runner.runtime_python) if runtime == "micro" else on_litert
        if has_tables(model):
            on_litert = self._with_content(on_litert, model_bytes(decoded(model)))
        self._peers = [peer for peer in (on_litert, replace(on_litert, xnnpack=True)) if peer != self._program]
        self._faulty = [self._with_content(self._program, damaged) for damaged in _with_faults(content, model)]
        if not self._faulty:
            raise NoSelfTest("the model has no weights")

    def _with_content(self, program: Program, content: bytes) -> Program:
        path = self._runner.scratch_file(".tflite")
        path.write_bytes(content)
        return replace(program, path=str(path), token=f"{program.token}/{path.name}")

    def candidates(self) -> Iterator[tuple[Pattern, ...]]:
        random = np.random.default_rng(0)
        for patch, share in itertools.cycle(itertools.product(_PATCHES, _SHARES)):
            yield tuple(domain.narrowed(share, patch, int(random.integers(1 << 31))) for domain in self._domains)

    def screen(self, patterns: tuple[Pattern, ...]) -> Trial | None:
        jitters, faults = _SCREENING
        return self._trial(patterns, range(jitters), (), _spread(self._faulty, faults))

    def examine(self, patterns: tuple[Pattern, ...]) -> Trial | None:
        """The jitter is new, since a finalist may owe its place to a lucky draw."""
        seeds = range(_SCREENING[0], _SCREENING[0] + _FINAL[0])
        return self._trial(patterns, seeds, self._peers, self._faulty)

    def _trial(
        self, patterns: tuple[Pattern, ...], seeds: range, peers: Sequence[Program], faulty: Sequence[Program]
    ) -> Trial | None:
        """None if the model fails on this input or near it, as Micro's int8 softmax does on many equal scores."""
        sample = self._sample(patterns)
        results = self._outputs(self._program, [sample, *(self._sample(patterns, seed) for seed in seeds)])
        if not results or not all(map(_are_finite, results)):
            return None
        expected, *others = results
        # LiteRT may lack an op that Micro has.
        others += [outputs for peer in peers for outputs in self._outputs(peer, [sample]) if _are_finite(outputs)]
        expectations = tuple(
            self._expectation(place, expected[place], [outputs[place] for outputs in others])
            for place in self._steps
            if all(outputs[place].size == math.prod(self._ports[place].shape) for outputs in (expected, *others))
        )
        excesses = [_excess(expectations, self._outputs(program, [sample])) for program in faulty]
        vectors = Vectors(self._program.runtime, self.calls, patterns, expectations)
        saturated = sum(_is_saturated(one, self._ports[one.position]) for one in expectations)
        return Trial(vectors, len(self._ports), tuple(excesses), saturated)

    def _expectation(self, place: int, expected: Array, others: list[Array]) -> Expectation:
        bare = Expectation(place, expected, None if place in self._chosen else 0, 0)
        errors = np.array([bare.errors(values) for values in others])
        total = _MARGIN * float(errors.sum(axis=1).max())
        if bare.each is None:
            return replace(bare, total=total)
        step = self._steps[place] or max(_FLOAT_STEP * float(np.abs(expected).max()), _LEAST_FLOAT_STEP)
        # An output that did not move may still be close to doing so.
        each = _MARGIN * max(float(errors.max()), step) + step
        return replace(bare, each=each, total=total + each)

    def _sample(self, patterns: tuple[Pattern, ...], jitter_seed: int | None = None) -> Sample:
        random = np.random.default_rng(jitter_seed or 0)

        def values(pattern: Pattern, domain: ports.Domain, call: int) -> Array:
            levels = pattern.levels(call)
            if jitter_seed is not None and domain.zero is not None:
                whole = domain.whole
                step = self._jitter_steps * max(round(self._jitter * (whole.high - whole.low)), 1)
                levels = np.clip(levels + step * random.integers(-1, 2, levels.size), whole.low, whole.high)
            return pattern.stored(levels)

        pairs = list(zip(patterns, self._domains, strict=True))
        return Sample(tuple(Call(0, tuple(values(*pair, call) for pair in pairs)) for call in range(self.calls)))

    def _outputs(self, program: Program, samples: list[Sample]) -> list[list[Array]]:
        """For each sample, the flat outputs of its last call. Empty if the runtime fails."""
        try:
            (results,) = self._runner.ask("predict", [program], [sample.message for sample in samples])
        except RuntimeFailure:
            return []
        return [[values.reshape(-1) for values in calls[-1]] for calls in results]


def _as_stored(entry: Entry) -> Entry:
    """Without scales, a worker hands the values over as they are."""
    inputs, outputs = (tuple(replace(port, scale=0.0) for port in side) for side in (entry.inputs, entry.outputs))
    return Entry(entry.signature, entry.subgraph, inputs, outputs)


def _are_finite(outputs: list[Array]) -> bool:
    return all(np.isfinite(values).all() for values in outputs if values.dtype.kind == "f")


def _is_saturated(expected: Expectation, port: Port) -> bool:
    if expected.each is None:
        return False
    scale = port.scale or 1.0
    values = scale * (expected.values.astype(np.float64) - port.zero_point)
    return bool((np.minimum(np.abs(values), np.abs(1 - values)) <= scale * expected.each).all())


def _excess(expectations: Sequence[Expectation], results: list[list[Array]]) -> float:
    """A fault that stops the model is noticed too."""
    if not results:
        return math.inf
    return max((expected.excess(results[0][expected.position]) for expected in expectations), default=0.0)


def _spread(items: Sequence[_Item], count: int) -> list[_Item]:
    """So many of them, evenly spaced from the first to the last. If they are few, some come more than once."""
    return [items[round(place)] for place in np.linspace(0, len(items) - 1, count)] if items else []


def _with_faults(content: bytes, model: Model) -> Iterator[bytes]:
    """Copies of the file, each with one layer's weights damaged. The model's constants are views of the content."""
    random = np.random.default_rng(0)
    whole = np.frombuffer(content, np.uint8)
    for weights in _spread(_stored_weights(model), _FINAL[1]):
        start = weights.values.ctypes.data - whole.ctypes.data
        damaged = whole.copy()
        values = damaged[start : start + weights.values.nbytes].view(weights.values.dtype)
        values[random.choice(values.size, math.ceil(_FAULT_SHARE * values.size), replace=False)] = 0
        yield damaged.tobytes()


def _stored_weights(model: Model) -> list[Tensor]:
    """Each layer's, also where another op expands them first."""
    edges = Edges(*model.subgraphs)
    found = []
    for op in model.ops():
        spec = weight_spec(op)
        if op.kind in recurrent.FUSED:
            found += [tensor for tensor in op.operands if len(tensor.shape) > 1]
        elif op.kind == "GATHER":
            found.append(op.input(0))
        elif spec and (weights := op.optional(spec.position)):
            found.append(weights)
    # The first inputs lead back to a constant, or else to a computed operand of a product, which is no weight.
    origins = (list(walk([tensor], lambda one: edges.sources(one)[:1]))[-1] for tensor in found)
    return list(dict.fromkeys(tensor for tensor in origins if tensor.data is not None and tensor.data.size))
