"""Replaces single ops with equal ones that quantize better. Each keeps its output tensor and its key."""

import struct
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from quantkit.graph import codes
from quantkit.graph.build import Builder, new_op
from quantkit.graph.model import Op, Subgraph
from quantkit.passes.pools import global_pool
from quantkit.passes.settings import Settings

MEDIAPIPE_TRANSPOSE_CONV = "Convolution2DTransposeBias"
# A smaller table is not worth the reshapes.
_MIN_EMBEDDING = 4096
# These run in integers as they are, so an accelerator that takes them but not their replacements keeps them.
_OPTIONAL = ("AVERAGE_POOL_2D", "BATCH_MATMUL", "GATHER")


def substitute_ops(subgraph: Subgraph, settings: Settings) -> None:
    """A rule returns the op that writes the output, or None if it does not apply. It builds any that go before."""
    rules = _FOR_WEIGHTS | _FOR_ACTIVATIONS if settings.integers else _FOR_WEIGHTS
    ops: list[Op] = []
    for op in subgraph.ops:
        applies = op.type in rules and op.outputs and op.input(0).is_float and op.output.is_float
        build = Builder(op.key)
        last = rules[op.type](op, build) if applies else None
        parts = [*build.ops, last] if last else []
        if parts and (op.kind not in _OPTIONAL or settings.allows_replacing(op.kind, [part.kind for part in parts])):
            ops += (replace(part, formerly=op.identities) for part in parts)
        else:
            ops.append(op)
    subgraph.ops = ops


def _transposed_convolution(op: Op, build: Builder) -> Op | None:
    """MediaPipe's form runs only under XNNPACK, and only in float."""
    if len(op.custom_options) < 12 or not op.output.is_static:
        return None
    padding, stride_w, stride_h = struct.unpack_from("<3i", op.custom_options)
    data, weights, bias = op.inputs
    options = {"padding": codes.SAME if padding == 1 else codes.VALID, "strideW": stride_w, "strideH": stride_h}
    builtin = new_op(
        op.key, "TRANSPOSE_CONV", [build.constant(op.output.shape), weights, data, bias], op.outputs, **options
    )
    builtin.version = 3
    return builtin


def _matrix_product(op: Op, build: Builder) -> Op | None:
    """FULLY_CONNECTED has a scale per channel; BATCH_MATMUL runs those wrongly."""
    data = op.input(0)
    weights = op.input(1)
    if weights.data is None or not weights.is_float or op.options.get("adjX") or len(weights.shape) > len(data.shape):
        return None
    if weights.size != weights.shape[-2] * weights.shape[-1]:
        return None
    matrix = weights.data.reshape(weights.shape[-2:])
    is_by_rows = bool(op.options.get("adjY"))
    rows = np.ascontiguousarray(matrix if is_by_rows else matrix.T)
    transposed = weights.derive(f"rows{int(is_by_rows)}", data=rows, shape=rows.shape, shape_signature=None)
    dense = new_op(op.key, "FULLY_CONNECTED", [data, transposed, None], op.outputs, keepNumDims=True)
    dense.version = 5
    return dense


def _embedding(op: Op, build: Builder) -> Op | None:
    """EMBEDDING_LOOKUP can have a scale per row; GATHER has one for the whole table."""
    table, ids = op.operands
    shape = op.output.dimensions
    is_embedding = table.data is not None and len(table.shape) == 2 and table.size >= _MIN_EMBEDDING
    if not is_embedding or ids.dtype != "int32" or any(op.options.values()) or not shape or shape.count(-1) > 1:
        return None
    flat = build("RESHAPE", ids, [-1], shape=[ids.size], dtype="int32")
    rows = build("EMBEDDING_LOOKUP", flat, table, shape=[ids.size, table.shape[1]])
    rows.name = f"{op.name}/rows"
    if -1 in shape:
        flat.shape_signature = (-1,)
        rows.shape_signature = (-1, table.shape[1])
    return new_op(op.key, "RESHAPE", [rows, build.constant(shape)], op.outputs)


def _division(op: Op, build: Builder) -> Op | None:
    """Every runtime has an integer MUL, and the integer DIV is slow and imprecise."""
    divisor = op.input(1).data
    if divisor is None or not (np.abs(divisor) > 1e-30).all():
        return None
    inverse = build.constant(np.asarray(1 / divisor))
    return new_op(op.key, "MUL", [op.input(0), inverse], op.outputs, fusedActivationFunction=op.activation)


def _square(op: Op, build: Builder) -> Op | None:
    """SQUARE and POW have no integer kernels."""
    if op.kind == "POW":
        exponent = op.input(1).data
        if exponent is None or exponent.size != 1 or exponent.item() != 2:
            return None
    return new_op(op.key, "MUL", [op.input(0)] * 2, op.outputs) if op.input(0).shape == op.output.shape else None


def _negation(op: Op, build: Builder) -> Op | None:
    """The integer NEG ignores scales and zero points."""
    return new_op(op.key, "MUL", [op.input(0), build.constant(-1.0)], op.outputs)


_Rule = Callable[[Op, Builder], Op | None]
_FOR_WEIGHTS: dict[str, _Rule] = {
    MEDIAPIPE_TRANSPOSE_CONV: _transposed_convolution,
    "BATCH_MATMUL": _matrix_product,
    "GATHER": _embedding,
}
_FOR_ACTIVATIONS: dict[str, _Rule] = {
    "AVERAGE_POOL_2D": global_pool,
    "DIV": _division,
    "SQUARE": _square,
    "POW": _square,
    "NEG": _negation,
}
