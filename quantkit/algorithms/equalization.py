"""Channel equalization: rescales channels so that each fills its tensor's range, and keeps the float function."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from quantkit.algorithms.centring import centre_channels
from quantkit.algorithms.channel_flow import (
    FIXED,
    ChannelFlow,
    constant_operand,
    input_channel_of,
    reads_channels,
    width,
)
from quantkit.algorithms.edges import insert_gains
from quantkit.algorithms.sensitivity import USUAL_ACTIVITY, activities, harm_of
from quantkit.calibration.data.store import Subset
from quantkit.graph import codes
from quantkit.graph.model import Edges, Model, Op, Tensor
from quantkit.job import Job
from quantkit.kernels import Array
from quantkit.kernels.balancing import ActivationNoise, WeightNoise, balance
from quantkit.kernels.weights import as_rows, levels
from quantkit.observe.channels import Channels, observe_channels
from quantkit.ops.layers import Layer, layer_of
from quantkit.plan.plan import Plan
from quantkit.targets.xnnpack import gate_floors

_MOST_FACTOR = 32.0
# A channel that was nearly silent on the samples may not stay so.
_LEAST_SHARE = 0.02
_RELU6_HEADROOM = 1.1
# Compensated rounding later removes part of the weights' noise.
_WEIGHT_NOISE_LEFT = 0.5
_MOST_WEIGHT_ROWS = 256


@dataclass(frozen=True)
class Equalized:
    model: Model
    float_ops: frozenset[str]
    """The multipliers that were added beside float ops, and must be float themselves."""


def equalize(job: Job, plan: Plan, samples: Subset, by_activity: bool = False) -> Equalized | None:
    """None if no channel can change. `by_activity` favours the channels that are most often past their RELU."""
    model = job.model.copy()
    gains = {op for subgraph in model.entry_subgraphs() for op in insert_gains(ChannelFlow(model, subgraph), plan)}
    flows = [ChannelFlow(model, subgraph) for subgraph in model.entry_subgraphs()]
    keys = {tensor.key for flow in flows for tensor, numbers in flow.numbers.items() if numbers.any()}
    if not keys:
        return None
    channels = observe_channels(model, keys, job.runner, samples, job.recipe.feedback)
    for flow in flows:
        _hide_shut_gates(flow, channels)
        centre_channels(flow, channels)
        active = activities(flow, channels) if by_activity else {}
        terms = list(_noise_terms(flow, channels, plan, harm_of(flow, job.observed, active), active))
        _apply(flow, balance(terms, *_limits(flow, channels)).astype(np.float32))
    return Equalized(model, frozenset(op.key for op in gains))


def _hide_shut_gates(flow: ChannelFlow, channels: dict[str, Channels]) -> None:
    edges = Edges(flow.subgraph)
    for tensor in flow.numbers:
        if (seen := channels.get(tensor.key)) and (floors := gate_floors(tensor, edges)) is not None:
            channels[tensor.key] = replace(seen, low=np.maximum(seen.low, floors))


def _limits(flow: ChannelFlow, channels: Mapping[str, Channels]) -> tuple[Array, Array]:
    lowest, highest = np.full(flow.count, 1 / _MOST_FACTOR), np.full(flow.count, _MOST_FACTOR)
    fixed = [np.array([FIXED]), *(numbers for tensor, numbers in flow.numbers.items() if tensor.key not in channels)]
    for op in flow.roles:
        if op.activation == codes.RELU6 and op.output.key in channels:
            room = 6 / np.maximum(_RELU6_HEADROOM * channels[op.output.key].high, 1e-9)
            np.minimum.at(highest, flow.of(op.output), room)
            fixed.append(flow.of(op.output)[room < 1])
    lowest[np.concatenate(fixed)] = highest[np.concatenate(fixed)] = 1
    return lowest, highest


def _noise_terms(
    flow: ChannelFlow,
    channels: Mapping[str, Channels],
    plan: Plan,
    harm: Mapping[Tensor, Array],
    active: Mapping[Tensor, Array],
) -> Iterator[ActivationNoise | WeightNoise]:
    rounded = {t: plan.written.get(t.key) for op in flow.subgraph.ops for t in op.outputs}
    for op in flow.subgraph.ops:
        for position, tensor in op.float_inputs():
            rounded[tensor] = rounded.get(tensor) or plan.read.get((op.key, position))
        # An op that shares its input's scale rounds nothing anew.
        passed = op.kind in ("RESHAPE", "PAD", "PADV2", "MAX_POOL_2D", "CONCATENATION", "SQUEEZE", "EXPAND_DIMS")
        if passed and op.outputs:
            rounded[op.output] = None
    for tensor, affine in rounded.items():
        if affine and tensor in harm and (seen := channels.get(tensor.key)):
            above, below = (np.maximum(side, _LEAST_SHARE * max(side.max(), 0)) for side in (seen.high, -seen.low))
            steps = 255 if affine.dtype == "int8" else 65535
            yield ActivationNoise(flow.of(tensor), above, below, harm[tensor] * active.get(tensor, 1) / steps**2)
    for op, role in flow.roles.items():
        layer, choice = layer_of(op), plan.choices.get(op.key)
        if role == "layer" and layer and choice and choice.weights and op.output in harm:
            yield from _weight_terms(flow, layer, channels, harm[op.output] / (2 * levels(choice.weights.bits)[1]) ** 2)


def _weight_terms(
    flow: ChannelFlow, layer: Layer, channels: Mapping[str, Channels], harm: Array
) -> Iterator[WeightNoise]:
    seen = channels.get(layer.data.key)
    if seen is None or layer.spec.axis or not reads_channels(layer):
        return
    stride = -(-layer.channels // _MOST_WEIGHT_ROWS)
    by_tap = np.abs(as_rows(layer.weights.values, 0)[::stride]).reshape(
        -1, layer.width // width(layer.data), width(layer.data)
    )
    # A symmetric range is twice its peak wide.
    weight = 4 * _WEIGHT_NOISE_LEFT * stride * by_tap.shape[1] * (USUAL_ACTIVITY if layer.op.activation else 1)
    yield WeightNoise(flow.of(layer.data), by_tap.max(axis=1), seen.variance, harm[::stride] * weight)


def _apply(flow: ChannelFlow, factors: Array) -> None:
    def scale(op: Op, position: int, multiplier: Array) -> None:
        if (multiplier != 1).any():
            constant = op.input(position)
            op.inputs[position] = replace(
                constant, key=f"{op.key}/equalized{position}", data=constant.values * multiplier
            )

    for op, role in flow.roles.items():
        out = factors[flow.of(op.output)]
        if role == "layer" and (layer := layer_of(op)):
            along = out.reshape([-1 if axis == layer.spec.axis else 1 for axis in range(len(layer.weights.shape))])
            into = factors[flow.of(layer.data)][input_channel_of(layer)] if reads_channels(layer) else np.float32(1)
            if layer.bias and layer.spec.bias:
                scale(op, layer.spec.bias, out)
            scale(op, layer.spec.position, along / into)
        elif (place := constant_operand(op)) is not None and op.kind in ("MUL", "ADD", "SUB", "MAXIMUM", "MINIMUM"):
            scale(op, place, out / factors[flow.of(op.input(1 - place))] if op.kind == "MUL" else out)
