"""Chooses which ops run in stripes, and in how many: the least added work for each amount of RAM.

Under a ceiling on RAM, the cheapest set of stretches is a shortest path along the ops. The ceiling is lowered step by
step, and each set that comes up is built and counted.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from quantkit.device.prices import GRIDS, Pricer, Prices, device_work, record_bytes
from quantkit.device.stripes import Stretch, striped
from quantkit.graph.memory import Scratch, needed_bytes
from quantkit.graph.model import Subgraph
from quantkit.kernels import Array

# Each ceiling is at least this much lower than the one before.
_STEP = 0.005
# In multiply-adds, what a byte of Micro's records counts for. The records of all stretches add up while their peaks do
# not, so the paths are found twice: for the least work, and for the fewest records.
_RECORD_PRICES = (0.0, 1e6)


class Striping(NamedTuple):
    stretches: tuple[Stretch, ...]
    work: int
    """Of the whole subgraph."""
    ram_bytes: int
    """Its peak, and an estimate of Micro's records for its ops."""


def counted(subgraph: Subgraph, stretches: tuple[Stretch, ...], scratch: Scratch) -> Striping:
    built = replace(subgraph, ops=striped(subgraph, stretches))
    ram_bytes = max(needed_bytes(built, scratch), default=0) + sum(map(record_bytes, built.ops))
    return Striping(stretches, sum(device_work(op, scratch) for op in built.ops), ram_bytes)


def stripings(subgraph: Subgraph, scratch: Scratch) -> list[Striping]:
    """From no stripes on, each takes more work and less RAM than the one before."""
    needs = needed_bytes(subgraph, scratch)
    pricer = Pricer(subgraph, scratch)
    prices = [pricer.ending_at(last) for last in range(len(needs))]
    found = {path for price in _RECORD_PRICES for path in _paths(needs, prices, price)}
    best = [counted(subgraph, (), scratch)]
    for striping in sorted((counted(subgraph, path, scratch) for path in found), key=lambda one: (*one[1:], one[0])):
        if striping.ram_bytes < best[-1].ram_bytes:
            best.append(striping)
    return best


def _paths(needs: list[int], prices: list[Prices], record_price: float) -> Iterator[tuple[Stretch, ...]]:
    heights = [price.peaks + price.added_records for price in prices]
    costs = [price.added_work + record_price * price.added_records for price in prices]
    ceiling = max(needs, default=0) * (1 - _STEP)
    while ceiling and (found := _cheapest(needs, heights, costs, ceiling)):
        yield found[0]
        ceiling = found[1] * (1 - _STEP)


def _cheapest(
    needs: list[int], heights: list[Array], costs: list[Array], ceiling: float
) -> tuple[tuple[Stretch, ...], float] | None:
    """With the most RAM that any op or stretch on the path takes. None if no path keeps under the ceiling."""
    # By the number of ops that have run: the least cost, and the stretch that ends there on the way to that.
    least = np.full(len(needs) + 1, np.inf)
    least[0] = 0
    ends: dict[int, tuple[Stretch, float]] = {}
    for last, need in enumerate(needs):
        if need <= ceiling:
            least[last + 1] = least[last]
        if not len(costs[last]):
            continue
        totals = np.where(heights[last] <= ceiling, costs[last], np.inf) + least[last::-1][: len(costs[last]), None]
        earlier, grid = divmod(int(totals.argmin()), len(GRIDS))
        if totals[earlier, grid] < least[last + 1]:
            least[last + 1] = totals[earlier, grid]
            ends[last] = Stretch(last - earlier, last, GRIDS[grid]), heights[last][earlier, grid]
    if np.isinf(least[-1]):
        return None
    path = []
    highest = 0.0
    last = len(needs) - 1
    while last >= 0:
        stretch, height = ends.get(last, (None, needs[last]))
        path += [stretch] if stretch else []
        highest = max(highest, height)
        last = (stretch.first if stretch else last) - 1
    return tuple(reversed(path)), highest
