"""Object graph to flatbuffer.

The tables are packed with empty buffers and the data is streamed after them. Flatbuffer offsets point forward,
so patching each buffer's offset gives an ordinary file, with no weight ever copied in memory.
"""

import copy
import io
import struct
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, BinaryIO

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers.table import Table

from quantkit.formats.flatbuffer_writer import BYTE, INT, OFFSET, Packed, Packer, pack_object
from quantkit.formats.index_metadata import offline_plan, portable_metadata
from quantkit.graph import codes
from quantkit.graph.model import Model, Op, Quantization, Signature, Subgraph, Tensor
from quantkit.graph.pages import release_pages
from quantkit.kernels import Array

ALIGNMENT = 16
MAX_FLATBUFFER_BYTES = 2**31 - 1
# Where the vtable of a Buffer lists its `offset` field.
_OFFSET_FIELD = 6
# A stub's only field follows the distance to its vtable.
_DATA_FIELD_PLACE = 4
# A vector starts with its length, as a uint32.
_LENGTH_BYTES = 4
# The older field for an op's code is an int8.
_MAX_OLD_CODE = 127
# A model has a few dozen different op codes and tables of options, which every export of it repeats.
_CACHED_TABLES = 1024
# Buffers are compared whole only if their sizes and this many first bytes agree.
_FINGERPRINT_BYTES = 4096
_TABLE_CODES = {name: code for code, name in codes.OPTION_TABLES.items()}
_TABLE_CODES_2 = {name: code for code, name in codes.OPTION_TABLES_2.items()}


def model_bytes(model: Model) -> bytes:
    file = io.BytesIO()
    write_model(model, file)
    return file.getvalue()


def buffer_bytes(model: Model) -> int:
    """Of the constants and the metadata in its file, where equal ones are stored once."""
    tables = _Tables(model)
    tables.finish(outside=False)
    return sum(data.size for data in tables.buffers)


def write_model(model: Model, file: BinaryIO) -> None:
    """Past 2 GB, buffers are addressed from the start of the file, outside the flatbuffer."""
    tables = _Tables(model)
    head = tables.finish(outside=False)
    outside = len(head) + sum(data.size + 2 * ALIGNMENT for data in tables.buffers) > MAX_FLATBUFFER_BYTES
    if outside:
        tables = _Tables(model)
        head = tables.finish(outside=True)
    starts = _place_buffers(head, tables, outside)
    file.write(head)
    end = len(head)
    for start, data in zip(starts, tables.buffers, strict=True):
        file.write(bytes(start - _LENGTH_BYTES - end) + struct.pack("<I", 0 if outside else data.size))
        file.write(data.data)
        release_pages(data)
        end = start + data.size
    if model.attachments:
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in model.attachments:
                archive.writestr(zipfile.ZipInfo(name), content)


def _place_buffers(head: bytearray, tables: "_Tables", outside: bool) -> list[int]:
    """Give each buffer an aligned place after the tables, and point its stub there."""
    starts = []
    end = len(head)
    for stub, data in zip(tables.stubs, tables.buffers, strict=True):
        start = end + _LENGTH_BYTES
        start += -start % ALIGNMENT
        position = len(head) - stub
        if not outside:
            pointer = position + _DATA_FIELD_PLACE
            struct.pack_into("<I", head, pointer, start - _LENGTH_BYTES - pointer)
        elif data.size:
            struct.pack_into("<Q", head, position + Table(head, position).Offset(_OFFSET_FIELD), start)
        starts.append(start)
        end = start + data.size
    return starts


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


class _Tables:
    """Writes the tables, and numbers the tensors, op codes and buffers as it goes.

    The numbers of the fields are the schema's, which only ever adds fields at the end.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._packer = Packer()
        self._numbers = {subgraph: number for number, subgraph in enumerate(model.subgraphs)}
        self._indices = {s: {tensor: index for index, tensor in enumerate(s.tensors())} for s in model.subgraphs}
        self._ports = {tensor for entry in model.entry_subgraphs() for tensor in (*entry.inputs, *entry.outputs)}
        self._codes: dict[tuple[str, str, int], int] = {}
        self._alike: dict[tuple[int, int], list[int]] = defaultdict(list)
        # Offsets of what many tables repeat, and so share.
        self._zero_points: dict[bytes, int] = {}
        self._option_tables: dict[Packed, int] = {}
        self.buffers: list[Array] = []
        self.stubs: list[int] = []
        """The offset of each buffer's table."""

    def finish(self, outside: bool) -> bytearray:
        """The whole flatbuffer, with a stub for each buffer."""
        model = self._model
        packer = self._packer
        subgraphs = [self._subgraph(subgraph) for subgraph in model.subgraphs]
        op_codes = [packer.packed(_operator_code(*entry)) for entry in self._codes]
        signatures = [self._signature(signature) for signature in model.signatures]
        metadata = [self._metadata(name, content) for name, content in portable_metadata(model) + offline_plan(model)]
        self.stubs = [self._stub(data, outside) for data in self.buffers]
        root = packer.table(
            (0, INT, codes.SCHEMA_VERSION),
            (1, OFFSET, packer.tables(op_codes)),
            (2, OFFSET, packer.tables(subgraphs)),
            (3, OFFSET, packer.string(_raw(model.description)) if model.description else None),
            (4, OFFSET, packer.tables([packer.table(), *self.stubs])),  # Buffer 0 must stay empty.
            (6, OFFSET, packer.tables(metadata) if metadata else None),
            (7, OFFSET, packer.tables(signatures) if signatures else None),
        )
        return packer.finish(root, codes.IDENTIFIER)

    def _stub(self, data: Array, outside: bool) -> int:
        """A buffer's table, with a placeholder for where its data lies."""
        if outside:
            return self._packer.generated(schema.BufferT(offset=1, size=data.size) if data.size else schema.BufferT([]))
        return self._packer.table((0, OFFSET, 0))

    def _named_number(self, name: str, number: int) -> int:
        """The table of a metadata entry and its buffer, or of a signature's port and its tensor."""
        return self._packer.table((0, OFFSET, self._packer.string(_raw(name))), (1, INT, number or None))

    def _metadata(self, name: str, content: bytes) -> int:
        return self._named_number(name, self._buffer(np.frombuffer(content, np.uint8)))

    def _buffer(self, data: Array | None) -> int:
        """Equal contents share one buffer. An empty constant needs one too, or LiteRT takes it for an activation."""
        if data is None:
            return 0
        raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        candidates = self._alike[raw.size, zlib.crc32(raw[:_FINGERPRINT_BYTES].data)]
        for number in candidates:
            is_same = np.array_equal(self.buffers[number - 1], raw)
            release_pages(raw)
            if is_same:
                return number
        self.buffers.append(raw)
        candidates.append(len(self.buffers))
        return len(self.buffers)

    def _subgraph(self, subgraph: Subgraph) -> int:
        packer = self._packer
        index = self._indices[subgraph]
        tensors = [self._tensor(tensor, index) for tensor in index]
        ops = [self._op(op, index) for op in subgraph.ops]
        return packer.table(
            (0, OFFSET, packer.tables(tensors)),
            (1, OFFSET, self._references(subgraph.inputs, index)),
            (2, OFFSET, self._references(subgraph.outputs, index)),
            (3, OFFSET, packer.tables(ops)),
            (4, OFFSET, packer.string(_raw(subgraph.name)) if subgraph.name else None),
            (5, INT, _debug_index(subgraph.other_fields)),
        )

    def _references(self, tensors: Sequence[Tensor | None], index: dict[Tensor, int]) -> int:
        return self._packer.integers([-1 if tensor is None else index[tensor] for tensor in tensors])

    def _tensor(self, tensor: Tensor, index: dict[Tensor, int]) -> int:
        packer = self._packer
        name = tensor.name if self._model.writes_names or tensor in self._ports else ""
        sparsity = tensor.other_fields.get("sparsity")
        variants = [packer.generated(variant) for variant in tensor.other_fields.get("variantTensors", ())]
        return packer.table(
            (0, OFFSET, packer.integers(tensor.shape)),
            (2, INT, self._buffer(tensor.data) or None),
            (3, OFFSET, packer.string(_raw(name)) if name else None),
            (4, OFFSET, self._quantization(tensor.quantization, index) if tensor.quantization else None),
            (6, OFFSET, packer.generated(sparsity) if sparsity else None),
            (7, OFFSET, None if tensor.shape_signature is None else packer.integers(tensor.shape_signature)),
            (9, OFFSET, packer.tables(variants) if variants else None),
            (1, BYTE, codes.TYPE_CODES[tensor.dtype] or None),
            (5, BYTE, tensor.is_variable or None),
            (8, BYTE, tensor.other_fields.get("hasRank")),
        )

    def _quantization(self, quantization: Quantization, index: dict[Tensor, int]) -> int:
        packer = self._packer
        has_scales = len(quantization.scales) > 0
        details = copy.copy(quantization.details)
        for name, tensor in quantization.detail_tensors.items():
            setattr(details, name, index[tensor])
        details_type = details and getattr(schema.QuantizationDetails, type(details).__name__.removesuffix("T"))
        return packer.table(
            (2, OFFSET, packer.array(np.asarray(quantization.scales, "<f4")) if has_scales else None),
            (3, OFFSET, self._shared_zero_points(quantization.zero_points) if has_scales else None),
            (5, OFFSET, details and packer.generated(details)),
            (6, INT, quantization.axis or None),
            (4, BYTE, details_type),
        )

    def _shared_zero_points(self, zero_points: Array) -> int:
        """They take 8 bytes for each channel of each weight and bias, and are nearly always zeros."""
        values = np.asarray(zero_points, "<i8")
        key = values.tobytes()
        if key not in self._zero_points:
            self._zero_points[key] = self._packer.array(values)
        return self._zero_points[key]

    def _op(self, op: Op, index: dict[Tensor, int]) -> int:
        packer = self._packer
        version = max(op.version, 1)  # The models that only the workers run are not stamped.
        code = self._codes.setdefault((op.kind, op.custom_code, version), len(self._codes))
        options = self._options(op) if op.options_table else None
        # The schema ran out of numbers for kinds of options, so the later ones have a second pair of fields.
        is_later = op.options_table not in _TABLE_CODES
        options_type = (_TABLE_CODES_2 if is_later else _TABLE_CODES)[op.options_table] if options else None
        mutating = op.other_fields.get("mutatingVariableInputs")
        return packer.table(
            (0, INT, code or None),
            (1, OFFSET, self._references(op.inputs, index)),
            (2, OFFSET, self._references(op.outputs, index)),
            (12 if is_later else 4, OFFSET, options),
            (5, OFFSET, packer.array(np.frombuffer(op.custom_options, np.uint8)) if op.custom_options else None),
            (7, OFFSET, None if mutating is None else packer.array(np.asarray(mutating, bool))),
            (8, OFFSET, self._references(op.intermediates, index) if op.intermediates else None),
            (13, INT, _debug_index(op.other_fields)),
            (11 if is_later else 3, BYTE, options_type),
            (6, BYTE, op.other_fields.get("customOptionsFormat", 0) % 256 or None),
        )

    def _options(self, op: Op) -> int:
        options = dict(op.options)
        for option, subgraph in op.subgraphs.items():
            name, _, place_in_list = option.partition(".")
            number = self._numbers[subgraph]
            options[name] = [*options.get(name, []), number] if place_in_list else number
        # Options that hold a vector are rare, and cannot be the key of a cache.
        is_plain = all(isinstance(value, int | float | bytes | None) for value in options.values())
        pack = _packed_options if is_plain else _packed_options.__wrapped__
        packed = pack(op.options_table, **options)
        if packed not in self._option_tables:
            self._option_tables[packed] = self._packer.packed(packed)
        return self._option_tables[packed]

    def _signature(self, signature: Signature) -> int:
        packer = self._packer
        subgraph = signature.subgraph
        index = self._indices[subgraph]

        def ports(positions: dict[str, int], side: list[Tensor]) -> int:
            return packer.tables([self._named_number(name, index[side[place]]) for name, place in positions.items()])

        return packer.table(
            (0, OFFSET, ports(signature.inputs, subgraph.inputs)),
            (1, OFFSET, ports(signature.outputs, subgraph.outputs)),
            (2, OFFSET, packer.string(_raw(signature.name))),
            (4, INT, self._numbers[subgraph] or None),
        )


@lru_cache(maxsize=_CACHED_TABLES)
def _packed_options(table: str, /, **options: Any) -> Packed:
    return pack_object(getattr(schema, f"{table}T")(**options))


@lru_cache(maxsize=_CACHED_TABLES)
def _operator_code(kind: str, custom_code: str, version: int) -> Packed:
    code = codes.OP_CODES[kind] if kind in codes.OP_CODES else int(kind.removeprefix("BUILTIN_"))
    return pack_object(schema.OperatorCodeT(min(code, _MAX_OLD_CODE), _raw(custom_code) or None, version, code))


def _debug_index(other_fields: dict[str, Any]) -> int | None:
    """The schema's default is -1, which need not be written."""
    index = other_fields.get("debugMetadataIndex", -1)
    return None if index == -1 else index
