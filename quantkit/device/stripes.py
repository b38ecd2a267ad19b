"""Runs a stretch of ops on one stripe of the image after another, so that its inner tensors are never whole.

Each stripe takes a SLICE of the stretch's inputs, with the halo that its windows reach into. Copies of the ops follow,
on the same weights and scales, and a CONCATENATION joins the stripes' results. Where the image's own edge is padded, a
PAD does that, so every value is computed from the same numbers as before.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from quantkit.device.windows import Boxes, Window, on_axes, sides_of, window_of
from quantkit.graph import codes
from quantkit.graph.build import Builder, new_op
from quantkit.graph.memory import lifetimes
from quantkit.graph.model import Op, Subgraph, Tensor
from quantkit.graph.names import short_name
from quantkit.kernels import Array
from quantkit.ops.table import CONVOLUTIONS, PADS, POOLS, RESHAPES
from quantkit.targets.plain_layers import MAX_JOINED

# The sides of an image, counted from its last axis.
_HEIGHT, _WIDTH = -3, -2
_NAME_LETTERS = 30


class Grid(NamedTuple):
    rows: int
    columns: int

    @property
    def stripes(self) -> int:
        return self.rows * self.columns


class Stretch(NamedTuple):
    """The ops from one position to another, both included, and how their images are divided."""

    first: int
    last: int
    grid: Grid


@dataclass(frozen=True)
class Layout:
    """The stripes of some grids in one list. Those of a grid come row by row."""

    places: Array
    counts: Array

    @classmethod
    def of(cls, grids: Sequence[Grid]) -> "Layout":
        places = [place for grid in grids for place in np.ndindex(*grid)]
        return cls(np.array(places), np.array([grid for grid in grids for _ in range(grid.stripes)]))

    def shares(self, image: Tensor) -> Boxes:
        """The stripes' parts of an image, which cover it once."""
        sides = sides_of(image)
        return Boxes(self.places * sides // self.counts, (self.places + 1) * sides // self.counts)


class Step(NamedTuple):
    """One op of a stretch, in each stripe."""

    op: Op
    window: Window
    results: Boxes
    reach: Boxes
    """With the padding."""
    read: Boxes
    """Without it."""


def steps_back(
    ops: Iterable[tuple[Op, Window]], layout: Layout, is_read_later: Callable[[Tensor], bool]
) -> Iterator[Step]:
    """From the last op of a stretch to the first, which is how the ops are given, since readers say what they need."""
    needed: dict[Tensor, Boxes] = {}
    for op, window in ops:
        wanted = [needed[tensor] for tensor in op.outputs if tensor in needed]
        if not wanted or any(map(is_read_later, op.outputs)):
            wanted.append(layout.shares(op.output))
        results = wanted[0]
        for other in wanted[1:]:
            results = results.hull(other)
        reach = window.reach(results)
        read = reach.within(sides_of(window.images[0]))
        for image in window.images:
            needed[image] = read.hull(needed.get(image, read))
        yield Step(op, window, results, reach, read)


def striped(subgraph: Subgraph, stretches: Iterable[Stretch]) -> list[Op]:
    """Its ops, with those of each stretch run in stripes."""
    last_read = {life.tensor: life.last for life in lifetimes(subgraph)}
    last_read |= dict.fromkeys(subgraph.outputs, len(subgraph.ops))
    ops = list(subgraph.ops)
    indices: dict[tuple[int, ...], Tensor] = {}
    for first, last, grid in sorted(stretches, reverse=True):
        own = ops[first : last + 1]
        kept = [tensor for op in own for tensor in op.outputs if last_read[tensor] > last]
        ops[first : last + 1] = _StripeWriter(own, kept, indices).write(grid)
    return ops


class _StripeWriter:
    def __init__(self, ops: list[Op], kept: list[Tensor], indices: dict[tuple[int, ...], Tensor]) -> None:
        """`kept` are the results that later ops read. Equal `indices` are one tensor, since each costs RAM."""
        self._ops = ops
        self._kept = kept
        self._indices = indices
        self._build = Builder(f"{ops[0].key}/stripes")
        self._held: dict[Tensor, tuple[Tensor, Boxes]] = {}
        """What the current stripe has computed of each tensor."""

    def write(self, grid: Grid) -> list[Op]:
        layout = Layout.of([grid])
        windows = [(op, window) for op in reversed(self._ops) if (window := window_of(op))]
        assert len(windows) == len(self._ops)
        steps = list(steps_back(windows, layout, self._kept.__contains__))[::-1]
        parts: dict[Tensor, list[Tensor]] = {tensor: [] for tensor in self._kept}
        for stripe in range(grid.stripes):
            self._held = {}
            for step in steps:
                self._write_op(step, stripe)
            for tensor, found in parts.items():
                found.append(self._part(tensor, _one(layout.shares(tensor), stripe)))
                if grid.rows > 1 and grid.columns > 1 and (stripe + 1) % grid.columns == 0:
                    found[-grid.columns :] = [self._joined(found[-grid.columns :], _WIDTH)]
        for tensor, found in parts.items():
            self._joined(found, _HEIGHT if grid.rows > 1 else _WIDTH, tensor)
        return self._build.ops

    def _write_op(self, step: Step, stripe: int) -> None:
        op = step.op
        results, reach, read = (_one(boxes, stripe) for boxes in (step.results, step.reach, step.read))
        margins = np.stack([read.start - reach.start, reach.stop - read.stop], axis=1)
        parts = {image: self._part(image, read) for image in step.window.images}
        inputs = [tensor and parts.get(tensor, tensor) for tensor in op.inputs]
        options = dict(op.options)
        if op.kind in PADS:
            own = op.input(1).values
            inputs[1] = self._index(on_axes(op.output, own[0].tolist(), margins, own[-1].tolist()))
        elif op.kind in (*CONVOLUTIONS, *POOLS):
            inputs[0] = self._padded(parts[op.input(0)], margins, for_maximum=op.kind == "MAX_POOL_2D")
            options["padding"] = codes.VALID
        outputs = [self._like(tensor, results.lengths) for tensor in op.outputs]
        copy = replace(op, inputs=inputs, outputs=outputs, options=options)
        if op.kind in RESHAPES:
            copy = new_op(op.key, "RESHAPE", [inputs[0], self._index(outputs[0].shape)], outputs)
        key = f"{op.key}/stripe{stripe}" if stripe else op.key
        self._build.ops.append(replace(copy, key=key, formerly=op.identities))
        self._held |= {tensor: (part, results) for tensor, part in zip(op.outputs, outputs, strict=True)}

    def _part(self, image: Tensor, box: Boxes) -> Tensor:
        source, held = self._held.get(image) or (image, Boxes(np.zeros(2, np.int64), sides_of(image)))
        if np.array_equal(held, box):
            return source
        part = self._like(image, box.lengths)
        begin = on_axes(image, 0, box.start - held.start, 0)
        self._build.op("SLICE", [source, self._index(begin), self._index(part.shape)], [part])
        return part

    def _padded(self, part: Tensor, margins: Array, for_maximum: bool) -> Tensor:
        """A convolution pads with real zeros. A maximum ignores its padding, as it does the lowest value."""
        if not margins.any():
            return part
        padded = self._like(part, sides_of(part) + margins.sum(axis=1))
        inputs = [part, self._index(on_axes(part, [0, 0], margins, [0, 0]))]
        if for_maximum:
            lowest = self._build.like(part, ())
            lowest.data = np.array(np.finfo(part.dtype).min if part.is_float else np.iinfo(part.dtype).min, part.dtype)
            inputs.append(lowest)
        self._build.op("PADV2" if for_maximum else "PAD", inputs, [padded])
        return padded

    def _joined(self, parts: list[Tensor], axis: int, result: Tensor | None = None) -> Tensor:
        if len(parts) > MAX_JOINED:
            parts = [self._joined(parts[at : at + MAX_JOINED], axis) for at in range(0, len(parts), MAX_JOINED)]
        if result is None:
            sides = sides_of(parts[0])
            sides[axis - _HEIGHT] = sum(part.shape[axis] for part in parts)
            result = replace(self._like(parts[0], sides), name=parts[0].name)
        return self._build.op("CONCATENATION", parts, [result], axis=len(result.shape) + axis).output

    def _like(self, image: Tensor, sides: Array) -> Tensor:
        part = self._build.like(image, on_axes(image, image.shape[0], sides, image.shape[-1]))
        # A converter's names are hundreds of bytes long, and a stretch makes hundreds of tensors.
        part.name = f"part of {short_name(image.name.removeprefix('part of '), _NAME_LETTERS)}"
        return part

    def _index(self, numbers: Sequence[Any]) -> Tensor:
        values = np.array(numbers, np.int32)
        key = (values.ndim, *values.reshape(-1).tolist())
        if key not in self._indices:
            self._indices[key] = self._build.constant(values)
            self._indices[key].name = ""
        return self._indices[key]


def _one(boxes: Boxes, stripe: int) -> Boxes:
    return Boxes(boxes.start[stripe], boxes.stop[stripe])
