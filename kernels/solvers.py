"""Least-squares solvers for one layer's weights.

Every array has a leading axis of groups: one for a dense layer, one per channel for a depthwise layer. Weights
are [group, input, output], and a Gram matrix is [group, input, input].
"""

import numpy as np

from quantkit.kernels import Array

_BLOCK = 128


def transposed(matrices: Array) -> Array:
    return matrices.swapaxes(1, 2)


def damped_factor(gram: Array, damping: float) -> Array:
    """The lower Cholesky factor, after adding that share of the mean diagonal to the diagonal."""
    diagonal = np.arange(gram.shape[1])
    level = gram[:, diagonal, diagonal].mean(axis=1, keepdims=True)
    while True:
        damped = gram.copy()
        damped[:, diagonal, diagonal] += np.where(level > 1e-30, damping * level, 1)
        try:
            return np.linalg.cholesky(damped)
        except np.linalg.LinAlgError:
            if not damping < 1e6:
                raise
            damping *= 10  # Rounding in float32 can leave a singular matrix slightly indefinite.


def solve_factored(factor: Array, right: Array) -> Array:
    """Solves (factor @ factor.T) x = right. numpy has no triangular solver, so it substitutes by blocks."""
    blocks = [slice(start, start + _BLOCK) for start in range(0, factor.shape[1], _BLOCK)]
    inverses = [np.linalg.inv(factor[:, block, block]) for block in blocks]
    x = right.copy()
    for block, inverse in zip(blocks, inverses, strict=True):
        x[:, block] = inverse @ (x[:, block] - factor[:, block, : block.start] @ x[:, : block.start])
    for block, inverse in zip(blocks[::-1], inverses[::-1], strict=True):
        x[:, block] = transposed(inverse) @ (
            x[:, block] - transposed(factor[:, block.stop :, block]) @ x[:, block.stop :]
        )
    return x


def round_compensated(weights: Array, steps: Array, factor: Array, levels: tuple[int, int]) -> Array:
    """Rounds one input's weights at a time, moving those still to come so as to cancel the error in the output.

    This is GPTQ (Frantar et al., 2022) in its nearest-plane form, which needs no inverse. With G = L L', the error
    is the norm of L' E, whose row j involves only rows j and later of E. So it goes from the last input to the
    first, and inputs should be ordered with the strongest last. Returns whole numbers of steps.
    """
    count = weights.shape[1]
    pulls = transposed(factor / np.diagonal(factor, axis1=1, axis2=2)[:, None, :])
    stored, errors = np.empty_like(weights), np.empty_like(weights)
    for end in range(count, 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        targets = weights[:, start:end] - pulls[:, start:end, end:] @ errors[:, end:]
        near = np.ascontiguousarray(pulls[:, start:end, start:end])
        for j in range(end - 1, start - 1, -1):
            pull = near[:, j - start, None, j - start + 1 :] @ errors[:, j + 1 : end]
            nearest = np.rint((targets[:, j - start] - pull[:, 0]) / steps[:, j])
            stored[:, j] = np.minimum(np.maximum(nearest, levels[0]), levels[1])
            errors[:, j] = stored[:, j] * steps[:, j] - weights[:, j]
    return stored
