"""Rewrites the forms that LiteRT's GPU accelerator gets wrong, or fails on, as forms that it runs correctly.

Each was found by running the op alone on the WebGPU accelerator of LiteRT 2.4.1. No weight or scale changes.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from quantkit.graph import codes
from quantkit.graph.build import Builder, new_op
from quantkit.graph.model import Edges, Model, Op, Tensor
from quantkit.ops.forms import stored_format, support_of
from quantkit.ops.layers import layer_of
from quantkit.ops.table import TABLE
from quantkit.ops.versions import options_version

_log = logging.getLogger(__name__)

_BROADCASTING_OPS = ("ADD", "SUB", "MUL", "DIV", "SQUARED_DIFFERENCE", "MAXIMUM", "MINIMUM")

_Rule = Callable[[Op, Builder, Edges], None]
"""Appends the ops that replace one to the builder, or appends nothing if that op is safe."""


def rewrite_float_ops(model: Model) -> None:
    """Replace the ops that are wrong at any precision, and whose replacements have weights to quantize."""
    _apply(model, {"LEAKY_RELU": _leaky_relu})


def rewrite_quantized_ops(model: Model) -> None:
    """Replace the unsafe ops of a finished model."""
    rules: dict[str, _Rule] = dict.fromkeys(_BROADCASTING_OPS, _broadcast_at_one_rank)
    rules["CONV_2D"] = _stride_before_pointwise
    rules["FULLY_CONNECTED"] = _read_integer_weights
    rules["ARG_MAX"] = _arg_max_of_four
    _apply(model, rules)


def _apply(model: Model, rules: dict[str, _Rule]) -> None:
    for subgraph in model.subgraphs:
        edges = Edges(subgraph)
        ops: list[Op] = []
        for op in subgraph.ops:
            build = Builder(f"{op.key}/gpu")
            if op.kind in rules:
                rules[op.kind](op, build, edges)
            if build.ops:
                _log.info("%s %s becomes %s", op.type, op.name, ", ".join(part.type for part in build.ops))
            ops += build.ops or [op]
        subgraph.ops = ops
        subgraph.prune(lambda op: op.kind == "DEQUANTIZE")


def _leaky_relu(op: Op, build: Builder, _edges: Edges) -> None:
    """The accelerator's LEAKY_RELU is right only for a slope between 0 and 1."""
    slope = op.options.get("alpha", 0.0)
    data = op.input(0)
    if 0 <= slope <= 1 or not data.is_float or not data.shape:
        return
    if data.free_dimensions[-1] == -1:  # Its PRELU needs a slope for each channel, and their number may change.
        sloped = build.op("MUL", [data, slope], [op.output.derive("sloped")]).output
        build.ops.append(new_op(op.key, "MINIMUM" if slope > 1 else "MAXIMUM", [data, sloped], op.outputs))
    else:
        slopes = build.constant(np.full(data.shape[-1], slope, np.float32))
        build.ops.append(new_op(op.key, "PRELU", [data, slopes], op.outputs))
    build.ops[:] = [replace(part, formerly=op.identities) for part in build.ops]


def _stride_before_pointwise(op: Op, build: Builder, _edges: Edges) -> None:
    """A 1x1 convolution with integer weights and a stride is wrong, so a pool of one pixel does the striding."""
    data = op.input(0)
    weights = op.input(1)
    strides = {name: op.options.get(name, 1) for name in ("strideH", "strideW")}
    if weights.quantization is None or weights.shape[1:3] != (1, 1) or max(strides.values()) == 1:
        return
    channels = data.shape[3]
    picked = _like(build, data, (*op.output.shape[:3], channels), (*op.output.dimensions[:3], channels))
    _add(build, "MAX_POOL_2D", [data], picked, padding=codes.VALID, filterHeight=1, filterWidth=1, **strides)
    options = op.options | dict.fromkeys(strides, 1)
    build.ops.append(replace(op, inputs=[picked, *op.inputs[1:]], options=options))


def _read_integer_weights(op: Op, build: Builder, edges: Edges) -> None:
    """A dense layer whose weights come from a DEQUANTIZE does not load, so it reads the integers itself.

    That is the form of the dynamic scheme. The accelerator expands the weights and computes in float, as was asked.
    """
    layer = layer_of(op, edges)
    if layer is None or layer.weights is op.input(1) or (form := stored_format(layer.weights)) is None:
        return
    version = max(options_version(layer), support_of(layer, "dynamic", form).version)
    inputs = [layer.data, layer.weights, *op.inputs[2:]]
    options = op.options | {"asymmetricQuantizeInputs": True}
    build.ops.append(replace(op, inputs=inputs, options=options, version=version))


def _broadcast_at_one_rank(op: Op, build: Builder, edges: Edges) -> None:
    """Give both operands the same rank where the accelerator would line their axes up wrongly.

    It does so for a computed int8 operand of lower rank, and for a constant column beside a matrix of any type.
    """
    rank = len(op.output.shape)
    constants = [tensor for tensor in op.operands if _is_constant(tensor, edges)]
    if rank == 2 and any(_is_column(tensor) for tensor in constants):
        operands = _raised(build, op.operands, 3)
        result = _with_leading_axes(build, op.output, 1)
        build.ops.append(replace(op, inputs=list(operands), outputs=[result]))
        _reshape(build, result, op.output)
    elif any(len(tensor.shape) < rank and tensor not in constants for tensor in op.operands):
        operands = _raised(build, op.operands, rank)
        build.ops.append(replace(op, inputs=list(operands)))


def _arg_max_of_four(op: Op, build: Builder, _edges: Edges) -> None:
    """ARG_MAX over a last axis of two is wrong. Repeating the two changes nothing, since the first largest wins."""
    data = op.input(0)
    axis = op.input(1).data
    last = len(data.shape) - 1
    if data.dimensions[-1:] != (2,) or axis is None or axis.item() not in (last, -1):
        return
    repeated = _like(build, data, (*data.shape[:-1], 4), (*data.dimensions[:-1], 4))
    _add(build, "CONCATENATION", [data, data], repeated, axis=last)
    build.ops.append(replace(op, inputs=[repeated, op.input(1)]))


def _is_constant(tensor: Tensor, edges: Edges) -> bool:
    """Narrow constants behind a DEQUANTIZE count, since the accelerator expands them as it loads."""
    producer = edges.producer.get(tensor)
    stored = producer.input(0) if producer and producer.kind == "DEQUANTIZE" else tensor
    return stored.data is not None


def _is_column(tensor: Tensor) -> bool:
    return len(tensor.shape) == 2 and tensor.shape[0] > 1 and tensor.shape[1] == 1


def _raised(build: Builder, tensors: Sequence[Tensor], rank: int) -> list[Tensor]:
    """The tensors with axes of size 1 added in front, up to the rank."""
    results = []
    for tensor in tensors:
        missing = rank - len(tensor.shape)
        if not missing:
            results.append(tensor)
            continue
        result = _with_leading_axes(build, tensor, missing)
        if tensor.data is not None:
            result.data = tensor.data.reshape(result.shape)
        else:
            _reshape(build, tensor, result)
        results.append(result)
    return results


def _reshape(build: Builder, tensor: Tensor, result: Tensor) -> None:
    """Add or remove leading axes of size 1."""
    if result.free_dimensions.count(-1) <= 1:
        _add(build, "RESHAPE", [tensor, np.array(result.free_dimensions, np.int32)], result)
    elif len(result.shape) < len(tensor.shape):
        # RESHAPE can infer only one size. These two ops need none, but the accelerator leaves them to the CPU.
        _add(build, "SQUEEZE", [tensor], result, squeezeDims=[0])
    else:
        for _ in range(len(result.shape) - len(tensor.shape) - 1):
            tensor = _add(build, "EXPAND_DIMS", [tensor, 0], _with_leading_axes(build, tensor, 1))
        _add(build, "EXPAND_DIMS", [tensor, 0], result)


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


def _add(build: Builder, kind: str, inputs: Sequence[object], result: Tensor, **options: object) -> Tensor:
    """Append an op that only moves values, at the version that their type needs."""
    op = build.op(kind, inputs, [result], **options)
    if result.dtype in ("int8", "int16"):
        op.version = TABLE[kind].support(result.dtype).version
    return result
