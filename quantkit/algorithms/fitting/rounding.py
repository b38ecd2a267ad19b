"""The one front end of GPTQ: it chooses a weight's scales, and rounds it against a Hessian."""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from quantkit.algorithms.fitting.rows import from_grouped, to_grouped
from quantkit.algorithms.fitting.shared import Weight
from quantkit.graph.pages import release_pages
from quantkit.kernels import Array
from quantkit.kernels.gptq import HessianBlock, gptq_round
from quantkit.kernels.symmetric import levels, step_sizes
from quantkit.rewrite.weights import scales_for
from quantkit.runtime.runner import Runner

# GPTQ moves error to where a head's inputs are weak, but a lookup passes all of it on. So a table that a head shares
# is damped more, which keeps it nearer to its own values.
DAMPING_OF_TABLES = 0.1
# float16 has 11 bits of mantissa.
_FLOAT16_LEVELS = (-2047, 2047)
# The weights that one thread rounds at a time. Larger pieces spend less of their time in Python, and take more memory.
_PIECE_WEIGHTS = 1 << 21


def round_with_gptq(
    weight: Weight,
    rows: Array,
    blocks: Sequence[HessianBlock],
    factors: Sequence[Array],
    runner: Runner,
    biases: Sequence[Array],
    importance: Array | None = None,
    aim: Callable[[Array, slice], Array] | None = None,
) -> tuple[Array, Array] | None:
    """The whole numbers of steps for each row of weights, and the scales. None if they are not finite.

    `factors` are the blocks' Cholesky factors. The scales leave room for each user's bias, and weigh the error of each
    input by its `importance`. If there is an `aim`, it gives the values to round in place of each piece of the rows.
    """
    groups = len(factors[0])
    stored = np.empty(rows.shape, np.int8 if weight.form else np.float32)

    def round_piece(piece: slice) -> Array | None:
        wanted = aim(rows[piece], piece) if aim else rows[piece]
        scales = _scales(weight, wanted, [bias[piece] for bias in biases], importance)
        steps = steps_of(weight, scales, rows.shape[1], groups)
        values = to_grouped(wanted, groups)
        rounded = np.empty_like(values)
        for block, factor in zip(blocks, factors, strict=True):
            inputs = block.inputs
            rounded[:, inputs] = gptq_round(values[:, inputs], steps[:, inputs], factor, limits_of(weight))
        release_pages(rows)
        if not np.isfinite(rounded).all():
            return None
        stored[piece] = from_grouped(rounded)
        return scales

    # Output channels are rounded independently, unless they share one scale or belong to several groups.
    is_whole = groups > 1 or (weight.form and weight.form.granularity == "tensor")
    size = len(rows) if is_whole else max(_PIECE_WEIGHTS // rows.shape[1], 2)
    pieces = [slice(start, start + size) for start in range(0, len(rows), size)]
    found = list((runner.map if len(pieces) > 1 else map)(round_piece, pieces))
    scales = [part for part in found if part is not None]
    return (stored, np.concatenate(scales)) if len(scales) == len(pieces) else None


def _scales(weight: Weight, rows: Array, biases: Sequence[Array], importance: Array | None) -> Array:
    if weight.form is None:
        return np.spacing(np.abs(rows).astype(np.float16)).astype(np.float32)
    pairs = zip((user.twin for user in weight.users), biases, strict=True)
    wanted = (scales_for(twin.op, twin.data, rows, bias, weight.form, importance) for twin, bias in pairs)
    return reduce(np.maximum, wanted)


def steps_of(weight: Weight, scales: Array, width: int, groups: int) -> Array:
    """The step of each weight, as [group, input, output]."""
    return to_grouped(step_sizes(scales, width) if weight.form else scales, groups)


def limits_of(weight: Weight) -> tuple[int, int]:
    """How many steps a weight may take each way."""
    return levels(weight.form.bits) if weight.form else _FLOAT16_LEVELS
