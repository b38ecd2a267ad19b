"""The forms that a layer's weights can take, and the runtimes that run each."""

from dataclasses import dataclass
from typing import Literal

from quantkit.graph.codes import PACKED_BITS
from quantkit.graph.model import FLOAT, Tensor
from quantkit.ops.layers import Layer, is_grouped
from quantkit.ops.spec import Form, Support
from quantkit.ops.table import DEEP_INT16_DENSE, DEQUANTIZED

Granularity = Literal["channel", "tensor", "block"]


@dataclass(frozen=True)
class WeightFormat:
    bits: int = 8
    granularity: Granularity = "channel"
    block_size: int = 0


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
