"""Reads a quantized op's constants as real values, in the float model's units."""

from dataclasses import dataclass

import numpy as np

from quantkit.diagnosis.channels import MAX_FACTOR
from quantkit.graph.codes import PACKED_BITS
from quantkit.graph.constants import real_values
from quantkit.graph.model import Edges, Op, Tensor
from quantkit.kernels import Array
from quantkit.kernels.measures import error_sums
from quantkit.kernels.symmetric import as_rows, from_rows
from quantkit.ops.layers import Layer

# Rounding and refitting change a channel's gain by less than this, even at 4 bits.
_RESCALED_BEYOND = 1.25
# The rounds of alternating least squares, which converges in a few.
_ROUNDS = 8
# Weights are wrong if their error is more than this many steps, and more than this share of their power.
_FAR_IN_STEPS = 4
_FAR_SHARE = 0.2


def narrow_constants(op: Op, twin: Op, edges: Edges) -> dict[int, Tensor]:
    """By input position, the twin's stored form of each float constant that it no longer holds in float."""
    found = {}
    for position, tensor in () if op.subgraphs else op.float_inputs():
        stored = twin.optional(position)
        if stored and (producer := edges.producer.get(stored)) and producer.kind == "DEQUANTIZE":
            stored = producer.input(0)
        if tensor.data is None or not tensor.size or not stored or stored.data is None or stored.shape != tensor.shape:
            continue
        if stored.dtype == "float16" or (stored.quantization and not stored.is_float):
            found[position] = stored
    return found


def bits_of(stored: Tensor) -> int:
    return PACKED_BITS.get(stored.dtype) or 8 * np.dtype(stored.dtype).itemsize


def mismatch_db(expected: Array, stored: Tensor) -> float | None:
    """The SQNR of stored weights that are too far from the expected ones for rounding or refitting to explain."""
    sums = error_sums(expected, real_values(stored))
    table = stored.quantization
    has_steps = table is not None and table.details is None
    squared_steps = expected.size * float(np.square(table.scales).mean()) if table and has_steps else sums.signal
    too_far = sums.noise > max(_FAR_IN_STEPS**2 * squared_steps, _FAR_SHARE * sums.signal)
    return sums.sqnr_db if sums.signal and too_far else None


@dataclass(frozen=True)
class WeightFactors:
    """What equalization multiplied a layer's weights by: one factor per output and per input channel."""

    outputs: Array
    inputs: Array

    @property
    def rescaled(self) -> bool:
        both = np.concatenate([self.outputs, self.inputs])
        return bool(np.abs(np.log(both)).max() > np.log(_RESCALED_BEYOND))

    def of(self, layer: Layer) -> Array:
        """In the shape of the weights."""
        rows = self.outputs[:, None] * np.tile(self.inputs, layer.width // len(self.inputs))
        return from_rows(rows.astype(np.float32), layer.weights.shape, layer.spec.axis)


def gains_of(layer: Layer, stored: Tensor) -> WeightFactors:
    """The best fit of stored weights = output factor * input factor * float weights."""
    columns = 1 if layer.op.kind == "DEPTHWISE_CONV_2D" else layer.weights.shape[-1]
    ours, theirs = (
        as_rows(values, layer.spec.axis).reshape(layer.channels, -1, columns)
        for values in (layer.weights.values, real_values(stored))
    )
    products = (ours * theirs).sum(axis=1)
    squares = np.square(ours).sum(axis=1)
    # Weights that rounded to zero say nothing of their factor.
    squares *= theirs.any(axis=1)
    outputs = np.ones(layer.channels, np.float32)
    inputs = np.ones(columns, np.float32)
    for _ in range(_ROUNDS if columns > 1 else 1):
        outputs = _ratio(np.einsum("oi,i->o", products, inputs), np.einsum("oi,i->o", squares, inputs**2))
        if columns > 1:
            inputs = _ratio(np.einsum("oi,o->i", products, outputs), np.einsum("oi,o->i", squares, outputs**2))
    return WeightFactors(outputs, inputs)


def _ratio(top: Array, bottom: Array) -> Array:
    """1 where either side says nothing."""
    known = (top > 0) & (bottom > 0)
    return np.clip(np.where(known, top, 1) / np.where(known, bottom, 1), 1 / MAX_FACTOR, MAX_FACTOR)
