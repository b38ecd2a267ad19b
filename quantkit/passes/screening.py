"""Faults that the runtime lets pass, but that leave nothing sensible to quantize."""

import math

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.graph.build import options_table
from quantkit.graph.model import Model, Op, Tensor
from quantkit.graph.pages import release_pages
from quantkit.ops import recurrent
from quantkit.ops.layers import layer_of
from quantkit.ops.table import CONTROL_FLOW, TABLE

# Far beyond any trained range, and small enough that its span and its scale are finite in float32.
_MAX_TRAINED_END = 1e30
_MAY_GIVE_NOTHING = (*CONTROL_FLOW, "ASSIGN_VARIABLE", "CALL_ONCE", "HASHTABLE_IMPORT", "CUSTOM", "STABLEHLO_COMPOSITE")


def _broken(op: Op, fault: str) -> QuantkitError:
    return QuantkitError(f"{op.type} {op.name} has {fault}. Check the training run, and export the model again.")


def screen_options(model: Model) -> None:
    """Refuse options and scales that make no sense, and drop the options that the runtime would ignore."""
    for op in model.ops():
        if op.kind in TABLE and (expected := options_table(op.kind)) and op.options_table != expected:
            # They are the options of another kind of op.
            op.options_table = ""
            op.options = {}
        if not op.outputs and op.kind not in _MAY_GIVE_NOTHING:
            raise _broken(op, "no output")
        if op.kind == "FAKE_QUANT":
            _screen_trained_range(op)
        for tensor in (*op.operands, *op.outputs):
            if tensor.quantization and "int" in tensor.dtype:
                scales = tensor.quantization.scales
                if not (np.isfinite(scales) & (scales >= 0)).all():
                    raise _broken(op, f"a scale on {tensor.name} that is negative or not finite")


def _screen_trained_range(op: Op) -> None:
    low, high, bits = (op.options.get(name, math.nan) for name in ("min", "max", "numBits"))
    if not (-_MAX_TRAINED_END < low <= high < _MAX_TRAINED_END and 2 <= bits <= 16):
        raise _broken(op, f"the range {low} to {high} in {bits} bits")


def screen_weights(model: Model) -> None:
    """Refuse weights that no scale can hold. A bias may be infinite, since that is a way to mask a class."""
    for op in model.ops():
        if layer := layer_of(op):
            bias = layer.bias
            if bias and bias.size != layer.channels:
                raise _broken(op, f"{bias.size} biases for {layer.channels} channels")
            is_sound = _is_finite(layer.weights) and not (bias and np.isnan(bias.values).any())
        else:
            is_sound = op.kind not in recurrent.FUSED or all(map(_is_finite, op.operands[1:]))
        if not is_sound:
            raise _broken(op, "weights that are NaN or infinite")


def _is_finite(tensor: Tensor) -> bool:
    if tensor.data is None or not tensor.is_float:
        return True
    with np.errstate(all="ignore"):
        # The sum needs no temporary array. Only if it overflows must each value be looked at.
        finite = np.isfinite(tensor.data.sum()) or np.isfinite(tensor.data).all()
    release_pages(tensor.data)
    return bool(finite)
