"""Messages between quantkit and its own workers: plain data, with arrays sent as raw bytes.

numpy's own pickles would tie both ends to one numpy version, and copy every array twice.
"""

from __future__ import annotations

import io
import math
import pickle
import struct
from functools import partial
from typing import IO, Any

import numpy as np

_LENGTH = struct.Struct("<Q")
# Copying an array this small is quicker than making a view of its bytes.
_COPY_BELOW_BYTES = 1 << 14


def _array(dtype: str, shape: tuple[int, ...]) -> None:
    """Stands for an array in a header. The reader replaces it with one that takes the bytes from the stream."""


class _Packer(pickle.Pickler):
    """Pickles each array's type and shape, and sets the array aside to follow the header."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=4)
        self.arrays: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        # Unlike persistent_id, this is not called for the numbers, strings and lists that make up most of a message.
        if not isinstance(obj, (np.ndarray, np.generic)):
            return NotImplemented
        array = np.asarray(obj)
        self.arrays.append(array.astype(bytes) if array.dtype.hasobject else array)
        return _array, (self.arrays[-1].dtype.str, array.shape)


class _Unpacker(pickle.Unpickler):
    """Reads each array from the stream when the header mentions it. It builds nothing but plain data."""

    def __init__(self, header: bytes, stream: IO[bytes]) -> None:
        super().__init__(io.BytesIO(header))
        self.stream = stream

    def find_class(self, module: str, name: str) -> Any:
        # This module has another name in a worker.
        if (module.rpartition(".")[2], name) != ("wire", _array.__name__):
            raise pickle.UnpicklingError(f"a message may not refer to {module}.{name}")
        return partial(_read_array, self.stream)


def _read_array(stream: IO[bytes], dtype: str, shape: tuple[int, ...]) -> Any:
    kind = np.dtype(dtype)
    return np.ndarray(shape, kind, _read(stream, math.prod(shape) * kind.itemsize))


def _read(stream: IO[bytes], size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError
    return data


def send(stream: IO[bytes], message: Any) -> None:
    """Write the header's length, the header, and then the bytes of each array."""
    header = io.BytesIO()
    packer = _Packer(header)
    packer.dump(message)
    stream.write(_LENGTH.pack(header.tell()) + header.getvalue())
    for array in packer.arrays:
        is_small = array.nbytes < _COPY_BELOW_BYTES
        stream.write(array.tobytes() if is_small else np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """Read one message, or raise EOFError. Its arrays are read-only."""
    (size,) = _LENGTH.unpack(_read(stream, _LENGTH.size))
    return _Unpacker(_read(stream, size), stream).load()
