"""Runs a model a few ops at a time over a set of samples, keeping the live tensors on disk.

Running the whole prefix again for each layer would take quadratic time.
"""

import itertools
import math
import mmap
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantkit.data.store import Subset
from quantkit.formats.programs import export_program
from quantkit.graph.model import Model, Op, Subgraph, Tensor, reachable
from quantkit.kernels import Array
from quantkit.runtime.runner import Runner

# The samples that a worker takes at a time.
SHARD_SAMPLES = 12


@dataclass(frozen=True)
class _Stored:
    """One tensor's values for the samples of one shard."""

    path: Path
    shapes: list[tuple[int, ...]]


class ActivationCache:
    """It moves only forward, and sees the weights as they are when it gets to them. The model must be stateless."""

    def __init__(
        self,
        subgraph: Subgraph,
        runner: Runner,
        samples: Subset,
        keeps_outputs: bool = False,
        shard_samples: int = SHARD_SAMPLES,
    ) -> None:
        self._runner = runner
        self._outputs = subgraph.outputs
        # An op that expands a constant is run again in each piece that needs it.
        self._constant_ops = {op.output: op for op in subgraph.ops if _expands_constant(op)}
        self._ops = [op for op in subgraph.ops if not (op.outputs and op.output in self._constant_ops)]
        self._places = {op.key: place for place, op in enumerate(self._ops)}
        self._last_read = {tensor: place for place, op in enumerate(self._ops) for tensor in op.operands}
        self._last_read |= dict.fromkeys(subgraph.outputs if keeps_outputs else (), len(self._ops) - 1)
        self._done = 0
        # Writing over a file that the system has in memory is several times quicker than writing a new one.
        self._spare: list[Path] = []
        self.shards = [samples[start : start + shard_samples] for start in range(0, len(samples), shard_samples)]
        self.shard_sizes = [len(shard) for shard in self.shards]
        self._live = {
            tensor: [self._store(tensor, [sample.calls[0].inputs[place] for sample in shard]) for shard in self.shards]
            for place, tensor in enumerate(subgraph.inputs)
        }

    def _store(self, tensor: Tensor, values: list[Array]) -> _Stored:
        path = self._runner.scratch_file()
        with path.open("wb") as file:
            for value in values:
                quantized = tensor.affine.quantize(value) if tensor.affine and value.dtype.kind == "f" else value
                file.write(np.ascontiguousarray(quantized).data)
        return _Stored(path, [value.shape for value in values])

    def run_before(self, op: Op) -> None:
        """Afterwards it holds the op's inputs."""
        self._run_to(self._places[op.key], [])

    def run_through(self, op: Op) -> None:
        """Afterwards it holds the op's inputs and outputs."""
        self._run_to(self._places[op.key] + 1, [*op.operands, *op.outputs])

    def _run_to(self, end: int, wanted: list[Tensor]) -> None:
        """Run the ops up to that place, then drop what no later op reads, unless it is wanted."""
        ops = self._ops[self._done : end]
        self._done = end
        read = dict.fromkeys(tensor for op in ops for tensor in op.operands)
        outputs = [t for op in ops for t in op.outputs if self._last_read.get(t, -1) >= end or t in wanted]
        if outputs:
            ops = [*(self._constant_ops[tensor] for tensor in read if tensor in self._constant_ops), *ops]
            self._live |= self._run([tensor for tensor in read if tensor in self._live], ops, outputs)
        for tensor in [t for t in self._live if self._last_read.get(t, -1) < end and t not in wanted]:
            self._spare += [stored.path for stored in self._live.pop(tensor)]

    def _run(self, inputs: list[Tensor], ops: list[Op], outputs: list[Tensor]) -> dict[Tensor, list[_Stored]]:
        piece = Subgraph("piece", "piece", inputs, outputs, ops)
        program = export_program(Model(reachable([piece])), self._runner, "a part of the model")

        files = [[self._free_file(count * _bytes_of(tensor)) for count in self.shard_sizes] for tensor in outputs]

        def run(shard: int) -> list[_Stored]:
            paths = [by_shard[shard] for by_shard in files]
            sources = [self._live[tensor][shard] for tensor in inputs]
            request = {
                "count": self.shard_sizes[shard],
                "inputs": [{"path": str(item.path), "shapes": item.shapes} for item in sources],
                "outputs": [str(path) for path in paths],
            }
            return list(map(_Stored, paths, self._runner.ask("advance", [program], request)))

        by_shard = list(self._runner.map(run, range(len(self.shard_sizes))))
        self._runner.discard(program)
        return {tensor: [shard[place] for shard in by_shard] for place, tensor in enumerate(outputs)}

    def _free_file(self, size: int) -> Path:
        """A file never shrinks, so the spare one that is nearest in size is taken."""
        if self._spare:
            self._spare.sort(key=lambda path: -abs(path.stat().st_size - size))
            return self._spare.pop()
        path = self._runner.scratch_file()
        path.touch()
        return path

    def rest(self) -> Subgraph:
        """The ops that have yet to run, with the live tensors as their inputs. It must keep the outputs."""
        ops = self._ops[self._done :]
        read = dict.fromkeys(tensor for op in ops for tensor in op.operands)
        constants = [self._constant_ops[tensor] for tensor in read if tensor in self._constant_ops]
        return Subgraph("rest", "rest", list(self._live), list(self._outputs), [*constants, *ops])

    def holds(self, tensor: Tensor) -> bool:
        return tensor in self._live

    def shapes(self, tensor: Tensor) -> list[tuple[int, ...]]:
        """Of each sample's value."""
        return [shape for stored in self._live[tensor] for shape in stored.shapes]

    def values(self, tensor: Tensor, shard: int) -> Iterator[Array]:
        """As stored, one sample at a time. They are views, which hold only until the cache moves on."""
        stored = self._live[tensor][shard]
        start = 0
        with stored.path.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if stored.path.stat().st_size else b""
        for shape in stored.shapes:
            value = np.frombuffer(content, tensor.dtype, math.prod(shape), start).reshape(shape)
            start += value.nbytes
            yield value

    def all_values(self, tensor: Tensor) -> Iterator[Array]:
        """The same for every shard in turn."""
        return (value for shard in range(len(self.shard_sizes)) for value in self.values(tensor, shard))

    def close(self) -> None:
        """Free its disk space."""
        self._done = len(self._ops)
        self._run_to(len(self._ops), [])
        while self._spare:
            self._spare.pop().unlink()


def _expands_constant(op: Op) -> bool:
    return op.kind == "DEQUANTIZE" and op.input(0).data is not None


def _bytes_of(tensor: Tensor) -> int:
    return tensor.size * np.dtype(tensor.dtype).itemsize


def bytes_per_sample(subgraph: Subgraph, stops: Collection[str]) -> int:
    """About how much disk space a cache takes that is run up to the ops with these keys in turn."""
    last_read = {tensor: place for place, op in enumerate(subgraph.ops) for tensor in op.operands}
    made = list(subgraph.inputs)
    before = set(made)
    files: list[int] = []
    for place, op in enumerate(subgraph.ops):
        if op.key in stops:
            made = [tensor for tensor in made if last_read.get(tensor, -1) >= place]
            sizes = sorted(map(_bytes_of, before | {*made}), reverse=True)
            files = list(map(max, itertools.zip_longest(files, sizes, fillvalue=0)))
            before = set(made)
        made += () if _expands_constant(op) else op.outputs
    return sum(files)
