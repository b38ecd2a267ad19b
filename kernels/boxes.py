"""Axis-aligned boxes. Each is a row of two opposite corners, as in x0, y0, x1, y1."""

from collections.abc import Callable

import numpy as np

from quantkit.kernels import Array

# Every box is grown by this much, so that two equal boxes with no area still overlap fully.
_MIN_SIDE = 1e-9


def corners_of(centred: Array) -> Array:
    """From rows of the centre's x and y, the width and the height."""
    centres = centred[..., :2]
    halves = centred[..., 2:] / 2
    return np.concatenate([centres - halves, centres + halves], axis=-1)


def _extents(boxes: Array) -> tuple[Array, Array]:
    """The lower and the upper corner, whichever way round they were given."""
    boxes = np.nan_to_num(boxes).astype(np.float64)
    return np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:]) + _MIN_SIDE


def overlaps(first: Array, second: Array) -> Array:
    """The intersection over union (IoU) of every pair, as [first, second]."""
    return paired_overlaps(first[:, None], second)


def paired_overlaps(first: Array, second: Array) -> Array:
    """The IoU of each box with the one in the same row."""
    first_low, first_high = _extents(first)
    second_low, second_high = _extents(second)
    sides = np.minimum(first_high, second_high) - np.maximum(first_low, second_low)
    shared = sides.clip(0).prod(axis=-1)
    areas = (first_high - first_low).prod(axis=-1) + (second_high - second_low).prod(axis=-1)
    return shared / np.maximum(areas - shared, _MIN_SIDE**2)


def suppress(
    boxes: Array, classes: Array, least_overlap: float, most: int, overlaps: Callable[[Array, Array], Array] = overlaps
) -> Array:
    """Non-maximum suppression within each class, of boxes in order of falling score. Returns the rows that remain."""
    waiting = np.ones(len(boxes), bool)
    kept: list[int] = []
    while len(kept) < most and waiting.any():
        best = int(waiting.argmax())
        kept.append(best)
        waiting[best] = False
        rivals = np.flatnonzero(waiting & (classes == classes[best]))
        waiting[rivals] = overlaps(boxes[best : best + 1], boxes[rivals])[0] < least_overlap
    return np.array(kept, np.intp)


def partners(likeness: Array, least: float) -> Array:
    """Pair rows with columns one to one, the most alike first. Returns each row's column, or -1 if it has none."""
    rows, columns = np.nonzero(likeness >= least)
    found = np.full(len(likeness), -1, np.intp)
    taken = set()
    for place in np.argsort(-likeness[rows, columns], kind="stable"):
        if found[rows[place]] < 0 and columns[place] not in taken:
            found[rows[place]] = columns[place]
            taken.add(columns[place])
    return found
