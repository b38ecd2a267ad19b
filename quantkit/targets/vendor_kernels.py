"""Keeps a model off the forms that microcontroller vendors' kernels get wrong.

Boards run TFLite Micro with CMSIS-NN (Arm) or ESP-NN (Espressif) in place of the reference kernels that verify a
result here. These forms are right on the reference kernels, but abort or give wrong numbers on one of the two:

    int16 FULLY_CONNECTED with a scale per channel          both
    FULLY_CONNECTED with one scale on more than two axes    CMSIS-NN
    grouped CONV_2D                                         ESP-NN in int8; CMSIS-NN in int16 or with 4-bit weights
    4-bit DEPTHWISE_CONV_2D with a depth multiplier         CMSIS-NN
    int16 TRANSPOSE_CONV with a fused activation            CMSIS-NN
    int8 TRANSPOSE of more than four axes                   CMSIS-NN

The rewrites work on the quantized graph and change no weight and no scale, so they cost no accuracy.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.graph import codes
from quantkit.graph.build import Builder, new_op
from quantkit.graph.constants import storage, stored_values
from quantkit.graph.model import Model, Op, Quantization, Tensor
from quantkit.kernels import Array
from quantkit.kernels.weights import as_rows
from quantkit.ops.forms import WeightFormat, stored_format, support_of
from quantkit.ops.layers import Layer, layer_of
from quantkit.ops.table import TABLE
from quantkit.ops.versions import is_grouped, options_version
from quantkit.targets.transposes import MOST_AXES, transpose_steps

_log = logging.getLogger(__name__)

# One scale for a whole int16 dense layer is the cheapest safe form. Where it would make the weights' rounding error
# more than this many times larger (3.5 dB), the layer keeps its scales as a 1x1 convolution between two reshapes.
_TOLERATED_COARSENING = 1.5
# Micro's CONCATENATION refuses more.
_MOST_JOINED = 10


def weight_limits(layer: Layer, precision: str, form: WeightFormat) -> str:
    """Steer the planner to a safe form of weights. Weights that came quantized are left to the rewrites."""
    if not layer.weights.is_float:
        return ""
    is_int16_dense = (layer.op.kind, precision) == ("FULLY_CONNECTED", "int16")
    if is_int16_dense and form.granularity == "channel" and layer.channels > 1 and _has_even_channels(layer):
        return "CMSIS-NN and ESP-NN take only one scale for an int16 dense layer"
    if form.bits < 8 and _multiplies_depth(layer):
        return f"CMSIS-NN is wrong for {form.bits}-bit weights with a depth multiplier"
    return ""


def _has_even_channels(layer: Layer) -> bool:
    """Rounding error is proportional to the scale, and each channel's own scale to its peak."""
    peaks = np.abs(as_rows(layer.weights.values, layer.spec.axis)).max(axis=1).astype(np.float64)
    return bool(peaks.max() <= _TOLERATED_COARSENING * np.sqrt(np.mean(peaks**2)))


def _multiplies_depth(layer: Layer) -> bool:
    return layer.op.kind == "DEPTHWISE_CONV_2D" and (layer.channels,) != layer.data.shape[-1:]


def rewrite_for_vendor_kernels(model: Model) -> None:
    """Replace each unsafe op of a quantized model. The stored shapes must be true, as they must for Micro itself."""
    for subgraph in model.subgraphs:
        ops: list[Op] = []
        for op in subgraph.ops:
            build = Builder(f"{op.key}/vendor")
            if op.kind in _RULES and op.outputs and op.output.affine:
                _RULES[op.kind](op, build)
            if build.ops:
                _log.info("%s %s becomes %s", op.type, op.name, ", ".join(part.type for part in build.ops))
            ops += build.ops or [op]
        subgraph.ops = ops


# Each rule appends the ops that replace one, or appends nothing if that op is safe.


def _dense(op: Op, build: Builder) -> None:
    data = op.input(0)
    table = op.input(1).quantization
    if table is None:
        return
    if len(table.scales) == 1:
        if max(len(data.shape), len(op.output.shape)) > 2:
            _flatten_around(op, build)
    elif data.dtype == "int16" and (layer := layer_of(op)):
        _dense_as_convolution(layer, build)


def _flatten_around(op: Op, build: Builder) -> None:
    """Give a dense layer a plain matrix of rows, and restore the shape afterwards."""
    channels, width = op.input(1).shape
    rows = op.input(0).size // width
    flat = _reshaped(build, op.input(0), (rows, width))
    product = _like(build, op.output, (rows, channels))
    options = op.options | {"keepNumDims": False}
    build.ops.append(replace(op, inputs=[flat, *op.inputs[1:]], outputs=[product], options=options))
    _finish_as(build, product, op.output)


def _dense_as_convolution(layer: Layer, build: Builder) -> None:
    """A 1x1 convolution over a line of the rows. Unlike a dense layer, it may have a scale per channel in int16."""
    op = layer.op
    rows = layer.data.size // layer.width
    image = _reshaped(build, layer.data, (1, 1, rows, layer.width))
    weights = _constant(build, layer.weights, stored_values(layer.weights).reshape(layer.channels, 1, 1, layer.width))
    product = _like(build, op.output, (1, 1, rows, layer.channels))
    bias = layer.bias or _zero_bias(layer, build)
    options = {"padding": codes.VALID, "strideH": 1, "strideW": 1, "fusedActivationFunction": op.activation}
    _add_layer(build, new_op(op.key, "CONV_2D", [image, weights, bias], [product], **options))
    _finish_as(build, product, op.output)


def _zero_bias(layer: Layer, build: Builder) -> Tensor:
    """A convolution needs a bias, and a dense layer that came quantized may lack one."""
    assert layer.weights.quantization and layer.data.affine
    bias = build.constant(np.zeros(layer.channels, np.int64))
    bias.quantization = Quantization.symmetric(layer.weights.quantization.scales * layer.data.affine.scale)
    return bias


def _convolution(op: Op, build: Builder) -> None:
    layer = layer_of(op)
    if layer is None or layer.bias is None or not is_grouped(layer):
        return
    if layer.weights.shape[-1] == 1:
        _grouped_as_depthwise(layer, build)
    else:
        _split_groups(layer, build)


def _grouped_as_depthwise(layer: Layer, build: Builder) -> None:
    """With one input channel in each group it is a depthwise layer, which is far cheaper than a split."""
    op = layer.op
    table = layer.weights.quantization
    assert table is not None
    multiplier = layer.channels // layer.data.shape[-1]
    weights = _constant(build, layer.weights, stored_values(layer.weights).transpose(3, 1, 2, 0), widen=multiplier > 1)
    scales = np.broadcast_to(table.scales, layer.channels).copy()
    weights.quantization = Quantization(scales, np.broadcast_to(table.zero_points, layer.channels).copy(), axis=3)
    options = op.options | {"depthMultiplier": multiplier}
    options.pop("quantizedBiasType", None)
    _add_layer(build, new_op(op.key, "DEPTHWISE_CONV_2D", [layer.data, weights, layer.bias], op.outputs, **options))


def _split_groups(layer: Layer, build: Builder) -> None:
    """SPLIT the channels, run one convolution for each group, and join the results."""
    op = layer.op
    data = layer.data
    assert layer.bias is not None
    group_inputs = layer.weights.shape[-1]
    groups = data.shape[-1] // group_inputs
    group_outputs = layer.channels // groups
    parts = [_like(build, data, (*data.shape[:-1], group_inputs)) for _ in range(groups)]
    _add(build, "SPLIT", [len(data.shape) - 1, data], parts, numSplits=groups)
    results = []
    for group, part in enumerate(parts):
        channels = slice(group * group_outputs, (group + 1) * group_outputs)
        inputs = [part, _channels_of(build, layer.weights, channels), _channels_of(build, layer.bias, channels)]
        results.append(_like(build, op.output, (*op.output.shape[:-1], group_outputs)))
        key = f"{op.key}/group{group}" if group else op.key
        _add_layer(build, new_op(key, "CONV_2D", inputs, results[-1:], **op.options))
    _join_channels(build, results, op.output)


def _channels_of(build: Builder, constant: Tensor, channels: slice) -> Tensor:
    """The part of a convolution's weights or bias that belongs to some output channels."""
    part = _constant(build, constant, stored_values(constant)[channels])
    table = constant.quantization
    if table and len(table.scales) > 1:
        part.quantization = Quantization(table.scales[channels], table.zero_points[channels])
    return part


def _join_channels(build: Builder, parts: list[Tensor], result: Tensor) -> None:
    axis = len(result.shape) - 1
    while len(parts) > _MOST_JOINED:
        batch = parts[:_MOST_JOINED]
        joined = _like(build, result, (*result.shape[:-1], sum(part.shape[-1] for part in batch)))
        _add(build, "CONCATENATION", batch, [joined], axis=axis)
        parts = [joined, *parts[_MOST_JOINED:]]
    _add(build, "CONCATENATION", parts, [result], axis=axis)


def _depthwise(op: Op, build: Builder) -> None:
    """Weights that came in 4 bits keep their values, and are stored in 8."""
    layer = layer_of(op)
    if layer and layer.weights.dtype in codes.PACKED_BITS and _multiplies_depth(layer):
        weights = _constant(build, layer.weights, stored_values(layer.weights), widen=True)
        _add_layer(build, replace(op, inputs=[layer.data, weights, layer.bias]))


def _transposed_convolution(op: Op, build: Builder) -> None:
    """Clamp in ops of their own. A bound outside the output's range needs none, since saturation does its work."""
    affine = op.output.affine
    if affine is None or affine.dtype != "int16" or op.activation not in (codes.RELU, codes.RELU6, codes.RELU_N1_TO_1):
        return

    def bound(value: float) -> Tensor:
        return _constant(build, op.output, affine.quantize(np.array([value], np.float32)))

    clamps: list[tuple[str, list[Tensor]]] = []
    if op.activation != codes.RELU_N1_TO_1:
        clamps.append(("RELU", []))
    elif affine.range.low < -1:
        clamps.append(("MAXIMUM", [bound(-1)]))
    ceiling = {codes.RELU6: 6, codes.RELU_N1_TO_1: 1}.get(op.activation, np.inf)
    if affine.range.high > ceiling:
        clamps.append(("MINIMUM", [bound(ceiling)]))

    stages = [*(_like(build, op.output, op.output.shape) for _ in clamps), op.output]
    options = op.options | {"fusedActivationFunction": codes.NO_ACTIVATION}
    _add_layer(build, replace(op, outputs=stages[:1], options=options))
    for position, (kind, bounds) in enumerate(clamps):
        _add(build, kind, [stages[position], *bounds], [stages[position + 1]])


def _transpose(op: Op, build: Builder) -> None:
    data, order = op.input(0), op.input(1).data
    if data.dtype != "int8" or len(data.shape) <= MOST_AXES:
        return
    if order is None:
        raise QuantkitError(
            f"TRANSPOSE {op.name} has {len(data.shape)} axes and a computed order, which CMSIS-NN gets wrong in int8. "
            "Export it with a constant order, or use --keep-float TRANSPOSE."
        )
    for shape, step_order in transpose_steps(data.shape, order.tolist()):
        moved = _like(build, op.output, [shape[axis] for axis in step_order])
        _add(build, "TRANSPOSE", [_reshaped(build, data, shape), list(step_order)], [moved])
        data = moved
    _finish_as(build, data, op.output)
    # The result lists the op under its key, so one of the parts must keep that.
    main = next((part for part in build.ops if part.kind == "TRANSPOSE"), build.ops[-1])
    main.key = op.key


_RULES: dict[str, Callable[[Op, Builder], None]] = {
    "FULLY_CONNECTED": _dense,
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _depthwise,
    "TRANSPOSE_CONV": _transposed_convolution,
    "TRANSPOSE": _transpose,
}


def _like(build: Builder, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A new tensor with the type and scale of another."""
    fresh = build.tensor(shape, tensor.dtype)
    fresh.name = f"{tensor.name}/{fresh.key.rpartition('/')[2]}"
    fresh.quantization = tensor.quantization
    return fresh


def _constant(build: Builder, like: Tensor, values: Array, widen: bool = False) -> Tensor:
    """Stored integers with the type and scales of another tensor. `widen` unpacks narrow ones to int8."""
    constant = _like(build, like, values.shape)
    if widen and constant.dtype in codes.PACKED_BITS:
        constant.dtype = "int8"
    constant.data = storage(np.ascontiguousarray(values), codes.PACKED_BITS.get(constant.dtype, 8))
    return constant


def _add(build: Builder, kind: str, inputs: Sequence[object], outputs: Sequence[Tensor], **options: int) -> None:
    op = build.op(kind, inputs, outputs, **options)
    op.version = TABLE[kind].support(op.output.dtype).version


def _add_layer(build: Builder, op: Op) -> None:
    """Append an op with weights, at the lowest version that its new form needs."""
    layer = layer_of(op)
    form = layer and stored_format(layer.weights)
    if layer and form and op.output.dtype != "uint8":
        op.version = max(options_version(layer), support_of(layer, op.output.dtype, form).version)
    build.ops.append(op)


def _reshaped(build: Builder, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape == shape:
        return tensor
    result = _like(build, tensor, shape)
    _add(build, "RESHAPE", [tensor, np.array(shape, np.int32)], [result])
    return result


def _finish_as(build: Builder, last: Tensor, result: Tensor) -> None:
    """Write the replaced op's own output tensor, which its readers hold."""
    if build.ops and last.shape == result.shape:
        build.ops[-1].outputs = [result]
    else:
        _add(build, "RESHAPE", [last, np.array(result.shape, np.int32)], [result])
