"""Files that hold one or more models beside other things, such as a tokenizer."""

import io
import mmap
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, Protocol

from quantkit.formats import bundle_litertlm, bundle_task
from quantkit.formats.language_metadata import LanguageMetadata
from quantkit.formats.source import TokenizerFile


class Bundle(Protocol):
    title: str
    models: list[str]
    """The names of its .tflite models, in the file's order."""

    def tokenizer(self) -> TokenizerFile | None:
        """The tokenizer that it holds, if any."""

    def language(self) -> LanguageMetadata:
        """What it says about its language model."""

    def extract(self, name: str, target: BinaryIO) -> None:
        """Copy one model out."""

    def write(self, replacements: Mapping[str, bytes | mmap.mmap], target: BinaryIO) -> None:
        """Write the bundle with other bytes for some models, and everything else as it is."""


@contextmanager
def open_bundle(model: object) -> Iterator[tuple[Bundle, int] | None]:
    """The bundle at a path or in bytes, with its size. None for anything else, which other code then names."""
    with ExitStack() as stack:
        file: BinaryIO
        if isinstance(model, bytes | bytearray | memoryview):
            file = io.BytesIO(model)
            title = "the bundle"
        elif isinstance(model, str | os.PathLike) and os.path.isfile(model) and os.access(model, os.R_OK):
            file = stack.enter_context(Path(model).open("rb"))
            title = os.fspath(model)
        else:
            yield None
            return
        head = file.read(64)
        size = file.seek(0, os.SEEK_END)
        bundle: Bundle | None = None
        if head.startswith(bundle_litertlm.MAGIC):
            bundle = bundle_litertlm.LitertLmBundle(title, file, size)
        elif bundle_task.is_task_bundle(head):
            bundle = bundle_task.TaskBundle(title, file)
        yield (bundle, size) if bundle and bundle.models else None
