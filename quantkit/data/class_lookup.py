"""Finds a class by its name."""

import re
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from quantkit.data.names import folded
from quantkit.data.numerals import number
from quantkit.errors import QuantkitError, Warn, near_names

_SYNSET = re.compile(r"(n\d{8})\s+(.+)")


class _Spellings(NamedTuple):
    """The classes that each spelling may mean, from the strictest kind of match to the loosest."""

    exact: dict[str, set[int]]
    loose: dict[str, set[int]]
    aliases: dict[str, set[int]]


class Classes:
    """Finds a class by its name, as written or else loosely: in any case, or by one of several on its line."""

    def __init__(self, names: dict[int, str], given: bool, warn: Warn) -> None:
        """`given` says that the names are the user's, rather than those packed in the model."""
        self.names = names
        self.given = given
        self.warn = warn

    @cached_property
    def _spellings(self) -> _Spellings:
        spellings = _Spellings(defaultdict(set), defaultdict(set), defaultdict(set))
        for index, name in self.names.items():
            spellings.exact[name].add(index)
            spellings.loose[loose_name(name)].add(index)
            for alias in _aliases(name):
                spellings.aliases[loose_name(alias)].add(index)
        return spellings

    @cached_property
    def by_number(self) -> dict[float, int]:
        """The classes whose names are numbers, by those numbers."""
        values = ((number(name, "."), index) for index, name in self.names.items() if not name.isalpha())
        return {value: index for value, index in values if value is not None}

    def knows(self, name: str) -> bool:
        loose = loose_name(name)
        return loose in self._spellings.loose or loose in self._spellings.aliases

    def find(self, name: str) -> int | None:
        """The class that this name fits most closely, or None. A name that fits several alike is an error."""
        spellings = self._spellings
        loose = loose_name(name)
        found = spellings.exact.get(name) or spellings.loose.get(loose) or spellings.aliases.get(loose)
        if found and len(found) > 1:
            raise QuantkitError(
                f"The class name {name} stands for the classes {sorted(found)}. Give --class-names in which it "
                "appears once, or labels as numbers."
            )
        return min(found) if found else None

    def index(self, name: str, where: str) -> int:
        """The class of a label that has to be a known name or a number."""
        if (index := self.find(name)) is not None:
            return index
        if name.isdecimal() and len(name) < 10:
            return int(name)
        raise QuantkitError(
            f"{where} has the class {name}, which is not among the class names; the nearest are "
            f"{near_names(name, self.names.values())}. Correct it, or give other --class-names."
        )


def _aliases(line: str) -> list[str]:
    """The names on one line of a list, such as ImageNet's "n01440764 tench, Tinca tinca"."""
    if synset := _SYNSET.fullmatch(line):
        return [*synset.groups(), *synset[2].split(",")]
    return line.split(",")


def loose_name(name: str) -> str:
    """A class name as it is compared: in any case, with spaces for underscores."""
    return " ".join(folded(name).replace("_", " ").split())
