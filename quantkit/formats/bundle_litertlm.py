"""LiteRT-LM's .litertlm files: a flatbuffer header that lists sections, then the sections, each aligned to 16 KiB.

The header's schema and the metadata's come from Google's litert-lm-builder package.
"""

import hashlib
import importlib.util
import mmap
import struct
import uuid
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

from quantkit.errors import QuantkitError
from quantkit.formats.language_metadata import LanguageMetadata, from_litertlm
from quantkit.formats.source import TokenizerFile

MAGIC = b"LITERTLM"
# The magic, the major, minor and patch versions, padding, and where the header ends.
_PREAMBLE = struct.Struct("<8s3I4xQ")
# A header takes a few hundred bytes. The limit bounds the work on a damaged one.
_MAX_HEADER_BYTES = 1 << 24
# Where a section's table in the header says that the section starts and ends.
_OFFSET_FIELDS = (6, 8)
_OFFSET = struct.Struct("<Q")
# Sections are copied in pieces of this size, so that memory does not grow with them.
_COPY_BYTES = 1 << 24
# A compressed tokenizer starts with its unpacked size. The largest in use unpack to about 35 MB.
_TOKENIZER_SIZE = struct.Struct("<Q")
_MAX_TOKENIZER_BYTES = 1 << 28
# The flatbuffer package verifies nothing, so damage surfaces as whatever its reads happen to raise.
_DAMAGE = (struct.error, ValueError, TypeError, IndexError, AttributeError, OverflowError)


@dataclass(frozen=True)
class _Section:
    data_type: int
    name: str
    """A model's role, such as prefill_decode or vision_encoder."""
    start: int
    end: int
    start_at: int
    """Where in the file `start` is written."""
    end_at: int


class LitertLmBundle:
    def __init__(self, title: str, file: BinaryIO, size: int) -> None:
        if not importlib.util.find_spec("litert_lm_builder"):
            raise QuantkitError(
                f"{title} is a LiteRT-LM bundle, and reading it needs litert-lm-builder. "
                'From a clone of quantkit: pip install ".[language]"'
            )
        from litert_lm_builder import litertlm_core, litertlm_header_schema_py_generated

        self.title = title
        self._file = file
        self._core = litertlm_core
        self._schema = litertlm_header_schema_py_generated
        try:
            self._read_header(size)
            self._models = self._name_models()
        except _DAMAGE as error:
            raise QuantkitError(f"{title} is damaged or cut short. Copy or download it again.") from error
        self.models = list(self._models)
        if not self.models:
            raise QuantkitError(f"{title} holds no .tflite model, so there is nothing to quantize.")

    def _read_header(self, size: int) -> None:
        _, *version, header_end = _PREAMBLE.unpack(self._read(0, _PREAMBLE.size))
        if version[0] != self._core.LITERTLM_MAJOR_VERSION:
            raise QuantkitError(f"{self.title} has format version {version[0]}. Upgrade litert-lm-builder.")
        if not _PREAMBLE.size < header_end <= min(size, _MAX_HEADER_BYTES):
            raise ValueError("the header lies outside the file")
        self._header = self._read(0, header_end)
        root = self._schema.LiteRTLMMetaData.GetRootAs(self._header, _PREAMBLE.size)
        system = root.SystemMetadata()
        self._identifier = system and self._text(map(system.Entries, range(system.EntriesLength())), b"uuid")
        listing = root.SectionMetadata()
        self._sections = [self._section(listing.Objects(number)) for number in range(listing.ObjectsLength())]
        if not all(header_end <= section.start <= section.end <= size for section in self._sections):
            raise ValueError("a section lies outside the file")

    def _section(self, table: Any) -> _Section:
        model_type = self._text(map(table.Items, range(table.ItemsLength())), b"model_type") or b"model"
        name = model_type.decode().lower().removeprefix("tf_lite_")
        start_at, end_at = (table._tab.Pos + table._tab.Offset(field) for field in _OFFSET_FIELDS)
        return _Section(table.DataType(), name, table.BeginOffset(), table.EndOffset(), start_at, end_at)

    def _text(self, items: Iterable[Any], key: bytes) -> bytes | None:
        """The string that a list of keys and values has for this key."""
        for item in items:
            if item.Key() == key and item.ValueType() == self._schema.VData.StringValue:
                value = self._schema.StringValue()
                value.Init(item.Value().Bytes, item.Value().Pos)
                return value.Value()
        return None

    def _name_models(self) -> dict[str, _Section]:
        found: dict[str, _Section] = {}
        for position, section in enumerate(self._sections):
            if section.data_type == self._schema.AnySectionDataType.TFLiteModel:
                found[f"{section.name}_{position}" if section.name in found else section.name] = section
        return found

    def _read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)

    def _first(self, data_type: int) -> bytes | None:
        section = next((section for section in self._sections if section.data_type == data_type), None)
        return None if section is None else self._read(section.start, section.end)

    def tokenizer(self) -> TokenizerFile | None:
        types = self._schema.AnySectionDataType
        title = f"the tokenizer in {self.title}"
        content = self._first(types.SP_Tokenizer)
        if content is None and (packed := self._first(types.HF_Tokenizer_Zlib)):
            try:
                content = zlib.decompressobj().decompress(packed[_TOKENIZER_SIZE.size :], _MAX_TOKENIZER_BYTES)
            except zlib.error as error:
                raise QuantkitError(f"Cannot unpack {title}. Download the bundle again.") from error
        return None if content is None else TokenizerFile(title, content)

    def language(self) -> LanguageMetadata:
        types = self._schema.AnySectionDataType
        return from_litertlm(self.title, self._first(types.LlmMetadataProto), self._first(types.ExecutorMetadataProto))

    def extract(self, name: str, target: BinaryIO) -> None:
        self._copy(self._models[name], target)

    def _copy(self, section: _Section, target: BinaryIO) -> None:
        for start in range(section.start, section.end, _COPY_BYTES):
            target.write(self._read(start, min(start + _COPY_BYTES, section.end)))

    def write(self, replacements: Mapping[str, bytes | mmap.mmap], target: BinaryIO) -> None:
        """The header is patched and not built again, so that fields newer than the package survive."""
        contents = {self._models[name]: content for name, content in replacements.items()}
        header = bytearray(self._with_new_identifier(replacements))
        target.write(header)
        for section in self._sections:
            target.write(bytes(-target.tell() % self._core.BLOCK_SIZE))
            _OFFSET.pack_into(header, section.start_at, target.tell())
            if section in contents:
                target.write(contents[section])
            else:
                self._copy(section, target)
            _OFFSET.pack_into(header, section.end_at, target.tell())
        target.seek(0)
        target.write(header)

    def _with_new_identifier(self, replacements: Mapping[str, bytes | mmap.mmap]) -> bytes:
        """Another model needs another UUID. It follows from the contents, so that a run gives the same bytes again."""
        if not self._identifier:
            return self._header
        digest = hashlib.sha256(self._identifier)
        for content in replacements.values():
            digest.update(content)
        renewed = str(uuid.UUID(bytes=digest.digest()[:16], version=4)).encode()
        return (
            self._header.replace(self._identifier, renewed) if len(renewed) == len(self._identifier) else self._header
        )
