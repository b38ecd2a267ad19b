"""MediaPipe's .task files: zip archives whose members are stored uncompressed, so that they can be used in place.

A member may be a .task itself, as the hand landmarker is inside the gesture recognizer.
"""

import importlib.util
import io
import mmap
import shutil
import struct
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, BinaryIO

from quantkit import archives
from quantkit.errors import QuantkitError
from quantkit.formats.language_metadata import LanguageMetadata, from_task
from quantkit.formats.source import TokenizerFile, is_tflite

_ZIP_MAGIC = b"PK\x03\x04"
_TOKENIZER = "TOKENIZER_MODEL"
_METADATA = "METADATA"
# MediaPipe needs 4. A model aligns its weights to 16 bytes from its own start, which only this preserves.
_ALIGNMENT = 16
# Padding goes in a member's extra field, under the identifier that Android's zipalign uses for it.
_PADDING_FIELD = struct.Struct("<HHH")
_PADDING_ID = 0xD935
# Real bundles nest once. The limit stops an archive that holds itself.
_MAX_NESTING = 3
# Members are copied in pieces of this size, so that memory does not grow with them.
_COPY_BYTES = 1 << 24


def is_task_bundle(head: bytes) -> bool:
    """MediaPipe's bundler puts a few zeros before the archive."""
    return head.lstrip(b"\0").startswith(_ZIP_MAGIC) and not is_tflite(head)


class TaskBundle:
    def __init__(self, title: str, file: IO[bytes], depth: int = 0) -> None:
        self.title = title
        self.models: list[str] = []
        self._nested: dict[str, TaskBundle] = {}
        with self._reading():
            file.seek(0)
            self._zeros_before = max(file.read(64).find(_ZIP_MAGIC), 0)
            self._archive = zipfile.ZipFile(file)
            for member in self._archive.infolist():
                self._add_member(member, depth)

    def _add_member(self, member: zipfile.ZipInfo, depth: int) -> None:
        name = member.filename
        with self._archive.open(member) as file:
            head = file.read(64)
        if is_tflite(head):
            self.models.append(name)
        elif name.endswith(".task") and is_task_bundle(head) and depth < _MAX_NESTING:
            content = io.BytesIO(archives.read_member(self._archive, member))
            self._nested[name] = TaskBundle(f"{name} in {self.title}", content, depth + 1)
            self.models += [f"{name}/{inner}" for inner in self._nested[name].models]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except archives.DAMAGE as error:
            raise QuantkitError(
                f"{self.title} is a damaged or cut zip archive, not a model. Export or copy it again."
            ) from error

    def tokenizer(self) -> TokenizerFile | None:
        content = self._member(_TOKENIZER)
        return None if content is None else TokenizerFile(f"the tokenizer in {self.title}", content)

    def language(self) -> LanguageMetadata:
        """Without the `language` extra there is no tokenizer either, to give the ids of the tokens that it names."""
        content = self._member(_METADATA) if importlib.util.find_spec("litert_lm_builder") else None
        return LanguageMetadata() if content is None else from_task(self.title, content)

    def _member(self, name: str) -> bytes | None:
        if name not in self._archive.namelist():
            return None
        with self._reading():
            return archives.read_member(self._archive, self._archive.getinfo(name))

    def extract(self, name: str, target: BinaryIO) -> None:
        for outer, nested in self._nested.items():
            if name.startswith(f"{outer}/"):
                nested.extract(name.removeprefix(f"{outer}/"), target)
                return
        with self._reading(), self._archive.open(name) as file:
            shutil.copyfileobj(file, target, _COPY_BYTES)

    def write(self, replacements: Mapping[str, bytes | mmap.mmap], target: BinaryIO) -> None:
        target.write(bytes(self._zeros_before))
        with self._reading(), zipfile.ZipFile(target, "w") as archive:
            archive.comment = self._archive.comment
            for member in self._archive.infolist():
                content = self._new_content(member.filename, replacements)
                size = member.file_size if content is None else len(content)
                with archive.open(_aligned(member, size, target.tell()), "w") as file:
                    if content is not None:
                        file.write(content)
                        continue
                    with self._archive.open(member) as original:
                        shutil.copyfileobj(original, file, _COPY_BYTES)

    def _new_content(self, name: str, replacements: Mapping[str, bytes | mmap.mmap]) -> bytes | mmap.mmap | None:
        """None for a member that stays as it is."""
        prefix = f"{name}/"
        inner = {key.removeprefix(prefix): content for key, content in replacements.items() if key.startswith(prefix)}
        if name not in self._nested or not inner:
            return replacements.get(name)
        rewritten = io.BytesIO()
        self._nested[name].write(inner, rewritten)
        return rewritten.getvalue()


def _aligned(member: zipfile.ZipInfo, size: int, offset: int) -> zipfile.ZipInfo:
    """The entry for a member that is written at this offset, padded so that its content is aligned."""
    entry = zipfile.ZipInfo(member.filename, member.date_time)
    entry.external_attr = member.external_attr
    entry.file_size = size
    entry.compress_size = entry.CRC = 0
    # zipfile chooses the longer header of a large member by this same margin.
    header = entry.FileHeader(zip64=size * 1.05 > zipfile.ZIP64_LIMIT)
    padding = -(offset + len(header) + _PADDING_FIELD.size) % _ALIGNMENT
    entry.extra = _PADDING_FIELD.pack(_PADDING_ID, 2 + padding, _ALIGNMENT) + bytes(padding)
    return entry
