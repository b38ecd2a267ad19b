"""Stores weights and biases in their planned form."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from quantkit.graph import constants
from quantkit.graph.build import new_op
from quantkit.graph.constants import storage_key
from quantkit.graph.model import FLOAT, Op, Quantization, Tensor
from quantkit.graph.pages import Spill, release_pages
from quantkit.kernels import Array
from quantkit.kernels import symmetric as arithmetic
from quantkit.kernels.affine import MIN_SCALE
from quantkit.kernels.grids import grid_scales
from quantkit.ops.layers import Layer, WeightFormat
from quantkit.ops.table import WEIGHT_AXES
from quantkit.plan.plan import Choice
from quantkit.plan.weight_formats import BIAS_TYPES, large_constants

_MIN_FLOAT16 = 2.0**-24
# Rounded and refitted weights can sum to more than the float ones, so a masking bias is kept this much further out.
_ROOM_FOR_ROUNDING = 2.0

Rounded = dict[Hashable, Tensor]
"""Weights that are already in their stored form. Signatures share most of theirs, and each is rounded once."""


def scales_for(
    op: Op, data: Tensor, rows: Array, bias: Array, form: WeightFormat, importance: Array | None = None
) -> Array:
    """Weight scales for a layer whose activations already have their final types. `importance` is by input."""
    blocks = _block_count(rows, form)
    per_tensor = form.granularity == "tensor"
    # These are the layers of language models, whose large weights must not be clipped blindly.
    is_dense = op.kind in ("FULLY_CONNECTED", "EMBEDDING_LOOKUP")
    cautious = is_dense and not data.affine and form.bits == 4
    scales = own_grid(rows, form) if is_dense else None
    if scales is None:
        scales = arithmetic.choose_scales(rows, form.bits, blocks, per_tensor, importance=importance, cautious=cautious)
    if form.granularity == "block":
        # The file holds float16 and XNNPACK computes with bfloat16, so the scales must be exact in both.
        # This rounds up to the 16 high bits, which is bfloat16.
        coarse = ((scales.view(np.uint32) + 0xFFFF) & 0xFFFF0000).view(np.float32)
        return np.maximum(coarse, _MIN_FLOAT16).astype(np.float16).astype(np.float32)
    if data.affine and op.output.affine:
        least = arithmetic.least_scales(bias, data.affine.scale, op.output.affine.scale)
        scales = np.maximum(scales, least.max() if per_tensor else least)
    return scales


def _block_count(rows: Array, form: WeightFormat) -> int:
    return rows.shape[1] // form.block_size if form.granularity == "block" else 1


def own_grid(rows: Array, form: WeightFormat) -> Array | None:
    """The scales at which this form holds the weights as they are, if there are any."""
    is_whole = form.granularity == "tensor"
    scales = grid_scales(
        rows.reshape(1, -1) if is_whole else rows, _block_count(rows, form), arithmetic.levels(form.bits)
    )
    if scales is None:
        return None
    return np.maximum(np.repeat(scales, len(rows), axis=0) if is_whole else scales, np.float32(MIN_SCALE))


def set_weights(
    stored: Tensor, values: Array, scales: Array, form: WeightFormat, axis: int, repeat: bool = False
) -> None:
    """Put integers, given as one row for each output channel, into a tensor. `repeat` writes one scale for each."""
    stored_bits = 8 if form.in_table else form.bits
    stored.dtype = f"int{stored_bits}"
    stored.data = constants.storage(arithmetic.from_rows(values, stored.shape, axis), stored_bits)
    if form.granularity == "block":
        stored.quantization = constants.blockwise(stored, scales, form.block_size)
    elif form.granularity == "tensor" and not repeat:
        stored.quantization = Quantization.symmetric(scales[:1], axis)
    else:
        stored.quantization = Quantization.symmetric(scales, axis)


def set_bias(layer: Layer, values: Array) -> None:
    """Each op gets a bias of its own, since kernels assume its scale and never read it."""
    op = layer.op
    table = layer.weights.quantization
    assert layer.spec.bias is not None
    name = layer.bias.name if layer.bias else f"{op.name}/bias"
    bias = Tensor(f"{op.key}/bias", name, FLOAT, values.shape, data=values.astype(np.float32))
    if table and (affine := layer.data.affine):
        scales = table.scales.astype(np.float64) * affine.scale
        bias.dtype = BIAS_TYPES[affine.dtype]
        bias.quantization = Quantization.symmetric(scales)
        bias.data = arithmetic.quantize_bias(values, scales, bias.dtype)
    op.inputs = [*op.inputs[: layer.spec.bias], bias]


def bias_of(layer: Layer) -> Array:
    """Its real values, or zeros if the layer has none."""
    return constants.real_values(layer.bias) if layer.bias else np.zeros(layer.channels, np.float32)


def visible_bias(layer: Layer, rows: Array, bias: Array) -> Array:
    """Cuts a bias that masks a channel to what still saturates it. Kernels overflow on far larger sums."""
    data = layer.data.affine
    output = layer.op.output.affine
    if not (data and output) or np.abs(bias).max() <= output.range.peak:
        return bias
    reach = _ROOM_FOR_ROUNDING * data.range.peak * np.abs(rows).sum(axis=1) + output.range.span
    return np.clip(bias, output.range.low - reach, output.range.high + reach).astype(np.float32)


def _channel_axis(op: Op, constant: Tensor) -> int:
    """The axis along which scales differ: that of the output channels, or else the first that is longer than 1."""
    if 0 < WEIGHT_AXES.get(op.kind, 0) < len(constant.shape):
        return WEIGHT_AXES[op.kind]
    return next((axis for axis, size in enumerate(constant.shape) if size > 1), 0)


class WeightStore:
    """Converts the constants of one subgraph, each once for each form that it is wanted in."""

    def __init__(self, ops: list[Op], rounded: Rounded, spill: Spill) -> None:
        self._ops = ops
        self._rounded = rounded
        self._spill = spill
        self._stored: dict[tuple[Tensor, object], Tensor] = {}
        self._expanded: dict[Tensor, Tensor] = {}

    def quantize_layer(self, layer: Layer, choice: Choice) -> None:
        """Give a layer, whose activations have their final types, its integer weights and the bias to match."""
        op = layer.op
        form = choice.weights
        stored = layer.weights
        assert form is not None
        op.options.pop("quantizedBiasType", None)  # Unset, kernels expect the types that set_bias writes.
        op.options.pop("asymmetricQuantizeInputs", None)
        bias = bias_of(layer)
        if stored.is_float and not layer.data.affine:
            stored = self._for_float_input(layer, form)
        elif stored.is_float:
            rows = arithmetic.as_rows(stored.values, layer.spec.axis)
            bias = visible_bias(layer, rows, bias)
            scales = scales_for(op, layer.data, rows, bias, form)
            stored = self._integers(stored, rows, scales, form, layer.spec.axis, layer.spec.repeats_scale)
        elif layer.data.affine:
            stored = self._with_room_for(bias, layer, form)
        if choice.precision == "weight-only":
            op.inputs[layer.spec.position] = self._expand(stored)
            return
        op.inputs[layer.spec.position] = stored
        if choice.precision == "dynamic" and op.kind == "FULLY_CONNECTED":
            # XNNPACK always does this, so the builtin kernel should agree with it.
            op.options_table = "FullyConnectedOptions"
            op.options["asymmetricQuantizeInputs"] = True
        if choice.precision != "dynamic" or (layer.spec.needs_bias and not layer.bias):
            set_bias(Layer(op, layer.spec, stored), bias)

    def narrow_constants(self, op: Op, layer: Layer | None, choice: Choice) -> None:
        """Store the large constants of an op that computes in float as integers or float16, behind a DEQUANTIZE."""
        form = choice.weights
        for position in large_constants(op, layer, choice.precision):
            source = op.input(position)
            if form is None:
                op.inputs[position] = self._expand(self._halves(source))
                continue
            axis = _channel_axis(op, source)
            rows = arithmetic.as_rows(source.values, axis)
            scales = arithmetic.choose_scales(rows, form.bits, per_tensor=form.granularity == "tensor")
            stored = self._integers(source, rows, scales, form, axis, False)
            op.inputs[position] = self._expand(stored)

    def _with_room_for(self, bias: Array, layer: Layer, form: WeightFormat) -> Tensor:
        """Weights that came quantized keep their integers, but in the channels whose bias needs a coarser scale."""
        stored = layer.weights
        data, output = layer.data.affine, layer.op.output.affine
        assert stored.quantization and data and output
        scales = np.broadcast_to(stored.quantization.scales[:, None], (layer.channels, 1))
        least = arithmetic.least_scales(bias, data.scale, output.scale)
        if (least <= scales).all():
            return stored
        scales = np.maximum(scales, least.max() if form.granularity == "tensor" else least)
        rows = arithmetic.as_rows(constants.real_values(stored), layer.spec.axis)
        return self._integers(stored, rows, scales, form, layer.spec.axis, layer.spec.repeats_scale)

    def _for_float_input(self, layer: Layer, form: WeightFormat) -> Tensor:
        """With a float input, the scales depend on the weights alone, so all their users can have one result."""
        source = layer.weights
        spec = layer.spec
        key = (storage_key(source), form, spec.axis, spec.repeats_scale and form.granularity == "tensor")
        if key not in self._rounded:
            rows = arithmetic.as_rows(source.values, spec.axis)
            scales = scales_for(layer.op, layer.data, rows, bias_of(layer), form)
            self._rounded[key] = self._integers(source, rows, scales, form, spec.axis, spec.repeats_scale)
            self._stored[source, key] = self._rounded[key]
        if (source, key) not in self._stored:
            first = self._rounded[key]
            twin = replace(self._copy(source), dtype=first.dtype, data=first.data, quantization=first.quantization)
            self._stored[source, key] = twin
        return self._stored[source, key]

    def _copy(self, source: Tensor) -> Tensor:
        return source.derive(f"stored{len(self._stored)}", name=source.name)

    def _integers(
        self, source: Tensor, rows: Array, scales: Array, form: WeightFormat, axis: int, repeat: bool
    ) -> Tensor:
        key = (source, (form, axis, repeat, scales.tobytes()))
        if key not in self._stored:
            self._stored[key] = self._copy(source)
            integers = arithmetic.round_nearest(rows, scales, form.bits)
            set_weights(self._stored[key], integers, scales, form, axis, repeat)
            self._spill.take(self._stored[key])
            release_pages(source.values)
        return self._stored[key]

    def _halves(self, source: Tensor) -> Tensor:
        if (source, "float16") not in self._stored:
            halves = source.values.astype(np.float16)
            self._stored[source, "float16"] = replace(self._copy(source), dtype="float16", data=halves)
            self._spill.take(self._stored[source, "float16"])
            release_pages(source.values)
        return self._stored[source, "float16"]

    def _expand(self, stored: Tensor) -> Tensor:
        """The output of a DEQUANTIZE of the constant, which all its readers share."""
        if stored not in self._expanded:
            self._expanded[stored] = stored.derive(FLOAT, dtype=FLOAT, data=None, quantization=None)
            self._ops.append(new_op(f"{stored.key}/cast", "DEQUANTIZE", [stored], [self._expanded[stored]]))
        return self._expanded[stored]
