"""What slices and reshapes do to each axis, and whether the stored shapes can be believed."""

import math
from dataclasses import dataclass

from quantkit.graph.codes import SHAPE_READERS
from quantkit.graph.model import Edges, Op, Subgraph, Tensor
from quantkit.graph.traversal import walk
from quantkit.ops.table import PADS, RESIZES, SLICES

# The inputs whose values give the size of the result.
_SIZE_INPUTS = {
    **dict.fromkeys((*PADS, *RESIZES, "RESHAPE", "TILE", "BROADCAST_TO", "TOPK_V2"), (1,)),
    **dict.fromkeys(SLICES, (1, 2)),
    **dict.fromkeys(("FILL", "UNIQUE", "WHERE"), (0,)),
    "RANGE": (0, 1, 2),
}


@dataclass(frozen=True)
class Cut:
    """An op that takes some places along one axis of fixed length, and all of every other axis."""

    source: Tensor
    axis: int
    places: tuple[range, ...]
    """For each of its outputs, which may lack the axis if it has one place."""


def cut_of(op: Op) -> Cut | None:
    if op.kind in SLICES:
        partial = partial_axes(op)
        if partial is None or len(partial) != 1:
            return None
        ((axis, places),) = partial.items()
        return Cut(op.input(0), axis, (places,)) if places and places.step > 0 else None
    if op.kind not in ("SPLIT", "SPLIT_V", "UNPACK"):
        return None
    source = op.input(1 if op.kind == "SPLIT" else 0)
    stored = op.options.get("axis", 0) if op.kind == "UNPACK" else op.input(0 if op.kind == "SPLIT" else 2).data
    if stored is None or not source.shape:
        return None
    axis = int(stored if op.kind == "UNPACK" else stored.item()) % len(source.shape)
    lengths = [result.free_dimensions[axis] if len(result.shape) == len(source.shape) else 1 for result in op.outputs]
    if min(lengths) < 1 or sum(lengths) != source.free_dimensions[axis]:
        return None
    starts = [sum(lengths[:number]) for number in range(len(lengths))]
    return Cut(source, axis, tuple(range(start, start + size) for start, size in zip(starts, lengths, strict=True)))


def partial_axes(op: Op) -> dict[int, range] | None:
    """The places that a slice takes along each axis that it does not take whole. None if those could change."""
    bounds = _bounds(op)
    if bounds is None:
        return None
    found = {}
    for axis, (bound, length) in enumerate(zip(bounds, op.input(0).free_dimensions, strict=False)):
        if (bound.start or 0, bound.stop, bound.step) == (0, None, 1):
            continue
        if length < 0:
            return None
        if (places := range(length)[bound]) != range(length):
            found[axis] = places
    return found


def _bounds(op: Op) -> list[slice] | None:
    """A slice's operands as NumPy's slices."""
    if any(tensor.data is None or tensor.size > len(op.input(0).shape) for tensor in op.operands[1:]):
        return None
    rows = list(zip(*(tensor.values.reshape(-1).tolist() for tensor in op.operands[1:]), strict=False))
    if op.kind == "SLICE":
        return [slice(start, None if size < 0 else start + size, 1) for start, size in rows]
    if any(op.options.get(name) for name in ("ellipsisMask", "newAxisMask", "offset")):
        return None
    found = []
    for axis, (start, stop, step) in enumerate(rows):
        is_open = [op.options.get(name, 0) >> axis & 1 for name in ("beginMask", "endMask")]
        start = None if is_open[0] else start
        if op.options.get("shrinkAxisMask", 0) >> axis & 1:
            found.append(slice(start, (start or 0) + 1 or None, 1))
        else:
            found.append(slice(start, None if is_open[1] else stop, step))
    return found if all(bound.step for bound in found) else None


def long_axes(tensor: Tensor) -> list[int]:
    """Those that have, or may come to have, more than one place."""
    return [axis for axis, size in enumerate(tensor.free_dimensions) if size != 1]


def axis_groups(source: Tensor, result: Tensor) -> list[tuple[list[int], list[int]]] | None:
    """The long axes before and after a reshape, in the smallest groups that hold the same values at every size."""
    sides = (source, result)
    left = [long_axes(tensor) for tensor in sides]
    groups = []
    while all(left):
        group = ([left[0].pop(0)], [left[1].pop(0)])
        while True:
            sizes = [math.prod(tensor.shape[axis] for axis in axes) for tensor, axes in zip(sides, group, strict=True)]
            smaller = sizes.index(min(sizes))
            if sizes[0] == sizes[1]:
                break
            if not left[smaller]:
                return None
            group[smaller].append(left[smaller].pop(0))
        free = [
            any(tensor.free_dimensions[axis] < 0 for axis in axes) for tensor, axes in zip(sides, group, strict=True)
        ]
        if free[0] != free[1]:
            return None
        groups.append(group)
    return None if any(left) else groups


def depends_on_values(tensor: Tensor, edges: Edges) -> bool:
    """Whether it is computed from more than constants and shapes."""

    def sources(found: Tensor) -> list[Tensor]:
        return [] if (op := edges.producer.get(found)) and op.kind in SHAPE_READERS else edges.sources(found)

    def is_given(found: Tensor) -> bool:
        return found.data is None and found not in edges.producer

    return any(map(is_given, walk([tensor], sources)))


def hides_changing_sizes(subgraph: Subgraph) -> bool:
    """Whether the inputs or their values decide some size, though no result declares that. Older files never do."""
    if not all(tensor.is_static for op in subgraph.ops for tensor in op.outputs):
        return False
    if not all(tensor.is_static for tensor in subgraph.inputs):
        return True
    edges = Edges(subgraph)
    sizes = (op.optional(position) for op in subgraph.ops for position in _SIZE_INPUTS.get(op.kind, ()))
    return any(size and depends_on_values(size, edges) for size in sizes)
