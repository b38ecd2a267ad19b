"""Breaks a transpose of many axes into transposes of at most four, with reshapes between them."""

import math
from collections.abc import Sequence

MAX_AXES = 4
Step = tuple[tuple[int, ...], tuple[int, ...]]
"""A shape to reshape to, and the order in which to transpose that."""


def transpose_steps(shape: Sequence[int], order: Sequence[int]) -> list[Step]:
    """Steps that leave the elements in the order that the one transpose would. There are none if it moves nothing."""
    sizes, wanted = _merge_axes(shape, [axis % len(shape) for axis in order])
    if len(sizes) <= 1:
        return []
    if len(sizes) <= MAX_AXES:
        return [(tuple(sizes), tuple(wanted))]

    # Move the first axis that is out of place to where it belongs. Seen as (in place, skipped, it, rest), that is a
    # transpose of four axes. What remains to be done has fewer axes once they are merged again.
    place = next(position for position, axis in enumerate(wanted) if position != axis)
    axis = wanted[place]
    blocks = (sizes[:place], sizes[place:axis], sizes[axis : axis + 1], sizes[axis + 1 :])
    first = (tuple(math.prod(block) for block in blocks), (0, 2, 1, 3))
    moved = [*range(place), axis, *range(place, axis), *range(axis + 1, len(sizes))]
    return [first, *transpose_steps([sizes[old] for old in moved], [moved.index(old) for old in wanted])]


def _merge_axes(shape: Sequence[int], order: Sequence[int]) -> tuple[list[int], list[int]]:
    """The same transpose without the axes of size 1, and with the axes that stay neighbours made one."""
    kept = [axis for axis, size in enumerate(shape) if size != 1]
    runs: list[list[int]] = []
    for axis in order:
        if axis not in kept:
            continue
        if runs and kept.index(axis) == kept.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    in_source_order = sorted(runs)
    sizes = [math.prod(shape[axis] for axis in run) for run in in_source_order]
    return sizes, [in_source_order.index(run) for run in runs]
