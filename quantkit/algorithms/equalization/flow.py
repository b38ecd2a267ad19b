"""Which channels must take the same factor for the float function to stay as it is.

Channels lie on the last axis. Each gets a number, and numbers are joined wherever an op passes a positive factor
through. Number 0 stands for the channels that must keep a factor of 1.
"""

from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

import numpy as np

from quantkit.analysis.axes import cut_of, partial_axes
from quantkit.analysis.gates import SQUASHES, gate_of
from quantkit.graph import codes
from quantkit.graph.codes import SHAPE_READERS
from quantkit.graph.model import Edges, Op, Subgraph, Tensor
from quantkit.graph.traversal import DisjointSets
from quantkit.kernels import Array
from quantkit.ops.layers import Layer, is_grouped, layer_of
from quantkit.ops.table import CONVOLUTIONS, EXTREMES, PADS, POOLS, REDUCTIONS, RESHAPES, RESIZES, SLICES, SPLITS

FIXED = 0
_POINTWISE = ("RELU", "LEAKY_RELU", "PRELU", "ABS")
# The fused activations with f(s * x) = s * f(x). RELU6 has that only in channels that never reach 6, which the
# statistics decide later.
_HOMOGENEOUS = (codes.NO_ACTIVATION, codes.RELU, codes.RELU6)

Role = Literal["layer", "gain", "passes"]
"""How an op takes part: through its weights, through a constant multiplier, or by passing factors on."""
_ALL_CHANNELS = slice(None)
# Converters write an infinite padding as a number beyond this, such as the lowest float32.
_AS_GOOD_AS_INFINITE = 1e30


class Link(NamedTuple):
    """These channels of an op's input become those of one of its outputs."""

    source: Tensor
    result: Tensor
    read: slice = _ALL_CHANNELS
    written: slice = _ALL_CHANNELS


def width(tensor: Tensor) -> int:
    """The number of channels, or 0 if the tensor has no fixed channel axis."""
    usable = tensor.is_float and tensor.data is None and len(tensor.shape) > 1
    return max((tensor.shape_signature or tensor.shape)[-1], 0) if usable else 0


def constant_operand(op: Op) -> int | None:
    """The position of the op's one constant that has a value for each channel, if it has such a constant."""
    places = [place for place, t in enumerate(op.operands) if t.data is not None and t.shape[-1:] == (t.size,)]
    return places[0] if len(places) == 1 and op.input(places[0]).size == width(op.output) else None


def reads_channels(layer: Layer) -> bool:
    """Whether each weight meets one channel of the input. A dense layer may flatten its input instead."""
    if layer.op.kind in CONVOLUTIONS:
        return bool(width(layer.data))
    return width(layer.data) == layer.weights.shape[-1]


def input_channel_of(layer: Layer) -> Array:
    """For each index on the weights' last axis, the input channel that it meets.

    That depends on the output channel too in a grouped convolution, which gets a row for each.
    """
    if is_grouped(layer.op):
        size = layer.weights.shape[-1]
        groups = np.arange(layer.channels) * (width(layer.data) // size) // layer.channels
        return (groups[:, None] * size + np.arange(size))[:, None, None]
    return np.arange(layer.weights.shape[-1]) * width(layer.data) // layer.weights.shape[-1]


class ChannelFlow:
    """The factors of one subgraph."""

    def __init__(self, subgraph: Subgraph, shared: Collection[Op]) -> None:
        """`shared` are the layers whose weights another op reads too, so that scaling would store them twice."""
        self.subgraph = subgraph
        self.roles: dict[Op, Role] = {}
        self.links: dict[Op, list[Link]] = {}
        self._shared = shared
        self._gates = _gate_values(subgraph)
        self._fixed = {*subgraph.inputs, *subgraph.outputs}
        for op in subgraph.ops:
            if op.kind not in SHAPE_READERS:
                self._fixed |= {*op.operands, *op.outputs} - self._scalable_by(op)
        self.numbers = self._number_channels()
        """For each tensor with channels, the number of each channel's factor."""
        self.count = 1 + max((int(numbers.max()) for numbers in self.numbers.values()), default=FIXED)

    def of(self, tensor: Tensor) -> Array:
        return self.numbers.get(tensor, np.full(width(tensor), FIXED))

    def _scalable_by(self, op: Op) -> set[Tensor]:
        """Notes the op's role, and returns those of its tensors that may take factors as far as it is concerned."""
        if not op.outputs or not all(map(width, op.outputs)):
            return set()
        outputs = {op.output} if op.activation in _HOMOGENEOUS else set()
        if (layer := layer_of(op)) and self._can_scale_weights(layer):
            self.roles[op] = "layer"
            return {layer.data, *outputs} if reads_channels(layer) else outputs
        if not outputs:
            return set()
        if op.kind == "MUL" and (place := constant_operand(op)) is not None and width(op.input(1 - place)):
            self.roles[op] = "gain"
            return {op.output, *op.operands} if _keeps_width(op, 1 - place) else outputs
        if links := list(_links(op, self._gates)):
            self.roles[op] = "passes"
            self.links[op] = links
            return {*op.outputs, *(link.source for link in links)}
        return set()

    def _can_scale_weights(self, layer: Layer) -> bool:
        # A stored shape can be stale, since the runtime works out its own.
        as_declared = layer.channels == width(layer.op.output)
        return as_declared and layer.weights.is_float and not layer.is_lookup and layer.op not in self._shared

    def _number_channels(self) -> dict[Tensor, Array]:
        spans: dict[Tensor, range] = {}
        count = 0
        for tensor in filter(width, self.subgraph.tensors()):
            spans[tensor] = range(count, count + width(tensor))
            count += width(tensor)

        sets = DisjointSets[int]()
        linked: set[int] = set()
        for links in self.links.values():
            for source, result, read, written in links:
                linked.update(spans[source], spans[result])
                for first, second in zip(spans[source][read], spans[result][written], strict=True):
                    sets.union(first, second)
        roots = np.arange(count)
        roots[list(linked)] = list(map(sets.find, linked))

        is_fixed = np.zeros(count, bool)
        for tensor in self._fixed & spans.keys():
            is_fixed[roots[spans[tensor].start : spans[tensor].stop]] = True
        # The extra -1 keeps number 0 for the fixed channels even if there are none.
        _, numbers = np.unique(np.append(np.where(is_fixed[roots], -1, roots), -1), return_inverse=True)
        return {tensor: numbers[span.start : span.stop] for tensor, span in spans.items()}


def _gate_values(subgraph: Subgraph) -> set[Tensor]:
    """The tensors that must keep their true values for a gate to work."""
    edges = Edges(subgraph)
    gates = filter(None, (gate_of(op, edges) for op in subgraph.ops))
    squashed = {op.output for op in subgraph.ops if op.kind in SQUASHES}
    return squashed | {gate.layer.op.output for gate in gates if gate.layer}


def _keeps_width(op: Op, *positions: int) -> bool:
    return all(width(op.input(position)) == width(op.output) for position in positions)


def _links(op: Op, gates: Collection[Tensor]) -> Iterator[Link]:
    """The inputs whose factors the op passes on to its output."""
    first = op.input(0) if op.inputs else op.output
    last_axes = {-1, len(first.shape) - 1}
    argument = op.input(1).data if op.optional(1) else None
    if op.kind in (*POOLS, *RESIZES, *_POINTWISE, *RESHAPES, "TILE") and _keeps_width(op, 0):
        yield Link(first, op.output)
    elif op.kind in (*SLICES, *SPLITS):
        yield from _links_of_cut(op)
    elif op.kind == "TRANSPOSE" and argument is not None and _keeps_width(op, 0):
        if argument[-1] in last_axes:
            yield Link(first, op.output)
    elif op.kind in REDUCTIONS and argument is not None and _keeps_width(op, 0):
        if last_axes.isdisjoint(argument.reshape(-1).tolist()):
            yield Link(first, op.output)
    elif op.kind in PADS and argument is not None and width(first):
        if _pads_neutrally(op):
            before = int(argument[-1, 0])
            yield Link(first, op.output, written=slice(before, before + width(first)))
    elif op.kind == "CONCATENATION" and all(map(width, op.operands)):
        joins_channels = op.options.get("axis", 0) in last_axes
        ends = np.cumsum([width(tensor) for tensor in op.operands]).tolist()
        for tensor, end in zip(op.operands, ends, strict=True):
            yield Link(tensor, op.output, written=slice(end - width(tensor), end) if joins_channels else _ALL_CHANNELS)
    elif op.kind in ("ADD", "SUB", *EXTREMES):
        places = [place for place in (0, 1) if place != constant_operand(op)]
        if _keeps_width(op, *places):
            yield from (Link(op.input(place), op.output) for place in places)
    elif op.kind == "MUL" and first is not op.input(1):
        # The larger side carries the factor. The other, a gate or a number, keeps a factor of 1.
        data = max(op.operands, key=lambda tensor: (tensor.data is None, tensor.size, tensor not in gates))
        if width(data) == width(op.output):
            yield Link(data, op.output)


def _links_of_cut(op: Op) -> Iterator[Link]:
    cut = cut_of(op)
    if cut is None:
        partial = partial_axes(op) if op.kind in SLICES else None
        if partial is not None and len(op.input(0).shape) - 1 not in partial and _keeps_width(op, 0):
            yield Link(op.input(0), op.output)
        return
    cuts_channels = cut.axis == len(cut.source.shape) - 1
    taken = [places if cuts_channels else range(width(cut.source)) for places in cut.places]
    keeps_last_axis = not cuts_channels or len(op.output.shape) == len(cut.source.shape)
    if width(cut.source) and keeps_last_axis and list(map(len, taken)) == list(map(width, op.outputs)):
        for places, result in zip(taken, op.outputs, strict=True):
            yield Link(cut.source, result, read=slice(places.start, places.stop, places.step))


def _pads_neutrally(op: Op) -> bool:
    """Whether its padding is right under any factor: zero, infinity, or a mirror image of the same channel."""
    if op.kind == "MIRROR_PAD":
        return _keeps_width(op, 0)
    value = op.optional(2)
    return value is None or (value.data is not None and not 0 < abs(value.values.item()) < _AS_GOOD_AS_INFINITE)
