"""Per-channel multipliers where an integer layer meets a float op.

A layer norm's output, and the residual stream that a transformer's layers write to, have a few huge channels.
Neither can pass a factor on, but one more float MUL beside the cast can undo it.
"""

import numpy as np

from quantkit.algorithms.channel_flow import ChannelFlow, constant_operand, reads_channels, width
from quantkit.graph.build import new_op
from quantkit.graph.model import FLOAT, Edges, Op, Tensor
from quantkit.ops.layers import layer_of
from quantkit.plan.plan import Plan


def insert_gains(flow: ChannelFlow, plan: Plan) -> list[Op]:
    """Adds multipliers of 1 to tensors that can take no factor without, and returns them. The flow is then stale."""
    subgraph = flow.subgraph
    edges, ops, gains = Edges(subgraph), [], []

    def is_integer_layer(op: Op) -> bool:
        layer = layer_of(op)
        return bool(layer and not layer.is_lookup and layer.weights.is_float and op.output.key in plan.written)

    for op in subgraph.ops:
        ops.append(op)
        if len(op.outputs) != 1 or width(op.output) < 2 or flow.of(op.output).any():
            continue
        tensor, readers = op.output, edges.consumers[op.output]
        if tensor.key not in plan.written:
            takers = [r for r in readers if is_integer_layer(r) and (layer := layer_of(r)) and reads_channels(layer)]
            if len(takers) == len(readers) and _has_own_gain(op, edges):
                continue
        elif (
            is_integer_layer(op)
            and tensor not in edges.outputs
            and not any(_reads_integers(r, tensor, plan) for r in readers)
        ):
            takers = readers
        else:
            continue
        if takers:
            scaled = tensor.derive("equalized")
            ones = Tensor(f"{scaled.key}/gain", f"{scaled.name}/gain", FLOAT, (width(tensor),))
            ones.data = np.ones(ones.shape, np.float32)
            gains.append(new_op(f"{op.key}/equalized", "MUL", [tensor, ones], [scaled]))
            ops.append(gains[-1])
            for taker in takers:
                taker.inputs = [scaled if item is tensor else item for item in taker.inputs]
    subgraph.ops = ops
    return gains


def _reads_integers(op: Op, tensor: Tensor, plan: Plan) -> bool:
    return any((op.key, position) in plan.read for position, item in enumerate(op.inputs) if item is tensor)


def _has_own_gain(op: Op, edges: Edges) -> bool:
    """Whether it ends a layer norm whose gain and offset can take the factors themselves."""
    if op.kind == "ADD" and (place := constant_operand(op)) is not None and edges.only_consumer(op.input(1 - place)):
        op = edges.producer.get(op.input(1 - place), op)
    return op.kind == "MUL" and constant_operand(op) is not None
