"""The one walk by which analyses grow a region of a graph."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

_Item = TypeVar("_Item", bound=Hashable)


def closure(start: Iterable[_Item], step: Callable[[_Item], Iterable[_Item]]) -> set[_Item]:
    """The start, and all that any number of steps reaches from it."""
    found = set(start)
    pending = list(found)
    while pending:
        fresh = set(step(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found
