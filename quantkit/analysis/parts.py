"""The parts of a joined output, such as the boxes and the scores that a detector returns side by side.

An output is joined if a CONCATENATION or a PACK makes it, perhaps through more of those and through ops that only
move values. So is one whose stretches a constant multiplies by very different factors. A reshape can interleave the
parts, as it does the place and the visibility of each key point. Each stretch is then a part, and they repeat.

A position along an axis is held as a fraction of that axis, which none of these ops changes.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from quantkit.analysis.axes import axis_groups
from quantkit.graph.model import Edges, Op, Subgraph, Tensor
from quantkit.graph.traversal import connected
from quantkit.ops.table import CONVOLUTIONS, JOINS, RESHAPES, SLICES

# Real heads nest a few ops deep. The limit keeps a made-up graph from exhausting the stack.
_MAX_DEPTH = 64
# How many ops are compared to say whether two parts were computed alike.
_LINEAGE_LENGTH = 4
# Neighbouring factors this far apart belong to unlike things, since one scale would cost the smaller 4 bits. With more
# such steps than the limit, they are a gain for each channel, and no layout.
_MIN_STEP_IN_FACTORS = 16
_MAX_STEPS_IN_FACTORS = 7
# Interleaved parts are told apart up to this many stretches, which is 64 key points.
_MAX_STRETCHES = 128
_LAYERS = (*CONVOLUTIONS, "FULLY_CONNECTED", "TRANSPOSE_CONV", "CONV_3D", "BATCH_MATMUL")


@dataclass(frozen=True)
class Parts:
    """How one output divides."""

    axis: int
    sizes: tuple[int, ...]
    """The length of each part along that axis, in order."""
    alike: bool = False
    """Whether the parts are just more rows of one thing, as the anchors of several feature maps are."""
    repeats: tuple[tuple[int, int], ...] = ()
    """Where parts are interleaved: the number of each that holds the same thing as an earlier one, and that one's."""

    @property
    def kinds(self) -> list[list[int]]:
        """The numbers of the parts, grouped by what they hold."""
        return connected(range(len(self.sizes)), self.repeats)

    def places(self, numbers: Sequence[int]) -> tuple[int, ...]:
        """Where these parts lie along the axis."""
        return tuple(place for number in numbers for place in range(*self.bounds[number]))

    @property
    def bounds(self) -> list[tuple[int, int]]:
        """Where each part starts and stops along the axis."""
        return list(itertools.pairwise(itertools.accumulate(self.sizes, initial=0)))


@dataclass(frozen=True)
class Segment:
    """An input of the op that makes a tensor, and the stretch of the tensor's axis that it fills."""

    tensor: Tensor
    axis: int | None
    """Its own axis that runs along that stretch. An input of a PACK along the new axis has none."""
    start: Fraction = Fraction(0)
    stop: Fraction = Fraction(1)


class Seam(NamedTuple):
    unlike: bool
    """Whether unlike things meet there."""
    period: Fraction = Fraction(0)
    """If the stretch that starts there holds the same thing as an earlier one, how far back that starts."""


def output_parts(subgraph: Subgraph) -> dict[int, Parts]:
    """The parts of each joined float output, by the output's position."""
    tracer = Tracer(subgraph)
    found = {position: tracer.parts(tensor) for position, tensor in enumerate(subgraph.outputs) if tensor.is_float}
    return {position: parts for position, parts in found.items() if parts}


class Tracer:
    """Follows an axis of a tensor back through the ops that only move values."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.producer = Edges(subgraph).producer
        self._seams: dict[tuple[Tensor, int], dict[Fraction, Seam]] = {}

    def parts(self, tensor: Tensor) -> Parts | None:
        """Of several axes with seams, it takes one where unlike things meet, and of those the last."""
        seams_by_axis = {axis: seams for axis in range(len(tensor.shape)) if (seams := self.seams(tensor, axis))}
        if not seams_by_axis:
            return None
        unlike = {axis: any(seam.unlike for seam in seams.values()) for axis, seams in seams_by_axis.items()}
        axis = max(seams_by_axis, key=lambda axis: (unlike[axis], axis))
        seams = seams_by_axis[axis]
        length = tensor.shape[axis]
        ends = [0, *sorted(int(seam * length) for seam in seams), length]
        sizes = tuple(stop - start for start, stop in itertools.pairwise(ends))
        row_length = math.prod(tensor.shape[axis + 1 :])
        holds_rows = axis < len(tensor.shape) - 1 and (length > row_length or len(set(sizes)) == 1)
        earlier = ((int(at * length), (at - seam.period) * length) for at, seam in sorted(seams.items()) if seam.period)
        repeats = tuple((ends.index(start), ends.index(int(first))) for start, first in earlier if first in ends)
        return Parts(axis, sizes, holds_rows and not unlike[axis], repeats)

    def sources(self, tensor: Tensor, axis: int) -> list[Segment]:
        """Where the values along the axis come from. It is empty if the tensor's op computes them."""
        op = self.producer.get(tensor)
        if op is None or op.activation or not op.operands or not tensor.size or tensor.dimensions[axis] < 0:
            return []
        if op.kind in JOINS:
            return _joined_sources(op, axis)
        inner_axis = axis_before(op, axis)
        return [] if inner_axis is None else [Segment(op.input(0), inner_axis)]

    def seams(self, tensor: Tensor, axis: int | None, depth: int = 0) -> dict[Fraction, Seam]:
        """Where all rows change from one source to the next."""
        if axis is None or depth > _MAX_DEPTH:
            return {}
        if (tensor, axis) not in self._seams:
            op = self.producer.get(tensor)
            seams = self._merged_seams(self.sources(tensor, axis), depth)
            seams |= dict.fromkeys(steps_in_factors(op, axis) if op else (), Seam(True))
            seams = seams or (self._interleaved_seams(op, axis, depth) if op and op.kind == "RESHAPE" else {})
            length = tensor.shape[axis]
            self._seams[tensor, axis] = {at: seam for at, seam in seams.items() if (at * length).denominator == 1}
        return self._seams[tensor, axis]

    def _merged_seams(self, sources: list[Segment], depth: int) -> dict[Fraction, Seam]:
        if not sources:
            return {}
        inner = [self.seams(source.tensor, source.axis, depth + 1) for source in sources]
        if sources[0].stop == 1:  # Each source runs along the whole axis, so a seam must be in all of them.
            common = set(inner[0]).intersection(*inner)
            return {at: max(seams[at] for seams in inner) for at in common}
        merged: dict[Fraction, Seam] = {}
        for source, seams in zip(sources, inner, strict=True):
            span = source.stop - source.start
            merged |= {source.start + at * span: Seam(unlike, period * span) for at, (unlike, period) in seams.items()}
        for before, after in itertools.pairwise(sources):
            merged[after.start] = Seam(self._lineage(before.tensor) != self._lineage(after.tensor))
        return merged

    def _interleaved_seams(self, reshape: Op, axis: int, depth: int) -> dict[Fraction, Seam]:
        """Where the reshape lays rows end to end along the axis, and each row has parts."""
        source = reshape.input(0)
        groups = axis_groups(source, reshape.output) or []
        merged = [before for axes, into in groups if into == [axis] for before in axes]
        if len(merged) < 2 or reshape.output.free_dimensions[axis] < 0:
            return {}
        inner = self.seams(source, merged[-1], depth + 1)
        rows = math.prod(source.shape[outer] for outer in merged[:-1])
        if not any(seam.unlike for seam in inner.values()) or rows * (len(inner) + 1) > _MAX_STRETCHES:
            return {}
        starts = ((row, at) for row in range(rows) for at in (Fraction(0), *inner) if row or at)
        return {(row + at) / rows: Seam(True, Fraction(row, rows)) for row, at in starts}

    def _lineage(self, tensor: Tensor) -> list[tuple[str, int]]:
        """The last few ops that computed the tensor, back to a layer. Ops that rearrange values do not count."""
        found: list[tuple[str, int]] = []
        while (op := self.producer.get(tensor)) and len(found) < _LINEAGE_LENGTH:
            if op.kind not in (*JOINS, *RESHAPES, "TRANSPOSE"):
                found.append((op.type, op.activation))
            computed = [operand for operand in op.operands if operand.data is None]
            if op.kind in _LAYERS or not computed:
                break
            tensor = computed[0]
        return found


def steps_in_factors(op: Op, axis: int) -> list[Fraction]:
    """If the op multiplies by a factor for each place along the axis: where the factors jump in size."""
    constants = [tensor for tensor in op.operands if tensor.data is not None]
    if op.kind != "MUL" or len(constants) != 1 or not op.output.is_float:
        return []
    factors = constants[0]
    length = op.output.dimensions[axis]
    own_axis = axis - len(op.output.shape) + len(factors.shape)
    is_whole = any(tensor.dimensions == op.output.dimensions for tensor in op.operands if tensor is not factors)
    if not is_whole or own_axis < 0 or not factors.shape[own_axis] == factors.size == length:
        return []
    sizes = np.abs(factors.values.reshape(-1))
    smaller = np.minimum(sizes[:-1], sizes[1:])
    larger = np.maximum(sizes[:-1], sizes[1:])
    steps = np.flatnonzero((smaller > 0) & (larger / _MIN_STEP_IN_FACTORS >= smaller)) + 1
    return [Fraction(int(step), length) for step in steps] if len(steps) <= _MAX_STEPS_IN_FACTORS else []


def _joined_sources(op: Op, axis: int) -> list[Segment]:
    rank = len(op.output.shape)
    joined_axis = op.options.get("axis", 0) % rank
    inputs = [tensor for tensor in op.operands if tensor.size]
    if any(len(tensor.shape) != rank - (op.kind == "PACK") for tensor in inputs):
        return []  # The stored shapes are placeholders.
    if axis != joined_axis:
        inner_axis = axis - 1 if op.kind == "PACK" and axis > joined_axis else axis
        return [Segment(tensor, inner_axis) for tensor in inputs]
    own_axis = None if op.kind == "PACK" else axis
    lengths = [1 if own_axis is None else tensor.shape[own_axis] for tensor in inputs]
    ends = [Fraction(end, op.output.shape[axis]) for end in itertools.accumulate(lengths, initial=0)]
    if ends[-1] != 1:
        return []
    return [Segment(tensor, own_axis, ends[place], ends[place + 1]) for place, tensor in enumerate(inputs)]


def axis_before(op: Op, axis: int) -> int | None:
    """The axis of the op's first input that becomes this axis of its output, if the op only moves values."""
    if is_reshape(op):
        return _axis_before_reshape(op.input(0), op.output, axis)
    if op.kind == "TRANSPOSE" and op.input(1).data is not None:
        return int(op.input(1).values[axis]) % len(op.output.shape)
    if op.kind == "GATHER" and op.input(0).shape:
        rank = len(op.input(0).shape)
        gathered = op.options.get("axis", 0) % rank
        from_the_end = len(op.output.shape) - axis
        if from_the_end < rank - gathered:
            return rank - from_the_end
        if op.options.get("batchDims", 0) <= axis < gathered:
            return axis
    return None


def is_reshape(op: Op) -> bool:
    """Whether it keeps all values in their order. Converters also write that as a slice of everything."""
    source = op.input(0)
    if source.size != op.output.size:
        return False
    if op.kind in SLICES:
        strides = op.optional(3)
        goes_forward = strides is None or (strides.data is not None and bool((strides.data > 0).all()))
        return goes_forward and source.dimensions.count(-1) == op.output.dimensions.count(-1)
    return op.kind in RESHAPES


def _axis_before_reshape(source: Tensor, result: Tensor, axis: int) -> int | None:
    """The axis that has as many values outside it. A piece must be reshaped again, which allows one unknown size."""
    if result.dimensions.count(-1) > 1:
        return None
    outside = math.prod(result.dimensions[:axis])
    for candidate, length in enumerate(source.dimensions):
        if length > 1 and math.prod(source.dimensions[:candidate]) == outside:
            return candidate
    return None
