"""Any layer as a batch of matrix products: rows of input values, times weights, give rows of outputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.graph import codes
from quantkit.kernels import Array
from quantkit.kernels.patches import Window, patch_pixels, patches
from quantkit.ops.layers import Layer

RowReader = Callable[[Array, float], Array]
"""From a layer's input, and the value that its padding holds, to [group, position, input] in the input's own type."""


@dataclass(frozen=True)
class Rows:
    """The data that one layer is fitted to. The rows of one sample are adjacent."""

    inputs: Array
    """[group, row, input]: what the layer reads."""
    wanted: Array | None = None
    """[group, row, output]: what the float layer gave, after its activation."""
    float_inputs: Array | None = None
    """What the float layer read, if `inputs` are the quantized layer's."""


def group_count(layer: Layer) -> int:
    """How many separate matrix products the layer is."""
    if layer.op.kind == "DEPTHWISE_CONV_2D":
        return layer.data.shape[-1]
    return layer.data.shape[-1] // layer.weights.shape[-1] if layer.op.kind == "CONV_2D" else 1


def choose_positions(output_shape: tuple[int, ...], channels: int, most: int, random: np.random.Generator) -> Array:
    """Which rows of an output to take: all, or a random choice in order."""
    count = math.prod(output_shape) // channels
    return np.arange(count) if count <= most else np.sort(random.choice(count, most, replace=False))


def row_reader(
    layer: Layer, input_shape: tuple[int, ...], output_shape: tuple[int, ...], positions: Array
) -> RowReader:
    """Reads the input values that the layer multiplies for these positions of its output."""
    op = layer.op
    groups = group_count(layer)
    if op.kind == "FULLY_CONNECTED":
        return lambda value, _: value.reshape(1, -1, layer.width)[:, positions]
    window = Window(
        (layer.weights.shape[1], layer.weights.shape[2]),
        (op.options["strideH"], op.options["strideW"]),
        (op.options.get("dilationHFactor", 1), op.options.get("dilationWFactor", 1)),
        op.options.get("padding", codes.SAME) == codes.SAME,
        op.kind == "TRANSPOSE_CONV",
    )
    is_pointwise = window == Window((1, 1))
    pixels = positions[:, None] if is_pointwise else patch_pixels(window, input_shape, output_shape, positions)

    def read(value: Array, padding: float) -> Array:
        by_group = patches(value, pixels, padding).reshape(*pixels.shape, groups, -1).transpose(2, 0, 1, 3)
        return by_group.reshape(groups, len(positions), layer.width)

    return read


def output_rows(layer: Layer, value: Array, positions: Array) -> Array:
    """[group, position, output]"""
    groups = group_count(layer)
    return value.reshape(-1, groups, layer.channels // groups)[positions].swapaxes(0, 1)


def joined_rows(parts: Sequence[Array]) -> Array:
    """The rows of several samples. Each group's are adjacent in memory, however the parts lie, as BLAS needs."""
    groups, _, width = parts[0].shape
    joined = np.empty((groups, sum(part.shape[1] for part in parts), width), parts[0].dtype)
    return np.concatenate(parts, axis=1, out=joined)


def to_grouped(rows: Array, groups: int) -> Array:
    """From a row per output channel to [group, input, output]."""
    return np.ascontiguousarray(rows.reshape(groups, -1, rows.shape[1]).swapaxes(1, 2))


def from_grouped(grouped: Array) -> Array:
    """The inverse of `to_grouped`."""
    return grouped.swapaxes(1, 2).reshape(-1, grouped.shape[1])
