"""The integer and dynamic forms of the fused recurrent ops."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantkit.graph.model import Op, Quantization, Tensor
from quantkit.kernels import Array
from quantkit.kernels.affine import Affine
from quantkit.kernels.weights import BIAS_LIMIT, quantize_bias
from quantkit.ops import recurrent as slots
from quantkit.rewrite.casts import retype

_GATE_SCALE = 2.0**-12
_LAYER_NORM_BIAS_SHIFT = 1024
# SVDF sums int16 products in 32 bits, so its time weights may use only 10.
_TIME_WEIGHT_LIMIT = 512


def _replace(op: Op, slot: int, dtype: str, data: Array, scale: float) -> None:
    source = op.input(slot)
    table = Quantization.of(Affine(dtype, scale, 0))
    op.inputs[slot] = replace(source, key=f"{op.key}/input{slot}", dtype=dtype, data=data, quantization=table)


def _weights(op: Op, slot: int | None, dtype: str = "int8", limit: int | None = None, least_scale: float = 0) -> float:
    """Quantize one slot per tensor, which is all that these kernels support. Returns the scale."""
    if slot is None or (source := op.optional(slot)) is None:
        return 0.0
    peak = float(np.abs(source.values).max())
    scale = float(np.float32(max(peak / (limit or np.iinfo(dtype).max), least_scale, 1e-12)))
    _replace(op, slot, dtype, Affine(dtype, scale, 0).quantize(source.values), scale)
    return scale


def _least_scale(op: Op, bias_slot: int, other_scale: float) -> float:
    bias = op.optional(bias_slot)
    return float(np.abs(bias.values).max()) / (other_scale * BIAS_LIMIT["int32"]) if bias else 0.0


def _bias(op: Op, slot: int, scale: float) -> None:
    if bias := op.optional(slot):
        _replace(op, slot, "int32", quantize_bias(bias.values, np.array(scale), "int32"), scale)


def _state(op: Op, slot: int, affine: Affine) -> None:
    op.inputs[slot] = retype(replace(op.input(slot), data=None), affine)


def quantize_lstm(op: Op, written: Mapping[str, Affine]) -> None:
    def inner(name: str) -> Affine | None:
        return written.get(slots.inner_key(op.output.key, name))

    data, output, cell = op.input(0).affine, op.output.affine, inner("cell")
    hidden = inner("hidden") if op.optional(slots.PROJECTION) else output
    assert data and output and cell and hidden
    for gate, bias in enumerate(slots.GATE_BIASES):
        normed = op.optional(slots.LAYER_NORMS[gate]) is not None
        scale = _weights(op, slots.INPUT_WEIGHTS[gate], least_scale=0 if normed else _least_scale(op, bias, data.scale))
        _weights(op, slots.RECURRENT_WEIGHTS[gate])
        _weights(op, slots.PEEPHOLES[gate], "int16")
        gain = _weights(
            op, slots.LAYER_NORMS[gate], "int16", least_scale=_least_scale(op, bias, 1 / _LAYER_NORM_BIAS_SHIFT)
        )
        _bias(op, bias, gain / _LAYER_NORM_BIAS_SHIFT if normed else data.scale * scale)
    projection = _weights(op, slots.PROJECTION, least_scale=_least_scale(op, slots.PROJECTION_BIAS, hidden.scale))
    _bias(op, slots.PROJECTION_BIAS, projection * hidden.scale)

    exponent = int(np.clip(math.ceil(math.log2(cell.scale) - 1e-3), *slots.CELL_EXPONENTS))
    _state(op, slots.OUTPUT_STATE, output)
    _state(op, slots.CELL_STATE, Affine("int16", 2.0**exponent, 0))
    gates = [inner(f"gate{gate}") or Affine("int16", _GATE_SCALE, 0) for gate in range(4)]
    op.intermediates = [
        retype(Tensor(f"{op.key}/intermediate{number}", f"{op.name}/intermediate{number}", "", (0,)), affine)
        for number, affine in enumerate([*gates, hidden])
    ]
    op.inputs += [None] * (slots.LAYER_NORMS[-1] + 1 - len(op.inputs))  # Micro wants every slot.


def quantize_lstm_weights(op: Op) -> None:
    for slot in (*slots.INPUT_WEIGHTS, *slots.RECURRENT_WEIGHTS, *slots.PEEPHOLES, slots.PROJECTION):
        _weights(op, slot)
    op.options["asymmetricQuantizeInputs"], op.version = True, max(op.version, 3)


def quantize_svdf(op: Op, written: Mapping[str, Affine]) -> None:
    state = written[slots.inner_key(op.output.key, "state")]
    # The same 32-bit sum must hold every tap of every filter of a unit at full scale.
    taps = op.input(slots.TIME_WEIGHTS).shape[1] * op.options["rank"]
    state = replace(state, scale=state.scale * max(1.0, taps * _TIME_WEIGHT_LIMIT * 2**15 / BIAS_LIMIT["int32"]))
    _weights(op, slots.FEATURE_WEIGHTS)
    least_scale = _least_scale(op, slots.SVDF_BIAS, state.scale)
    _bias(op, slots.SVDF_BIAS, _weights(op, slots.TIME_WEIGHTS, "int16", _TIME_WEIGHT_LIMIT, least_scale) * state.scale)
    _state(op, slots.SVDF_STATE, state)
