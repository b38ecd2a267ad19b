"""Keeps a model off the forms that microcontroller vendors' kernels get wrong.

Boards run TFLite Micro with CMSIS-NN (Arm) or ESP-NN (Espressif) in place of the reference kernels that verify a
result here. These forms are right on the reference kernels, but abort or give wrong numbers on one of the two:

    int16 FULLY_CONNECTED with a scale per channel          both
    FULLY_CONNECTED with one scale on more than two axes    CMSIS-NN
    grouped CONV_2D                                         ESP-NN in int8; CMSIS-NN in int16 or with 4-bit weights
    4-bit DEPTHWISE_CONV_2D with a depth multiplier         CMSIS-NN
    int16 TRANSPOSE_CONV with a fused activation            CMSIS-NN
    int8 TRANSPOSE of more than four axes                   CMSIS-NN
    int8 FULLY_CONNECTED on rows that are not aligned       ESP-NN on the ESP32-S3

The rewrites work on the quantized graph and change no weight and no scale, so they cost no accuracy. They
rely on the stored shapes being true, as Micro itself does.
"""

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.graph import codes
from quantkit.graph.build import new_op
from quantkit.graph.constants import stored_values
from quantkit.graph.model import UNSTAMPED, Op, Quantization, Tensor
from quantkit.graph.rewriting import Rewrite, on_integers, rule
from quantkit.kernels.symmetric import as_rows
from quantkit.ops.layers import Layer, WeightFormat, layer_of
from quantkit.targets.integer_ops import finish_as, reshaped, stored_like
from quantkit.targets.plain_layers import unfuse_activation, ungroup
from quantkit.targets.transposes import MAX_AXES, transpose_steps

# One scale for a whole int16 dense layer is the cheapest safe form. Where it would make the weights' rounding error
# more than this many times larger (3.5 dB), the layer keeps its scales as a 1x1 convolution between two reshapes.
_TOLERATED_COARSENING = 1.5
# The ESP32-S3's dense kernel reads its input this many bytes at a time, and ignores the low bits of the address.
_ROW_ALIGNMENT = 8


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


def _is_int16(op: Op) -> bool:
    return on_integers(op) and op.output.dtype == "int16"


@rule("FULLY_CONNECTED", scope="vendor", when=on_integers)
def flatten_dense(op: Op, build: Rewrite) -> None:
    weights = op.input(1)
    if weights.affine and max(len(op.input(0).shape), len(op.output.shape)) > 2:
        _multiply_rows(op, _rows_of(op, build), weights, build)


@rule("FULLY_CONNECTED", scope="aligned", when=on_integers)
def align_rows(op: Op, build: Rewrite) -> None:
    """Micro aligns each tensor, and so its first row. Padding, with weights of zero, aligns the other rows."""
    layer = layer_of(op)
    if layer is None or (layer.data.dtype, layer.weights.dtype) != ("int8", "int8"):
        return
    rows = layer.data.size // layer.width
    extra = -layer.width % _ROW_ALIGNMENT
    if rows == 1 or not extra or layer.width < _ROW_ALIGNMENT:  # Shorter rows are read a byte at a time.
        return
    margins = [[0, 0], [0, extra]]
    padded = build.like(layer.data, (rows, layer.width + extra))
    build.op("PAD", [_rows_of(op, build), margins], [padded])
    _multiply_rows(op, padded, stored_like(build, layer.weights, np.pad(stored_values(layer.weights), margins)), build)


def _rows_of(dense: Op, build: Rewrite) -> Tensor:
    """A dense layer's input as a matrix."""
    width = dense.input(1).shape[1]
    return reshaped(build, dense.input(0), (dense.input(0).size // width, width))


def _multiply_rows(dense: Op, rows: Tensor, weights: Tensor, build: Rewrite) -> None:
    """The dense layer on a matrix, with its output's shape restored afterwards."""
    product = build.like(dense.output, (rows.shape[0], weights.shape[0]))
    options = dense.options | {"keepNumDims": False}
    build.changed(inputs=[rows, weights, *dense.inputs[2:]], outputs=[product], options=options)
    finish_as(build, product, dense.output)


@rule("FULLY_CONNECTED", scope="vendor", when=_is_int16)
def dense_as_convolution(op: Op, build: Rewrite) -> None:
    """A 1x1 convolution over a line of the rows. Unlike a dense layer, it may have a scale per channel in int16."""
    layer = layer_of(op)
    if layer is None or layer.weights.quantization is None or layer.weights.affine:
        return
    rows = layer.data.size // layer.width
    image = reshaped(build, layer.data, (1, 1, rows, layer.width))
    weights = stored_like(build, layer.weights, stored_values(layer.weights).reshape(layer.channels, 1, 1, layer.width))
    product = build.like(op.output, (1, 1, rows, layer.channels))
    bias = layer.bias or _zero_bias(layer, build)
    options = {"padding": codes.VALID, "strideH": 1, "strideW": 1, "fusedActivationFunction": op.activation}
    build.add(new_op(op.key, "CONV_2D", [image, weights, bias], [product], **options))
    finish_as(build, product, op.output)


def _zero_bias(layer: Layer, build: Rewrite) -> Tensor:
    """A convolution needs a bias, and a dense layer that came quantized may lack one."""
    assert layer.weights.quantization and layer.data.affine
    bias = build.constant(np.zeros(layer.channels, np.int64))
    bias.quantization = Quantization.symmetric(layer.weights.quantization.scales * layer.data.affine.scale)
    return bias


@rule("DEPTHWISE_CONV_2D", scope="vendor", when=on_integers)
def widen_depthwise(op: Op, build: Rewrite) -> None:
    """Weights that came in 4 bits keep their values, and are stored in 8."""
    layer = layer_of(op)
    if layer and layer.weights.dtype in codes.PACKED_BITS and _multiplies_depth(layer):
        weights = stored_like(build, layer.weights, stored_values(layer.weights), widen=True)
        build.changed(inputs=[layer.data, weights, layer.bias], version=UNSTAMPED)


@rule("TRANSPOSE", scope="vendor", when=on_integers)
def transpose_in_steps(op: Op, build: Rewrite) -> None:
    data, order = op.input(0), op.input(1).data
    if data.dtype != "int8" or len(data.shape) <= MAX_AXES:
        return
    if order is None:
        raise QuantkitError(
            f"TRANSPOSE {op.name} has {len(data.shape)} axes and a computed order, which CMSIS-NN gets wrong in int8. "
            "Export it with a constant order, or use --keep-float TRANSPOSE."
        )
    for shape, step_order in transpose_steps(data.shape, order.tolist()):
        moved = build.like(op.output, [shape[axis] for axis in step_order])
        build.op("TRANSPOSE", [reshaped(build, data, shape), list(step_order)], [moved])
        data = moved
    finish_as(build, data, op.output)


VENDOR_RULES = (
    flatten_dense,
    dense_as_convolution,
    ungroup,
    widen_depthwise,
    unfuse_activation.where(_is_int16),
    transpose_in_steps,
)
ESP32_S3_RULES = (align_rows,)
"""Apart from the others, since a board with an Ethos-U has no use for them."""
