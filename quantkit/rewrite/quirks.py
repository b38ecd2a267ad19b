"""Rules for what single integer kernels need beyond their types."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from quantkit.graph import codes
from quantkit.graph.build import Builder, new_op, options_table
from quantkit.graph.codes import TYPE_CODES
from quantkit.graph.constants import stored_values
from quantkit.graph.model import UNSTAMPED, Op, Quantization, Tensor
from quantkit.graph.rewriting import Rewrite, RewriteRule, rule
from quantkit.kernels import Array
from quantkit.kernels.affine import Affine, Range, covering
from quantkit.ops.layers import layer_of
from quantkit.ops.table import COMPARISONS, INT32_ACCUMULATOR, PADS_WRONGLY
from quantkit.passes.inlining import COMPOSITE, DECOMPOSITION
from quantkit.rewrite.casts import retype

# With the constant on the right, the rounding of its threshold that changes no answer. On the left it is the opposite.
_ROUNDS_DOWN = {"GREATER": True, "LESS_EQUAL": True, "LESS": False, "GREATER_EQUAL": False}
# Beyond every stored value, and well inside int32.
_MAX_THRESHOLD = 2**20
_ACTIVATION_OPS = {codes.RELU: "RELU", codes.RELU_N1_TO_1: "RELU_N1_TO_1", codes.RELU6: "RELU6", codes.TANH: "TANH"}
# The largest divisor is 256 steps, so 64 products of the divisor's and the result's scales give a quarter of the
# result's step. The rest is a margin for rounding.
_MIN_DIVIDEND_IN_PRODUCTS = 64.1
_INT16_LIMIT, _INT32_LIMIT = 2**15, 2**31
# A sum that leaves the output's range saturates. One that leaves it this many times over may wrap round.
_OVERFLOW_MARGIN = 8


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


def _is_int16(op: Op) -> bool:
    return op.output.dtype == "int16"


@rule("ADD", "SUB", when=_is_int16)
def general_int16_sum(op: Op, build: Rewrite) -> None:
    """The default selects a legacy kernel whenever all scales happen to be powers of two."""
    build.changed(options=op.options | {"potScaleInt16": False}, options_table=options_table(op.kind))


@rule("SQUARED_DIFFERENCE", when=_is_int16)
def subtract_then_square(op: Op, build: Rewrite) -> None:
    """Only Micro has an int16 SQUARED_DIFFERENCE. The difference gets the root of the result's range."""
    assert op.output.affine
    affine = Affine("int16", math.sqrt(op.output.affine.scale / np.iinfo(np.int16).max), 0)
    difference = op.output.derive("difference", quantization=Quantization.of(affine))
    build.op("SUB", op.inputs, [difference], potScaleInt16=False)
    build.changed(kind="MUL", inputs=[difference] * 2, options={}, options_table=options_table("MUL"))


@rule("LOG")
def guarded_logarithm(op: Op, build: Rewrite) -> None:
    """The logarithm of zero is no number."""
    build.changed(inputs=[_off_zero(op, op.input(0), build, positive=True)])


@rule("DIV")
def guarded_division(op: Op, build: Rewrite) -> None:
    """A divisor that rounds to zero is an error at run time."""
    divisor = op.input(1)
    assert divisor.affine
    guarded = _off_zero(op, divisor, build, positive=divisor.affine.range.high >= -divisor.affine.range.low)
    build.changed(inputs=[_coarse_dividend(op, build), guarded])


def _off_zero(op: Op, operand: Tensor, build: Rewrite, positive: bool) -> Tensor:
    """The operand, clamped to at least one step from zero."""
    affine = operand.affine
    assert affine
    one_step = np.array(affine.zero_point + (1 if positive else -1), affine.dtype)
    bound = operand.derive(f"{op.key}/bound", data=one_step, shape=(), shape_signature=None)
    guarded = operand.derive(f"{op.key}/nonzero", data=None)
    return build.op("MAXIMUM" if positive else "MINIMUM", [operand, bound], [guarded]).output


def _coarse_dividend(op: Op, build: Rewrite) -> Tensor:
    """The kernel's shift overflows on a quotient under a quarter of a step, which then comes out at full scale."""
    dividend = op.input(0)
    affine, divisor, result = (tensor.affine for tensor in (*op.operands, op.output))
    assert affine and divisor and result
    least = _MIN_DIVIDEND_IN_PRODUCTS * divisor.scale * result.scale
    fewest_steps = 1.0
    if dividend.data is not None:
        steps = np.abs(dividend.data.astype(np.int64) - affine.zero_point)
        fewest_steps = max(steps[steps > 0].min(initial=255) / 2, 1)
    if affine.scale * fewest_steps >= least:
        return dividend
    table = Quantization.of(Affine(affine.dtype, least, affine.zero_point))
    return build.op("QUANTIZE", [dividend], [dividend.derive(f"{op.key}/coarse", data=None, quantization=table)]).output


@rule("SPACE_TO_BATCH_ND", scope="pad")
def pad_beforehand(op: Op, build: Rewrite) -> None:
    """Moves its padding into a PAD, for the runtimes that pad with whatever was in memory."""
    data = op.input(0)
    spatial = op.input(2).data
    if spatial is None or not spatial.any():
        return
    amounts = np.zeros((len(data.shape), 2), np.int32)
    amounts[1 : 1 + len(spatial)] = spatial
    shape = tuple(np.add(data.shape, amounts.sum(axis=1)).tolist())
    padded = data.derive(f"{op.key}/padded", data=None, shape=shape, shape_signature=None)
    build.op("PAD", [data, amounts], [padded])
    build.changed(inputs=[padded, op.input(1), build.constant(np.zeros_like(spatial))])


@rule("FULLY_CONNECTED", when=lambda op: op.activation in _ACTIVATION_OPS)
def activation_after_blocks(op: Op, build: Rewrite) -> None:
    """LiteRT 2.3 ignores the fused activation of a layer with blockwise weights."""
    if any(tensor.quantization and tensor.quantization.details for tensor in op.operands):
        linear = op.output.derive("linear")
        build.changed(outputs=[linear], options=op.options | {"fusedActivationFunction": codes.NO_ACTIVATION})
        build.op(_ACTIVATION_OPS[op.activation], [linear], op.outputs)


@rule(COMPOSITE)
def casts_around_decomposition(op: Op, build: Rewrite) -> None:
    """A compiler computes the whole function between its rounded ends. This makes a CPU do the same."""
    body = op.subgraphs[DECOMPOSITION]
    inner = Builder(f"{body.key}/casts")
    for place, (real, outer) in enumerate(zip(body.inputs, op.operands, strict=True)):
        if outer.affine:
            body.inputs[place] = retype(real.derive("stored"), outer.affine)
            inner.op("DEQUANTIZE", [body.inputs[place]], [real])
    inner.ops += body.ops
    for place, (real, outer) in enumerate(zip(body.outputs, op.outputs, strict=True)):
        if outer.affine:
            body.outputs[place] = inner.op("QUANTIZE", [real], [retype(real.derive("stored"), outer.affine)]).output
    body.ops = inner.ops


@rule("FULLY_CONNECTED", when=_is_int16)
def narrow_accumulator(op: Op, build: Rewrite) -> None:
    """With an int32 bias LiteRT sums in 32 bits, which is 5 to 40 times as fast. That must not overflow."""
    layer = layer_of(op)
    if not (layer and layer.bias and layer.bias.quantization and op.output.affine):
        return
    by_range = _OVERFLOW_MARGIN * op.output.affine.range.peak / layer.bias.quantization.scales
    if (by_range >= _INT32_LIMIT).any():
        sums = np.abs(stored_values(layer.weights)).sum(axis=1, dtype=np.int64)
        by_weights = _INT16_LIMIT * sums + np.abs(layer.bias.values)
        if (np.minimum(by_range, by_weights) >= _INT32_LIMIT).any():
            return
    bias = replace(layer.bias, dtype="int32", data=layer.bias.values.astype(np.int32))
    options = op.options | {"quantizedBiasType": TYPE_CODES["int32"]}
    build.changed(inputs=[*op.inputs[:2], bias], options=options, options_table=options_table(op.kind))


@rule("EMBEDDING_LOOKUP", when=lambda op: op.output.dtype == op.input(1).dtype == "int8")
def scaled_rows(op: Op, build: Rewrite) -> None:
    """A lookup in integers takes one scale for its table. So each row's own is looked up too, and multiplied in."""
    ids, table = op.operands
    if table.quantization is None or len(table.quantization.scales) == 1:
        return
    scales = table.quantization.scales[:, None]
    steps = Affine("int8", 1.0, 0)
    sizes = covering(Range(0.0, float(scales.max())), "int8")

    def looked_up(name: str, values: Array, affine: Affine) -> Tensor:
        stored = table.derive(name, shape=values.shape, data=values, quantization=Quantization.of(affine))
        rows = op.output.derive(name, shape=(ids.size, values.shape[1]), quantization=stored.quantization)
        rows.shape_signature = rows.shape_signature and (-1, values.shape[1])
        return build.op("EMBEDDING_LOOKUP", [ids, stored], [rows]).output

    rows = looked_up("steps", table.values, steps)
    build.op("MUL", [rows, looked_up("scales", sizes.quantize(scales), sizes)], op.outputs)


INTEGER_RULES = (
    scaled_rows,
    general_int16_sum,
    subtract_then_square,
    guarded_logarithm,
    guarded_division,
    compare_stored_integers,
    cast_to_quantized,
    casts_around_decomposition,
)
"""For the ops that a plan makes integer. Ops that came quantized stay as their author wrote them."""


def kernel_rules(runtime: str, is_planned_integer: Callable[[Op], bool], is_decoder: bool) -> list[RewriteRule]:
    """The fit of any other model than a decoder changes its biases after this."""
    rules = [*INTEGER_RULES, *[pad_beforehand] * (runtime in PADS_WRONGLY.runtimes)]
    rules += [narrow_accumulator] * (is_decoder and runtime in INT32_ACCUMULATOR.runtimes)
    return [activation_after_blocks, *(each.where(is_planned_integer) for each in rules)]
