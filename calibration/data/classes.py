"""Class names, and labels in the one form that comparison takes."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quantkit.calibration.data.text import lines_of, plain, unquoted
from quantkit.errors import QuantkitError, near_names
from quantkit.files import PathLike
from quantkit.kernels import Array

_NUMBERED = re.compile(r"(\d{1,9})[\s:,;]+(.+)")
_SYNSET = re.compile(r"(n\d{8})\s+(.+)")


class _Spellings(NamedTuple):
    """The classes that each spelling may mean, from the strictest kind of match to the loosest."""

    exact: dict[str, set[int]]
    loose: dict[str, set[int]]
    aliases: dict[str, set[int]]


class Classes:
    """Finds a class by its name, as written or else loosely: in any case, or by one of several on its line."""

    def __init__(self, names: dict[int, str], given: bool, warn: Callable[[str], None]) -> None:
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

    def knows(self, name: str) -> bool:
        """Whether any class has this name."""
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
    return " ".join(plain(name).replace("_", " ").split())


def read_classes(given: PathLike | Sequence[str] | None, own: bytes | None, warn: Callable[[str], None]) -> Classes:
    """The user's class names if there are any, and otherwise those in `own`, the model's label file."""
    if given is None:
        return Classes(_listed_names(own) if own else {}, False, warn)
    names = _listed_names(Path(given)) if isinstance(given, str | os.PathLike) else dict(enumerate(map(str, given)))
    if not names:
        raise QuantkitError("The list of class names is empty. Give one name for each class, one per line.")
    return Classes(names, True, warn)


def _listed_names(source: Path | bytes) -> dict[int, str]:
    """A name on each line, perhaps after its index."""
    lines = [name for line in lines_of(source) if (name := unquoted(line))]
    numbered = {int(match[1]): unquoted(match[2]) for line in lines if (match := _NUMBERED.fullmatch(line))}
    # Numbers count as indices only from 0: "1 euro" and "2 euros" are names.
    return numbered if len(numbered) == len(lines) and 0 in numbered else dict(enumerate(lines))


def flat_label(label: Array, class_counts: Collection[int], classes: Classes, where: str) -> Array | None:
    """Class indices for names and one-hot rows; any other numbers as they are."""
    if label.dtype.kind in "USO" and label.size and all(isinstance(name, str | bytes) for name in label.flat):
        names = [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in label.flat]
        if not classes.names and not all(map(str.isdecimal, names)):
            classes.warn("The labels are names, so they were not used. To measure accuracy, give --class-names.")
            return None
        return np.array([classes.index(name, where) for name in names])
    if label.dtype.kind not in "biuf" or not label.size or not np.isfinite(label).all():
        raise QuantkitError(f"The label of {where} is {label!s}. Give a class index, a class name or finite numbers.")
    if _is_one_hot(label, class_counts):
        return np.reshape(label.argmax(-1), -1)
    return label.flatten().astype(np.int64) if label.dtype.kind == "b" else label.flatten()


def _is_one_hot(label: Array, class_counts: Collection[int]) -> bool:
    """Whether its rows are as wide as an output, and each is all zeros but for a single one."""
    if not label.ndim or label.shape[-1] < 2 or label.shape[-1] not in class_counts:
        return False
    return bool(np.isin(label, (0, 1)).all() and (label.sum(-1) == 1).all())
