"""What single integer kernels need beyond their types."""

import numpy as np

from quantkit.graph.build import new_op
from quantkit.graph.model import Op
from quantkit.ops.table import TABLE


def adapt(op: Op, dtype: str, ops: list[Op]) -> None:
    """Set the op's version and options, and append to `ops` anything that must run just before it."""
    op.version = max(op.version, TABLE[op.kind].support(dtype).version)
    if op.kind in ("ADD", "SUB") and dtype == "int16":
        # The default selects a legacy kernel whenever all scales happen to be powers of two.
        op.options_table, op.options["potScaleInt16"] = f"{op.kind.title()}Options", False
    elif op.kind == "MUL":
        first, second, result = (tensor.affine.scale for tensor in (*op.operands, op.output) if tensor.affine)
        op.version = max(op.version, 3 if first * second >= result else 1)
    elif op.kind in ("DIV", "LOG"):
        _keep_off_zero(op, len(op.inputs) - 1, ops)


def _keep_off_zero(op: Op, position: int, ops: list[Op]) -> None:
    """A divisor that rounds to zero is an error at run time, and the logarithm of zero is no number."""
    operand = op.input(position)
    affine = operand.affine
    assert affine
    positive = affine.range.high >= -affine.range.low or op.kind == "LOG"
    step = np.array([affine.zero_point + (1 if positive else -1)], affine.dtype)
    bound = operand.derive(f"{op.key}/bound", data=step.reshape(()), shape=(), shape_signature=None)
    op.inputs[position] = guarded = operand.derive(f"{op.key}/nonzero", data=None)
    ops.append(new_op(f"{op.key}/guard", "MAXIMUM" if positive else "MINIMUM", [operand, bound], [guarded]))
    ops[-1].version = TABLE[ops[-1].kind].support(affine.dtype).version
