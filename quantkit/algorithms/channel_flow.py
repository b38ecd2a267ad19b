"""Which channels must take the same factor for the float function to stay as it is.

Channels lie on the last axis. Each gets a number, and numbers are joined wherever an op passes a positive factor
through. Number 0 stands for the channels that must keep a factor of 1.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np

from quantkit.graph import codes
from quantkit.graph.model import Model, Op, Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.ops.layers import Layer, layer_of

FIXED = 0
_SPATIAL = ("MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
_POINTWISE = ("RELU", "LEAKY_RELU", "PRELU", "ABS")
_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
# RELU6 passes a factor only in channels that never reach 6, which the statistics decide.
_HOMOGENEOUS = (codes.NO_ACTIVATION, codes.RELU, codes.RELU6)

Role = Literal["layer", "gain", "passes"]
"""How an op takes part: through its weights, through a constant multiplier, or by passing factors on."""
Link = tuple[Tensor, slice]
"""An input, and the output channels that its channels become."""


def width(tensor: Tensor) -> int:
    """The number of channels, or 0 if the tensor has no fixed channel axis."""
    usable = tensor.is_float and tensor.data is None and len(tensor.shape) > 1
    return max((tensor.shape_signature or tensor.shape)[-1], 0) if usable else 0


def constant_operand(op: Op) -> int | None:
    """The position of a constant that has one value per channel."""
    places = [place for place, t in enumerate(op.operands) if t.data is not None and t.shape[-1:] == (t.size,)]
    return places[0] if len(places) == 1 and op.input(places[0]).size == width(op.output) else None


def shared_weights(model: Model) -> set[Op]:
    """The layers whose weights another op reads too, so that changing them would store them twice."""

    def address(tensor: Tensor) -> int:
        return tensor.values.__array_interface__["data"][0]

    uses = Counter(address(t) for op in model.ops() for t in set(op.operands) if t.data is not None and t.size)
    return {op for op in model.ops() if (layer := layer_of(op)) and uses[address(layer.weights)] > 1}


class ChannelFlow:
    def __init__(self, model: Model, subgraph: Subgraph) -> None:
        self.subgraph = subgraph
        self.roles: dict[Op, Role] = {}
        self.links: dict[Op, list[Link]] = {}
        self._shared = shared_weights(model)
        self._starts: dict[Tensor, int] = {}
        self._parents = [FIXED]
        self._fix([*subgraph.inputs, *subgraph.outputs])
        for op in subgraph.ops:
            self._add(op)
        roots = np.array([self._root(number) for number in range(len(self._parents))])
        distinct, dense = np.unique(roots, return_inverse=True)
        self.count = len(distinct)
        self.numbers = {tensor: dense[start : start + width(tensor)] for tensor, start in self._starts.items()}

    def of(self, tensor: Tensor) -> Array:
        return self.numbers.get(tensor, np.zeros(width(tensor), np.int64))

    def _add(self, op: Op) -> None:
        if op.kind in ("SHAPE", "RANK"):
            return
        untouched = {*op.operands, *op.outputs}
        if len(op.outputs) == 1 and width(op.output) and op.activation in _HOMOGENEOUS:
            layer = layer_of(op)
            as_declared = layer and layer.channels == width(op.output)  # The runtime corrects a stale shape.
            if layer and as_declared and layer.weights.is_float and not layer.is_lookup and op not in self._shared:
                self.roles[op] = "layer"
                untouched -= {op.output, *([layer.data] if reads_channels(layer) else [])}
            elif op.kind == "MUL" and (place := constant_operand(op)) is not None and self._alike(op, 1 - place):
                self.roles[op] = "gain"
                untouched.clear()
            elif links := list(self._links(op)):
                self.roles[op], self.links[op] = "passes", links
                untouched -= {op.output, *(tensor for tensor, _ in links)}
                for tensor, part in links:
                    self._join(self._range(tensor), self._range(op.output)[part])
        for tensor in (*op.operands, *op.outputs):
            self._range(tensor)
        self._fix(untouched)

    @staticmethod
    def _alike(op: Op, *positions: int) -> bool:
        return all(width(op.input(position)) == width(op.output) for position in positions)

    def _links(self, op: Op) -> Iterator[Link]:
        whole, first = slice(None), op.input(0) if op.inputs else op.output
        last_axes = {-1, len(first.shape) - 1}
        argument = op.input(1).data if op.optional(1) else None
        if op.kind in (*_SPATIAL, *_POINTWISE, *_RESHAPES) and self._alike(op, 0):
            yield first, whole
        elif op.kind in _REDUCTIONS and argument is not None and self._alike(op, 0):
            if last_axes.isdisjoint(argument.reshape(-1).tolist()):
                yield first, whole
        elif op.kind in ("PAD", "PADV2", "MIRROR_PAD") and argument is not None and width(first):
            pad_value = op.optional(2)
            # Zero and infinity are the values that no factor changes.
            neutral = not pad_value or (pad_value.data is not None and not 0 < abs(pad_value.values.item()) < 1e30)
            if neutral and (op.kind != "MIRROR_PAD" or self._alike(op, 0)):
                yield first, slice(int(argument[-1, 0]), int(argument[-1, 0]) + width(first))
        elif op.kind == "CONCATENATION" and all(map(width, op.operands)):
            ends = np.cumsum([width(tensor) for tensor in op.operands]).tolist()
            for tensor, end in zip(op.operands, ends, strict=True):
                yield tensor, slice(end - width(tensor), end) if op.options.get("axis", 0) in last_axes else whole
        elif op.kind in ("ADD", "SUB", "MAXIMUM", "MINIMUM"):
            places = [place for place in (0, 1) if place != constant_operand(op)]
            if self._alike(op, *places):
                yield from ((op.input(place), whole) for place in places)
        elif op.kind == "MUL" and first is not op.input(1):
            # One side carries the factor. The other, a gate or a number, keeps 1.
            data = max(op.operands, key=lambda tensor: (tensor.data is None, tensor.size))
            if width(data) == width(op.output):
                yield data, whole

    def _range(self, tensor: Tensor) -> range:
        if tensor not in self._starts and width(tensor):
            self._starts[tensor] = len(self._parents)
            self._parents += range(len(self._parents), len(self._parents) + width(tensor))
        return range(self._starts.get(tensor, 0), self._starts.get(tensor, 0) + width(tensor))

    def _root(self, number: int) -> int:
        while self._parents[number] != number:
            self._parents[number] = self._parents[self._parents[number]]
            number = self._parents[number]
        return number

    def _join(self, first: Iterable[int], second: Iterable[int]) -> None:
        for pair in zip(first, second, strict=True):
            low, high = sorted(map(self._root, pair))
            self._parents[high] = low

    def _fix(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._join(self._range(tensor), [FIXED] * width(tensor))


def reads_channels(layer: Layer) -> bool:
    """Whether each weight meets one channel of the input. A dense layer may flatten its input instead."""
    if layer.op.kind == "DEPTHWISE_CONV_2D":
        return bool(width(layer.data))
    return width(layer.data) == layer.weights.shape[-1]


def input_channel_of(layer: Layer) -> Array:
    """For each index on the weights' last axis, the input channel that it meets."""
    return np.arange(layer.weights.shape[-1]) * width(layer.data) // layer.weights.shape[-1]
