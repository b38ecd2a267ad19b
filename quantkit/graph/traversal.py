"""The one walk by which regions of a graph are grown, and the union-find by which its parts are grouped."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

_Item = TypeVar("_Item", bound=Hashable)


def walk(start: Iterable[_Item], step: Callable[[_Item], Iterable[_Item]]) -> Iterator[_Item]:
    """The start, and all that any number of steps reaches from it. Each comes once, the nearest first."""
    pending = deque(start)
    seen = set()
    while pending:
        if (item := pending.popleft()) not in seen:
            seen.add(item)
            yield item
            pending += step(item)


def closure(start: Iterable[_Item], step: Callable[[_Item], Iterable[_Item]]) -> set[_Item]:
    return set(walk(start, step))


class DisjointSets(Generic[_Item]):
    """Every item starts in a set of its own, so none needs to be added first."""

    def __init__(self) -> None:
        self._parents: dict[_Item, _Item] = {}

    def find(self, item: _Item) -> _Item:
        """The item that stands for this one's set."""
        parents = self._parents
        while item in parents:
            parent = parents[item]
            grandparent = parents.get(parent, parent)
            parents[item] = grandparent
            item = grandparent
        return item

    def union(self, first: _Item, second: _Item) -> _Item:
        """Join the two items' sets. The item that stood for the first set stands for both, and is returned."""
        kept = self.find(first)
        absorbed = self.find(second)
        if kept != absorbed:
            self._parents[absorbed] = kept
        return kept


def connected(items: Iterable[_Item], links: Iterable[Sequence[_Item]]) -> list[list[_Item]]:
    """The items, grouped so that those of one link are together. Both levels keep the given order."""
    sets = DisjointSets[_Item]()
    for link in links:
        for item in link[1:]:
            sets.union(link[0], item)
    found: dict[_Item, list[_Item]] = {}
    for item in items:
        found.setdefault(sets.find(item), []).append(item)
    return list(found.values())
