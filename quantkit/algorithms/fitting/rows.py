"""Any layer as a batch of matrix products: rows of input values, times weights, give rows of outputs."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quantkit.graph import codes
from quantkit.kernels import Array
from quantkit.kernels.patches import Window, patch_pixels
from quantkit.ops.layers import Layer


@dataclass(frozen=True)
class Rows:
    """The data that one layer is fitted to. The rows of one sample are adjacent."""

    inputs: Array
    """[group, row, input]: what the layer reads, less its mean, which the bias answers for."""
    mean: Array
    wanted: Array | None
    """[group, row, output]: what the float layer gave, after its activation."""
    float_inputs: Array | None
    """What the float layer read, if `inputs` are the quantized layer's. They are not centred."""

    @classmethod
    def centring(cls, inputs: Array, wanted: Array | None = None, float_inputs: Array | None = None) -> "Rows":
        """It changes `inputs` in place."""
        mean = column_sums(inputs) / inputs.shape[1]
        inputs -= mean
        return cls(inputs, mean, wanted, float_inputs)


class Picked(NamedTuple):
    """The rows that are taken of one sample."""

    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    positions: Array
    """In the layer's output."""


def group_count(layer: Layer) -> int:
    """How many separate matrix products the layer is."""
    if layer.op.kind == "DEPTHWISE_CONV_2D":
        return layer.data.shape[-1]
    return layer.data.shape[-1] // layer.weights.shape[-1] if layer.op.kind == "CONV_2D" else 1


def choose_positions(output_shape: tuple[int, ...], channels: int, most: int, random: np.random.Generator) -> Array:
    """Which rows of an output to take: all, or a random choice in order."""
    count = math.prod(output_shape) // channels
    return np.arange(count) if count <= most else np.sort(random.choice(count, most, replace=False))


def input_channels(layer: Layer) -> int:
    return layer.width if layer.op.kind == "FULLY_CONNECTED" else layer.data.shape[-1]


def input_pixels(layer: Layer, picks: Sequence[Picked]) -> list[Array]:
    """For each sample, [row, tap]: the pixels that the layer multiplies for these positions of its output."""
    pixels = []
    for shapes, alike in itertools.groupby(picks, lambda pick: (pick.input_shape, pick.output_shape)):
        positions = [pick.positions for pick in alike]
        ends = np.cumsum([len(own) for own in positions])
        pixels += np.split(_pixels(layer, *shapes, np.concatenate(positions)), ends[:-1])
    return pixels


def output_pixels(picks: Sequence[Picked]) -> list[Array]:
    return [pick.positions[:, None] for pick in picks]


def input_rows(layer: Layer, found: Array) -> Array:
    """From the [row, tap, channel] values at those pixels to [group, row, input]."""
    groups = group_count(layer)
    by_group = found.reshape(*found.shape[:2], groups, found.shape[2] // groups).transpose(2, 0, 1, 3)
    return by_group.reshape(groups, len(found), layer.width)


def _pixels(layer: Layer, input_shape: tuple[int, ...], output_shape: tuple[int, ...], positions: Array) -> Array:
    """[position, tap]: where in its input the layer reads."""
    op = layer.op
    if op.kind == "FULLY_CONNECTED":
        return positions[:, None]
    window = Window(
        (layer.weights.shape[1], layer.weights.shape[2]),
        (op.options["strideH"], op.options["strideW"]),
        (op.options.get("dilationHFactor", 1), op.options.get("dilationWFactor", 1)),
        op.options.get("padding", codes.SAME) == codes.SAME,
        op.kind == "TRANSPOSE_CONV",
    )
    is_pointwise = window == Window((1, 1))
    return positions[:, None] if is_pointwise else patch_pixels(window, input_shape, output_shape, positions)


def output_rows(layer: Layer, found: Array) -> Array:
    """The same for its output's values, to [group, row, output]."""
    groups = group_count(layer)
    return np.ascontiguousarray(found.reshape(len(found), groups, layer.channels // groups).swapaxes(0, 1))


def for_products(rows: Array) -> Array:
    """The same rows with each group's adjacent in memory, as BLAS needs.

    A depthwise layer has many rows of a few inputs, so it is several times quicker with the rows innermost.
    """
    return rows if rows.flags.c_contiguous else np.ascontiguousarray(rows.swapaxes(1, 2)).swapaxes(1, 2)


def column_sums(rows: Array) -> Array:
    """As a matrix product, which is several times quicker than `sum` along that axis."""
    return np.ones((1, rows.shape[1]), np.float32) @ rows


def to_grouped(rows: Array, groups: int) -> Array:
    """From a row per output channel to [group, input, output]."""
    return np.ascontiguousarray(rows.reshape(groups, -1, rows.shape[1]).swapaxes(1, 2))


def from_grouped(grouped: Array) -> Array:
    """The inverse of `to_grouped`."""
    return grouped.swapaxes(1, 2).reshape(-1, grouped.shape[1])
