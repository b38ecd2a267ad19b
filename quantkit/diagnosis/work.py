"""Estimates of running time that read no clock, so that what depends on them is reproducible."""

from quantkit.graph.model import Model, Op
from quantkit.ops import recurrent
from quantkit.ops.layers import layer_of

# In multiply-adds: moving one value through memory, and starting one op.
PER_VALUE = 8
PER_OP = 20_000


def op_work(op: Op) -> int:
    """In multiply-adds, with its memory traffic and its start counted as such."""
    values = sum(tensor.size for tensor in (*op.operands, *op.outputs) if tensor.data is None)
    products = 0
    if (layer := layer_of(op)) and not layer.is_lookup:
        products = layer.data.size * layer.weights.size // max(layer.data.shape[-1:] or (1,))
        if op.kind != "TRANSPOSE_CONV":
            products = op.output.size * layer.width
    elif op.kind == "BATCH_MATMUL":
        products = op.output.size * max(op.input(0).shape[-2:], default=1)
    elif op.kind in recurrent.FUSED:
        steps = op.input(0).size // max((*op.input(0).shape[-1:], 1))
        products = steps * sum(tensor.size for tensor in op.operands if tensor.data is not None)
    return PER_OP + PER_VALUE * values + products


def model_work(model: Model) -> int:
    return max(sum(map(op_work, model.ops())), 1)


def constant_bytes(model: Model) -> int:
    return sum(t.data.nbytes for subgraph in model.subgraphs for t in subgraph.tensors() if t.data is not None)
