"""Drops the ops that do nothing, and merges those that only undo or repeat each other."""

import numpy as np

from quantkit.analysis.axes import long_axes, partial_axes
from quantkit.graph import codes
from quantkit.graph.model import Op, Tensor
from quantkit.graph.rewriting import Rewrite, rule
from quantkit.ops.table import PADS, RESHAPES, SLICES

_NEUTRAL = {"ADD": 0, "SUB": 0, "MUL": 1, "DIV": 1}


def is_unquantized(op: Op) -> bool:
    """A part of the model that came quantized stays as its author wrote it."""
    return not any(tensor.quantization for tensor in (*op.operands, *op.outputs))


@rule("CAST", "CONCATENATION", "SPLIT", "SPLIT_V", "TILE", *PADS, when=is_unquantized)
def idle_op(op: Op, build: Rewrite) -> None:
    """A cast to the same type, a join or split of one part, one copy, and no padding."""
    if op.kind == "TILE" or op.kind in PADS:
        amounts = op.input(1).data
        is_idle = amounts is not None and bool((amounts == (op.kind == "TILE")).all())
    else:
        is_idle = len(op.inputs if op.kind == "CONCATENATION" else op.outputs) == 1 and not op.activation
    if is_idle:
        build.pass_through(op.input(int(op.kind == "SPLIT")))
    # An output that repeats an input or another output needs a copy, and a CAST has no integer form that copies.
    if op.kind == "CAST" and op.input(0).is_float and op.output.is_float and op.output.shape and not build.aliases:
        build.op("CONCATENATION", op.inputs, op.outputs, axis=0)


@rule(*_NEUTRAL, when=lambda op: is_unquantized(op) and not op.activation)
def neutral_operand(op: Op, build: Rewrite) -> None:
    """Adding zero or multiplying by one, where that broadcasts nothing."""
    for position in (1, 0) if op.kind in ("ADD", "MUL") else (1,):
        other = op.input(1 - position)
        if _is_all(op.input(position), _NEUTRAL[op.kind], other, build):
            build.pass_through(other)
            return


def _is_all(tensor: Tensor, value: int, beside: Tensor, build: Rewrite) -> bool:
    """Whether it holds only this value, in a shape that fits into that of the tensor beside it."""
    if tensor.data is not None:
        pairs = zip(tensor.shape[::-1], beside.free_dimensions[::-1], strict=False)
        fits = len(tensor.shape) <= len(beside.shape) and all(size in (1, other) for size, other in pairs)
        return fits and bool((tensor.data == value).all())
    fill = build.edges.producer.get(tensor)
    if fill is None or fill.kind != "FILL" or fill.input(1).data is None or fill.input(1).values.item() != value:
        return False
    reader = build.edges.producer.get(fill.input(0))
    return reader is not None and reader.kind == "SHAPE" and reader.input(0) is beside


@rule(*SLICES, when=is_unquantized)
def whole_slice(op: Op, build: Rewrite) -> None:
    if partial_axes(op) == {} and not op.options.get("shrinkAxisMask"):
        build.pass_through(op.input(0))


@rule("RESHAPE", "BROADCAST_TO", when=is_unquantized)
def same_shape(op: Op, build: Rewrite) -> None:
    source = op.input(0)
    stored = op.optional(1)
    sizes = None if stored is None or stored.data is None else stored.data.reshape(-1).tolist()
    if sizes is None or len(sizes) != len(source.shape):
        return
    if all(size in (-1, own) for size, own in zip(sizes, source.free_dimensions, strict=True)):
        build.pass_through(source)


@rule("RESHAPE", when=is_unquantized)
def repeated_reshape(op: Op, build: Rewrite) -> None:
    """Only the last shape counts."""
    earlier = build.edges.producer.get(op.input(0))
    if earlier and earlier.kind in RESHAPES and is_unquantized(earlier):
        build.changed(inputs=[earlier.input(0), *op.inputs[1:]])


def order_of(op: Op | None) -> tuple[int, ...] | None:
    """If it is a transpose in a fixed order: for each axis of its result, the axis of its input."""
    if op is None or op.kind != "TRANSPOSE" or op.input(1).data is None or not is_unquantized(op):
        return None
    order = op.input(1).values.reshape(-1).tolist()
    is_as_stored = len(order) == len(op.input(0).shape) == len(op.output.shape)
    return tuple(axis % len(order) for axis in order) if is_as_stored else None


def is_reshape_of(tensor: Tensor, order: tuple[int, ...]) -> bool:
    """Whether a RESHAPE could do the work of this transpose, since it moves only axes of length 1."""
    axes = long_axes(tensor)
    keeps_order = [axis for axis in order if axis in axes] == axes
    return keeps_order and (tensor.free_dimensions.count(-1) < 2 or list(order) == sorted(order))


@rule("TRANSPOSE")
def needless_transpose(op: Op, build: Rewrite) -> None:
    """Two in a row are one, and one that moves no value is a reshape or nothing."""
    source = op.input(0)
    order = order_of(op)
    if order is None:
        return
    earlier = build.edges.producer.get(source)
    if earlier and (first := order_of(earlier)):
        build.changed(inputs=[earlier.input(0), build.constant([first[axis] for axis in order])])
    elif list(order) == sorted(order):
        build.pass_through(source)
    elif is_reshape_of(source, order):
        build.op("RESHAPE", [source, [source.free_dimensions[axis] for axis in order]], op.outputs)


@rule("SHAPE")
def fixed_shape(op: Op, build: Rewrite) -> None:
    """The shape of a tensor that never changes size is a constant, so that what is made from it can be folded."""
    source = op.input(0)
    if source.shape and -1 not in source.free_dimensions and op.output.dtype in codes.NUMPY_TYPES:
        build.pass_through(build.constant(np.array(source.shape, op.output.dtype)))
