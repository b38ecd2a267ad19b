"""Gives each activation its place in Micro's arena, so that no gap is wasted.

Micro's own planner puts the largest tensors first, each in the lowest gap that holds it, and does that once. This one
starts from a few such orders, and then keeps moving whatever sticks out towards the front.
"""

import random
from typing import NamedTuple

from quantkit.graph.lookup_tables import DECODE
from quantkit.graph.memory import lifetimes, needed_bytes, ram_bytes, scratch_bytes
from quantkit.graph.model import Subgraph, Tensor

# The neighbours that all the passes together may look at. This many take about a second.
_STEPS = 3_000_000
_MAX_PASSES = 2_000


class _Block(NamedTuple):
    first: int
    last: int
    size: int


def plan_arena(subgraph: Subgraph) -> dict[Tensor, int]:
    """The offset of each activation. Micro puts the kernels' scratch into gaps, so those are left for it."""
    # A custom kernel may give its outputs other sizes than the file does, so Micro must place those itself.
    unsized = {tensor for op in subgraph.ops if op.kind == "CUSTOM" and op.type != DECODE for tensor in op.outputs}
    lives = [life for life in lifetimes(subgraph) if life.tensor not in unsized and life.tensor.dtype != "resource"]
    blocks = [_Block(life.first, life.last, ram_bytes(life.tensor)) for life in lives]
    blocks += [_Block(place, place, size) for place, op in enumerate(subgraph.ops) if (size := scratch_bytes(op))]
    offsets = _packed(blocks, max(needed_bytes(subgraph), default=0))
    return {life.tensor: offset for life, offset in zip(lives, offsets, strict=False)}


def _packed(blocks: list[_Block], floor: int) -> list[int]:
    """The offsets of the lowest packing found. None can be lower than the floor."""
    neighbours = _neighbours(blocks)

    def height(offsets: list[int]) -> int:
        return max((offset + block.size for offset, block in zip(offsets, blocks, strict=True)), default=0)

    keys = (
        lambda at: blocks[at].first,
        lambda at: -blocks[at].last,
        lambda at: -blocks[at].size,
        lambda at: -blocks[at].size * (blocks[at].last - blocks[at].first + 1),
    )
    orders = [sorted(range(len(blocks)), key=key) for key in keys]
    tried = [(order, _first_fit(blocks, neighbours, order)) for order in orders]
    order, offsets = min(tried, key=lambda pair: height(pair[1]))
    best = offsets
    chance = random.Random(0)
    for _ in range(min(_STEPS // (1 + len(blocks) + sum(map(len, neighbours))), _MAX_PASSES)):
        if height(best) <= floor:
            break
        sticking_out = [at for at in order if offsets[at] + blocks[at].size > floor]
        for at in chance.sample(sticking_out, (len(sticking_out) + 1) // 2):
            # Only its place among its neighbours matters, so it goes before one of those that it follows.
            place = order.index(at)
            earlier = [other for other in map(order.index, neighbours[at]) if other < place]
            order.insert(chance.choice(earlier or [place]), order.pop(place))
        offsets = _first_fit(blocks, neighbours, order)
        best = min(best, offsets, key=height)
    return best


def _neighbours(blocks: list[_Block]) -> list[list[int]]:
    """For each block, those that are alive at the same time."""
    found: list[list[int]] = [[] for _ in blocks]
    alive: list[int] = []
    for at in sorted(range(len(blocks)), key=lambda at: blocks[at].first):
        alive = [other for other in alive if blocks[other].last >= blocks[at].first]
        found[at] += alive
        for other in alive:
            found[other].append(at)
        alive.append(at)
    return found


def _first_fit(blocks: list[_Block], neighbours: list[list[int]], order: list[int]) -> list[int]:
    offsets = [-1] * len(blocks)
    for at in order:
        offset = 0
        for start, size in sorted([(offsets[other], blocks[other].size) for other in neighbours[at]]):
            if start >= offset + blocks[at].size:
                break
            if start >= 0:
                offset = max(offset, start + size)
        offsets[at] = offset
    return offsets
