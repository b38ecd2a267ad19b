"""Joins the outputs that --split-outputs made of one, since a detector's layout shows only in the whole."""

import re
from collections.abc import Sequence

import numpy as np

from quantkit.kernels import Array
from quantkit.runtime.program import Entry

_PART_NAME = re.compile(r"(.+)_part\d+")


def output_groups(entry: Entry) -> tuple[tuple[int, ...], ...]:
    """The positions of all outputs. Those that were one table of rows and columns are in one group."""
    groups: dict[str | int, list[int]] = {}
    for place, port in enumerate(entry.outputs):
        part = _PART_NAME.fullmatch(port.name) if len(port.shape) == 3 else None
        groups.setdefault(part[1] if part else place, []).append(place)
    found: list[tuple[int, ...]] = []
    for group in groups.values():
        shapes = [entry.outputs[place].shape for place in group]
        # Outputs that merely have such names may not fit together.
        fits = len(group) == 1 or sum(len(set(sizes)) > 1 for sizes in zip(*shapes, strict=True)) <= 1
        found += [tuple(group)] if fits else [(place,) for place in group]
    return tuple(found)


def joined(outputs: Sequence[Array], group: Sequence[int]) -> Array:
    """One group as one array."""
    parts = [outputs[place] for place in group]
    return np.concatenate(parts, joining_axis(parts)) if len(parts) > 1 else parts[0]


def joining_axis(parts: Sequence[Array]) -> int:
    """The one along which they differ. Parts of equal shape are columns, of which there are fewer than rows."""
    shape = parts[0].shape
    differing = [axis for axis in range(len(shape)) if any(part.shape[axis] != shape[axis] for part in parts)]
    return differing[0] if differing else 1 + int(shape[2] <= shape[1])
