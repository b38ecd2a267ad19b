"""Rewrites float ops that XNNPACK does not take in int8 into equal ones that it does.

The rewrites only add tensors, so statistics that were collected after them serve every other target too.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from quantkit.graph import codes
from quantkit.graph.build import new_op
from quantkit.graph.channelwise import depthwise, is_image
from quantkit.graph.model import Model, Op
from quantkit.passes.gates import LINE
from quantkit.passes.pools import MAX_WINDOW, pool_as_depthwise, window_of

_log = logging.getLogger(__name__)


def rewrite_for_xnnpack(model: Model) -> None:
    """Change the float model in place. A user's rule for a replaced op applies to all of its parts."""
    for subgraph in model.subgraphs:
        ops: list[Op] = []
        for op in subgraph.ops:
            parts = _RULES[op.kind](op) if op.kind in _RULES and is_image(op.input(0)) else []
            if parts:
                _log.info("%s %s becomes %s for XNNPACK", op.type, op.name, ", ".join(part.type for part in parts))
            ops += [replace(part, formerly=op.identities) for part in parts] or [op]
        subgraph.ops = ops


def _hard_swish(op: Op) -> list[Op]:
    """x * clamp(x / 6 + 1 / 2). Saturation does the clamping, and unlike HARD_SWISH this form can be equalized."""
    data = op.input(0)
    line = op.output.derive("line")
    gate = op.output.derive("gate")
    slopes = np.full((1, 1, 1, data.shape[-1]), 1 / 6)
    return [
        depthwise(f"{op.key}/{LINE}", data, line, slopes, 0.5),
        new_op(f"{op.key}/gate", "RELU_0_TO_1", [line], [gate]),
        new_op(op.key, "MUL", [data, gate], op.outputs),
    ]


def _prelu(op: Op) -> list[Op]:
    """x + relu((alpha - 1) * x), which holds while alpha is at most 1."""
    data, alpha = op.input(0), op.input(1)
    if alpha.data is None or not alpha.is_float:
        return []
    varies_only_by_channel = math.prod(alpha.shape[:-1]) == 1
    if not (varies_only_by_channel and alpha.data.max() <= 1):
        return []
    weights = np.broadcast_to(alpha.data.reshape(-1) - 1, (1, 1, 1, data.shape[-1]))
    lift = op.output.derive("lift")
    return [
        depthwise(f"{op.key}/lift", data, lift, weights, 0, fusedActivationFunction=codes.RELU),
        new_op(op.key, "ADD", [data, lift], op.outputs),
    ]


def _average_pool(op: Op) -> list[Op]:
    """A larger window would cost more in file size than it saves in time."""
    return pool_as_depthwise(op) if math.prod(window_of(op)) <= MAX_WINDOW else []


# Each returns the ops that replace one, or none if it must stay.
_RULES: dict[str, Callable[[Op], list[Op]]] = {
    "HARD_SWISH": _hard_swish,
    "PRELU": _prelu,
    "AVERAGE_POOL_2D": _average_pool,
}
