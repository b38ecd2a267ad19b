"""Which part of its inputs an op needs for a part of its output, along the height and the width of an image."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from quantkit.graph import codes
from quantkit.graph.model import Op, Tensor
from quantkit.kernels import Array
from quantkit.ops.table import CASTS, CONVOLUTIONS, ELEMENTWISE, POOLS, RESHAPES


class Boxes(NamedTuple):
    """A rectangle for each of some stripes. Both arrays have a row for each stripe, and a column for each axis."""

    start: Array
    stop: Array

    @property
    def lengths(self) -> Array:
        return self.stop - self.start

    @property
    def areas(self) -> Array:
        return self.lengths.prod(axis=-1)

    def hull(self, other: "Boxes") -> "Boxes":
        return Boxes(np.minimum(self.start, other.start), np.maximum(self.stop, other.stop))

    def within(self, sides: Array) -> "Boxes":
        return Boxes(self.start.clip(0, sides), self.stop.clip(0, sides))


def is_image(tensor: Tensor) -> bool:
    """A signal of the shape [batch, length, channels] counts as an image of one row."""
    return len(tensor.shape) in (3, 4) and math.prod(tensor.shape[1:-1]) > 1


def sides_of(image: Tensor) -> Array:
    return np.array((1, *image.shape[1:-1])[-2:])


def on_axes(image: Tensor, batch: Any, sides: Array, channels: Any) -> list[Any]:
    """A value for each of its axes, from one for each side."""
    return [batch, *sides.tolist()[4 - len(image.shape) :], channels]


@dataclass(frozen=True)
class Window:
    """How an op slides over its images. Each array holds a number for the height and one for the width."""

    images: tuple[Tensor, ...]
    """The inputs that it slides over. It takes any other whole."""
    stride: Array
    extent: Array
    margin: Array
    """The padding before the first row and column."""
    turns: bool = False
    """Whether it makes a row of a column, or a column of a row."""

    def reach(self, results: Boxes) -> Boxes:
        """What those results are computed from. It passes the image's edges where that is padded."""
        if self.turns:
            return Boxes(results.start[:, ::-1], results.stop[:, ::-1])
        start = results.start * self.stride - self.margin
        return Boxes(start, start + (results.lengths - 1) * self.stride + self.extent)


def window_of(op: Op) -> Window | None:
    """None if the op cannot compute a part of its output from a part of its inputs, with the very same results."""
    if not op.outputs or not is_image(op.output) or not op.computed or any(t.is_variable for t in op.operands):
        return None
    channel_axes = (len(op.output.shape) - 1, -1)
    if op.kind in (*CONVOLUTIONS, *POOLS):
        return _sliding(op)
    if op.kind in RESHAPES:
        return _reshaping(op)
    if op.kind in ("PAD", "PADV2") and op.input(1).data is not None:
        return _pointwise([op.input(0)], np.array([0, *op.input(1).values[1:-1, 0]][-2:]))
    if op.kind == "FULLY_CONNECTED" and op.input(0).shape[:-1] == op.output.shape[:-1]:
        return _pointwise([op.input(0)])
    if op.kind == "GATHER" and len(op.input(0).shape) == 1:  # An activation that is looked up in a table.
        return _pointwise([op.input(1)])
    if op.kind == "SPLIT" and op.input(0).data is not None and op.input(0).values.item() in channel_axes:
        return _pointwise([op.input(1)])
    if op.kind in (*ELEMENTWISE, *CASTS) or (op.kind == "CONCATENATION" and op.options.get("axis") in channel_axes):
        # Broadcasting lines the last axes up. An operand must then have both sides of the output, or neither.
        rank = len(op.output.shape)
        images = [tensor for tensor in dict.fromkeys(op.operands) if math.prod(tensor.shape[1 - rank : -1]) > 1]
        are_whole = all(len(image.shape) == rank and image.shape[1:-1] == op.output.shape[1:-1] for image in images)
        return _pointwise(images) if are_whole else None
    return None


def _pointwise(images: list[Tensor], margin: Array | int = 0) -> Window:
    one = np.ones(2, np.int64)
    return Window(tuple(images), one, one, one * margin)


def _reshaping(op: Op) -> Window | None:
    """Converters put a signal into a row or a column for each convolution and pool, and take it out again."""
    source, result = op.input(0), op.output
    if not is_image(source) or (source.shape[0], source.shape[-1]) != (result.shape[0], result.shape[-1]):
        return None
    if np.array_equal(sides_of(source), sides_of(result)):
        return _pointwise([source])
    return replace(_pointwise([source]), turns=True) if 1 in sides_of(source) and 1 in sides_of(result) else None


def _sliding(op: Op) -> Window | None:
    def both(option: str) -> Array:
        return np.array([op.options.get(option.format(side), 1) for side in "HW"])

    image = op.input(0)
    stride = both("stride{}")
    if op.kind in POOLS:
        extent = np.array([op.options["filterHeight"], op.options["filterWidth"]])
    else:
        extent = (sides_of(op.input(1)) - 1) * both("dilation{}Factor") + 1
    padding = ((sides_of(op.output) - 1) * stride + extent - sides_of(image)).clip(0)
    if op.options.get("padding", codes.SAME) == codes.VALID:
        padding[:] = 0
    # An average leaves its padding out of the count, which no PAD can imitate.
    if op.kind == "AVERAGE_POOL_2D" and padding.any():
        return None
    return Window((image,), stride, extent, padding // 2)
