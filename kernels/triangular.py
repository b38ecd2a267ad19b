"""The Cholesky factor, and solves with it, for matrices with a leading axis of groups.

numpy has no triangular solver, and factors in float64 whatever it is given. Here it gets only small blocks, and the
rest is matrix products in the matrix's own type, which takes half the time.
"""

import numpy as np

from quantkit.kernels import Array

_BLOCK = 64


def transposed(matrices: Array) -> Array:
    return matrices.swapaxes(1, 2)


def _blocks(size: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, size, _BLOCK)]


def cholesky(matrix: Array, added: Array) -> Array:
    """The lower factor, with a number added to each group's diagonal. It raises LinAlgError if there is none."""
    factor = np.zeros_like(matrix)
    for block in _blocks(matrix.shape[1]):
        start = block.start
        known = factor[:, start:, :start] @ transposed(factor[:, block, :start]) if start else 0
        columns = np.subtract(matrix[:, start:, block], known, dtype=np.float64)
        diagonal = np.arange(columns.shape[2])
        columns[:, diagonal, diagonal] += added
        factor[:, block, block] = corner = np.linalg.cholesky(columns[:, :_BLOCK])
        if block.stop < matrix.shape[1]:
            factor[:, block.stop :, block] = columns[:, _BLOCK:] @ transposed(np.linalg.inv(corner))
    return factor


def cholesky_solve(factor: Array, right: Array) -> Array:
    """Solves (L L') x = right, by substituting a block at a time."""
    groups, size, _ = factor.shape
    # With many groups, as in a depthwise layer, a step for each row is cheaper than an inverse for each group.
    by_row = groups > size
    blocks = [slice(row, row + 1) for row in range(size)] if by_row else _blocks(size)
    inverses = [(np.reciprocal if by_row else np.linalg.inv)(factor[:, block, block]) for block in blocks]
    x = right.copy()
    for block, inverse in zip(blocks, inverses, strict=True):
        known = factor[:, block, : block.start] @ x[:, : block.start]
        x[:, block] = inverse @ (x[:, block] - known)
    for block, inverse in zip(blocks[::-1], inverses[::-1], strict=True):
        known = transposed(factor[:, block.stop :, block]) @ x[:, block.stop :]
        x[:, block] = transposed(inverse) @ (x[:, block] - known)
    return x
