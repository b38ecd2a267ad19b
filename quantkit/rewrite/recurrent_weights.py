"""The integer and dynamic forms of the fused recurrent ops. Their kernels take one scale for each tensor of weights."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantkit.graph.model import Op, Quantization, Tensor
from quantkit.kernels import Array
from quantkit.kernels.affine import Affine
from quantkit.kernels.symmetric import BIAS_LIMIT, quantize_bias
from quantkit.ops import recurrent as slots
from quantkit.plan.weight_formats import BIAS_TYPES
from quantkit.rewrite.casts import retype

# Without a layer norm, the kernel holds every gate's sum at this scale.
_GATE_SCALE = 2.0**-12
# With one, it adds the bias to normalized values of this scale, times the gain.
_NORMALIZED_SCALE = 1 / 1024
# SVDF sums int16 products in 32 bits, so its time weights may use only 10.
_TIME_WEIGHT_LIMIT = 512
# Weights that are all zero still need a scale.
_MIN_SCALE = 1e-12
# It keeps a scale that is a power of two, but for rounding, from being doubled.
_EXPONENT_MARGIN = 1e-3


def quantize_lstm(op: Op, written: Mapping[str, Affine]) -> None:
    """Give an LSTM whose input and output are already int8 or int16 the weights and the state to match."""

    def inner(name: str) -> Affine | None:
        return written.get(slots.inner_key(op.output.key, name))

    data = op.input(0).affine
    output = op.output.affine
    cell = inner("cell")
    hidden = inner("hidden") if op.optional(slots.PROJECTION) else output
    assert data and output and cell and hidden
    for gate in range(4):
        _quantize_gate(op, gate, data)
    _quantize_product(op, slots.PROJECTION, slots.PROJECTION_BIAS, hidden.scale)

    # The cell's scale must be a power of two.
    exponent = int(np.clip(math.ceil(math.log2(cell.scale) - _EXPONENT_MARGIN), *slots.CELL_EXPONENTS))
    _retype_state(op, slots.OUTPUT_STATE, output)
    _retype_state(op, slots.CELL_STATE, Affine("int16", 2.0**exponent, 0))
    gates = [inner(f"gate{gate}") or Affine("int16", _GATE_SCALE, 0) for gate in range(4)]
    op.intermediates = [
        retype(Tensor(f"{op.key}/intermediate{number}", f"{op.name}/intermediate{number}", "", (0,)), affine)
        for number, affine in enumerate([*gates, hidden])
    ]
    op.inputs += [None] * (slots.LAYER_NORMS[-1] + 1 - len(op.inputs))  # Micro wants every slot.


def _quantize_gate(op: Op, gate: int, data: Affine) -> None:
    bias = slots.GATE_BIASES[gate]
    _quantize_weights(op, slots.RECURRENT_WEIGHTS[gate])
    _quantize_weights(op, slots.PEEPHOLES[gate], "int16")
    if op.optional(slots.LAYER_NORMS[gate]):
        _quantize_weights(op, slots.INPUT_WEIGHTS[gate])
        _quantize_product(op, slots.LAYER_NORMS[gate], bias, _NORMALIZED_SCALE, "int16")
    else:
        _quantize_product(op, slots.INPUT_WEIGHTS[gate], bias, data.scale, bias_type=BIAS_TYPES[data.dtype])


def quantize_lstm_weights(op: Op) -> None:
    """The dynamic form: int8 weights, and all else float."""
    for slot in (*slots.INPUT_WEIGHTS, *slots.RECURRENT_WEIGHTS, *slots.PEEPHOLES, slots.PROJECTION):
        _quantize_weights(op, slot)
    op.options["asymmetricQuantizeInputs"] = True


def quantize_svdf(op: Op, written: Mapping[str, Affine]) -> None:
    state = written[slots.inner_key(op.output.key, "state")]
    # One 32-bit sum must hold every tap of every filter of a unit at full scale.
    taps = op.input(slots.TIME_WEIGHTS).shape[1] * op.options["rank"]
    excess = taps * _TIME_WEIGHT_LIMIT * 2**15 / BIAS_LIMIT
    state = replace(state, scale=state.scale * max(1.0, excess))
    _quantize_weights(op, slots.FEATURE_WEIGHTS)
    _quantize_product(op, slots.TIME_WEIGHTS, slots.SVDF_BIAS, state.scale, "int16", limit=_TIME_WEIGHT_LIMIT)
    _retype_state(op, slots.SVDF_STATE, state)


def _quantize_product(
    op: Op,
    slot: int,
    bias_slot: int,
    input_scale: float,
    dtype: str = "int8",
    *,
    limit: int | None = None,
    bias_type: str = "int32",
) -> None:
    """Quantize weights, and the bias that is added to their product. Their scale is coarse enough for it to fit."""
    bias = op.optional(bias_slot)
    least_scale = float(np.abs(bias.values).max()) / (input_scale * BIAS_LIMIT) if bias else 0.0
    scale = input_scale * _quantize_weights(op, slot, dtype, limit, least_scale)
    if bias:
        _store(op, bias_slot, bias_type, quantize_bias(bias.values, np.array(scale), bias_type), scale)


def _quantize_weights(
    op: Op, slot: int | None, dtype: str = "int8", limit: int | None = None, least_scale: float = 0
) -> float:
    """Returns the scale, or 0 if the op has no such weights. `limit` is the largest integer to use."""
    if slot is None or (source := op.optional(slot)) is None:
        return 0.0
    peak = float(np.abs(source.values).max())
    scale = float(np.float32(max(peak / (limit or np.iinfo(dtype).max), least_scale, _MIN_SCALE)))
    _store(op, slot, dtype, Affine(dtype, scale, 0).quantize(source.values), scale)
    return scale


def _store(op: Op, slot: int, dtype: str, data: Array, scale: float) -> None:
    table = Quantization.of(Affine(dtype, scale, 0))
    op.inputs[slot] = replace(op.input(slot), key=f"{op.key}/input{slot}", dtype=dtype, data=data, quantization=table)


def _retype_state(op: Op, slot: int, affine: Affine) -> None:
    op.inputs[slot] = retype(replace(op.input(slot), data=None), affine)
