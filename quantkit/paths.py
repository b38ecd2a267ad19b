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

from quantkit.calibration.data import listing
from quantkit.errors import QuantkitError
from quantkit.files import PathLike, check_writable
from quantkit.recipe import Recipe

# What is read from a folder that holds a SavedModel or a tokenizer. People keep their outputs in such folders too.
_MODEL_FOLDER_FILES = ("*.pb", "*.pbtxt", "variables/*", "assets/**/*", "tokenizer*")
_LIST_SUFFIXES = (".txt", ".lst", ".list", ".dat", ".data", "")

_Identity = tuple[int, int] | str


def check_overwrites(outputs: Mapping[str, PathLike | None], inputs: Mapping[str, Any]) -> None:
    """Raise QuantkitError unless each output can be written without a loss. Call it before any work.

    Both are keyed by what messages call them. An input is an argument as the user gave it, of any type.
    """
    written: dict[_Identity, str] = {}
    any_exists = False
    for name, path in outputs.items():
        if path is None:
            continue
        target = check_writable(path)
        any_exists |= target.exists()
        identity = _identity(target)
        if identity in written:
            raise QuantkitError(f"{written[identity]} would overwrite another output, {name}. Give each its own path.")
        written[identity] = f"{name} ({path})"
    if not any_exists:
        return  # New files destroy nothing, so a large folder of samples need not be listed.
    for name, value in inputs.items():
        for file in _files_of(value):
            if writer := written.get(_identity(file)):
                raise QuantkitError(f"{writer} would overwrite {name} ({file}). Choose another path for it.")


def _identity(path: Path) -> _Identity:
    """The same for all the names of one file, whether they are symbolic links, hard links or other spellings."""
    with suppress(OSError):
        status = path.stat()
        if status.st_ino:  # Some network drives number no files.
            return status.st_dev, status.st_ino
    name = os.path.realpath(path)
    return name.casefold() if sys.platform in ("win32", "darwin") else name


def _files_of(value: Any) -> Iterator[Path]:
    """The files that an argument stands for. Iterators and functions are left alone, since reading uses them up."""
    if isinstance(value, str | os.PathLike):
        for path in _paths_in(os.fsdecode(value)):
            yield path
            with suppress(QuantkitError, OSError):  # Its reader will say what is wrong with it.
                yield from _files_behind(path)
    elif isinstance(value, Mapping):
        yield from _files_of(list(value.values()))
    elif is_dataclass(value):
        yield from _files_of([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _files_of(item)


def _paths_in(text: str) -> list[Path]:
    """The existing paths that [SIGNATURE/][INPUT=]PATH[:FUNCTION] may mean. Only the model could tell which it is."""
    if os.path.exists(text):
        return [Path(text)]
    tails = [text, *(text[mark.end() :] for mark in re.finditer("[/=]", text))]
    scripts = [tail.rpartition(":")[0] for tail in tails]
    candidates = map(os.path.expanduser, tails + scripts)
    return [Path(candidate) for candidate in candidates if os.path.exists(candidate)]


def _files_behind(path: Path) -> Iterator[Path]:
    """The files that are read from a folder, or that a list or a recipe names."""
    if path.is_dir():
        for pattern in _MODEL_FOLDER_FILES:
            yield from path.glob(pattern)
        yield from (file.path for file in listing.in_folder(path, None, warn=lambda _: None))
    elif not path.is_file():
        return  # Reading a pipe would empty it.
    elif path.suffix.lower() in _LIST_SUFFIXES:
        yield from (file.path for file in listing.in_list(path, warn=lambda _: None))
    elif path.suffix.lower() == ".toml":
        settings = vars(Recipe.load(path)).values()
        yield from (Path(text) for text in settings if isinstance(text, str) and os.path.isfile(text))
