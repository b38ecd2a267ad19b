"""A model file opened for reading."""

import hashlib
import mmap
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from quantkit.errors import QuantkitError
from quantkit.files import PathLike
from quantkit.graph.codes import IDENTIFIER

ModelLike: TypeAlias = PathLike | bytes | bytearray | memoryview

_OTHER_FORMATS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model itself. Run `git lfs pull`.",
    b"<!doctype": "is a web page, not a model. Download the raw file.",
    b"<html": "is a web page, not a model. Download the raw file.",
    b"PK\x03\x04": "is a zip archive (a .task bundle, perhaps), not a .tflite model. Unpack the model from it.",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    b"\x93NUMPY": "is a numpy array, not a model. Samples go in --data.",
}


@dataclass(frozen=True)
class Source:
    title: str
    content: bytes | mmap.mmap
    path: Path | None = None

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


def open_source(model: ModelLike) -> Source:
    if isinstance(model, bytes | bytearray | memoryview):
        source = Source("the model", bytes(model))
    elif isinstance(model, str | os.PathLike):
        source = _map(Path(model))
    else:
        raise QuantkitError(f"A model must be a path or bytes, not {type(model).__name__}.")
    head = source.content[:64]
    if head[4:8] != IDENTIFIER:
        known = (text for start, text in _OTHER_FORMATS.items() if head.lstrip().lower().startswith(start.lower()))
        problem = next(known, "is not a TFLite model. Give a .tflite file.") if head else "is empty. Export it again."
        raise QuantkitError(f"{source.title} {problem}")
    return source


def _map(path: Path) -> Source:
    try:
        with path.open("rb") as file:
            if not path.is_file() or not path.stat().st_size:
                head = file.read(64)  # A pipe or a device may never end.
                return Source(str(path), head + file.read() if head[4:8] == IDENTIFIER else head)
            return Source(str(path), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), path.resolve())
    except OSError as error:
        raise QuantkitError(f"Cannot read the model {path}: {error.strerror}. Check the path.") from error
