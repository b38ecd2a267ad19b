"""A model file opened for reading."""

import hashlib
import mmap
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from quantkit.errors import QuantkitError
from quantkit.files import PathLike
from quantkit.formats.language_metadata import LanguageMetadata
from quantkit.graph.codes import IDENTIFIER

ModelLike: TypeAlias = PathLike | bytes | bytearray | memoryview

# Enough to tell the formats apart.
_HEAD_BYTES = 64
_OTHER_FORMATS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model itself. Run `git lfs pull`.",
    b"<!doctype": "is a web page, not a model. Download the raw file.",
    b"<html": "is a web page, not a model. Download the raw file.",
    b"PK\x03\x04": "is a zip archive that holds no .tflite model. Give a .tflite, .task or .litertlm file.",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    b"\x93NUMPY": "is a numpy array, not a model. Samples go in --data.",
}


@dataclass(frozen=True)
class TokenizerFile:
    """A Hugging Face tokenizer's JSON, a SentencePiece model or a vocabulary, not yet parsed."""

    title: str
    content: bytes = field(repr=False)
    named: bool = False
    """Whether the user gave it, and not a bundle."""


@dataclass(frozen=True)
class Source:
    title: str
    """What messages call it."""
    content: bytes | mmap.mmap
    path: Path | None = None
    """Where the same bytes are on disk, if they are."""
    tokenizer: TokenizerFile | None = None
    """What turns text into its samples: the bundle's, or the one that the user named."""
    language: LanguageMetadata = field(default_factory=LanguageMetadata)
    parts: Mapping[str, "Source"] = field(default_factory=dict)
    """The files that it was joined from, by part, if it is several models of a bundle."""
    beside_bytes: int = 0
    """What the rest of its bundle may take of a budget of size."""

    @property
    def size_bytes(self) -> int:
        return sum(len(file.content) for file in self.parts.values() or [self])

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


def open_source(model: ModelLike) -> Source:
    """A .tflite file or its bytes. Anything else raises an error that says what it is."""
    if isinstance(model, bytes | bytearray | memoryview):
        source = Source("the model", bytes(model))
    elif isinstance(model, str | os.PathLike):
        source = _read(Path(model))
    else:
        raise QuantkitError(f"A model must be a path or bytes, not {type(model).__name__}.")
    head = source.content[:_HEAD_BYTES]
    if not is_tflite(head):
        raise QuantkitError(f"{source.title} {_what_else(head)}")
    return source


def is_tflite(head: bytes) -> bool:
    """Whether a file that starts with these bytes is a model."""
    return head[4:8] == IDENTIFIER


def _what_else(head: bytes) -> str:
    if not head:
        return "is empty. Export it again."
    for start, description in _OTHER_FORMATS.items():
        if head.lstrip().lower().startswith(start.lower()):
            return description
    return "is not a TFLite model. Give a .tflite file."


def _read(path: Path) -> Source:
    """An ordinary file is mapped, so that its weights take memory only while they are read."""
    try:
        with path.open("rb") as file:
            if path.is_file() and path.stat().st_size:
                return Source(str(path), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), path.resolve())
            # A pipe or a device may never end, so the rest is read only if it starts like a model.
            head = file.read(_HEAD_BYTES)
            return Source(str(path), head + file.read() if is_tflite(head) else head)
    except OSError as error:
        raise QuantkitError(f"Cannot read the model {path}: {error.strerror}. Check the path.") from error
