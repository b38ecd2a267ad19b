"""Runs a model a few ops at a time over a set of samples, keeping the live tensors on disk.

Running the whole prefix again for each layer would take quadratic time.
"""

import itertools
import math
import mmap
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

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


def _shapes_in(files: list[_Stored]) -> list[tuple[int, ...]]:
    return [shape for stored in files for shape in stored.shapes]


class Pick(NamedTuple):
    """Some pixels of a tensor, which has so many channels in each."""

    tensor: Tensor
    channels: int
    pixels: Sequence[Array] | None
    """For each sample, [row, tap] places, with -1 for padding. None takes the whole tensor."""

    def of_samples(self, some: slice) -> "Pick":
        return self if self.pixels is None else self._replace(pixels=self.pixels[some])

    def size_bytes(self, samples: int) -> int:
        if self.pixels is None:
            return samples * _bytes_of(self.tensor)
        return sum(own.size for own in self.pixels) * self.channels * np.dtype(self.tensor.dtype).itemsize


Shapes = Callable[[Tensor], list[tuple[int, ...]]]
"""From a tensor to the shape of each sample's value."""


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
        self._sizes: dict[Path, int] = {}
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
            self._sizes[path] = file.tell()
        return _Stored(path, [value.shape for value in values])

    def run_before(self, op: Op) -> None:
        """Afterwards it holds the op's inputs."""
        end = self._places[op.key]
        self._move_to(end, self._run(end, [])[0])

    def pick_through(self, op: Op, picks_for: Callable[[Shapes], list[Pick]]) -> list[Array]:
        """Run through the op, and return [row, tap, channel] values for each pick. Only those leave the runtime.

        The picks are made for the shapes in the file, and made again if the run shows others.
        """
        end = self._places[op.key] + 1
        shapes: dict[Tensor, list[tuple[int, ...]]] = {}

        def shapes_of(tensor: Tensor) -> list[tuple[int, ...]]:
            guess = self.shapes(tensor) if self.holds(tensor) else [tensor.shape] * sum(self.shard_sizes)
            return shapes.setdefault(tensor, guess)

        picks = picks_for(shapes_of)
        live, picked = self._run(end, picks)
        seen = {pick.tensor: _shapes_in(files) for pick, files in zip(picks, picked, strict=True)}
        if any(shapes[tensor] != own for tensor, own in seen.items()):
            self._release(*live.values(), *picked)
            picks = picks_for(seen.__getitem__)
            live, picked = self._run(end, picks)
        found = [self._read(pick, files) for pick, files in zip(picks, picked, strict=True)]
        self._release(*picked)
        self._move_to(end, live)
        return found

    def bytes_after(self, op: Op) -> int:
        """What it would hold of one sample after that op, which has yet to run."""
        end = self._places[op.key] + 1
        written = (tensor for earlier in self._ops[self._done : end] for tensor in earlier.outputs)
        return sum(_bytes_of(tensor) for tensor in (*self._live, *written) if self._last_read.get(tensor, -1) >= end)

    def _move_to(self, end: int, live: dict[Tensor, list[_Stored]]) -> None:
        """Take the results of the ops up to that place, and drop what no later op reads."""
        self._done = end
        self._live |= live
        self._release(*(self._live.pop(t) for t in list(self._live) if self._last_read.get(t, -1) < end))

    def _release(self, *groups: list[_Stored]) -> None:
        self._spare += [stored.path for group in groups for stored in group]

    def _run(self, end: int, picks: list[Pick]) -> tuple[dict[Tensor, list[_Stored]], list[list[_Stored]]]:
        """The files of the results that later ops read, and those of the picks."""
        ops = self._ops[self._done : end]
        read = dict.fromkeys(tensor for op in ops for tensor in op.operands)
        kept = [tensor for op in ops for tensor in op.outputs if self._last_read.get(tensor, -1) >= end]
        outputs = list(dict.fromkeys([*kept, *(pick.tensor for pick in picks)]))
        if not outputs:
            return {}, []
        inputs = [tensor for tensor in read if tensor in self._live]
        ops = [*(self._constant_ops[tensor] for tensor in read if tensor in self._constant_ops), *ops]
        piece = Subgraph("piece", "piece", inputs, outputs, ops)
        program = export_program(Model(reachable([piece])), self._runner, "a part of the model")
        wanted = [*(Pick(tensor, 0, None) for tensor in kept), *picks]
        starts = np.cumsum([0, *self.shard_sizes]).tolist()
        parts = [[pick.of_samples(slice(*ends)) for ends in itertools.pairwise(starts)] for pick in wanted]
        files = [list(map(self._free_file, own, self.shard_sizes)) for own in parts]

        def run(shard: int) -> list[_Stored]:
            paths = [by_shard[shard] for by_shard in files]
            sources = [self._live[tensor][shard] for tensor in inputs]
            request = {
                "count": self.shard_sizes[shard],
                "inputs": [{"path": str(item.path), "shapes": item.shapes} for item in sources],
                "outputs": [
                    {"path": str(path), "position": outputs.index(tensor), "channels": channels, "pixels": pixels}
                    for path, (tensor, channels, pixels) in zip(paths, (own[shard] for own in parts), strict=True)
                ],
            }
            return list(map(_Stored, paths, self._runner.ask("advance", [program], request)))

        by_shard = list(self._runner.map(run, range(len(self.shard_sizes))))
        self._runner.discard(program)
        stored = [[shard[place] for shard in by_shard] for place in range(len(wanted))]
        return dict(zip(kept, stored, strict=False)), stored[len(kept) :]

    def _read(self, pick: Pick, files: list[_Stored]) -> Array:
        assert pick.pixels is not None
        found = np.empty((sum(map(len, pick.pixels)), pick.pixels[0].shape[1], pick.channels), pick.tensor.dtype)
        ends = np.cumsum([len(own) for own in pick.pixels])[np.cumsum(self.shard_sizes) - 1]
        for stored, part in zip(files, np.split(found, ends[:-1]), strict=True):
            with stored.path.open("rb", buffering=0) as file:
                file.readinto(part.reshape(-1).view(np.uint8).data)
        return found

    def _free_file(self, pick: Pick, samples: int) -> Path:
        """A file never shrinks, so the spare one that is nearest in size is taken."""
        size = pick.size_bytes(samples)
        if self._spare:
            self._spare.sort(key=lambda path: -abs(self._sizes.get(path, 0) - size))
            path = self._spare.pop()
        else:
            path = self._runner.scratch_file()
            path.touch()
        self._sizes[path] = max(self._sizes.get(path, 0), size)
        return path

    def rest(self) -> Subgraph:
        """The ops that have yet to run, with the live tensors as their inputs. It must keep the outputs."""
        ops = self._ops[self._done :]
        read = dict.fromkeys(tensor for op in ops for tensor in op.operands)
        constants = [self._constant_ops[tensor] for tensor in read if tensor in self._constant_ops]
        return Subgraph("rest", "rest", list(self._live), list(self._outputs), [*constants, *ops])

    def holds(self, tensor: Tensor) -> bool:
        return tensor in self._live

    def computes(self, tensor: Tensor) -> bool:
        """Whether it is an activation, as no constant or expanded constant is."""
        return tensor.data is None and not tensor.is_variable and tensor not in self._constant_ops

    def shapes(self, tensor: Tensor) -> list[tuple[int, ...]]:
        """Of each sample's value."""
        return _shapes_in(self._live[tensor])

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
        self._move_to(len(self._ops), {})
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
