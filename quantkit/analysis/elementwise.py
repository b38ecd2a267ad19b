"""Learns an elementwise function of one tensor by running it, whatever ops a converter wrote it in."""

import logging
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from quantkit.analysis.regions import closed_regions, computed_from, run_region
from quantkit.errors import RuntimeFailure
from quantkit.graph.build import new_op
from quantkit.graph.model import Edges, Op, Tensor
from quantkit.kernels import Array
from quantkit.ops.table import ELEMENTWISE
from quantkit.runtime.runner import Runner

_log = logging.getLogger(__name__)

# Constants with more values than this are positions, such as a detector's anchors, and no slopes of channels.
_MAX_CHANNELS = 4096


def functions_starting_with(first: Op, edges: Edges) -> Iterator[list[Op]]:
    """The regions that hold this one and read only its one computed input, the longest first."""
    if first.kind not in ELEMENTWISE or len(first.computed) != 1:
        return
    (data,) = first.computed

    def is_elementwise(op: Op) -> bool:
        is_plain = not any(tensor.quantization or tensor.is_variable for tensor in (*op.operands, *op.outputs))
        return op.kind in ELEMENTWISE and is_plain and op.output.shape == data.shape

    regions = closed_regions(computed_from(data, edges, is_elementwise), edges)
    yield from sorted((ops for ops in regions if first in ops), key=len, reverse=True)


def _distinct(values: Array) -> Array:
    """With a length of 1 along each axis that it does not vary along. Some converters store constants at full size."""
    for axis in range(values.ndim):
        first = values.take([0], axis) if values.size else values
        values = first if (values == first).all() else values
    return values


def channel_shape(ops: Sequence[Op]) -> tuple[int, ...] | None:
    """The shape over which the region's constants vary. None if they do along more than one axis."""
    constants = [_distinct(tensor.data) for op in ops for tensor in op.operands if tensor.data is not None]
    shape = np.broadcast_shapes(*(values.shape for values in constants))
    if sum(size > 1 for size in shape) > 1 or not 0 < math.prod(shape) <= _MAX_CHANNELS:
        return None
    return shape[int(np.argmax(shape)) :] if math.prod(shape) > 1 else ()


class Prober:
    """Runs regions on chosen values. A model repeats the same few functions, so each is run once."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._known: dict[Hashable, list[Array] | None] = {}

    def values(
        self, ops: Sequence[Op], inputs: Array, inner: bool = False, xnnpack: bool = False
    ) -> list[Array] | None:
        """What the last op gives, or with `inner` every op: a row for each input, and a column for each channel.

        It is None if the constants have no one axis of channels, or the runtime cannot run the ops.
        """
        shape = channel_shape(ops)
        if shape is None:
            return None
        rows = np.repeat(inputs[:, None], math.prod(shape), axis=1)
        flat = on_rows(ops, rows.shape)
        key = (_spelling(flat), inputs.tobytes(), inputs.dtype, inner, xnnpack)
        if key not in self._known:
            results = [op.output for op in (flat if inner else flat[-1:])]
            try:
                (self._known[key],) = run_region(flat, flat[0].computed[0], results, [rows], self._runner, xnnpack)
            except RuntimeFailure as failure:
                _log.info("The ops that end in %s could not be run alone: %s", ops[-1].name, failure)
                self._known[key] = None
        return self._known[key]


def on_rows(ops: Sequence[Op], shape: tuple[int, ...] = ()) -> list[Op]:
    """The same ops for a table of values with its channels on the last axis, so every constant is a vector."""
    twins: dict[Tensor, Tensor] = {}
    for tensor in (tensor for op in ops for tensor in (*op.operands, op.output)):
        if tensor not in twins:
            twins[tensor] = Tensor(str(len(twins)), "", tensor.dtype, shape)
            if tensor.data is not None:
                twins[tensor].make_constant(np.ascontiguousarray(_distinct(tensor.data).reshape(-1)))
    found = []
    for op in ops:
        twin = replace(op, inputs=[twins[tensor] for tensor in op.operands], outputs=[twins[op.output]])
        # SELECT cannot broadcast.
        found.append(new_op(op.key, "SELECT_V2", twin.inputs, twin.outputs) if op.kind == "SELECT" else twin)
    return found


def _spelling(ops: Sequence[Op]) -> Hashable:
    def operand(tensor: Tensor) -> Hashable:
        return tensor.key, tensor.dtype, None if tensor.data is None else tensor.data.tobytes()

    return tuple((op.kind, repr(op.options), op.output.dtype, *map(operand, op.operands)) for op in ops)
