"""Finds the grid that weights already lie on, from training or from another tool."""

import numpy as np

from quantkit.kernels import Array

# Checkpoints hold weights as bfloat16, which moves one by up to 2 ** -8 of its size, and so the largest too.
_RELATIVE_ERROR = 2.0**-7
# In steps. Ordinary weights are each this near a grid by a chance of one in seven.
_MAX_ERROR = 0.07
_MIN_ERROR = 0.002
# Fewer weights than this can lie on a grid by chance.
_MIN_BLOCK = 16
# Nearly all weights lie on no grid, which this many of them show.
_SCREENED = 2048
_CHUNK_ELEMENTS = 1 << 18


def grid_scales(rows: Array, blocks: int, levels: tuple[int, int]) -> Array | None:
    """[row, block]: the steps of which all the weights are whole multiples within the levels, if there are any."""
    size = rows.shape[1] // blocks
    if size < _MIN_BLOCK:
        return None
    found = []
    start = 0
    while start < len(rows):
        end = start + max((_CHUNK_ELEMENTS if start else _SCREENED) // rows.shape[1], 1)
        steps = _steps(rows[start:end].reshape(-1, size), levels)
        if steps is None:
            return None
        found.append(steps)
        start = end
    return np.concatenate(found).reshape(len(rows), blocks)


def _steps(values: Array, levels: tuple[int, int]) -> Array | None:
    """For each row of values. Its largest is some whole number of steps, and each number is tried."""
    peaks = np.abs(values).max(axis=1)
    steps = np.zeros(len(values), np.float32)
    left = np.flatnonzero(peaks)
    counts = np.arange(-levels[0], 0, -1, dtype=np.float32)
    # Ordinary weights fail every number in their first row, which one step shows.
    for first in left[:1]:
        if not _fits(values[first, :_MIN_BLOCK] / (peaks[first] / counts)[:, None], levels).any():
            return None
    for count in counts:
        if not left.size:
            break
        step = peaks[left] / count
        left_now = np.arange(len(left))
        # A few weights of each row rule out nearly every wrong number.
        for columns in (slice(_MIN_BLOCK), slice(None)):
            left_now = left_now[_fits(values[left[left_now], columns] / step[left_now, None], levels)]
        steps[left[left_now]] = step[left_now]
        left = np.delete(left, left_now)
    return None if left.size else steps


def _fits(multiples: Array, levels: tuple[int, int]) -> Array:
    nearest = np.clip(np.rint(multiples), *levels)
    allowed = np.clip(_RELATIVE_ERROR * np.abs(nearest), _MIN_ERROR, _MAX_ERROR)
    return (np.abs(multiples - nearest) <= allowed).all(axis=1)
