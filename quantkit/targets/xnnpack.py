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
from quantkit.graph.channelwise import depthwise
from quantkit.graph.model import Model, Op, Tensor
from quantkit.passes.gates import LINE

_log = logging.getLogger(__name__)

# The most elements in a pool's window, 7 by 7. As a depthwise layer it stores that many weights for each channel,
# so a larger one would cost more in file size than it saves in time.
_LARGEST_POOL = 49


def rewrite_for_xnnpack(model: Model) -> None:
    """Change the float model in place. A user's rule for a replaced op applies to all of its parts."""
    for subgraph in model.subgraphs:
        ops: list[Op] = []
        for op in subgraph.ops:
            parts = _RULES[op.kind](op) if op.kind in _RULES and _is_image(op.input(0)) else []
            if parts:
                _log.info("%s %s becomes %s for XNNPACK", op.type, op.name, ", ".join(part.type for part in parts))
            ops += [replace(part, formerly=op.identities) for part in parts] or [op]
        subgraph.ops = ops


def _is_image(tensor: Tensor) -> bool:
    """Whether a depthwise layer could read it: a float activation of four axes, with a fixed number of channels."""
    shape = tensor.shape_signature or tensor.shape
    return tensor.is_float and tensor.data is None and len(tensor.shape) == 4 and shape[-1] >= 0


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
    """A depthwise layer of equal weights, which also gains an output scale of its own.

    A pool leaves padding out of its mean and a convolution does not, so no window may reach past the edge.
    """
    data = op.input(0)
    window = op.options["filterHeight"], op.options["filterWidth"]
    strides = op.options["strideH"], op.options["strideW"]
    sizes = (data.shape_signature or data.shape)[1:3]
    tiles = window == strides and all(size > 0 and size % step == 0 for size, step in zip(sizes, strides, strict=True))
    stays_inside = op.options["padding"] == codes.VALID or tiles
    if math.prod(window) > _LARGEST_POOL or not stays_inside:
        return []
    weights = np.full((1, *window, data.shape[-1]), 1 / math.prod(window))
    options = {"strideH": strides[0], "strideW": strides[1], "fusedActivationFunction": op.activation}
    return [depthwise(op.key, data, op.output, weights, 0, **options)]


# Each returns the ops that replace one, or none if it must stay.
_RULES: dict[str, Callable[[Op], list[Op]]] = {
    "HARD_SWISH": _hard_swish,
    "PRELU": _prelu,
    "AVERAGE_POOL_2D": _average_pool,
}
