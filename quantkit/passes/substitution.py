"""Replaces single ops with equal ones that quantize better."""

import struct

import numpy as np

from quantkit.graph import codes
from quantkit.graph.model import Op
from quantkit.graph.rewriting import Rewrite, on_floats, rule

MEDIAPIPE_TRANSPOSE_CONV = "Convolution2DTransposeBias"
# A smaller table is not worth the reshapes.
_MIN_EMBEDDING = 4096
# The inverse of a smaller divisor is too near the limit of float32.
_MIN_DIVISOR = 1e-30
# MediaPipe's options: the padding, in which 1 is SAME, and the strides along the width and the height.
_MEDIAPIPE_OPTIONS = struct.Struct("<3i")


@rule(MEDIAPIPE_TRANSPOSE_CONV, scope="", when=on_floats)
def builtin_transposed_convolution(op: Op, build: Rewrite) -> None:
    """MediaPipe's form runs only under XNNPACK, and only in float."""
    if len(op.custom_options) < _MEDIAPIPE_OPTIONS.size or not op.output.is_static:
        return
    padding, stride_w, stride_h = _MEDIAPIPE_OPTIONS.unpack_from(op.custom_options)
    data, weights, bias = op.inputs
    options = {"padding": codes.SAME if padding == 1 else codes.VALID, "strideW": stride_w, "strideH": stride_h}
    build.op("TRANSPOSE_CONV", [op.output.shape, weights, data, bias], op.outputs, **options)


@rule("BATCH_MATMUL", when=on_floats)
def matmul_as_dense(op: Op, build: Rewrite) -> None:
    """FULLY_CONNECTED has a scale per channel; BATCH_MATMUL runs those wrongly."""
    data, weights = op.operands
    if weights.data is None or not weights.is_float or op.options.get("adjX") or len(weights.shape) > len(data.shape):
        return
    if weights.size != weights.shape[-2] * weights.shape[-1]:
        return
    matrix = weights.data.reshape(weights.shape[-2:])
    is_by_rows = bool(op.options.get("adjY"))
    rows = np.ascontiguousarray(matrix if is_by_rows else matrix.T)
    transposed = weights.derive(f"rows{int(is_by_rows)}", data=rows, shape=rows.shape, shape_signature=None)
    build.op("FULLY_CONNECTED", [data, transposed, None], op.outputs, keepNumDims=True)


@rule("FULLY_CONNECTED", when=on_floats)
def dense_as_matmul(op: Op, build: Rewrite) -> None:
    """Converters write an attention's products as dense layers, whose integer kernels need constant weights."""
    data, weights = op.input(0), op.input(1)
    writer = build.edges.producer.get(weights)
    is_plain = not (op.optional(2) or op.activation) and weights.is_float and len(weights.shape) == 2
    if writer is None or writer.kind == "DEQUANTIZE" or not is_plain or data.shape[-1:] != weights.shape[-1:]:
        return
    if len(data.shape) == len(op.output.shape) > 1:
        build.op("BATCH_MATMUL", [data, weights], op.outputs, adjY=True)
    elif op.output.dimensions[-1] > 0 and len(data.shape) > 2:
        product = op.output.derive("product", shape=(*data.shape[:-1], weights.shape[0]), free_axes=data.free_axes)
        product.shape_signature = data.shape_signature and (*data.dimensions[:-1], weights.shape[0])
        build.op("BATCH_MATMUL", [data, weights], [product], adjY=True)
        build.op("RESHAPE", [product, [-1, weights.shape[0]]], op.outputs)


@rule("GATHER", scope="", when=on_floats)
def gather_as_lookup(op: Op, build: Rewrite) -> None:
    """EMBEDDING_LOOKUP can have a scale per row; GATHER has one for the whole table."""
    table, ids = op.operands
    shape = op.output.dimensions
    is_embedding = table.data is not None and len(table.shape) == 2 and table.size >= _MIN_EMBEDDING
    if not is_embedding or ids.dtype != "int32" or any(op.options.values()) or not shape or shape.count(-1) > 1:
        return
    flat = build("RESHAPE", ids, [-1], shape=[ids.size], dtype="int32")
    rows = build("EMBEDDING_LOOKUP", flat, table, shape=[ids.size, table.shape[1]])
    rows.name = f"{op.name}/rows"
    if -1 in shape:
        flat.shape_signature = (-1,)
        rows.shape_signature = (-1, table.shape[1])
    build.op("RESHAPE", [rows, shape], op.outputs)


@rule("DIV", scope="", when=on_floats)
def division(op: Op, build: Rewrite) -> None:
    """Every runtime has an integer MUL, and the integer DIV is slow and imprecise."""
    divisor = op.input(1).data
    if divisor is not None and (np.abs(divisor) > _MIN_DIVISOR).all():
        build.op("MUL", [op.input(0), 1 / divisor], op.outputs, fusedActivationFunction=op.activation)


@rule("SQUARE", "POW", when=on_floats)
def square(op: Op, build: Rewrite) -> None:
    """SQUARE and POW have no integer kernels."""
    exponent = op.input(1).data if op.kind == "POW" else np.array(2)
    if exponent is not None and exponent.size == 1 and exponent.item() == 2 and op.input(0).shape == op.output.shape:
        build.op("MUL", [op.input(0)] * 2, op.outputs)


@rule("NEG", scope="", when=on_floats)
def negation(op: Op, build: Rewrite) -> None:
    """The integer NEG ignores scales and zero points."""
    build.op("MUL", [op.input(0), -1.0], op.outputs)
