"""Orders the ops so that few activations are alive at once.

What is alive depends only on the set of ops that have run, so the search keeps one order for each such set (Liberis and
Lane, 2019). It keeps only the best few sets of each size, since a wide graph has too many.
"""

import heapq
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from quantkit.graph.memory import Scratch, is_activation, needed_bytes, ram_bytes
from quantkit.graph.model import Op, Subgraph, Tensor
from quantkit.graph.rewriting import has_side_effects

# The sets that are kept, summed over all sizes. This many take about a second.
_STATES = 40_000
_MAX_WIDTH = 256
_IN_TURN = ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")


class _Start(NamedTuple):
    """The start of an order. Those that compare lower are better, and the last fields are never compared."""

    peak: int
    alive: int
    moves: int
    """How often it passed over the op that came first in the file. Ties keep the file's order."""
    done: int
    """A bit for each op that has run."""
    ready: tuple[int, ...]
    last: int = -1
    before: "_Start | None" = None


def reordered(subgraph: Subgraph, scratch: Scratch) -> list[Op]:
    """Its ops in the order that needs the least RAM of those tried. That is their own, unless another is better."""
    expanders = _of_constants(subgraph)
    found = _search(subgraph, [op for op in subgraph.ops if op not in expanders], expanders, scratch)
    orders = (subgraph.ops, _with_expanders(found, subgraph.ops, expanders))
    return min(orders, key=lambda ops: sorted(needed_bytes(replace(subgraph, ops=ops), scratch), reverse=True))


def _is_in_turn(op: Op) -> bool:
    """Such ops talk through state that no tensor shows, so they keep their order among themselves."""
    return op.kind in _IN_TURN or has_side_effects(op) or not op.outputs


def _of_constants(subgraph: Subgraph) -> set[Op]:
    """The ops that only expand constants for another op. They could run at any time, and are best run last."""
    read = {tensor for op in subgraph.ops for tensor in op.operands}
    return {op for op in subgraph.ops if not op.computed and not _is_in_turn(op) and read.issuperset(op.outputs)}


def _with_expanders(ordered: list[Op], original: list[Op], expanders: set[Op]) -> list[Op]:
    """Each goes just before its first reader."""
    waiting = {tensor: op for op in original if op in expanders for tensor in op.outputs}
    ops: dict[Op, None] = {}
    for op in ordered:
        ops |= dict.fromkeys(waiting[tensor] for tensor in op.operands if tensor in waiting)
        ops[op] = None
    return list(ops)


def _search(subgraph: Subgraph, ops: list[Op], expanders: set[Op], scratch: Scratch) -> list[Op]:
    expanded = {tensor for op in expanders for tensor in op.outputs}
    reads = [[tensor for tensor in op.computed if is_activation(tensor) and tensor not in expanded] for op in ops]
    readers: dict[Tensor, int] = defaultdict(int)
    for place, tensors in enumerate(reads):
        for tensor in tensors:
            readers[tensor] |= 1 << place
    outputs = set(subgraph.outputs)
    written = [sum(ram_bytes(t) for t in op.outputs if t in readers or t in outputs) for op in ops]
    passing = [scratch(op) + sum(map(ram_bytes, {*op.outputs, *expanded.intersection(op.operands)})) for op in ops]
    freeable = [[(readers[t], ram_bytes(t)) for t in tensors if t not in outputs] for tensors in reads]
    waits_for, followers = _dependencies(ops)

    def after(start: _Start, place: int) -> _Start:
        done = start.done | 1 << place
        freed = sum(size for mask, size in freeable[place] if mask & done == mask)
        opened = (other for other in followers[place] if waits_for[other] & done == waits_for[other])
        ready = tuple(sorted({*start.ready, *opened} - {place}))
        peak = max(start.peak, start.alive + passing[place])
        moves = start.moves + (place != start.ready[0])
        return _Start(peak, start.alive + written[place] - freed, moves, done, ready, place, start)

    inputs = sum(ram_bytes(tensor) for tensor in set(subgraph.inputs) if tensor in readers or tensor in outputs)
    starts = [_Start(0, inputs, 0, 0, tuple(place for place, mask in enumerate(waits_for) if not mask))]
    width = min(max(_STATES // max(len(ops), 1), 1), _MAX_WIDTH)
    for _ in ops:
        by_set: dict[int, _Start] = {}
        for longer in (after(start, place) for start in starts for place in start.ready[:_MAX_WIDTH]):
            if longer.done not in by_set or longer[:3] < by_set[longer.done][:3]:
                by_set[longer.done] = longer
        starts = heapq.nsmallest(width, by_set.values())
    order = []
    end = starts[0]
    while end.before is not None:
        order.append(ops[end.last])
        end = end.before
    return order[::-1]


def _dependencies(ops: list[Op]) -> tuple[list[int], list[list[int]]]:
    """For each op, a bit for each op that must run before it; and the positions of those that must wait for it."""
    writer = {tensor: place for place, op in enumerate(ops) for tensor in op.outputs}
    waits_for = []
    followers: list[list[int]] = [[] for _ in ops]
    previous_in_turn: list[int] = []
    for place, op in enumerate(ops):
        earlier = {writer[tensor] for tensor in op.operands if writer.get(tensor, place) < place}
        if _is_in_turn(op):
            earlier.update(previous_in_turn)
            previous_in_turn = [place]
        waits_for.append(sum(1 << other for other in earlier))
        for other in earlier:
            followers[other].append(place)
    return waits_for, followers
