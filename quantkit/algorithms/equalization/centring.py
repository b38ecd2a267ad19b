"""Moves the mean of each channel to zero, where the layers that read it can add it back in their biases."""

import numpy as np

from quantkit.algorithms.equalization.flow import ChannelFlow, constant_operand, input_channel_of, reads_channels
from quantkit.calibration.statistics import Channels
from quantkit.graph import codes
from quantkit.graph.model import Edges, Op, Tensor
from quantkit.kernels import Array
from quantkit.ops.layers import Layer, is_grouped, layer_of
from quantkit.ops.table import POOLS, RESIZES

_KEEPS_OFFSETS = ("ADD", "RESHAPE", "MEAN", *POOLS, *RESIZES)


def centre_channels(flow: ChannelFlow, channels: dict[str, Channels]) -> dict[Tensor, Array]:
    """Changes the biases, and the statistics to match. Returns what was subtracted from each tensor that moved."""
    edges = Edges(flow.subgraph)
    movable = _movable_tensors(flow, edges, channels)
    offsets: dict[Tensor, Array] = {}
    for op, role in flow.roles.items():
        if role == "layer" and (layer := layer_of(op)):
            restored = _response(layer, offsets[layer.data]) if layer.data in offsets else 0
            if op.output in movable and not op.activation:
                seen = channels[op.output.key]
                # Means add up along a residual stream; a tensor on its own does better with its midpoint.
                alone = all(_absorbs(flow, reader) for reader in edges.consumers[op.output])
                offsets[op.output] = (seen.low + seen.high) / 2 if alone else seen.mean
            _add_to_bias(layer, restored - offsets.get(op.output, 0))
        elif carried := [offsets[link.source] for link in flow.links.get(op, []) if link.source in offsets]:
            offsets[op.output] = np.sum(carried, axis=0)
    for tensor, offset in offsets.items():
        channels[tensor.key] = channels[tensor.key].mapped(offset)
    return offsets


def _movable_tensors(flow: ChannelFlow, edges: Edges, channels: dict[str, Channels]) -> set[Tensor]:
    """Those whose offset reaches, on every path, a layer that can add it back."""
    movable: set[Tensor] = set()
    for op in reversed(flow.subgraph.ops):
        for tensor in op.outputs:
            readers = edges.consumers[tensor]
            absorbed = all(_absorbs(flow, r) or (_carries(flow, r) and r.output in movable) for r in readers)
            if absorbed and tensor not in edges.outputs and tensor.key in channels:
                movable.add(tensor)
    return movable


def _absorbs(flow: ChannelFlow, op: Op) -> bool:
    """Whether it is a layer whose bias can undo an offset. With padding it cannot, since that stays zero."""
    layer = layer_of(op) if flow.roles.get(op) == "layer" else None
    if layer is None or not reads_channels(layer) or op.kind == "TRANSPOSE_CONV":
        return False
    return op.kind == "FULLY_CONNECTED" or layer.weights.shape[1:3] == (1, 1) or op.options["padding"] == codes.VALID


def _carries(flow: ChannelFlow, op: Op) -> bool:
    """Whether it passes an offset on to its output."""
    return op in flow.links and op.kind in _KEEPS_OFFSETS and not op.activation and constant_operand(op) is None


def _response(layer: Layer, offset: Array) -> Array:
    """What an offset on each input channel adds to each output channel."""
    weights = layer.weights.values
    if layer.op.kind == "DEPTHWISE_CONV_2D":
        return weights.sum(axis=(0, 1, 2)) * offset[input_channel_of(layer)]
    if is_grouped(layer.op):
        return (weights * offset[input_channel_of(layer)]).sum(axis=(1, 2, 3))
    return weights.reshape(len(weights), -1, len(offset)).sum(axis=1) @ offset


def _add_to_bias(layer: Layer, change: Array | int) -> None:
    if np.any(change):
        op = layer.op
        total = np.asarray(change + (layer.bias.values if layer.bias else 0), np.float32)
        name = layer.bias.name if layer.bias else f"{op.name}/bias"
        op.inputs = [
            *op.inputs[: layer.spec.bias],
            Tensor(f"{op.key}/centred", name, "float32", total.shape, data=total),
        ]
