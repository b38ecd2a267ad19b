"""Writes flatbuffer tables and vectors with one call each.

The schema's generated code makes a dozen Python calls for each field. A run exports its model tens of times, so the
tables that every tensor and op has are written here. The generated code packs the others, each on its own.

A flatbuffer's pointers lead forward, so it is written from its end. An offset is a distance from that end.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import flatbuffers

from quantkit.kernels import Array

# The struct formats of fields. An offset is stored as a uint32, relative to its own place.
OFFSET = "I"
INT = "i"
BYTE = "B"
# All that is written is a whole number of words, so it is always aligned to one.
_WORD = 4
_WIDEST_ALIGNMENT = 16

Field = tuple[int, str, int | None]
"""A field's number in the schema, its format, and its value, which is None if it is absent.

An offset of 0 is written as it is, for the caller to fill in later.
"""


class Packed(NamedTuple):
    """A table with all that it points to. Pointers are relative, so the bytes can go anywhere that is aligned."""

    content: bytes
    offset: int
    alignment: int


def pack_object(table: Any) -> Packed:
    """Pack one of the generated code's objects."""
    builder = flatbuffers.Builder(64)
    offset = table.Pack(builder)
    builder.Finish(offset)
    without_root_pointer = bytes(builder.Output()[_WORD:])
    return Packed(without_root_pointer, offset, builder.minalign)


class _Layout(NamedTuple):
    vtable: int
    body: struct.Struct


class Packer:
    """Each method writes something, and returns its offset."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._size = 0
        self._layouts: dict[tuple[tuple[int, str], ...], _Layout] = {}

    def string(self, raw: bytes) -> int:
        # At least one of the zeros that pad it ends it.
        return self._write(struct.pack("<I", len(raw)) + raw + bytes(_WORD - len(raw) % _WORD))

    def integers(self, values: Sequence[int]) -> int:
        """A vector of int32."""
        return self._write(struct.pack(f"<I{len(values)}i", len(values), *values))

    def array(self, values: Array) -> int:
        """A vector of the array's own type."""
        if values.itemsize > _WORD:
            self._align(values.itemsize)
        return self._write(struct.pack("<I", values.size) + values.tobytes() + bytes(-values.nbytes % _WORD))

    def tables(self, offsets: Sequence[int]) -> int:
        """A vector of tables that are already written."""
        first = self._size + _WORD * len(offsets)
        return self.integers([first - _WORD * place - offset for place, offset in enumerate(offsets)])

    def packed(self, table: Packed) -> int:
        self._align(table.alignment)
        end = self._size
        self._write(table.content)
        return end + table.offset

    def generated(self, table: Any) -> int:
        """One of the generated code's objects."""
        return self.packed(pack_object(table))

    def table(self, *fields: Field) -> int:
        """Give the fields of one byte last, so that all others stay aligned."""
        present = [field for field in fields if field[2] is not None]
        layout = self._layout(tuple([field[:2] for field in present]))
        start = self._size + layout.body.size
        values = [
            start - _WORD * place - value if form == OFFSET and value else value
            for place, (_, form, value) in enumerate(present, start=1)
        ]
        return self._write(layout.body.pack(layout.vtable - start, *values))

    def finish(self, root: int, identifier: bytes) -> bytearray:
        """The whole flatbuffer. It starts with a pointer to the root table, and the identifier."""
        header = _WORD + len(identifier)
        self._write(bytes(-(self._size + header) % _WIDEST_ALIGNMENT))
        self._write(struct.pack("<I", self._size + header - root) + identifier)
        return bytearray(b"".join(reversed(self._chunks)))

    def _layout(self, fields: tuple[tuple[int, str], ...]) -> _Layout:
        """Tables with the same fields share a vtable, which says where in the table each field lies."""
        if fields not in self._layouts:
            places = [0] * (max((number for number, _ in fields), default=-1) + 1)
            size = _WORD  # A table starts with the distance to its vtable.
            for number, form in fields:
                places[number] = size
                size += struct.calcsize(form)
            vtable = struct.pack(f"<{len(places) + 2}H", 2 * (len(places) + 2), size, *places)
            forms = "".join(form for _, form in fields)
            body = struct.Struct(f"<i{forms}{-size % _WORD}x")
            self._layouts[fields] = _Layout(self._write(vtable + bytes(-len(vtable) % _WORD)), body)
        return self._layouts[fields]

    def _align(self, alignment: int) -> None:
        self._write(bytes(-self._size % alignment))

    def _write(self, raw: bytes) -> int:
        self._chunks.append(raw)
        self._size += len(raw)
        return self._size
