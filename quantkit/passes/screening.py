"""Faults that the runtime lets pass, but that leave nothing sensible to quantize."""

import math

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.graph.build import options_table
from quantkit.graph.model import Op, Subgraph, Tensor
from quantkit.graph.pages import release_pages
from quantkit.ops import recurrent
from quantkit.ops.layers import layer_of
from quantkit.ops.table import CONTROL_FLOW, TABLE
from quantkit.passes.settings import Settings

_LARGEST_TRAINED_END = 1e30


def _broken(op: Op, fault: str) -> QuantkitError:
    return QuantkitError(f"{op.type} {op.name} has {fault}. Check the training run, and export the model again.")


def screen_options(subgraph: Subgraph, settings: Settings) -> None:
    for op in subgraph.ops:
        if op.kind in TABLE and (expected := options_table(op.kind)) and op.options_table != expected:
            op.options_table, op.options = "", {}  # The runtime ignores the options of another kind of op.
        if op.kind in TABLE and not op.outputs and op.kind not in (*CONTROL_FLOW, "ASSIGN_VARIABLE"):
            raise _broken(op, "no output")
        if op.kind == "FAKE_QUANT":
            low, high, bits = (op.options.get(name, math.nan) for name in ("min", "max", "numBits"))
            if not (-_LARGEST_TRAINED_END < low <= high < _LARGEST_TRAINED_END and 2 <= bits <= 16):
                raise _broken(op, f"the range {low} to {high} in {bits} bits")
        for tensor in (*op.operands, *op.outputs):
            scales = tensor.quantization.scales if tensor.quantization and "int" in tensor.dtype else np.ones(0)
            if not (np.isfinite(scales) & (scales >= 0)).all():
                raise _broken(op, f"a scale on {tensor.name} that is negative or not finite")


def screen_weights(subgraph: Subgraph, settings: Settings) -> None:
    """A bias may be infinite, to mask a class."""
    for op in subgraph.ops:
        layer = layer_of(op)
        if layer and layer.bias and layer.bias.size != layer.channels:
            raise _broken(op, f"{layer.bias.size} biases for {layer.channels} channels")
        weights = [layer.weights] if layer else op.operands[1:] if op.kind in recurrent.FUSED else []
        if not all(map(_is_finite, weights)) or (layer and layer.bias and np.isnan(layer.bias.values).any()):
            raise _broken(op, "weights that are NaN or infinite")


def _is_finite(tensor: Tensor) -> bool:
    if tensor.data is None or not tensor.is_float:
        return True
    with np.errstate(all="ignore"):
        finite = np.isfinite(tensor.data.sum()) or np.isfinite(tensor.data).all()  # The sum needs no temporary.
    release_pages(tensor.data)
    return bool(finite)
