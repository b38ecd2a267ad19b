"""Rewrites ops that XNNPACK does not take in int8 into equal ones that it does. Every tensor stays."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from quantkit.graph import codes
from quantkit.graph.build import Builder, new_op
from quantkit.graph.model import Edges, Model, Op, Tensor
from quantkit.kernels import Array

# A larger window would cost more in weights than it saves in time.
_LARGEST_POOL = 49


def rewrite_for_xnnpack(model: Model) -> None:
    for subgraph in model.subgraphs:
        ops: list[Op] = []
        for op in subgraph.ops:
            build = Builder(op.key)
            last = _RULES[op.kind](op, build) if op.kind in _RULES and _is_image(op.input(0)) else None
            ops += [replace(part, formerly=op.identities) for part in (*build.ops, last)] if last else [op]
        subgraph.ops = ops


def _is_image(tensor: Tensor) -> bool:
    return (
        tensor.is_float and tensor.data is None and len(tensor.shape) == 4 and (tensor.shape_signature or (0,))[-1] >= 0
    )


def _depthwise(key: str, data: Tensor, result: Tensor, weights: Array, bias: float, **options: int) -> Op:
    def constant(name: str, values: Array) -> Tensor:
        return Tensor(
            f"{key}/{name}", f"{result.name}/{name}", data.dtype, values.shape, data=values.astype(np.float32)
        )

    inputs = [data, constant("weights", weights), constant("bias", np.full(data.shape[-1], bias))]
    options = {"padding": codes.VALID, "strideH": 1, "strideW": 1, "depthMultiplier": 1} | options
    return new_op(key, "DEPTHWISE_CONV_2D", inputs, [result], **options)


def _hard_swish(op: Op, build: Builder) -> Op:
    """x * clamp(x / 6 + 1 / 2). Saturation does the clamping, and unlike HARD_SWISH this form can be equalized."""
    data, line, gate = op.input(0), op.output.derive("line"), op.output.derive("gate")
    build.ops.append(_depthwise(f"{op.key}/line", data, line, np.full((1, 1, 1, data.shape[-1]), 1 / 6), 0.5))
    build.ops.append(new_op(f"{op.key}/gate", "RELU_0_TO_1", [line], [gate]))
    return new_op(op.key, "MUL", [data, gate], op.outputs)


def gate_floors(tensor: Tensor, edges: Edges) -> Array | None:
    """If only a rewritten HARD_SWISH reads the tensor: for each channel, the value below which its gate is shut."""
    readers = edges.consumers[tensor]
    if [op.kind for op in readers] != ["DEPTHWISE_CONV_2D", "MUL"] or tensor in edges.outputs:
        return None
    line, product = readers
    if line.key != f"{product.key}/line":
        return None
    return -line.input(2).values / line.input(1).values.reshape(-1)


def _prelu(op: Op, build: Builder) -> Op | None:
    """x + relu((alpha - 1) * x), which holds while alpha is at most 1."""
    data, alpha = op.input(0), op.input(1)
    if alpha.data is None or not alpha.is_float or math.prod(alpha.shape[:-1]) != 1 or not alpha.data.max() <= 1:
        return None
    weights = np.broadcast_to(alpha.data.reshape(-1) - 1, (1, 1, 1, data.shape[-1]))
    lift = op.output.derive("lift")
    build.ops.append(_depthwise(f"{op.key}/lift", data, lift, weights, 0, fusedActivationFunction=codes.RELU))
    return new_op(op.key, "ADD", [data, lift], op.outputs)


def _average_pool(op: Op, build: Builder) -> Op | None:
    """A depthwise layer, which also has an output scale of its own. It would count padding, so there must be none."""
    data, window = op.input(0), (op.options["filterHeight"], op.options["filterWidth"])
    strides = op.options["strideH"], op.options["strideW"]
    sizes = (data.shape_signature or data.shape)[1:3]
    tiles = window == strides and all(size > 0 and size % step == 0 for size, step in zip(sizes, strides, strict=True))
    if math.prod(window) > _LARGEST_POOL or not (op.options["padding"] == codes.VALID or tiles):
        return None
    weights = np.full((1, *window, data.shape[-1]), 1 / math.prod(window))
    options = {"strideH": strides[0], "strideW": strides[1], "fusedActivationFunction": op.activation}
    return _depthwise(op.key, data, op.output, weights, 0, **options)


_RULES: dict[str, Callable[[Op, Builder], Op | None]] = {
    "HARD_SWISH": _hard_swish,
    "PRELU": _prelu,
    "AVERAGE_POOL_2D": _average_pool,
}
