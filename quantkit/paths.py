"""Keeps a run from overwriting what it reads: every output is checked against every input, and every other output.

Nothing has to be declared as an input. Any argument that names an existing file counts as one, so that a new argument
is safe from the start.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from quantkit.data import listing
from quantkit.data.data_yaml import label_files, open_data_set
from quantkit.errors import QuantkitError
from quantkit.files import PathLike, check_writable
from quantkit.recipe import Recipe

# People keep their outputs beside their samples, or inside a SavedModel. Every other file there counts as an input.
_OUTPUT_ENDINGS = (
    *(".tflite", ".litertlm", ".task", ".stats", ".toml", ".tradeoff.csv", ".html", ".htm", ".json"),
    *(".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp"),
)
# A model has its mark at byte 4, and a statistics file has its member's name after a zip header of 30 bytes.
_OUTPUT_MARKS = {4: b"TFL3", 30: b"statistics.json"}

_Identity = tuple[int, int] | str


def check_overwrites(outputs: Mapping[str, PathLike | None], inputs: Mapping[str, Any]) -> None:
    """Raise QuantkitError unless each output can be written without a loss. Call it before any work.

    Both are keyed by what messages call them. An input is an argument as the user gave it, of any type.
    """
    written: dict[_Identity, str] = {}
    replaced: list[Path] = []
    for name, path in outputs.items():
        if path is None:
            continue
        target = check_writable(path)
        identity = _identity(target)
        if identity in written:
            raise QuantkitError(f"{written[identity]} would overwrite another output, {name}. Give each its own path.")
        written[identity] = f"{name} ({path})"
        if target.exists():
            replaced.append(target)
    if not replaced:
        return
    # Listing a large folder takes time, and finds nothing when a run only replaces its own earlier outputs.
    search_folders = any(file.stat().st_nlink > 1 or not _is_earlier_output(file) for file in replaced)
    for name, value in inputs.items():
        for file in _files_of(value, search_folders):
            if writer := written.get(_identity(file)):
                raise QuantkitError(f"{writer} would overwrite {name} ({file}). Choose another path for it.")


def _is_earlier_output(file: Path) -> bool:
    """Whether it is of a kind that quantkit writes, and never reads from a folder."""
    name = file.name.lower()
    if name.endswith(_OUTPUT_ENDINGS):
        return not name.startswith("tokenizer")
    if listing.kind_of(name) or not file.is_file():
        return False
    with suppress(OSError), file.open("rb") as stream:
        head = stream.read(64)
        return any(head.startswith(mark, offset) for offset, mark in _OUTPUT_MARKS.items())
    return False


def _identity(path: Path) -> _Identity:
    """The same for all the names of one file, whether they are symbolic links, hard links or other spellings."""
    with suppress(OSError):
        status = path.stat()
        if status.st_ino:  # Some network drives number no files.
            return status.st_dev, status.st_ino
    name = os.path.realpath(path)
    return name.casefold() if sys.platform in ("win32", "darwin") else name


def _files_of(value: Any, search_folders: bool) -> Iterator[Path]:
    """The files that an argument stands for."""
    for text in _texts_in(value):
        for path in _paths_in(text):
            yield path
            with suppress(QuantkitError, OSError):  # Its reader will say what is wrong with it.
                if path.is_file():  # Reading a pipe would empty it.
                    yield from _files_named_by(path)
                    yield from _files_of_data_set(path) if search_folders else ()
                elif path.is_dir() and search_folders:
                    files = (path / name for name in listing.names_under(path, warn=lambda kind, text: None))
                    yield from (file for file in files if not _is_earlier_output(file))


def _texts_in(value: Any) -> Iterator[str]:
    """Every string and path inside an argument. Iterators and functions are left alone, since reading uses them up."""
    if isinstance(value, str | os.PathLike):
        yield os.fsdecode(value)
    elif isinstance(value, Mapping):
        yield from _texts_in(list(value.values()))
    elif is_dataclass(value):
        yield from _texts_in([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item)


def _paths_in(text: str) -> list[Path]:
    """The existing paths that [SIGNATURE/][INPUT=]PATH[:FUNCTION] may mean. Only the model could tell which it is."""
    if os.path.exists(text):
        return [Path(text)]
    tails = [text, *(text[mark.end() :] for mark in re.finditer("[/=]", text))]
    scripts = [tail.rpartition(":")[0] for tail in tails]
    candidates = map(os.path.expanduser, tails + scripts)
    return [Path(candidate) for candidate in candidates if os.path.exists(candidate)]


def _files_of_data_set(path: Path) -> Iterator[Path]:
    """The lists, photos and labels that a data.yaml stands for."""
    if data_set := open_data_set(path):
        for split in ("train", "val"):
            with suppress(QuantkitError):  # One split may be missing.
                yield from data_set.located(split, warn=lambda kind, text: None)
                photos = data_set.photos(split, warn=lambda kind, text: None)
                yield from (file.path for file in photos)
                yield from filter(None, label_files(photos))


def _files_named_by(path: Path) -> Iterator[Path]:
    """The files that a list of samples or a recipe names."""
    if path.suffix.lower() in listing.LIST_SUFFIXES:
        yield from (file.path for file in listing.in_list(path, warn=lambda kind, text: None))
    elif path.suffix.lower() == ".toml":
        settings = vars(Recipe.load(path)).values()
        yield from (Path(text) for text in settings if isinstance(text, str) and os.path.isfile(text))
