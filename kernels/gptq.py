"""GPTQ (Frantar et al., 2022, "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained Transformers").

For rows of inputs X and weights W, it looks for the rounded weights Q with the least output error:

    |X (Q - W)|^2 = trace(E' H E),  where E = Q - W and the Hessian H = X' X.

Every array has a leading axis of groups: one for a dense layer, one per channel for a depthwise layer. Inputs are
[group, row, input], weights [group, input, output], and a Hessian [group, input, input].
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.kernels import Array
from quantkit.kernels.triangular import cholesky, transposed

# A Hessian this wide takes 150 MB. A wider layer gets a block-diagonal one, whose memory grows only with the width.
WIDEST_HESSIAN = 6144
_BLOCKS_PER_WIDEST = 3
# Inputs are rounded in batches of this many, so that most of the work is one matrix product for each batch.
_BATCH = 128


@dataclass(frozen=True)
class HessianBlock:
    inputs: Array
    """Which of the layer's inputs it covers, from the weakest to the strongest."""
    matrix: Array
    """In that order."""


def hessian_parts(rows: Array) -> list[Array]:
    """The whole Hessian or, for a very wide layer, its diagonal blocks. Neighbouring inputs correlate most.

    The parts for several batches of rows add up.
    """
    groups, _, inputs = rows.shape
    # The Hessians of all groups take as much memory as a single one of this width.
    width = math.ceil(inputs * math.sqrt(groups))
    count = 1 if width <= WIDEST_HESSIAN else min(-(-width * _BLOCKS_PER_WIDEST // WIDEST_HESSIAN), inputs)
    return [transposed(part) @ part for part in np.array_split(rows, count, axis=2)]


def ordered_blocks(parts: Sequence[Array]) -> list[HessianBlock]:
    """Each part with its inputs in order of importance."""
    blocks = []
    first_input = 0
    for matrix in parts:
        strengths = np.diagonal(matrix, axis1=1, axis2=2).sum(axis=0)
        order = np.argsort(strengths, kind="stable")
        blocks.append(HessianBlock(first_input + order, matrix.take(order, axis=1).take(order, axis=2)))
        first_input += len(order)
    return blocks


def hessian_blocks(rows: Array) -> list[HessianBlock]:
    return ordered_blocks(hessian_parts(rows))


def importance_of(blocks: Sequence[HessianBlock]) -> Array:
    """The diagonal in the layer's own order of inputs, summed over the groups and scaled to a mean of 1."""
    diagonal = np.empty(sum(len(block.inputs) for block in blocks))
    for block in blocks:
        diagonal[block.inputs] = np.diagonal(block.matrix, axis1=1, axis2=2).sum(axis=0)
    return diagonal / diagonal.mean() if diagonal.any() else np.ones_like(diagonal)


def damped_cholesky(hessian: Array, damping: float) -> Array:
    """The lower Cholesky factor, after adding that share of the mean diagonal to the diagonal."""
    diagonal = np.arange(hessian.shape[1])
    level = hessian[:, diagonal, diagonal].mean(axis=1, keepdims=True)
    while True:
        try:
            return cholesky(hessian, np.where(level > 1e-30, damping * level, 1))
        except np.linalg.LinAlgError:
            if not damping < 1e6:
                raise
            # Rounding in float32 can leave a singular matrix slightly indefinite.
            damping *= 10


def solved(block: HessianBlock, factor: Array, right: Array) -> Array:
    """The damped Hessian's inverse times a matrix, for a dense layer. Both have the inputs in the layer's own order."""
    order = block.inputs - block.inputs.min()
    inverse = _inverse_of_lower(factor[0])
    result = np.empty_like(right)
    result[order] = inverse.T @ (inverse @ right[order])
    return result


def _inverse_of_lower(matrix: Array) -> Array:
    """By halves. numpy has no triangular solver, and its general one takes several times as long."""
    half = len(matrix) // 2
    if half < _BATCH:
        return np.linalg.inv(matrix)
    first, second = _inverse_of_lower(matrix[:half, :half]), _inverse_of_lower(matrix[half:, half:])
    below = -second @ (matrix[half:, :half] @ first)
    return np.block([[first, np.zeros_like(below.T)], [below, second]])


def gptq_round(weights: Array, steps: Array, factor: Array, levels: tuple[int, int]) -> Array:
    """Rounds one input's weights at a time, moving those still to come so as to cancel the error in the output.

    This is the nearest-plane form of GPTQ, which needs no inverse. With H = L L', the error is the norm of L' E, whose
    row j involves only rows j and later of E. So it goes from the last input to the first, which is why the strongest
    inputs should come last. `steps` is the scale of each weight. Returns whole numbers of steps.
    """
    pulls = transposed(factor / np.diagonal(factor, axis1=1, axis2=2)[:, None, :])
    # The loop is many small operations. They are quickest on adjacent values, so the inputs' axis goes first.
    wanted, steps = (np.ascontiguousarray(array.swapaxes(0, 1)) for array in (weights, steps))
    stored = np.empty_like(wanted)
    errors = np.empty_like(wanted)
    by_group = errors.swapaxes(0, 1)
    lowest, highest = (np.array(level, wanted.dtype) for level in levels)
    for end in range(len(wanted), 0, -_BATCH):
        start = max(end - _BATCH, 0)
        stored[start:end] = wanted[start:end] - (pulls[:, start:end, end:] @ by_group[:, end:]).swapaxes(0, 1)
        within_batch = np.ascontiguousarray(pulls[:, start:end, start:end])
        for j in range(end - 1, start - 1, -1):
            row, step = stored[j], steps[j]
            row -= (within_batch[:, j - start, None, j - start + 1 :] @ by_group[:, j + 1 : end])[:, 0]
            row /= step
            np.minimum(np.maximum(np.rint(row, out=row), lowest, out=row), highest, out=row)
            np.subtract(row * step, wanted[j], out=errors[j])
    return stored.swapaxes(0, 1)
