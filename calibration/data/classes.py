"""Class names, and labels in the one form that comparison takes."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from quantkit.calibration.data.text import lines_of, plain, unquoted
from quantkit.errors import QuantkitError, near_names
from quantkit.files import PathLike
from quantkit.kernels import Array

_NUMBERED = re.compile(r"(\d{1,9})[\s:,;]+(.+)")
_SYNSET = re.compile(r"(n\d{8})\s+(.+)")


class Classes:
    """Finds a class by its name, as written or else loosely: in any case, or by one of several on its line."""

    def __init__(self, names: dict[int, str], given: bool, warn: Callable[[str], None]) -> None:
        self.names, self.given, self.warn = names, given, warn

    @cached_property
    def _spellings(self) -> list[dict[str, set[int]]]:
        exact, loose, partial = (defaultdict[str, set[int]](set) for _ in range(3))
        for index, name in self.names.items():
            exact[name].add(index)
            loose[loose_name(name)].add(index)
            synset = _SYNSET.fullmatch(name)
            for alias in (*synset.groups(), *synset[2].split(",")) if synset else name.split(","):
                partial[loose_name(alias)].add(index)
        return [exact, loose, partial]

    def knows(self, name: str) -> bool:
        """Whether any class has this name."""
        return any(loose_name(name) in spellings for spellings in self._spellings[1:])

    def find(self, name: str) -> int | None:
        exact, loose, partial = self._spellings
        found = exact.get(name) or loose.get(loose_name(name)) or partial.get(loose_name(name))
        if found and len(found) > 1:
            raise QuantkitError(
                f"The class name {name} stands for the classes {sorted(found)}. Give --class-names in which it "
                "appears once, or labels as numbers."
            )
        return min(found) if found else None

    def index(self, name: str, where: str) -> int:
        if (index := self.find(name)) is not None:
            return index
        if name.isdecimal() and len(name) < 10:
            return int(name)
        raise QuantkitError(
            f"{where} has the class {name}, which is not among the class names; the nearest are "
            f"{near_names(name, self.names.values())}. Correct it, or give other --class-names."
        )


def loose_name(name: str) -> str:
    """A class name as it is compared: in any case, with spaces for underscores."""
    return " ".join(plain(name).replace("_", " ").split())


def read_classes(given: PathLike | Sequence[str] | None, own: bytes | None, warn: Callable[[str], None]) -> Classes:
    if given is None:
        return Classes(_listed_names(own) if own else {}, False, warn)
    names = _listed_names(Path(given)) if isinstance(given, str | os.PathLike) else dict(enumerate(map(str, given)))
    if not names:
        raise QuantkitError("The list of class names is empty. Give one name for each class, one per line.")
    return Classes(names, True, warn)


def _listed_names(source: Path | bytes) -> dict[int, str]:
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
    could_be_one_hot = label.ndim and label.shape[-1] > 1 and label.shape[-1] in class_counts
    if could_be_one_hot and ((label == 0) | (label == 1)).all() and (label.sum(-1) == 1).all():
        return np.reshape(label.argmax(-1), -1)
    return label.flatten().astype(np.int64) if label.dtype.kind == "b" else label.flatten()
