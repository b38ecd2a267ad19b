"""Matches sample files to the names under which labels list them."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from quantkit.data.listing import File, kind_of
from quantkit.data.names import folded
from quantkit.errors import QuantkitError, listed

_Key = tuple[str, ...]
"""The folders and the name of a path, as they are compared."""


class FileLabels:
    """Finds a file's label by as much of its path as was written, with or without the suffix."""

    def __init__(self, pairs: Iterable[tuple[Any, Any]], source: str) -> None:
        self.source = source
        self._by_path: dict[_Key, list[Any]] = defaultdict(list)
        self._by_ending: dict[_Key, list[Any]] = defaultdict(list)
        for name, label in pairs:
            key = _key(str(name))
            self._by_path[key].append(label)
            for start in range(1, len(key)):
                self._by_ending[key[start:]].append(label)

    def find_all(self, files: Sequence[File]) -> list[Any]:
        """The label or None of each file.

        If any file is listed with its own folder, one that is not stays unlabelled. Otherwise val/a.jpg would get the
        label of train/a.jpg.
        """
        found = list(map(self._in_its_folder, files))
        if not any(found):
            found = list(map(self._in_any_folder, files))
        return list(map(self._only, files, found))

    def _in_its_folder(self, file: File) -> list[Any]:
        """The labels under the longest ending of the file's path that is listed."""
        full = _key(os.path.abspath(file.path))
        for key in (full, _without_suffix(full)):
            for start in range(len(key)):
                if found := self._by_path.get(key[start:]):
                    return found
        return []

    def _in_any_folder(self, file: File) -> list[Any]:
        """The labels may have been written when the files were in another place."""
        name = _key(file.name)
        return self._by_ending.get(name) or self._by_ending.get(_without_suffix(name), [])

    def _only(self, file: File, found: list[Any]) -> Any:
        """A file that is listed with different labels is an error."""
        if len(different := set(map(str, found))) > 1:
            raise QuantkitError(
                f"{file.name} has the labels {listed(sorted(different))} in {self.source}. Keep one, and write the "
                "folder too where file names repeat."
            )
        return found[0] if found else None


def stem_of(name: str) -> str:
    """A path as it is compared, without its folders and its suffix."""
    return _without_suffix(_key(name))[-1]


def _key(name: str) -> _Key:
    parts = folded(name).replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", ".", "..")) or ("",)


def _without_suffix(key: _Key) -> _Key:
    return (*key[:-1], os.path.splitext(key[-1])[0]) if kind_of(key[-1]) else key
