"""Finds activations of the form x * gate(x), such as SiLU, or GELU and hard swish once they are written as products.

A gate may start with a depthwise layer that scales and shifts each channel. Only that layer then needs the true values
of x, so x can carry a factor for each channel.
"""

from dataclasses import dataclass

from quantkit.graph import codes
from quantkit.graph.model import Edges, Op, Tensor
from quantkit.kernels import Array
from quantkit.ops.layers import Layer, layer_of
from quantkit.ops.table import EXTREMES, TABLE

SQUASHES = ("LOGISTIC", "TANH", "RELU6", "RELU_0_TO_1")
_ELEMENTWISE = ("ADD", "SUB", "MUL", *EXTREMES, *SQUASHES)
# GELU as a product is six ops deep. The limit keeps a long chain of other arithmetic from being walked at every MUL.
_MAX_DEPTH = 32


@dataclass(frozen=True, eq=False)
class Gate:
    """Nothing but its ops and its product reads the data, or a value within the gate."""

    data: Tensor
    ops: list[Op]
    """They compute the gate from the data, in running order."""
    product: Op
    layer: Layer | None
    """The first of the ops, if that is a depthwise layer. The others then read the data only through it."""


def gate_of(product: Op, edges: Edges) -> Gate | None:
    """The gate that the op applies, if it is the product of one."""
    if product.kind != "MUL":
        return None
    for data, result in (product.operands, product.operands[::-1]):
        ops = _ops_between(data, result, edges)
        tensors = [data, *(op.output for op in ops)]
        readers = {reader for tensor in tensors for reader in edges.consumers[tensor]}
        if not ops or readers != {*ops, product} or not edges.outputs.isdisjoint(tensors):
            continue
        if not any(map(layer_of, ops)):
            return Gate(data, ops, product, None)
        if len(edges.consumers[data]) == 2:
            return Gate(data, ops, product, layer_of(ops[0]))
    return None


def _ops_between(data: Tensor, result: Tensor, edges: Edges) -> list[Op]:
    """In running order. Empty unless each value of the result depends only on the same value of the data."""
    found: dict[Op, None] = {}

    def visit(tensor: Tensor, depth: int = 0) -> bool:
        if tensor is data or (tensor.data is not None and tensor.size == 1):
            return True
        op = edges.producer.get(tensor)
        if op is None or tensor.shape != data.shape or depth > _MAX_DEPTH:
            return False
        operands_qualify = (visit(operand, depth + 1) for operand in op.operands)
        if op in found or _scales_channels(op, data) or (op.kind in _ELEMENTWISE and all(operands_qualify)):
            found[op] = None
        return op in found

    return list(found) if visit(result) else []


def _scales_channels(op: Op, data: Tensor) -> bool:
    layer = layer_of(op) if op.kind == "DEPTHWISE_CONV_2D" and op.input(0) is data else None
    return layer is not None and layer.width == 1 and layer.weights.is_float


def gate_floors(tensor: Tensor, edges: Edges) -> Array | None:
    """If the tensor is the data of a gate with a layer: for each channel, the value below which the gate is shut.

    The product is zero below that, so the tensor may saturate there.
    """
    while (reader := edges.only_consumer(tensor)) and reader.kind == "RESHAPE":
        if reader.output.shape[-1:] != tensor.shape[-1:]:
            return None
        tensor = reader.output
    readers = edges.consumers[tensor]
    gate = gate_of(readers[1], edges) if [op.kind for op in readers] == ["DEPTHWISE_CONV_2D", "MUL"] else None
    if gate is None or gate.layer is None or (shut := _shut_below(gate)) is None:
        return None
    slopes = gate.layer.weights.values.reshape(-1)
    offsets = gate.layer.bias.values if gate.layer.bias else 0.0
    return (shut - offsets) / slopes if (slopes > 0).all() else None


def _shut_below(gate: Gate) -> float | None:
    """The output of the gate's layer at which the gate reaches zero, if it does."""
    layer, *rest = gate.ops
    kinds = [op.kind for op in rest]
    if layer.activation == codes.RELU_N1_TO_1:  # GELU as a product clamps its input where its gate has shut.
        return -1.0 if any(kind == "GELU" for kind, _, _ in layer.formerly) else None
    if layer.activation == codes.RELU6 and not rest:
        return 0.0
    if not layer.activation and kinds in (["LOGISTIC"], ["RELU_0_TO_1"]):
        return TABLE[kinds[0]].visible["int8"].low
    return None
