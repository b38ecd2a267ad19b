"""Estimates of running time that read no clock, so that what depends on them is reproducible."""

import math
from collections.abc import Collection, Mapping

from quantkit.graph.model import Model, Op
from quantkit.ops.layers import Layer
from quantkit.ops.table import weight_spec
from quantkit.plan.plan import Choice

# In multiply-adds: moving one value through memory, and starting one op.
PER_VALUE = 8
PER_OP = 20_000
# Sending one call to a worker and measuring its outputs.
PER_CALL = 3e6
# Writing and loading one byte of a model, and one op.
_LOADING_A_BYTE = 50
_LOADING_AN_OP = 2_000_000


def op_work(op: Op) -> int:
    """In multiply-adds, with its memory traffic and its start counted as such."""
    values = sum(tensor.size for tensor in (*op.operands, *op.outputs) if tensor.data is None)
    return PER_OP + PER_VALUE * values + multiplications(op)


def multiplications(op: Op) -> int:
    """Those of a layer or a product of matrices. Any other op has few beside these, and counts as none."""
    if len(op.operands) < 2 or not op.outputs:
        return 0
    data, weights = op.operands[:2]
    if (spec := weight_spec(op)) and spec.bias is not None:
        is_whole = op.optional(spec.data) and weights.size and spec.axis < len(weights.shape)
        return _of_layer(Layer(op, spec, weights)) if is_whole else 0
    if op.kind == "BATCH_MATMUL":
        summed = data.shape[-2:][:1] if op.options.get("adjX") else data.shape[-1:]
        return op.output.size * max(summed, default=1)
    if op.kind in ("CONV_3D", "CONV_3D_TRANSPOSE"):
        # The filter's last axis is the output's channels, or the input's if it is transposed.
        wide = op.output if op.kind == "CONV_3D" else op.operands[:3][-1]
        return wide.size * math.prod(weights.shape[:-1])
    if op.kind.endswith(("LSTM", "RNN", "SVDF")):
        matrices = (tensor for tensor in op.operands[1:] if len(tensor.shape) == 2 and not tensor.is_variable)
        return math.prod(data.shape[:-1]) * sum(matrix.size for matrix in matrices)
    return 0


def _of_layer(layer: Layer) -> int:
    if layer.op.kind == "TRANSPOSE_CONV":
        return layer.data.size * layer.weights.size // max((*layer.data.shape[-1:], 1))
    return layer.op.output.size * layer.width


def arithmetic_share(model: Model, choices: Mapping[str, Choice], precisions: Collection[str]) -> float | None:
    """The percentage of a float model's multiplications that a plan gives these precisions. None if it has none."""
    counts = [(multiplications(op), choices[op.key].precision) for op in model.ops() if op.key in choices]
    # A part of the model may have come quantized.
    counts += [
        (multiplications(op), op.operands[0].dtype.removeprefix("u"))
        for op in model.ops()
        if op.key not in choices and op.operands and op.operands[0].affine
    ]
    total = sum(count for count, _ in counts)
    narrow = sum(count for count, precision in counts if precision in precisions)
    return 100 * narrow / total if total else None


def model_work(model: Model) -> int:
    return max(sum(map(op_work, model.ops())), 1)


def loading_work(model: Model) -> int:
    return _LOADING_A_BYTE * constant_bytes(model) + _LOADING_AN_OP * sum(len(graph.ops) for graph in model.subgraphs)


def constant_bytes(model: Model) -> int:
    return sum(t.data.nbytes for subgraph in model.subgraphs for t in subgraph.tensors() if t.data is not None)
