"""Limits far above real use, which keep a small file from asking for unbounded time or memory."""

from typing import Any

import numpy as np

MAX_OPS = 1_000_000
MAX_TENSORS = 4_000_000
MAX_SUBGRAPHS = 100_000
MAX_NESTING = 32
MAX_AXES = 32
MAX_ELEMENTS = 2**31 - 1
MAX_INPUT_ELEMENTS = 2**28
MAX_ATTACHED_BYTES = 256 << 20
# Constants may share bytes or be sparse. Together they may hold this many values for each byte of the file, and
# the allowance on top.
_CONSTANT_GROWTH = 64
_CONSTANT_ALLOWANCE = 2**28
# Tables may share strings and vectors. The same goes for the bytes of those.
_TABLE_GROWTH = 4
_TABLE_ALLOWANCE = 2**24
# A table takes at least a pointer to it, an offset to its layout and one field.
_MIN_TABLE_BYTES = 12
_SCALARS = frozenset({type(None), bool, int, float})


class Damage(ValueError):
    """A file that breaks the format's rules. The text says how."""


class OverLimit(Exception):
    """Its text continues a sentence that starts with the model's name."""


def check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise OverLimit(f"has {count:,} {what}, and the limit is {limit:,}")


class Allowance:
    """What a file of some size may expand to. A flatbuffer can point at one table or vector any number of times."""

    def __init__(self, file_bytes: int) -> None:
        self._tables = file_bytes // _MIN_TABLE_BYTES
        self._bytes = _TABLE_GROWTH * file_bytes + _TABLE_ALLOWANCE
        self._max_constants = _CONSTANT_GROWTH * file_bytes + _CONSTANT_ALLOWANCE
        self._constants = 0

    def take_tables(self, count: int) -> range:
        """Count tables before they are read. Returns their numbers."""
        self._tables -= count
        if self._tables < 0:
            raise Damage("it lists more tables than fit in it")
        return range(count)

    def take_content(self, content: Any) -> None:
        """Count the strings and vectors of something that was just unpacked."""
        self._bytes -= _bytes_in(content)
        if self._bytes < 0:
            raise OverLimit(f"has names, shapes or options that expand to over {_TABLE_GROWTH} times its size")

    def take_constant(self, elements: int) -> None:
        self._constants += elements
        check_count(self._constants, self._max_constants, "values in its constants")


def _bytes_in(content: Any) -> int:
    if isinstance(content, np.ndarray):
        return content.nbytes
    if isinstance(content, bytes):
        return len(content)
    if type(content) in _SCALARS:
        return 0
    items = content if isinstance(content, list) else vars(content).values()
    # Most fields are scalars, and a large model has tens of thousands of tables, so those are skipped without a call.
    return sum([_bytes_in(item) for item in items if type(item) not in _SCALARS])
