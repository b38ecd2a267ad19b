"""Gives a residual stream dense layers at its ends, where no weights are there to take a rotation.

An encoder's stream may start after a convolution's activation, and end at an output. The new layers are the identity
until a rotation is folded into them.
"""

import numpy as np

from quantkit.algorithms.rotation.stream import NotRotatable
from quantkit.analysis.streams import MOVES_ROWS, has_width, is_residual_sum, table_of, token_stream
from quantkit.graph.build import new_op
from quantkit.graph.model import FLOAT, Edges, Op, Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.ops.table import ARITHMETIC
from quantkit.passes.inlining import COMPOSITE


def small_layer(key: str, data: Tensor, values: Array, result: Tensor) -> Op:
    weights = Tensor(f"{key}/weights", f"{result.name}/weights", FLOAT, values.shape, data=values)
    return new_op(key, "FULLY_CONNECTED", [data, weights, None], [result], keepNumDims=True)


def stream_start(subgraph: Subgraph) -> Tensor:
    """The first sum of a dense layer's result and something else of its size, or else the largest table's rows."""
    edges = Edges(subgraph)

    def is_from_layer(tensor: Tensor) -> bool:
        writer = edges.producer.get(tensor)
        if writer and writer.kind == "RESHAPE":
            return is_from_layer(writer.input(0))
        return writer is not None and writer.kind == "FULLY_CONNECTED"

    sums = (op.output for op in subgraph.ops if is_residual_sum(op) and any(map(is_from_layer, op.operands)))
    tables = {op.output: table.size for op in subgraph.ops if (table := table_of(op))}
    if (start := next(sums, None) or max(tables, key=tables.__getitem__, default=None)) is None:
        raise NotRotatable("it has no residual stream")
    return start


def add_end_layers(subgraph: Subgraph, start: Tensor) -> list[str]:
    """For the stream that holds this tensor. Returns the keys of the new layers."""
    width = start.shape[-1]
    edges = Edges(subgraph)
    # A norm's result belongs to the stream, whether or not that norm is a composite.
    normed = [op.output for op in subgraph.ops if op.kind == COMPOSITE and _keeps_rows(op, width)]
    members = token_stream(subgraph.ops, edges, width, [start, *normed])
    added = []

    def layer(data: Tensor, result: Tensor) -> Op:
        added.append(f"{result.key}/turn")
        return small_layer(added[-1], data, np.eye(width, dtype=np.float32), result)

    for tensor in (tensor for tensor in subgraph.tensors() if tensor in members):
        writer = edges.producer.get(tensor)
        if not (writer and _can_write_turned(writer, width)):
            turned = tensor.derive("turned")
            subgraph.substitute({tensor: turned})
            subgraph.ops.insert(subgraph.ops.index(writer) + 1 if writer else 0, layer(tensor, turned))
        elif tensor in subgraph.outputs:
            inner, outputs = tensor.derive("turned"), subgraph.outputs
            subgraph.substitute({tensor: inner})
            writer.outputs = [inner]
            subgraph.outputs = outputs
            subgraph.ops.append(layer(inner, tensor))
    return added


def _keeps_rows(op: Op, width: int) -> bool:
    return len(op.computed) == len(op.outputs) == 1 and has_width(op.output, width) and has_width(op.computed[0], width)


def _can_write_turned(op: Op, width: int) -> bool:
    if op.kind in (*MOVES_ROWS, COMPOSITE):
        return _keeps_rows(op, width)
    return bool(table_of(op)) or (op.kind in ("FULLY_CONNECTED", *ARITHMETIC) and not op.activation)
