"""Ops with constant weights, seen through their spec in the op table."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quantkit.graph.model import Edges, Op, Tensor
from quantkit.ops.spec import WeightSpec
from quantkit.ops.table import weight_spec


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
