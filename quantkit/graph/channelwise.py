"""A factor and an offset for each channel, as a depthwise layer.

In integers that is exact, since each channel's weight has a scale of its own and the bias has 32 bits. The constants
of a MUL and an ADD would be rounded to one scale for all channels, and the value between the two ops rounded again.
"""

import math

import numpy as np

from quantkit.graph import codes
from quantkit.graph.build import Builder, new_op
from quantkit.graph.model import Op, Tensor
from quantkit.kernels import Array


def depthwise(key: str, data: Tensor, result: Tensor, weights: Array, bias: Array | float, **options: int) -> Op:
    """By default it has stride 1 and no padding. The tensors must have four axes."""

    def constant(name: str, values: Array) -> Tensor:
        stored = np.ascontiguousarray(values, np.float32)
        return Tensor(f"{key}/{name}", f"{result.name}/{name}", data.dtype, stored.shape, data=stored)

    inputs = [data, constant("weights", weights), constant("bias", np.broadcast_to(bias, data.shape[-1]))]
    options = {"padding": codes.VALID, "strideH": 1, "strideW": 1, "depthMultiplier": 1} | options
    return new_op(key, "DEPTHWISE_CONV_2D", inputs, [result], **options)


def channelwise(
    key: str, data: Tensor, result: Tensor, factors: Array | float = 1.0, offsets: Array | float = 0.0, **options: int
) -> list[Op]:
    """The layer, which gets the key, between reshapes unless the data has four axes. See `can_be_rows`."""
    weights = np.broadcast_to(factors, (1, 1, 1, data.shape[-1]))
    if len(data.shape) == 4:
        return [depthwise(key, data, result, weights, offsets, **options)]
    rows = as_rows(data.derive("rows", key=f"{key}/rows"))
    scaled = as_rows(result.derive("scaled", key=f"{key}/scaled"))
    return [reshape(data, rows), depthwise(key, rows, scaled, weights, offsets, **options), reshape(scaled, result)]


def can_be_rows(tensor: Tensor) -> bool:
    """Whether it has a fixed number of channels, and a shape that a RESHAPE can restore."""
    sizes = tensor.dimensions
    return len(sizes) > 1 and tensor.free_dimensions[-1] > 1 and sizes.count(-1) <= 1 and tensor.size > 0


def is_image(tensor: Tensor) -> bool:
    """Whether a depthwise layer could read it: a float activation of four axes, with a fixed number of channels."""
    return tensor.is_float and tensor.data is None and len(tensor.shape) == 4 and tensor.free_dimensions[-1] >= 0


def as_rows(fresh: Tensor, width: int | None = None) -> Tensor:
    """A tensor that no op uses yet, with the shape [1, rows, 1, channels]."""
    width = width or fresh.shape[-1]
    shape = (1, math.prod(fresh.shape[:-1]), 1, width)
    signature = None if fresh.is_static else (1, -1, 1, width)
    free_axes = frozenset([1] if fresh.free_axes else [])
    return Tensor(fresh.key, fresh.name, fresh.dtype, shape, signature, free_axes=free_axes)


def reshape(source: Tensor, result: Tensor) -> Op:
    key = f"{result.key}/reshape"
    return new_op(key, "RESHAPE", [source, Builder(key).constant(list(result.dimensions))], [result])
