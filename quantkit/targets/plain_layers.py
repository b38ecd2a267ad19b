"""Writes grouped convolutions and fused activations as plainer ops, for kernels and compilers that lack them.

No weight and no scale changes, so this costs no accuracy.
"""

from dataclasses import replace

import numpy as np

from quantkit.graph import codes
from quantkit.graph.build import new_op
from quantkit.graph.constants import stored_values
from quantkit.graph.model import UNSTAMPED, Op, Quantization, Tensor
from quantkit.graph.rewriting import Rewrite, on_integers, rule
from quantkit.ops.layers import Layer, is_grouped, layer_of
from quantkit.targets.integer_ops import stored_like

# Micro's CONCATENATION refuses more.
MAX_JOINED = 10


@rule("CONV_2D", scope="vendor", when=on_integers)
def ungroup(op: Op, build: Rewrite) -> None:
    layer = layer_of(op)
    if layer is None or layer.bias is None or not is_grouped(op):
        return
    if layer.weights.shape[-1] == 1:
        _grouped_as_depthwise(layer, build)
    else:
        _split_groups(layer, build)


def _grouped_as_depthwise(layer: Layer, build: Rewrite) -> None:
    """With one input channel in each group it is a depthwise layer, which is far cheaper than a split."""
    op = layer.op
    assert layer.bias is not None
    multiplier = layer.channels // layer.data.shape[-1]
    filters = stored_values(layer.weights).transpose(3, 1, 2, 0)
    weights = _by_channel(stored_like(build, layer.weights, filters, widen=multiplier > 1), axis=3)
    bias = _by_channel(layer.bias, axis=0)
    options = op.options | {"depthMultiplier": multiplier}
    options.pop("quantizedBiasType", None)
    build.add(new_op(op.key, "DEPTHWISE_CONV_2D", [layer.data, weights, bias], op.outputs, **options))


def _by_channel(constant: Tensor, axis: int) -> Tensor:
    """With a single scale repeated. XNNPACK refuses a layer whose bias has fewer scales than its weights."""
    table = constant.quantization
    assert table is not None
    scales, zero_points = (np.resize(values, constant.shape[axis]) for values in (table.scales, table.zero_points))
    return replace(constant, quantization=Quantization(scales, zero_points, axis))


def _split_groups(layer: Layer, build: Rewrite) -> None:
    """SPLIT the channels, run one convolution for each group, and join the results."""
    op = layer.op
    data = layer.data
    assert layer.bias is not None
    group_inputs = layer.weights.shape[-1]
    groups = data.shape[-1] // group_inputs
    group_outputs = layer.channels // groups
    parts = [build.like(data, (*data.shape[:-1], group_inputs)) for _ in range(groups)]
    build.op("SPLIT", [len(data.shape) - 1, data], parts, numSplits=groups)
    results = []
    for group, part in enumerate(parts):
        channels = slice(group * group_outputs, (group + 1) * group_outputs)
        inputs = [part, channels_of(build, layer.weights, channels), channels_of(build, layer.bias, channels)]
        results.append(build.like(op.output, (*op.output.shape[:-1], group_outputs)))
        key = f"{op.key}/group{group}" if group else op.key
        build.add(new_op(key, "CONV_2D", inputs, results[-1:], **op.options))
    join_channels(build, results, op.output)


def channels_of(build: Rewrite, constant: Tensor, channels: slice) -> Tensor:
    """The part of a layer's weights or bias that belongs to some output channels."""
    part = stored_like(build, constant, stored_values(constant)[channels])
    table = constant.quantization
    if table and len(table.scales) > 1:
        part.quantization = Quantization(table.scales[channels], table.zero_points[channels])
    return part


def join_channels(build: Rewrite, parts: list[Tensor], result: Tensor) -> None:
    axis = len(result.shape) - 1
    while len(parts) > MAX_JOINED:
        batch = parts[:MAX_JOINED]
        joined = build.like(result, (*result.shape[:-1], sum(part.shape[-1] for part in batch)))
        build.op("CONCATENATION", batch, [joined], axis=axis)
        parts = [joined, *parts[MAX_JOINED:]]
    build.op("CONCATENATION", parts, [result], axis=axis)


@rule("TRANSPOSE_CONV", scope="vendor")
def unfuse_activation(op: Op, build: Rewrite) -> None:
    """Clamp in ops of their own. A bound outside the output's range needs none, since saturation does its work."""
    affine = op.output.affine
    if affine is None or op.activation not in (codes.RELU, codes.RELU6, codes.RELU_N1_TO_1):
        return

    def bound(value: float) -> Tensor:
        return stored_like(build, op.output, affine.quantize(np.array([value], np.float32)))

    clamps: list[tuple[str, list[Tensor]]] = []
    if op.activation != codes.RELU_N1_TO_1 and affine.range.low < 0:
        clamps.append(("RELU", []))
    if op.activation == codes.RELU_N1_TO_1 and affine.range.low < -1:
        clamps.append(("MAXIMUM", [bound(-1)]))
    ceiling = {codes.RELU6: 6, codes.RELU_N1_TO_1: 1}.get(op.activation, np.inf)
    if affine.range.high > ceiling:
        clamps.append(("MINIMUM", [bound(ceiling)]))

    stages = [*(build.like(op.output, op.output.shape) for _ in clamps), op.output]
    options = op.options | {"fusedActivationFunction": codes.NO_ACTIVATION}
    build.changed(outputs=stages[:1], options=options, version=UNSTAMPED)
    for position, (kind, bounds) in enumerate(clamps):
        build.op(kind, [stages[position], *bounds], [stages[position + 1]])
