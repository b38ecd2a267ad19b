"""Cuts a decode signature's caches to the length of a window.

Attention works through every place of a cache, used or not. With room for 4,096 tokens and a window of 256, that would
be most of the window's time.
"""

import logging
from collections.abc import Collection

import numpy as np

from quantkit.graph.build import Builder
from quantkit.graph.model import Op, Subgraph, Tensor
from quantkit.ops.table import ARITHMETIC, CASTS, EXTREMES

_log = logging.getLogger(__name__)

# The operand that spells out the output's shape.
_SHAPE_OPERANDS = {"RESHAPE": 1, "BROADCAST_TO": 1, "SLICE": 2}
_KEEP_THE_AXIS = ("DYNAMIC_UPDATE_SLICE", "TRANSPOSE", "SOFTMAX", "TANH", "CAST", "EXPAND_DIMS", "SQUEEZE", *CASTS)
_BROADCASTING = (*ARITHMETIC, *EXTREMES, "SELECT_V2")


def shortened(source: Subgraph, caches: Collection[int], context: int, length: int) -> Subgraph:
    """A copy with that many places in the inputs at those positions, or the source if its ops cannot be followed.

    The axis is known by its size, in the tensors that come from the caches. Elsewhere that size may mean anything.
    """
    if length >= context:
        return source
    step = source.copy()
    long = {step.inputs[position] for position in caches if context in step.inputs[position].shape}
    build = Builder(f"{step.key}/shortened")
    for op in step.ops:
        if not long.isdisjoint(op.operands):
            if not _follow(op, long, context, length, build):
                _log.info("The window keeps the caches' whole length, because of the %s at %s.", op.type, op.key)
                return source
            long.update(tensor for tensor in op.outputs if context in tensor.shape)
        build.ops.append(op)
    for tensor in long:
        tensor.shape = _cut(tensor.shape, context, length)
        tensor.shape_signature = None
    step.ops = build.ops
    return step


def _cut(shape: tuple[int, ...], context: int, length: int) -> tuple[int, ...]:
    return tuple(length if size == context else size for size in shape)


def _follow(op: Op, long: set[Tensor], context: int, length: int, build: Builder) -> bool:
    """Adapts an op that reads the long axis. Returns False if it is not sure what the op does with that axis."""
    if len(op.outputs) != 1 or any(tensor.shape.count(context) > 1 for tensor in (*op.operands, op.output)):
        return False
    if op.kind == "SOFTMAX" and op.output.affine:
        return False  # The integer kernel gives the hidden places some weight, so their number shows in its result.
    if op.kind == "BATCH_MATMUL":
        # The queries meet the keys, which makes the axis, and the scores meet the values, which sums it away.
        sums_it_away = long.issuperset(op.operands)
        others_lack_it = all(tensor in long or context not in tensor.shape for tensor in op.operands)
        return others_lack_it and sums_it_away != (context in op.output.shape)
    if context not in op.output.shape:
        return False
    if op.kind in _SHAPE_OPERANDS:
        shape = np.array(_cut(op.output.shape, context, length), np.int32)
        op.inputs[_SHAPE_OPERANDS[op.kind]] = build.constant(shape)
        op.options.pop("newShape", None)
        return True
    if op.kind not in _BROADCASTING:
        return op.kind in _KEEP_THE_AXIS
    for position, mask in enumerate(op.operands):
        if mask not in long and context in mask.shape:
            cut = _cut(mask.shape, context, length)
            op.inputs[position] = build.op("SLICE", [mask, [0] * len(cut), cut], [build.like(mask, cut)]).output
    return True
