"""Ops with constant weights, the forms that those can take, and the runtimes that run each form."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from quantkit.graph.codes import PACKED_BITS
from quantkit.graph.model import FLOAT, Edges, Op, Tensor
from quantkit.ops.spec import Form, Support, WeightSpec
from quantkit.ops.table import DEEP_INT16_DENSE, DEQUANTIZED, weight_spec

Granularity = Literal["channel", "tensor", "block"]


@dataclass(frozen=True)
class Layer:
    op: Op
    spec: WeightSpec
    weights: Tensor
    """The constant: float, or the integers that the source file already had."""

    @property
    def data(self) -> Tensor:
        return self.op.input(self.spec.data)

    @property
    def bias(self) -> Tensor | None:
        return self.op.optional(self.spec.bias)

    @property
    def channels(self) -> int:
        return self.weights.shape[self.spec.axis]

    @property
    def width(self) -> int:
        """How many weights each output channel has."""
        return self.weights.size // self.channels

    @cached_property
    def peak(self) -> float:
        """The largest float weight; NaN if any is."""
        return float(np.maximum(self.weights.values.max(), -self.weights.values.min()))

    @property
    def is_lookup(self) -> bool:
        """Whether it copies rows of its weights, where other layers multiply by them."""
        return self.spec.bias is None


def is_grouped(op: Op) -> bool:
    """Whether it is a convolution whose filters each see only some input channels."""
    return op.kind == "CONV_2D" and op.input(0).shape[-1:] != op.input(1).shape[-1:]


def layer_of(op: Op, edges: Edges | None = None) -> Layer | None:
    """The op as a layer, if its weights and bias are constants. With `edges`, it also looks behind a DEQUANTIZE."""
    spec = weight_spec(op)
    if spec is None or (weights := op.optional(spec.position)) is None:
        return None
    if edges and (producer := edges.producer.get(weights)) and producer.kind == "DEQUANTIZE":
        weights = producer.input(0)
    bias = op.optional(spec.bias)
    are_constants = weights.data is not None and (bias is None or bias.data is not None)
    has_channels = weights.size > 0 and spec.axis < len(weights.shape)
    return Layer(op, spec, weights) if are_constants and has_channels else None


@dataclass(frozen=True)
class WeightFormat:
    bits: int = 8
    granularity: Granularity = "channel"
    block_size: int = 0
    in_table: bool = False
    """Whether the weights are int8 with only so many bits' worth of values, until the file puts those in a table."""


def support_of(layer: Layer, precision: str, form: WeightFormat) -> Support:
    """The runtimes that run the layer with such weights, at a precision that is a scheme's name."""
    if precision == "weight-only":
        return getattr(DEQUANTIZED[form.bits], form.granularity)
    forms = layer.spec.forms.get((FLOAT if precision == "dynamic" else precision, form.bits), Form())
    is_int16_dense = (layer.op.kind, precision, form) == ("FULLY_CONNECTED", "int16", WeightFormat(8, "channel"))
    if is_int16_dense and len(layer.op.output.shape) != 2:
        return DEEP_INT16_DENSE
    if (precision, form.granularity) == ("dynamic", "tensor") and is_grouped(layer.op):
        return Support()
    return getattr(forms, form.granularity)


def stored_format(weights: Tensor) -> WeightFormat | None:
    """The format of weights that the source file had already quantized, if integer ops can take it."""
    table = weights.quantization
    if weights.dtype not in ("int8", *PACKED_BITS) or table is None or table.details or table.zero_points.any():
        return None
    return WeightFormat(PACKED_BITS.get(weights.dtype, 8), "channel" if len(table.scales) > 1 else "tensor")
