"""Computes a layer a few output channels at a time, so that Micro need unpack only a part of its narrow weights."""

import math
from collections.abc import Mapping

from quantkit.graph.build import new_op
from quantkit.graph.memory import Scratch, live_bytes, ram_bytes
from quantkit.graph.model import Model, Op, Subgraph
from quantkit.graph.rewriting import Rewrite, apply_rules, rule
from quantkit.ops.layers import layer_of
from quantkit.targets.plain_layers import channels_of, join_channels

_KINDS = ("CONV_2D", "FULLY_CONNECTED")
# Vendors' kernels are quickest on multiples of this many channels.
_CHANNEL_STEP = 8
# Stripes may follow, and their records then take some of the room.
_SHARE_OF_ROOM = 0.85
# Where the activations alone fill the room, the weights still get this share of it, and stripes must do the rest.
_LEAST_SHARE = 0.125


def piece_widths(subgraph: Subgraph, scratch: Scratch, room: int) -> dict[str, int]:
    """By the key of each layer whose unpacked weights do not fit into the room, the channels of one piece."""
    alive = live_bytes(subgraph)
    # A budget that is out of reach does not call for ever smaller pieces.
    room = max(room, max(alive, default=0) // 2)
    widths = {}
    for op, live in zip(subgraph.ops, alive, strict=True):
        layer = layer_of(op) if op.kind in _KINDS else None
        if layer and scratch(op) and live + scratch(op) > _SHARE_OF_ROOM * room:
            allowed = max(_SHARE_OF_ROOM * room - live - ram_bytes(op.output), _LEAST_SHARE * room)
            most = max(int(allowed / layer.width) // _CHANNEL_STEP, 1) * _CHANNEL_STEP
            even = math.ceil(layer.channels / math.ceil(layer.channels / most) / _CHANNEL_STEP) * _CHANNEL_STEP
            # A piece of one channel would have one scale, for which a dense kernel rounds in another way.
            if even < layer.channels and layer.channels % even != 1:
                widths[op.key] = even
    return widths


def split_layers(model: Model, widths: Mapping[str, int]) -> None:
    @rule(*_KINDS, scope="piece", when=lambda op: op.key in widths)
    def in_pieces(op: Op, build: Rewrite) -> None:
        results = []
        for start in range(0, op.output.shape[-1], widths[op.key]):
            channels = slice(start, start + widths[op.key])
            weights, *bias = (tensor and channels_of(build, tensor, channels) for tensor in op.inputs[1:])
            assert weights
            results.append(build.like(op.output, (*op.output.shape[:-1], weights.shape[0])))
            key = f"{op.key}/from{start}" if start else op.key
            build.add(new_op(key, op.kind, [op.input(0), weights, *bias], results[-1:], **op.options))
        join_channels(build, results, op.output)

    apply_rules(model, [in_pieces])
