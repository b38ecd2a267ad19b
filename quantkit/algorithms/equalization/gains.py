"""Per-channel multipliers where an integer layer meets a float op.

A layer norm's output, and the residual stream that a transformer's layers write to, have a few huge channels.
Neither can pass a factor on, but one more float MUL beside the cast can undo it.
"""

import numpy as np

from quantkit.algorithms.equalization.channel_flow import ChannelFlow, constant_operand, reads_channels, width
from quantkit.graph.build import new_op
from quantkit.graph.model import FLOAT, Edges, Op, Tensor
from quantkit.ops.layers import Layer, layer_of
from quantkit.plan.plan import Plan


def insert_gains(flow: ChannelFlow, plan: Plan) -> list[Op]:
    """Adds multipliers of 1 to tensors that can take no factor without, and returns them. The flow is then stale."""
    edges = Edges(flow.subgraph)
    ops = []
    gains = []
    for op in flow.subgraph.ops:
        ops.append(op)
        is_stuck = len(op.outputs) == 1 and width(op.output) > 1 and not flow.of(op.output).any()
        if is_stuck and (readers := _readers_across_a_cast(op, edges, plan)):
            gains.append(_gain_for(op, readers))
            ops.append(gains[-1])
    flow.subgraph.ops = ops
    return gains


def _readers_across_a_cast(op: Op, edges: Edges, plan: Plan) -> list[Op]:
    """The integer layers that read a float op's output, or the float ops that read an integer layer's."""
    tensor = op.output
    readers = edges.consumers[tensor]
    if tensor.key not in plan.written:
        layers = [reader for reader in readers if (layer := _integer_layer(reader, plan)) and reads_channels(layer)]
        return [] if len(layers) == len(readers) and _has_own_gain(op, edges) else layers
    only_floats_read_it = not any(_reads_integers(reader, tensor, plan) for reader in readers)
    return readers if _integer_layer(op, plan) and tensor not in edges.outputs and only_floats_read_it else []


def _gain_for(op: Op, readers: list[Op]) -> Op:
    """A MUL by ones on the op's output, which these readers then read."""
    tensor = op.output
    scaled = tensor.derive("equalized")
    ones = np.ones(width(tensor), np.float32)
    factors = Tensor(f"{scaled.key}/gain", f"{scaled.name}/gain", FLOAT, ones.shape, data=ones)
    for reader in readers:
        reader.inputs = [scaled if item is tensor else item for item in reader.inputs]
    return new_op(f"{op.key}/equalized", "MUL", [tensor, factors], [scaled])


def _integer_layer(op: Op, plan: Plan) -> Layer | None:
    layer = layer_of(op)
    return layer if layer and not layer.is_lookup and layer.weights.is_float and op.output.key in plan.written else None


def _reads_integers(op: Op, tensor: Tensor, plan: Plan) -> bool:
    return any((op.key, position) in plan.read for position, item in enumerate(op.inputs) if item is tensor)


def _has_own_gain(op: Op, edges: Edges) -> bool:
    """Whether it ends a layer norm whose gain and offset can take the factors themselves."""
    if op.kind == "ADD" and (place := constant_operand(op)) is not None and edges.only_consumer(op.input(1 - place)):
        op = edges.producer.get(op.input(1 - place), op)
    return op.kind == "MUL" and constant_operand(op) is not None
