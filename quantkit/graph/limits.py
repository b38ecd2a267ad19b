"""Limits far above real use, which keep a small file from asking for unbounded time or memory."""

from typing import Any

import numpy as np

MOST_OPS = 1_000_000
MOST_TENSORS = 4_000_000
MOST_SUBGRAPHS = 100_000
MOST_NESTING = 32
MOST_AXES = 32
MOST_ELEMENTS = 2**31 - 1
MOST_INPUT_ELEMENTS = 2**28
MOST_ATTACHED_BYTES = 256 << 20
# Constants may share bytes or be sparse, and tables may share strings and vectors, up to these multiples of the file.
_CONSTANT_GROWTH, _CONSTANT_ALLOWANCE = 64, 2**28
_TABLE_GROWTH, _TABLE_ALLOWANCE = 4, 2**24
_LEAST_TABLE_BYTES = 12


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
        self._tables = file_bytes // _LEAST_TABLE_BYTES
        self._bytes = _TABLE_GROWTH * file_bytes + _TABLE_ALLOWANCE
        self._most_constants, self._constants = _CONSTANT_GROWTH * file_bytes + _CONSTANT_ALLOWANCE, 0

    def take_tables(self, count: int) -> range:
        """Call it before they are read."""
        self._tables -= count
        if self._tables < 0:
            raise Damage("it lists more tables than fit in it")
        return range(count)

    def take_content(self, content: Any) -> None:
        self._bytes -= _bytes_in(content)
        if self._bytes < 0:
            raise OverLimit(f"has names, shapes or options that expand to over {_TABLE_GROWTH} times its size")

    def take_constant(self, elements: int) -> None:
        self._constants += elements
        check_count(self._constants, self._most_constants, "values in its constants")


def _bytes_in(content: Any) -> int:
    if content is None or isinstance(content, int | float):
        return 0
    if isinstance(content, np.ndarray):
        return content.nbytes
    if isinstance(content, bytes):
        return len(content)
    return sum(map(_bytes_in, content if isinstance(content, list) else vars(content).values()))
