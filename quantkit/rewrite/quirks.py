"""What single integer kernels need beyond their types."""

import math

import numpy as np

from quantkit.graph import codes
from quantkit.graph.build import Builder, new_op, options_table
from quantkit.graph.model import Op, Quantization
from quantkit.kernels.affine import Affine
from quantkit.ops.table import COMPARISONS, PADS_WRONGLY, TABLE
from quantkit.rewrite.masks import cast_to_quantized, compare_stored_integers

_ACTIVATION_OPS = {codes.RELU: "RELU", codes.RELU_N1_TO_1: "RELU_N1_TO_1", codes.RELU6: "RELU6", codes.TANH: "TANH"}


def adapt(op: Op, dtype: str, runtime: str, ops: list[Op]) -> None:
    """Set the op's version and options, and append to `ops` anything that must run just before it."""
    op.version = max(op.version, TABLE[op.kind].support(dtype).version)
    if op.kind in ("ADD", "SUB") and dtype == "int16":
        # The default selects a legacy kernel whenever all scales happen to be powers of two.
        op.options_table = options_table(op.kind)
        op.options["potScaleInt16"] = False
    elif op.kind == "MUL":  # Older kernels can only scale a product down.
        first, second, result = (tensor.affine.scale for tensor in (*op.operands, op.output) if tensor.affine)
        op.version = max(op.version, 3 if first * second >= result else 1)
    elif op.kind in ("DIV", "LOG"):
        _keep_off_zero(op, len(op.inputs) - 1, ops)
        if op.kind == "DIV":
            _coarsen_dividend(op, ops)
    elif op.kind == "SQUARED_DIFFERENCE" and dtype == "int16":
        _subtract_then_square(op, runtime, ops)
    elif op.kind == "SPACE_TO_BATCH_ND" and runtime in PADS_WRONGLY.runtimes:
        _pad_beforehand(op, ops)
    elif op.kind in COMPARISONS:
        compare_stored_integers(op, ops)
    elif op.kind == "CAST":
        cast_to_quantized(op, ops)


def ops_after(op: Op) -> list[Op]:
    """What must follow a converted op. LiteRT 2.3 ignores the fused activation of a layer with blockwise weights."""
    if op.activation not in _ACTIVATION_OPS or not any(t.quantization and t.quantization.details for t in op.operands):
        return []
    result = op.output
    kind = _ACTIVATION_OPS[op.activation]
    op.outputs = [result.derive("linear")]
    op.options["fusedActivationFunction"] = codes.NO_ACTIVATION
    return [new_op(f"{op.key}/activation", kind, op.outputs, [result])]


def _subtract_then_square(op: Op, runtime: str, ops: list[Op]) -> None:
    """Only Micro has an int16 SQUARED_DIFFERENCE. The difference gets the root of the result's range."""
    assert op.output.affine
    affine = Affine("int16", math.sqrt(op.output.affine.scale / np.iinfo(np.int16).max), 0)
    difference = op.output.derive("difference", quantization=Quantization.of(affine))
    subtraction = new_op(f"{op.key}/subtract", "SUB", op.inputs, [difference])
    adapt(subtraction, "int16", runtime, ops)
    ops.append(subtraction)
    op.kind = "MUL"
    op.inputs = [difference, difference]
    op.options_table = options_table("MUL")
    op.options = {}


def _pad_beforehand(op: Op, ops: list[Op]) -> None:
    """Move the padding of a SPACE_TO_BATCH_ND into a PAD."""
    data = op.input(0)
    spatial = op.input(2).data
    if spatial is None or not spatial.any():
        return
    amounts = np.zeros((len(data.shape), 2), np.int32)
    amounts[1 : 1 + len(spatial)] = spatial
    shape = tuple(np.add(data.shape, amounts.sum(axis=1)).tolist())
    padded = data.derive(f"{op.key}/padded", data=None, shape=shape, shape_signature=None)
    build = Builder(f"{op.key}/pad", ops)
    pad = build.op("PAD", [data, amounts], [padded])
    pad.version = TABLE["PAD"].support(data.dtype).version
    op.inputs[0] = padded
    op.inputs[2] = build.constant(np.zeros_like(spatial))


def _coarsen_dividend(op: Op, ops: list[Op]) -> None:
    """The kernel's shift overflows on a quotient under a quarter of a step, which then comes out at full scale."""
    dividend = op.input(0)
    affine, divisor, result = (tensor.affine for tensor in (*op.operands, op.output))
    assert affine and divisor and result
    # The largest divisor is 256 steps, so a dividend of 64 of these products gives a quarter of the result's step.
    least = 64.1 * divisor.scale * result.scale
    fewest_steps = 1.0
    if dividend.data is not None:
        steps = np.abs(dividend.data.astype(np.int64) - affine.zero_point)
        fewest_steps = max(steps[steps > 0].min(initial=255) / 2, 1)
    if affine.scale * fewest_steps < least:
        coarse = Quantization.of(Affine(affine.dtype, least, affine.zero_point))
        op.inputs[0] = dividend.derive(f"{op.key}/coarse", data=None, quantization=coarse)
        ops.append(new_op(f"{op.key}/coarsen", "QUANTIZE", [dividend], [op.input(0)]))


def _keep_off_zero(op: Op, position: int, ops: list[Op]) -> None:
    """A divisor that rounds to zero is an error at run time, and the logarithm of zero is no number."""
    operand = op.input(position)
    affine = operand.affine
    assert affine
    positive = affine.range.high >= -affine.range.low or op.kind == "LOG"
    one_step = np.array(affine.zero_point + (1 if positive else -1), affine.dtype)
    bound = operand.derive(f"{op.key}/bound", data=one_step, shape=(), shape_signature=None)
    guarded = operand.derive(f"{op.key}/nonzero", data=None)
    guard = new_op(f"{op.key}/guard", "MAXIMUM" if positive else "MINIMUM", [operand, bound], [guarded])
    guard.version = TABLE[guard.kind].support(affine.dtype).version
    ops.append(guard)
    op.inputs[position] = guarded
