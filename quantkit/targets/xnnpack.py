"""Rewrites float ops that XNNPACK does not take in int8 into equal ones that it does.

The rewrites only add tensors, so statistics that were collected after them serve every other target too.
"""

import math

import numpy as np

from quantkit.graph import codes
from quantkit.graph.build import new_op
from quantkit.graph.channelwise import depthwise, is_image
from quantkit.graph.model import Op
from quantkit.graph.rewriting import Rewrite, rule
from quantkit.passes.pools import MAX_WINDOW, pool_as_depthwise, window_of


def _reads_an_image(op: Op) -> bool:
    return is_image(op.input(0))


@rule("HARD_SWISH", when=_reads_an_image)
def hard_swish_as_gate(op: Op, build: Rewrite) -> None:
    """x * clamp(x / 6 + 1 / 2). Saturation does the clamping, and unlike HARD_SWISH this form can be equalized."""
    data = op.input(0)
    line = op.output.derive("line")
    gate = op.output.derive("gate")
    slopes = np.full((1, 1, 1, data.shape[-1]), 1 / 6)
    build.add(depthwise(f"{op.key}/line", data, line, slopes, 0.5))
    build.add(new_op(f"{op.key}/gate", "RELU_0_TO_1", [line], [gate]))
    build.op("MUL", [data, gate], op.outputs)


@rule("PRELU", when=_reads_an_image)
def prelu_as_sum(op: Op, build: Rewrite) -> None:
    """x + relu((alpha - 1) * x), which holds while alpha is at most 1."""
    data, alpha = op.input(0), op.input(1)
    varies_only_by_channel = math.prod(alpha.shape[:-1]) == 1
    if alpha.data is not None and alpha.is_float and varies_only_by_channel and alpha.data.max() <= 1:
        weights = np.broadcast_to(alpha.data.reshape(-1) - 1, (1, 1, 1, data.shape[-1]))
        lift = op.output.derive("lift")
        build.add(depthwise(f"{op.key}/lift", data, lift, weights, 0, fusedActivationFunction=codes.RELU))
        build.op("ADD", [data, lift], op.outputs)


@rule("AVERAGE_POOL_2D", when=_reads_an_image)
def small_pool(op: Op, build: Rewrite) -> None:
    """A larger window would cost more in file size than it saves in time."""
    if math.prod(window_of(op)) <= MAX_WINDOW:
        pool_as_depthwise(op, build)


XNNPACK_RULES = (hard_swish_as_gate, prelu_as_sum, small_pool)
