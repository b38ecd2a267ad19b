"""Lists of class names, in the user's files and in those that are packed in a model."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from quantkit.data.class_lookup import Classes
from quantkit.data.model_hints import label_file
from quantkit.data.names import unquoted
from quantkit.data.structured import YAML_SUFFIXES, read_structured
from quantkit.data.ultralytics import export_of
from quantkit.errors import QuantkitError, Warn
from quantkit.files import PathLike, lines_of
from quantkit.runtime.program import Entry, Program

ClassNames = PathLike | Sequence[str] | Mapping[int, str]

_NUMBERED = re.compile(r"(\d{1,9})[\s:,;]+(.+)")
_STRUCTURED = (*YAML_SUFFIXES, ".json")
# More than any model has. Lists as long as the highest index are built from these names.
_MAX_CLASSES = 1 << 24


def read_classes(given: ClassNames | None, own: dict[int, str], warn: Warn) -> Classes:
    """The user's class names if there are any, and otherwise the model's `own`."""
    if given is None:
        return Classes(own, False, warn)
    if isinstance(given, str | os.PathLike):
        names = names_in_file(Path(given))
    else:
        pairs = given.items() if isinstance(given, Mapping) else enumerate(given)
        names = {int(index): str(name) for index, name in pairs}
    if not names:
        raise QuantkitError("The list of class names is empty. Give one name for each class, one per line.")
    return Classes(names, True, warn)


def own_class_names(program: Program, entry: Entry) -> dict[int, str]:
    """The names in the settings that Ultralytics appends, or in the model's label file. Empty if it has neither."""
    # The settings come first, since older exports also declare that file as their label file.
    if (names := export_of(program).names) is not None:
        return names_by_index(names)
    # The user cannot save this file again, so a bad byte in it must not stop the run.
    return _listed_names(lines_of(label_file(program, entry) or b"", errors="replace"))


def names_in_file(path: Path) -> dict[int, str]:
    """From a text file with a name on each line, or from a YAML or JSON file such as Ultralytics' data.yaml."""
    if path.suffix.lower() not in _STRUCTURED:
        return _listed_names(lines_of(path))
    content = _structured(path)
    if names := names_by_index(content.get("names", content) if isinstance(content, dict) else content):
        return names
    raise QuantkitError(
        f"{path} holds no class names. Give it an entry `names` with a list of them, or with a name for each index."
    )


def settings_beside(given: ClassNames | None) -> dict[str, Any]:
    """The other entries of the YAML or JSON file that the class names were given in. Empty for any other source."""
    is_structured = isinstance(given, str | os.PathLike) and Path(given).suffix.lower() in _STRUCTURED
    content = _structured(Path(str(given))) if is_structured else None
    return content if isinstance(content, dict) else {}


def _structured(path: Path) -> Any:
    return read_structured(path, f"the class names in {path}", is_json=path.suffix.lower() == ".json")


def names_by_index(names: Any) -> dict[int, str]:
    """From a list of names, or a mapping from index to name. Empty for anything else."""
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names) if isinstance(names, list) else ())
    if all(_is_index(str(index)) and isinstance(name, str | int | float) for index, name in pairs):
        return {int(index): str(name) for index, name in pairs}
    return {}


def _is_index(text: str) -> bool:
    return text.isdecimal() and float(text) < _MAX_CLASSES


def _listed_names(text: Iterable[str]) -> dict[int, str]:
    """A name on each line, perhaps after its index."""
    lines = [name for line in text if (name := unquoted(line))]
    numbered = {int(match[1]): unquoted(match[2]) for line in lines if (match := _NUMBERED.fullmatch(line))}
    # Numbers count as indices only from 0: "1 euro" and "2 euros" are names.
    return numbered if len(numbered) == len(lines) and 0 in numbered else dict(enumerate(lines))
