"""Rewrites the forms that LiteRT's GPU accelerator gets wrong, or fails on, as forms that it runs correctly.

Each was found by running the op alone on the WebGPU accelerator of LiteRT 2.4.1. No weight or scale changes.
"""

import numpy as np

from quantkit.graph import codes
from quantkit.graph.build import Builder
from quantkit.graph.model import UNSTAMPED, Edges, Op, Tensor
from quantkit.graph.rewriting import Rewrite, rule
from quantkit.ops.layers import layer_of, stored_format
from quantkit.ops.table import ARITHMETIC, EXTREMES


@rule("LEAKY_RELU", scope="gpu")
def leaky_relu(op: Op, build: Rewrite) -> None:
    """The accelerator's LEAKY_RELU is right only for a slope between 0 and 1."""
    slope = op.options.get("alpha", 0.0)
    data = op.input(0)
    if 0 <= slope <= 1 or not data.is_float or not data.shape:
        return
    if data.free_dimensions[-1] == -1:  # Its PRELU needs a slope for each channel, and their number may change.
        sloped = build.op("MUL", [data, slope], [op.output.derive("sloped")]).output
        build.op("MINIMUM" if slope > 1 else "MAXIMUM", [data, sloped], op.outputs)
    else:
        build.op("PRELU", [data, np.full(data.shape[-1], slope, np.float32)], op.outputs)


@rule("CONV_2D", scope="gpu")
def stride_before_pointwise(op: Op, build: Rewrite) -> None:
    """A 1x1 convolution with integer weights and a stride is wrong, so a pool of one pixel does the striding."""
    data = op.input(0)
    weights = op.input(1)
    strides = {name: op.options.get(name, 1) for name in ("strideH", "strideW")}
    if weights.quantization is None or weights.shape[1:3] != (1, 1) or max(strides.values()) == 1:
        return
    channels = data.shape[3]
    picked = _like(build, data, (*op.output.shape[:3], channels), (*op.output.dimensions[:3], channels))
    build.op("MAX_POOL_2D", [data], [picked], padding=codes.VALID, filterHeight=1, filterWidth=1, **strides)
    options = op.options | dict.fromkeys(strides, 1)
    build.changed(inputs=[picked, *op.inputs[1:]], options=options)


@rule("FULLY_CONNECTED", scope="gpu")
def read_integer_weights(op: Op, build: Rewrite) -> None:
    """A dense layer whose weights come from a DEQUANTIZE does not load, so it reads the integers itself.

    That is the form of the dynamic scheme. The accelerator expands the weights and computes in float, as was asked.
    """
    layer = layer_of(op, build.edges)
    if layer and layer.weights is not op.input(1) and stored_format(layer.weights):
        options = op.options | {"asymmetricQuantizeInputs": True}
        build.changed(inputs=[layer.data, layer.weights, *op.inputs[2:]], options=options, version=UNSTAMPED)


@rule(*ARITHMETIC, *EXTREMES, "SQUARED_DIFFERENCE", scope="gpu")
def broadcast_at_one_rank(op: Op, build: Rewrite) -> None:
    """Give both operands the same rank where the accelerator would line their axes up wrongly.

    It does so for a computed int8 operand of lower rank, and for a constant column beside a matrix of any type.
    """
    rank = len(op.output.shape)
    constants = [tensor for tensor in op.operands if _is_constant(tensor, build.edges)]
    if rank == 2 and any(_is_column(tensor) for tensor in constants):
        operands = [_raised(build, tensor, 3) for tensor in op.operands]
        result = _with_leading_axes(build, op.output, 1)
        build.changed(inputs=operands, outputs=[result])
        _reshape(build, result, op.output)
    elif any(len(tensor.shape) < rank and tensor not in constants for tensor in op.operands):
        build.changed(inputs=[_raised(build, tensor, rank) for tensor in op.operands])


@rule("ARG_MAX", scope="gpu")
def arg_max_of_four(op: Op, build: Rewrite) -> None:
    """ARG_MAX over a last axis of two is wrong. Repeating the two changes nothing, since the first largest wins."""
    data = op.input(0)
    axis = op.input(1).data
    last = len(data.shape) - 1
    if data.dimensions[-1:] != (2,) or axis is None or axis.item() not in (last, -1):
        return
    repeated = _like(build, data, (*data.shape[:-1], 4), (*data.dimensions[:-1], 4))
    build.op("CONCATENATION", [data, data], [repeated], axis=last)
    build.changed(inputs=[repeated, op.input(1)])


def _is_constant(tensor: Tensor, edges: Edges) -> bool:
    """Narrow constants behind a DEQUANTIZE count, since the accelerator expands them as it loads."""
    producer = edges.producer.get(tensor)
    stored = producer.input(0) if producer and producer.kind == "DEQUANTIZE" else tensor
    return stored.data is not None


def _is_column(tensor: Tensor) -> bool:
    return len(tensor.shape) == 2 and tensor.shape[0] > 1 and tensor.shape[1] == 1


def _raised(build: Builder, tensor: Tensor, rank: int) -> Tensor:
    """The tensor with axes of size 1 added in front, up to the rank."""
    if len(tensor.shape) == rank:
        return tensor
    result = _with_leading_axes(build, tensor, rank - len(tensor.shape))
    if tensor.data is not None:
        result.data = tensor.data.reshape(result.shape)
    else:
        _reshape(build, tensor, result)
    return result


def _reshape(build: Builder, tensor: Tensor, result: Tensor) -> None:
    """Add or remove leading axes of size 1."""
    if result.free_dimensions.count(-1) <= 1:
        build.op("RESHAPE", [tensor, np.array(result.free_dimensions, np.int32)], [result])
    elif len(result.shape) < len(tensor.shape):
        # RESHAPE can infer only one size. These two ops need none, but the accelerator leaves them to the CPU.
        build.op("SQUEEZE", [tensor], [result], squeezeDims=[0])
    else:
        for _ in range(len(result.shape) - len(tensor.shape) - 1):
            tensor = build.op("EXPAND_DIMS", [tensor, 0], [_with_leading_axes(build, tensor, 1)]).output
        build.op("EXPAND_DIMS", [tensor, 0], [result])


def _with_leading_axes(build: Builder, tensor: Tensor, count: int) -> Tensor:
    ones = (1,) * count
    raised = _like(build, tensor, (*ones, *tensor.shape), (*ones, *tensor.dimensions))
    raised.free_axes = frozenset(axis + count for axis in tensor.free_axes)
    return raised


def _like(build: Builder, tensor: Tensor, shape: tuple[int, ...], dimensions: tuple[int, ...]) -> Tensor:
    """A new tensor with the type and scale of another. `dimensions` has -1 for each axis that may change."""
    fresh = build.tensor(shape, tensor.dtype)
    fresh.shape_signature = dimensions if -1 in dimensions else None
    fresh.quantization = tensor.quantization
    return fresh


FLOAT_RULES = (leaky_relu,)
"""For the ops that are wrong at any precision, and whose replacements have weights to quantize."""
QUANTIZED_RULES = (stride_before_pointwise, read_integer_weights, broadcast_at_one_rank, arg_max_of_four)
