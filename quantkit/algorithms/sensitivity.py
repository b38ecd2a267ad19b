"""Estimates the output error that a unit of noise variance in each channel causes, taking all noise as independent."""

from collections.abc import Mapping

import numpy as np

from quantkit.algorithms.channel_flow import ChannelFlow, constant_operand, input_channel_of, reads_channels, width
from quantkit.calibration.statistics import Observed
from quantkit.graph.model import Op, Tensor
from quantkit.kernels import Array
from quantkit.observe.channels import Channels
from quantkit.ops.layers import Layer, layer_of

USUAL_ACTIVITY = 0.5
_LEAST_ACTIVITY = 0.02


def activities(flow: ChannelFlow, channels: Mapping[str, Channels]) -> dict[Tensor, Array]:
    """How often each channel is past its RELU, if its values are half of a bell curve when it is."""
    found = {}
    for op in flow.subgraph.ops:
        if op.activation and (seen := channels.get(op.output.key)):
            share = np.pi / 2 * seen.mean**2 / np.maximum(seen.mean**2 + seen.variance, 1e-30)
            found[op.output] = np.clip(share, _LEAST_ACTIVITY, 1)
    return found


def harm_of(flow: ChannelFlow, observed: Mapping[str, Observed], active: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
    harm: dict[Tensor, Array] = {}

    def add(tensor: Tensor, amount: Array | float) -> None:
        if width(tensor):
            harm[tensor] = harm.get(tensor, np.zeros(width(tensor))) + amount

    def passing(op: Op) -> Array | float:
        return active.get(op.output, USUAL_ACTIVITY) if op.activation else 1

    for tensor in flow.subgraph.outputs:
        add(tensor, 1 / _energy(tensor, observed))  # Outputs count alike, whatever their units.
    for op in reversed(flow.subgraph.ops):
        later = [harm[tensor] for tensor in op.outputs if tensor in harm]
        role, layer = flow.roles.get(op), layer_of(op)
        out = later[0] * passing(op) if later else np.ones(width(op.output) if role else 1)
        if role == "layer" and layer and reads_channels(layer):
            add(layer.data, _through_weights(layer, out))
        elif role == "gain" and (place := constant_operand(op)) is not None:
            add(op.input(1 - place), out * op.input(place).values.reshape(-1).astype(np.float64) ** 2)
        else:
            linked = dict(flow.links.get(op, []))
            averages = op.kind in ("MEAN", "AVERAGE_POOL_2D")
            left = min(op.output.size / max(op.input(0).size, 1), 1) if averages else 1
            for tensor in op.operands:
                add(tensor, out[linked[tensor]] * left if tensor in linked else out.mean())
    return harm


def _energy(tensor: Tensor, observed: Mapping[str, Observed]) -> float:
    if not (seen := observed.get(tensor.key)):
        return 1.0
    values, counts = seen.histogram.finite_values()
    energy = tensor.size * float(counts @ values**2 / counts.sum() if counts.sum() else np.square(seen.range.peak))
    return energy if 0 < energy < np.inf else 1.0


def _through_weights(layer: Layer, harm: Array) -> Array:
    weights = layer.weights.values
    if layer.spec.axis:
        return np.bincount(input_channel_of(layer), np.square(weights).sum(axis=(0, 1, 2)) * harm)
    by_tap = weights.reshape(len(weights), -1, weights.shape[-1])
    return harm @ np.einsum("otc,otc->oc", by_tap, by_tap)
