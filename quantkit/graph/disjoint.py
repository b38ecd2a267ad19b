"""Union-find, with path halving."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, TypeVar

_Item = TypeVar("_Item", bound=Hashable)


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
