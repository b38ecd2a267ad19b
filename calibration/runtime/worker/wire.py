"""Messages between quantkit and its own workers: plain data, with arrays sent as raw bytes.

numpy's own pickles would tie both ends to one numpy version, and copy every array twice.
"""

from __future__ import annotations

import io
import pickle
import struct
from typing import IO, Any

import numpy as np

_LENGTH = struct.Struct("<Q")


class _Packer(pickle.Pickler):
    """Pickles each array's type and shape, and sets the array aside to follow the header."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=4)
        self.arrays: list[Any] = []

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, (np.ndarray, np.generic)):
            return None
        array = np.asarray(obj)
        self.arrays.append(array.astype(bytes) if array.dtype.hasobject else array)
        return self.arrays[-1].dtype.str, array.shape


class _Unpacker(pickle.Unpickler):
    """Reads each array from the stream when the header mentions it. It builds nothing but plain data."""

    def __init__(self, header: bytes, stream: IO[bytes]) -> None:
        super().__init__(io.BytesIO(header))
        self.stream = stream

    def persistent_load(self, pid: Any) -> Any:
        dtype, shape = pid
        size = int(np.prod(shape, dtype=np.int64)) * np.dtype(dtype).itemsize
        return np.frombuffer(_read(self.stream, size), dtype).reshape(shape)

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"a message may not refer to {module}.{name}")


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
        stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """Read one message, or raise EOFError. Its arrays are read-only."""
    (size,) = _LENGTH.unpack(_read(stream, _LENGTH.size))
    return _Unpacker(_read(stream, size), stream).load()
