"""The estimate of the noise at the outputs, which equalization minimizes. It takes all noise as independent.

Each rounded tensor and each layer's weights give a term, weighed by the output error that a unit of noise there causes.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from quantkit.algorithms.equalization.flow import ChannelFlow, constant_operand, input_channel_of, reads_channels, width
from quantkit.calibration.statistics import Channels, Observed
from quantkit.graph.model import Op, Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.kernels.affine import Affine, step_count
from quantkit.kernels.balancing import ActivationNoise, WeightNoise
from quantkit.kernels.symmetric import as_rows, levels
from quantkit.ops.layers import Layer, is_grouped, layer_of
from quantkit.ops.table import ELEMENTWISE, RESHAPES, SLICES, SPLITS
from quantkit.plan.plan import Plan

# The share of the values that a RELU lets through.
_ACTIVITY = 0.5
# A channel that was nearly silent on the samples may not stay so. It counts as this share of the widest.
_MIN_SHARE = 0.02
# GPTQ later removes about half of the weights' noise.
_WEIGHT_NOISE_LEFT = 0.5
# Of a layer with more output channels, an even subset stands for all.
_MAX_WEIGHT_ROWS = 256
# These ops share their input's scale, so they round nothing anew.
_KEEP_THE_GRID = (*RESHAPES, *SLICES, *SPLITS, "TILE", "TRANSPOSE", "PAD", "PADV2", "MAX_POOL_2D", "CONCATENATION")


def sensitivities(flow: ChannelFlow, observed: Mapping[str, Observed]) -> dict[Tensor, Array]:
    """By tensor and channel. They are carried back from the outputs, as squared gradients would be."""
    found: dict[Tensor, Array] = {}

    def add(tensor: Tensor, amount: Array | float) -> None:
        if width(tensor):
            found[tensor] = found.get(tensor, np.zeros(width(tensor))) + amount

    for tensor in flow.subgraph.outputs:
        add(tensor, 1 / _energy(tensor, observed))  # Outputs count alike, whatever their units.
    for op in reversed(flow.subgraph.ops):
        role = flow.roles.get(op)
        at_output = next((found[tensor] for tensor in op.outputs if tensor in found), None)
        if at_output is None:
            at_output = np.ones(width(op.output) if role else 1)
        elif op.activation:
            at_output = at_output * _ACTIVITY

        if role == "layer" and (layer := layer_of(op)) and reads_channels(layer):
            add(layer.data, _through_weights(layer, at_output))
        elif role == "gain" and (place := constant_operand(op)) is not None:
            gains = op.input(place).values.reshape(-1).astype(np.float64)
            amounts = at_output * gains**2
            add(op.input(1 - place), amounts if width(op.input(1 - place)) == len(gains) else amounts.mean())
        elif (slopes := _squared_slopes(op, observed)) is not None:
            for tensor, squares in zip(op.operands, slopes, strict=True):
                amounts = at_output * squares
                add(tensor, amounts if width(tensor) == len(amounts) else amounts.mean())
        else:
            links = flow.links.get(op, [])
            for source, result, read, written in links:
                amounts = np.zeros(width(source))
                amounts[read] = (at_output if len(op.outputs) == 1 else found.get(result, amounts[read]))[written]
                add(source, amounts * _noise_left(op))
            for tensor in (tensor for tensor in op.operands if all(tensor is not link.source for link in links)):
                add(tensor, at_output.mean())
    return found


def _squared_slopes(op: Op, observed: Mapping[str, Observed]) -> list[Array] | None:
    """For each operand of a product or a sigmoid, about the mean square of the result's derivative, by channel."""

    def moments(tensor: Tensor) -> tuple[Array, Array] | None:
        if tensor.data is not None:
            return (tensor.data.reshape(1), np.square(tensor.data.reshape(1))) if tensor.size == 1 else None
        seen = observed.get(tensor.key)
        channels = seen.channels if seen and seen.channels and seen.channels.is_finite else None
        return (channels.mean, channels.mean**2 + channels.variance) if channels else None

    if op.kind == "MUL" and (first := moments(op.input(0))) and (second := moments(op.input(1))):
        return [second[1], first[1]]
    if op.kind == "LOGISTIC" and (result := moments(op.output)):
        return [np.square(result[0] - result[1])]
    if op.kind in ELEMENTWISE and len(op.computed) == 1 and width(op.computed[0]) == width(op.output) > 0:
        return [np.ones(1)] * len(op.operands)
    return None


def _noise_left(op: Op) -> float:
    """The share of independent noise that survives the op. An average of n values keeps 1/n of it."""
    if op.kind not in ("MEAN", "AVERAGE_POOL_2D"):
        return 1
    return min(op.output.size / max(op.input(0).size, 1), 1)


def _energy(tensor: Tensor, observed: Mapping[str, Observed]) -> float:
    """The sum of squares of an output on a usual sample, or 1 if that is not known."""
    if not (seen := observed.get(tensor.key)):
        return 1.0
    values, counts = seen.histogram.finite_values()
    mean_square = counts @ values**2 / counts.sum() if counts.sum() else np.square(seen.range.peak)
    energy = tensor.size * float(mean_square)
    return energy if 0 < energy < np.inf else 1.0


def _through_weights(layer: Layer, at_output: Array) -> Array:
    weights = layer.weights.values
    if layer.op.kind == "DEPTHWISE_CONV_2D":
        return np.bincount(input_channel_of(layer), np.square(weights).sum(axis=(0, 1, 2)) * at_output)
    by_tap = weights.reshape(len(weights), -1, weights.shape[-1])
    return at_output @ _by_input_channel(layer, np.einsum("otc,otc->oc", by_tap, by_tap))


def _by_input_channel(layer: Layer, table: Array, stride: int = 1) -> Array:
    """From a column for each channel of a group to one for each of all. It has every so many output channels."""
    if not is_grouped(layer.op):
        return table
    spread = np.zeros((len(table), width(layer.data)), table.dtype)
    np.put_along_axis(spread, input_channel_of(layer)[::stride, 0, 0], table, axis=1)
    return spread


def noise_terms(
    flow: ChannelFlow, channels: Mapping[str, Channels], plan: Plan, sensitivity: Mapping[Tensor, Array]
) -> Iterator[ActivationNoise | WeightNoise]:
    for tensor, affine in _rounded_tensors(flow.subgraph, plan).items():
        if affine and tensor in sensitivity and (seen := channels.get(tensor.key)):
            steps = step_count("int8" if affine.dtype == "int8" else "int16")
            per_step = sensitivity[tensor] / steps**2
            yield ActivationNoise(flow.of(tensor), _reach(seen.high), _reach(-seen.low), per_step)
    for op, role in flow.roles.items():
        layer = layer_of(op)
        choice = plan.choices.get(op.key)
        if role == "layer" and layer and choice and choice.weights and op.output in sensitivity:
            steps = 2 * levels(choice.weights.bits)[1]
            yield from _weight_noise(flow, layer, channels, sensitivity[op.output] / steps**2)


def _rounded_tensors(subgraph: Subgraph, plan: Plan) -> dict[Tensor, Affine | None]:
    """The coarsest grid that each tensor is rounded to, by its writer or by a cast before some reader."""
    grids = {tensor: plan.written.get(tensor.key) for op in subgraph.ops for tensor in op.outputs}
    for op in subgraph.ops:
        for position, tensor in op.float_inputs():
            read = plan.read.get((op.key, position))
            if not grids.get(tensor) or (read and read.dtype == "int8"):
                grids[tensor] = read
        if op.kind in _KEEP_THE_GRID:
            grids |= dict.fromkeys(op.outputs)
    return grids


def _reach(ends: Array) -> Array:
    return np.maximum(ends, _MIN_SHARE * max(ends.max(), 0))


def _weight_noise(
    flow: ChannelFlow, layer: Layer, channels: Mapping[str, Channels], per_step: Array
) -> Iterator[WeightNoise]:
    """A depthwise layer has none, since each input channel has a weight scale of its own."""
    seen = channels.get(layer.data.key)
    if seen is None or layer.op.kind == "DEPTHWISE_CONV_2D" or not reads_channels(layer):
        return
    stride = -(-layer.channels // _MAX_WEIGHT_ROWS)
    taps = layer.width // layer.weights.shape[-1]
    sizes = np.abs(as_rows(layer.weights.values, 0)[::stride])
    peaks = _by_input_channel(layer, sizes.reshape(len(sizes), taps, -1).max(axis=1), stride)
    # A symmetric range is twice its peak wide, and the noise goes with the square of that.
    weight = 4 * _WEIGHT_NOISE_LEFT * stride * taps * (_ACTIVITY if layer.op.activation else 1)
    yield WeightNoise(flow.of(layer.data), peaks, seen.variance, per_step[::stride] * weight)
