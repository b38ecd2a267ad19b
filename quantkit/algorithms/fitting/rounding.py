"""GPTQ from a Hessian that is summed over all the samples, for layers too large to keep their rows of data.

It adds no bias, and works on a few output channels at a time, so that even a decoder's head needs little memory.
"""

from collections.abc import Sequence

import numpy as np

from quantkit.algorithms.fitting.activation_cache import ActivationCache
from quantkit.algorithms.fitting.rows import from_grouped, to_grouped
from quantkit.algorithms.fitting.solve import DAMPING_OF_TABLES
from quantkit.algorithms.fitting.weights import Skip, Weight
from quantkit.graph.pages import Spill, release_pages
from quantkit.kernels import Array
from quantkit.kernels.gptq import (
    HessianBlock,
    damped_cholesky,
    gptq_round,
    hessian_parts,
    importance_of,
    ordered_blocks,
)
from quantkit.kernels.symmetric import levels, step_sizes
from quantkit.ops.layers import Layer
from quantkit.rewrite.weights import scales_for, set_weights
from quantkit.runtime.runner import Runner

# As a share of the mean diagonal, the GPTQ paper's. More damping fits the text less closely, and cancels less error.
_DAMPING = 0.01
# A decoder parks its attention on a few tokens, such as the first, whose activations are hundreds of times larger.
# Rows are scaled down to this many times the median length, or those few would be all that the Hessian describes.
_LONGEST_ROW = 3.0
# The weights that one thread rounds at a time. Larger pieces spend less of their time in Python, and take more memory.
_PIECE_WEIGHTS = 1 << 21


def cached_hessian(cache: ActivationCache, layer: Layer, runner: Runner) -> list[HessianBlock] | Skip:
    """Of the input of a dense layer, which the cache has been run up to."""
    if layer.op.kind != "FULLY_CONNECTED":
        return Skip.NO_SOLVER
    if not cache.holds(layer.data):
        return Skip.NO_ROWS

    def of_shard(shard: int) -> list[Array]:
        rows = np.concatenate([value.reshape(-1, layer.width) for value in cache.values(layer.data, shard)])
        lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        limit = _LONGEST_ROW * np.median(lengths)
        long = (lengths > limit) & (limit > 0)
        rows[long] *= (limit / lengths[long])[:, None]
        return hessian_parts(rows[None])

    shards = runner.map(of_shard, range(len(cache.shard_sizes)))
    total = next(shards)
    for parts in shards:
        for matrix, part in zip(total, parts, strict=True):
            matrix += part
    return ordered_blocks(total) if all(np.isfinite(matrix).all() for matrix in total) else Skip.NOT_FINITE


def round_weight(weight: Weight, hessian: Sequence[HessianBlock] | Skip, runner: Runner, spill: Spill) -> Skip | None:
    """Searches the scales with the Hessian's diagonal, then rounds. Returns the reason if it cannot."""
    form = weight.form
    if isinstance(hessian, Skip) or form is None:
        return hessian if isinstance(hessian, Skip) else Skip.NO_SOLVER
    layer = weight.users[0].layer
    twin = weight.users[0].twin
    damping = DAMPING_OF_TABLES if weight.tables else _DAMPING
    factors = [damped_cholesky(block.matrix, damping) for block in hessian]
    importance = importance_of(hessian) + damping
    rows = layer.weights.values
    stored = np.empty(rows.shape, np.int8)

    def round_piece(piece: slice) -> Array:
        scales = scales_for(twin.op, twin.data, rows[piece], np.zeros(0), form, importance)
        values = rows[piece].T[None].copy()
        steps = to_grouped(step_sizes(scales, layer.width), 1)
        for block, factor in zip(hessian, factors, strict=True):
            values[:, block.inputs] = gptq_round(
                values[:, block.inputs], steps[:, block.inputs], factor, levels(form.bits)
            )
        stored[piece] = from_grouped(values)
        release_pages(rows)
        return scales

    # One scale for the whole tensor has to be chosen from all of its rows.
    size = len(rows) if form.granularity == "tensor" else max(_PIECE_WEIGHTS // layer.width, 2)
    scales = np.concatenate(list(runner.map(round_piece, [slice(at, at + size) for at in range(0, len(rows), size)])))
    set_weights(twin.weights, stored, scales, form, twin.spec.axis, twin.spec.repeats_scale)
    spill.take(twin.weights)
    weight.spread()
    return None
