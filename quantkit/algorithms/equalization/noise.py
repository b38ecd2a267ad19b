"""The terms of the noise estimate that equalization minimizes: one for each rounded tensor and each layer's weights."""

from collections.abc import Iterator, Mapping

import numpy as np

from quantkit.algorithms.equalization.channel_flow import ChannelFlow, reads_channels, width
from quantkit.algorithms.equalization.sensitivity import USUAL_ACTIVITY
from quantkit.calibration.statistics import Channels
from quantkit.graph.model import Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.kernels.affine import Affine, step_count
from quantkit.kernels.balancing import ActivationNoise, WeightNoise
from quantkit.kernels.symmetric import as_rows, levels
from quantkit.ops.layers import Layer, layer_of
from quantkit.ops.table import RESHAPES
from quantkit.plan.plan import Plan

# A channel that was nearly silent on the samples may not stay so. It counts as this share of the widest.
_MIN_SHARE = 0.02
# GPTQ later removes about half of the weights' noise.
_WEIGHT_NOISE_LEFT = 0.5
# Of a layer with more output channels, an even subset stands for all.
_MAX_WEIGHT_ROWS = 256
# These ops share their input's scale, so they round nothing anew.
_KEEP_THE_GRID = (*RESHAPES, "PAD", "PADV2", "MAX_POOL_2D", "CONCATENATION")


def noise_terms(
    flow: ChannelFlow,
    channels: Mapping[str, Channels],
    plan: Plan,
    sensitivity: Mapping[Tensor, Array],
    active: Mapping[Tensor, Array],
) -> Iterator[ActivationNoise | WeightNoise]:
    for tensor, affine in _rounded_tensors(flow.subgraph, plan).items():
        if affine and tensor in sensitivity and (seen := channels.get(tensor.key)):
            steps = step_count("int8" if affine.dtype == "int8" else "int16")
            per_step = sensitivity[tensor] * active.get(tensor, 1) / steps**2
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
        if op.kind in _KEEP_THE_GRID and op.outputs:
            grids[op.output] = None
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
    taps = layer.width // width(layer.data)
    sizes = np.abs(as_rows(layer.weights.values, 0)[::stride])
    peaks = sizes.reshape(-1, taps, width(layer.data)).max(axis=1)
    # A symmetric range is twice its peak wide, and the noise goes with the square of that.
    weight = 4 * _WEIGHT_NOISE_LEFT * stride * taps * (USUAL_ACTIVITY if layer.op.activation else 1)
    yield WeightNoise(flow.of(layer.data), peaks, seen.variance, per_step[::stride] * weight)
