"""The integer forms of the ops between real values and masks or ids: comparisons, and casts from whole numbers."""

import numpy as np

from quantkit.graph.build import new_op
from quantkit.graph.codes import TYPE_CODES
from quantkit.graph.model import UNSTAMPED, Op, Quantization, Tensor
from quantkit.graph.rewriting import Rewrite, rule
from quantkit.kernels.affine import Affine
from quantkit.ops.table import COMPARISONS

# With the constant on the right, the rounding of its threshold that changes no answer. On the left it is the opposite.
_ROUNDS_DOWN = {"GREATER": True, "LESS_EQUAL": True, "LESS": False, "GREATER_EQUAL": False}
# Beyond every stored value, and well inside int32.
_MAX_THRESHOLD = 2**20


@rule(*COMPARISONS)
def compare_stored_integers(op: Op, build: Rewrite) -> None:
    """Both sides have one scale, so their stored integers compare as their real values do."""
    affine = next(tensor.affine for tensor in op.operands if tensor.affine)
    sides = [
        _as_int32(tensor, f"{op.key}/stored{position}", build) if tensor.affine else _threshold(op, position, affine)
        for position, tensor in enumerate(op.operands)
    ]
    build.changed(inputs=sides)


def _threshold(op: Op, position: int, affine: Affine) -> Tensor:
    constant = op.input(position)
    steps = constant.values.astype(np.float64) / affine.scale + affine.zero_point
    if op.kind not in _ROUNDS_DOWN:
        steps = np.rint(steps)
    elif _ROUNDS_DOWN[op.kind] == (position == 1):
        steps = np.floor(steps)
    else:
        steps = np.ceil(steps)
    bounded = np.clip(np.nan_to_num(steps, nan=_MAX_THRESHOLD), -_MAX_THRESHOLD, _MAX_THRESHOLD)
    return constant.derive(f"{op.key}/threshold", dtype="int32", data=np.asarray(bounded, np.int32))


@rule("CAST")
def cast_to_quantized(op: Op, build: Rewrite) -> None:
    """The CAST becomes a QUANTIZE, which reads the whole numbers as int32 with a scale of 1."""
    whole = _as_int32(op.input(0), f"{op.key}/whole", build)
    whole.quantization = Quantization.of(Affine("int32", 1.0, 0))
    build.changed(kind="QUANTIZE", inputs=[whole], options_table="", options={}, version=UNSTAMPED)


def _as_int32(tensor: Tensor, key: str, build: Rewrite) -> Tensor:
    """CAST copies the stored numbers, and ignores their scale."""
    result = tensor.derive(key, dtype="int32", data=None, quantization=None)
    types = {"inDataType": TYPE_CODES[tensor.dtype], "outDataType": TYPE_CODES["int32"]}
    build.add(new_op(key, "CAST", [tensor], [result], **types))
    return result
