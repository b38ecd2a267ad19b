"""How single ops are written for tensors whose axes are in another order.

An order is what TRANSPOSE takes: for each new axis, the old one.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantkit.analysis.axes import axis_groups, long_axes
from quantkit.graph.build import Builder, new_op
from quantkit.graph.functions import FUNCTION
from quantkit.graph.model import Op, Tensor
from quantkit.kernels import Array
from quantkit.ops.table import ELEMENTWISE, PADS, REDUCTIONS, RESHAPES, SLICES
from quantkit.passes.identities import is_unquantized

Order = tuple[int, ...]

# The most axes that every runtime's TRANSPOSE takes.
_MAX_RANK = 5
# Every input after the first has a row for each axis.
_BY_AXIS = (*SLICES, *PADS, "TILE")
_ALONG_LAST_AXIS = ("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION")
_AXIS_INPUT = {"SPLIT": 0, "SPLIT_V": 2}


def inverse(order: Order) -> Order:
    return tuple(np.argsort(order).tolist())


def orders_around(op: Op, tensor: Tensor, order: Order) -> dict[Tensor, Order] | None:
    """The order of each of the op's computed tensors, given that of one. None if the op cannot be written so."""
    inputs = op.operands[:1] if op.kind in RESHAPES else op.computed
    ports = [*inputs, *op.outputs]
    if not is_unquantized(op) or tensor not in ports or not inputs:
        return None
    if not all(port.is_float and port.size and not port.is_variable and len(port.shape) <= _MAX_RANK for port in ports):
        return None
    if op.kind in RESHAPES:
        return _around_reshape(op, tensor, order)
    if op.kind in REDUCTIONS:
        return _around_reduction(op, tensor, order)
    if op.kind in _BY_AXIS:
        changes_axes = any(op.options.get(f"{name}Mask") for name in ("ellipsis", "newAxis", "shrinkAxis"))
        fits = not changes_axes and inputs == op.operands[:1] and op.input(1).shape[:1] == (len(order),)
    elif op.kind in _ALONG_LAST_AXIS:
        fits = order[-1] == len(order) - 1
    else:
        fits = op.kind in (*ELEMENTWISE, *_AXIS_INPUT, "CONCATENATION", "FAKE_QUANT", FUNCTION)
    ranked = [port for port in ports if port.shape or op.kind not in ELEMENTWISE]
    return dict.fromkeys(ranked, order) if fits and all(len(port.shape) == len(order) for port in ranked) else None


def _reduced_axes(op: Op) -> list[int]:
    return sorted({axis % len(op.input(0).shape) for axis in op.input(1).values.reshape(-1).tolist()})


def _around_reduction(op: Op, tensor: Tensor, order: Order) -> dict[Tensor, Order] | None:
    source = op.input(0)
    if op.input(1).data is None or len(order) != len(source.shape):
        return None
    axes = _reduced_axes(op)
    last = len(order) - 1
    # One value for each row may be a norm's, and norms are quantized best along the last axis.
    if order[last] != last and (axes == [0, last] or (axes == [last] and op.options.get("keepDims"))):
        return None
    if op.options.get("keepDims"):
        return {source: order, op.output: order}
    kept = [axis for axis in order if axis not in axes]
    return {source: order, op.output: tuple(sorted(kept).index(axis) for axis in kept)}


def _around_reshape(op: Op, tensor: Tensor, order: Order) -> dict[Tensor, Order] | None:
    """Axes that the reshape merges or divides must stay together."""
    source = op.input(0)
    groups = axis_groups(source, op.output) if op.output.free_dimensions.count(-1) < 2 else None
    if groups is None:
        return None
    other = op.output if tensor is source else source
    if other is source:
        groups = [(after, before) for before, after in groups]
    groups.sort(key=lambda group: order.index(group[0][0]))
    if [axis for own, _ in groups for axis in own] != [axis for axis in order if axis in long_axes(tensor)]:
        return None
    moved = iter([axis for _, theirs in groups for axis in theirs])
    others = tuple(next(moved) if axis in long_axes(other) else axis for axis in range(len(other.shape)))
    return {tensor: order, other: others}


def permuted_tensor(tensor: Tensor, order: Order, build: Builder) -> Tensor:
    return tensor.derive(
        "permuted",
        key=build.key_after(tensor, "axes" + "".join(map(str, order))),
        shape=tuple(tensor.shape[axis] for axis in order),
        shape_signature=tensor.shape_signature and tuple(tensor.shape_signature[axis] for axis in order),
        free_axes=frozenset(map(order.index, tensor.free_axes)),
        part_of=(tensor.key, *tensor.part_of),
    )


def permuted_op(op: Op, orders: Mapping[Tensor, Order], twins: Mapping[Tensor, Tensor], build: Builder) -> Op:
    """The op on the twins of its tensors. It keeps its key."""
    inputs = [twins.get(tensor, tensor) for tensor in op.operands]
    outputs = [twins[tensor] for tensor in op.outputs]
    options = dict(op.options)
    order = orders[op.input(0) if op.kind in REDUCTIONS else op.output]
    if op.kind in RESHAPES:
        shape = build.constant(np.array(outputs[0].free_dimensions, np.int32))
        return new_op(op.key, "RESHAPE", [inputs[0], shape], outputs)
    if op.curve:
        channels = _permuted_values(np.zeros(op.curve.channels), order, keeps_rank=False).shape
        return replace(op, inputs=list(inputs), outputs=outputs, curve=replace(op.curve, channels=channels))
    if op.kind in REDUCTIONS:
        inputs[1] = build.constant(np.array(sorted(map(order.index, _reduced_axes(op))), np.int32))
    elif op.kind in _AXIS_INPUT:
        position = _AXIS_INPUT[op.kind]
        inputs[position] = build.constant(order.index(op.input(position).values.item() % len(order)))
    elif op.kind in _BY_AXIS:
        count = 2 if op.kind in PADS else len(inputs)
        inputs[1:count] = [build.constant(tensor.values[list(order)]) for tensor in inputs[1:count]]
        for name in options.keys() & {"beginMask", "endMask"}:
            options[name] = sum((options[name] >> axis & 1) << place for place, axis in enumerate(order))
    else:
        keeps_rank = op.kind == "CONCATENATION"
        inputs = [
            item if item.data is None else build.constant(_permuted_values(item.data, order, keeps_rank))
            for item in inputs
        ]
        if keeps_rank:
            options["axis"] = order.index(options.get("axis", 0) % len(order))
    return replace(op, inputs=list(inputs), outputs=outputs, options=options)


def _permuted_values(values: Array, order: Order, keeps_rank: bool) -> Array:
    """A constant that is broadcast loses its leading axes of length 1."""
    if values.size == 1 and not keeps_rank:
        return values
    values = values.reshape((1,) * (len(order) - values.ndim) + values.shape).transpose(order)
    while not keeps_rank and values.shape[0] == 1:
        values = values[0]
    return np.ascontiguousarray(values)
