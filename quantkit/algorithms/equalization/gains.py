"""Per-channel multipliers where an integer layer meets a wider op.

A layer norm's output, and the residual stream that a transformer's layers write to, have a few huge channels.
Neither can pass a factor on, but one more wide MUL beside the cast can undo it.
"""

import numpy as np

from quantkit.algorithms.equalization.flow import ChannelFlow, constant_operand, reads_channels, width
from quantkit.graph.build import new_op
from quantkit.graph.model import FLOAT, Edges, Op, Tensor
from quantkit.kernels.affine import Affine
from quantkit.ops.layers import Layer, layer_of
from quantkit.plan.plan import Plan

_TYPES = ("int8", "int16", "float")
_SUFFIX = "/equalized"


def insert_gains(flow: ChannelFlow, plan: Plan) -> dict[Op, str]:
    """Adds multipliers of 1 to tensors that can take no factor without. The flow is then stale.

    It returns them with their precisions.
    """
    edges = Edges(flow.subgraph)
    ops = []
    gains = {}
    for op in flow.subgraph.ops:
        ops.append(op)
        is_stuck = len(op.outputs) == 1 and width(op.output) > 1 and not flow.of(op.output).any()
        if is_stuck and (readers := _readers_across_a_cast(op, edges, plan)):
            sides = [_written(op.output, plan), *(_read(reader, op.output, plan) for reader in readers)]
            ops.append(_gain_for(op, readers))
            gains[ops[-1]] = _TYPES[max(sides)]
    flow.subgraph.ops = ops
    return gains


def is_gain(op: Op) -> bool:
    return op.key.endswith(_SUFFIX)


def _readers_across_a_cast(op: Op, edges: Edges, plan: Plan) -> list[Op]:
    """The integer layers that read a wider op's output, or the wider ops that read an integer layer's."""
    tensor = op.output
    readers = edges.consumers[tensor]
    written = _written(tensor, plan)
    if _integer_layer(op, plan):
        all_are_wider = all(_read(reader, tensor, plan) > written for reader in readers)
        return readers if all_are_wider and tensor not in edges.outputs else []
    narrower = [reader for reader in readers if _read(reader, tensor, plan) < written]
    layers = [reader for reader in narrower if (layer := _integer_layer(reader, plan)) and reads_channels(layer)]
    return [] if len(layers) == len(readers) and _has_own_gain(op, edges) else layers


def _gain_for(op: Op, readers: list[Op]) -> Op:
    """A MUL by ones on the op's output, which these readers then read."""
    tensor = op.output
    scaled = tensor.derive("equalized")
    ones = np.ones(width(tensor), np.float32)
    factors = Tensor(f"{scaled.key}/gain", f"{scaled.name}/gain", FLOAT, ones.shape, data=ones)
    for reader in readers:
        reader.inputs = [scaled if item is tensor else item for item in reader.inputs]
    return new_op(op.key + _SUFFIX, "MUL", [tensor, factors], [scaled])


def _integer_layer(op: Op, plan: Plan) -> Layer | None:
    layer = layer_of(op)
    return layer if layer and not layer.is_lookup and layer.weights.is_float and op.output.key in plan.written else None


def _rank(affine: Affine | None) -> int:
    """The place of its type in `_TYPES`."""
    return _TYPES.index(affine.dtype.removeprefix("u") if affine else "float")


def _written(tensor: Tensor, plan: Plan) -> int:
    return _rank(plan.written.get(tensor.key))


def _read(op: Op, tensor: Tensor, plan: Plan) -> int:
    return min(_rank(plan.read.get((op.key, position))) for position, item in enumerate(op.inputs) if item is tensor)


def _has_own_gain(op: Op, edges: Edges) -> bool:
    """Whether it ends a layer norm whose gain and offset can take the factors themselves."""
    if op.kind == "ADD" and (place := constant_operand(op)) is not None and edges.only_consumer(op.input(1 - place)):
        op = edges.producer.get(op.input(1 - place), op)
    return op.kind == "MUL" and constant_operand(op) is not None
