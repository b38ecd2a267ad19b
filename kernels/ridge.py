"""Ridge regression (Hoerl and Kennard, 1970), with the shapes of `gptq.py`.

The change D of the weights that best predicts a residual R from rows of inputs X solves (X' X + damping) D = X' R.
"""

import numpy as np

from quantkit.kernels import Array
from quantkit.kernels.gptq import transposed

_BLOCK = 128


def cholesky_solve(cholesky: Array, right: Array) -> Array:
    """Solves (L L') x = right. numpy has no triangular solver, so it substitutes a block at a time."""
    blocks = [slice(start, start + _BLOCK) for start in range(0, cholesky.shape[1], _BLOCK)]
    inverses = [np.linalg.inv(cholesky[:, block, block]) for block in blocks]
    x = right.copy()
    for block, inverse in zip(blocks, inverses, strict=True):
        known = cholesky[:, block, : block.start] @ x[:, : block.start]
        x[:, block] = inverse @ (x[:, block] - known)
    for block, inverse in zip(blocks[::-1], inverses[::-1], strict=True):
        known = transposed(cholesky[:, block.stop :, block]) @ x[:, block.stop :]
        x[:, block] = transposed(inverse) @ (x[:, block] - known)
    return x


def best_length(change: Array, inputs: Array, residual: Array, slopes: Array) -> np.float32:
    """The share of a change of weights, from 0 to 1, that best predicts the residual.

    The rows must be ones that the change was not solved on. `slopes` says how much of it reaches each output.
    """
    effect = inputs @ change
    along = float((effect * residual).sum())
    size = float((np.square(effect) * slopes).sum())
    return np.float32(min(along / size, 1.0) if along > 0 and size > 0 else 0.0)
