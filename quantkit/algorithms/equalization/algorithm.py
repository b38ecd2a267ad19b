"""Channel equalization, after Nagel et al., 2019, "Data-Free Quantization Through Weight Equalization and Bias
Correction", and SmoothQuant (Xiao et al., 2023).

An activation has one scale for all its channels, so a quiet channel gets few steps. For positive factors s,

    W2 relu(W1 x + b) = (W2 / s) relu(s W1 x + s b)

so each channel can be stretched to fill the range while the float function stays the same. The papers choose s from
the ranges alone. Here it minimizes an estimate of the noise at the outputs, from activations and weights together.
"""

from dataclasses import dataclass, replace

import numpy as np

from quantkit.algorithms.algorithm import Algorithm, Candidate, Context, Declined
from quantkit.algorithms.equalization.centring import centre_channels
from quantkit.algorithms.equalization.factor_limits import factor_limits
from quantkit.algorithms.equalization.flow import ChannelFlow, constant_operand, input_channel_of, reads_channels
from quantkit.algorithms.equalization.gains import insert_gains
from quantkit.algorithms.equalization.noise import noise_terms, sensitivities
from quantkit.algorithms.range_search import with_histograms
from quantkit.analysis.gates import gate_floors
from quantkit.analysis.sharing import weight_readers
from quantkit.calibration.collect import Collected
from quantkit.calibration.observers import ChannelMoments, Request
from quantkit.calibration.statistics import Channels, Observed
from quantkit.graph.model import Edges, Model, Op
from quantkit.kernels import Array
from quantkit.kernels.balancing import balance
from quantkit.kernels.measures import decibels
from quantkit.ops.layers import Layer, layer_of
from quantkit.ops.table import EXTREMES
from quantkit.plan.plan import Plan
from quantkit.plan.planner import Planner
from quantkit.plan.requests import clips_ranges

# Equalization that changes the float outputs by more than this, on so many samples, has not kept the function.
# GELU as a product is a close approximation, and takes a deep model down to about 55 dB.
_SAME_FUNCTION_DB = 45.0
_SAME_FUNCTION_SAMPLES = 4


@dataclass(frozen=True)
class Scalable:
    """A copy of a float model, with multipliers added where they let more channels take a factor."""

    model: Model
    gains: dict[Op, str]
    """The multipliers, with their precisions."""
    flows: list[ChannelFlow]

    @classmethod
    def of(cls, source: Model, plan: Plan) -> "Scalable":
        model = source.copy()
        shared = {op for op, readers in weight_readers(model).items() if len(readers) > 1}
        gains: dict[Op, str] = {}
        flows = []
        for subgraph in model.entry_subgraphs():
            flow = ChannelFlow(subgraph, shared)
            added = insert_gains(flow, plan)
            gains |= added
            flows.append(ChannelFlow(subgraph, shared) if added else flow)
        return cls(model, gains, flows)

    def requests(self) -> dict[str, Request]:
        """For each tensor that can take a factor. An added multiplier's output still equals its input."""
        sources = {op.output: op.input(0) for op in self.gains}
        tensors = [tensor for flow in self.flows for tensor, numbers in flow.numbers.items() if numbers.any()]
        return {tensor.key: Request(sources.get(tensor, tensor).key, ChannelMoments()) for tensor in tensors}


def requests_for(planner: Planner, plan: Plan) -> list[Request]:
    """What equalization must know of the float model, and calibration has not already told."""
    needed = Scalable.of(planner.model, plan).requests().values() if plan.written else ()
    return [request for request in needed if (seen := planner.observed.get(request.tensor)) and not seen.channels]


def equalized_candidate(context: Context, planner: Planner, plan: Plan) -> Candidate | None:
    """None if no channel can take a factor."""
    samples = context.statistics_samples
    requests = requests_for(planner, plan)
    statistics = context.collect(planner.model, requests, samples)
    # As in calibration, the held-out samples are observed apart, to show how much room the factors need.
    calls = sum(len(item.sample.calls) for item in (samples + context.samples.held).items)
    held = {
        key: replace(planner.observed[key], held_channels=channels, calls=calls)
        for (key, _), channels in context.collect(planner.model, requests, context.samples.held).items()
    }
    planner = Planner(planner.model, {**planner.observed, **held}, planner.gains) if held else planner
    equalized = equalize(planner, plan, statistics, len(samples)) if plan.written else None
    if equalized is None:
        return None
    # The source will not do as the reference: if it came with dynamic layers, it rounds its activations.
    difference = context.difference(planner.model, equalized.model, _SAME_FUNCTION_SAMPLES)
    if decibels(difference.by_sqnr.mean_ratio) < _SAME_FUNCTION_DB:
        raise Declined("it would have changed the float model's outputs")

    if clips_ranges(context.recipe):
        equalized = with_histograms(context, equalized, equalized.observed, samples)
    return Candidate.planned(equalized, context.recipe, context.recipe.ranges or "minmax")


def equalize(planner: Planner, plan: Plan, statistics: Collected, samples: int) -> Planner | None:
    """A planner for the equalized model. The factors are known, so its ranges follow from the channels' own.

    `samples` is how many the statistics were taken on.
    """
    scalable = Scalable.of(planner.model, plan)
    exact = _known_channels(scalable, planner, statistics)
    if not exact:
        return None
    observed = dict(planner.observed)
    observed |= {op.output.key: observed[op.input(0).key] for op in scalable.gains if op.input(0).key in observed}
    channels = dict(exact)
    for flow in scalable.flows:
        _hide_shut_gates(flow, channels)
        offsets = centre_channels(flow, channels)
        sensitivity = sensitivities(flow, planner.observed)
        terms = list(noise_terms(flow, channels, plan, sensitivity))
        factors = balance(terms, *factor_limits(flow, channels, samples)).astype(np.float32)
        _apply(flow, factors)
        for tensor in (tensor for tensor in flow.numbers if tensor.key in exact):
            change = offsets.get(tensor, 0.0), factors[flow.of(tensor)]
            observed[tensor.key] = _mapped(exact[tensor.key], observed.get(tensor.key), *change)
    gains = {**planner.gains, **{op.key: precision for op, precision in scalable.gains.items()}}
    return Planner(scalable.model, observed, gains)


def _mapped(fitted: Channels, seen: Observed | None, offsets: Array | float, factors: Array) -> Observed:
    """A tensor's statistics once it is equalized.

    The factors bring many channels to the end of the range, and a new sample passes the extreme of one or another.
    The held-out samples had no say in the factors, so they show how much room that needs.
    """
    channels = fitted.mapped(offsets, factors)
    if seen is None or seen.held_channels is None or not seen.held_channels.is_finite:
        return Observed(channels.range, channels=channels)
    held = seen.held_channels.mapped(offsets, factors)
    return Observed(channels.range.union(held.range), channels=channels, held_channels=held, calls=seen.calls)


def _known_channels(scalable: Scalable, planner: Planner, statistics: Collected) -> dict[str, Channels]:
    """By the key of each tensor that can take a factor, unless it never ran or is not finite."""
    found = {}
    for key, request in scalable.requests().items():
        seen = planner.observed.get(request.tensor)
        channels = statistics.get(request, seen and seen.channels)
        if channels and channels.is_finite:
            found[key] = channels
    return found


def _hide_shut_gates(flow: ChannelFlow, channels: dict[str, Channels]) -> None:
    """Below the point where a gate shuts, values need no room in the range."""
    edges = Edges(flow.subgraph)
    for tensor in flow.numbers:
        if (seen := channels.get(tensor.key)) and (floors := gate_floors(tensor, edges)) is not None:
            channels[tensor.key] = replace(seen, low=np.maximum(seen.low, floors))


def _apply(flow: ChannelFlow, factors: Array) -> None:
    for op, role in flow.roles.items():
        outputs = factors[flow.of(op.output)]
        if role == "layer" and (layer := layer_of(op)):
            inputs = factors[flow.of(layer.data)][input_channel_of(layer)] if reads_channels(layer) else np.ones(1, "f")
            _scale_layer(layer, inputs, outputs)
        elif (place := constant_operand(op)) is None:
            continue
        elif op.kind == "MUL":
            _scale_constant(op, place, outputs / factors[flow.of(op.input(1 - place))])
        elif op.kind in ("ADD", "SUB", *EXTREMES):
            _scale_constant(op, place, outputs)


def _scale_layer(layer: Layer, inputs: Array, outputs: Array) -> None:
    along_channels = [-1 if axis == layer.spec.axis else 1 for axis in range(len(layer.weights.shape))]
    if layer.bias and layer.spec.bias:
        _scale_constant(layer.op, layer.spec.bias, outputs)
    _scale_constant(layer.op, layer.spec.position, outputs.reshape(along_channels) / inputs)


def _scale_constant(op: Op, position: int, multiplier: Array) -> None:
    """The op gets a scaled copy, since other ops may read the constant too."""
    if (multiplier != 1).any():
        constant = op.input(position)
        op.inputs[position] = replace(constant, key=f"{op.key}/equalized{position}", data=constant.values * multiplier)


def _propose(context: Context, current: Candidate) -> Candidate | None:
    return equalized_candidate(context, current.planner, current.plan)


EQUALIZATION = Algorithm("channel equalization", _propose, trusted=lambda context: True)
