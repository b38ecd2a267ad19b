"""Which part of its inputs an op needs for a part of its output, along the height and the width of an image."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quantkit.graph import codes
from quantkit.graph.model import Op, Tensor
from quantkit.kernels import Array
from quantkit.ops.table import CASTS, CONVOLUTIONS, ELEMENTWISE, POOLS

_RANK = 4
_CHANNEL_AXES = (3, -1)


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


def sides_of(image: Tensor) -> Array:
    return np.array(image.shape[1:3])


@dataclass(frozen=True)
class Window:
    """How an op slides over its images. Each array holds a number for the height and one for the width."""

    images: tuple[Tensor, ...]
    """The inputs that it slides over. It takes any other whole."""
    stride: Array
    extent: Array
    margin: Array
    """The padding before the first row and column."""

    def reach(self, results: Boxes) -> Boxes:
        """What those results are computed from. It passes the image's edges where that is padded."""
        start = results.start * self.stride - self.margin
        return Boxes(start, start + (results.lengths - 1) * self.stride + self.extent)


def window_of(op: Op) -> Window | None:
    """None if the op cannot compute a part of its output from a part of its inputs, with the very same results."""
    if not op.outputs or len(op.output.shape) != _RANK or sides_of(op.output).prod() <= 1:
        return None
    if any(tensor.is_variable for tensor in op.operands):
        return None
    if op.kind in (*CONVOLUTIONS, *POOLS):
        return _sliding(op)
    if op.kind in ("PAD", "PADV2") and op.input(1).data is not None:
        return _pointwise([op.input(0)], op.input(1).values[1:3, 0])
    if op.kind == "GATHER" and len(op.input(0).shape) == 1:  # An activation that is looked up in a table.
        return _pointwise([op.input(1)])
    if op.kind == "SPLIT" and op.input(0).data is not None and op.input(0).values.item() in _CHANNEL_AXES:
        return _pointwise([op.input(1)])
    if op.kind in (*ELEMENTWISE, *CASTS) or (op.kind == "CONCATENATION" and op.options.get("axis") in _CHANNEL_AXES):
        images = [tensor for tensor in dict.fromkeys(op.operands) if np.prod(tensor.shape[-3:-1]) > 1]
        are_whole = all(len(image.shape) == _RANK and image.shape[1:3] == op.output.shape[1:3] for image in images)
        return _pointwise(images) if are_whole and op.computed else None
    return None


def _pointwise(images: list[Tensor], margin: Array | int = 0) -> Window:
    one = np.ones(2, np.int64)
    return Window(tuple(images), one, one, one * margin)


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
