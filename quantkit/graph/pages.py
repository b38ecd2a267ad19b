"""Keeps a large model's weights in mapped files, so that they take little memory."""

import mmap
import tempfile
from typing import BinaryIO

import numpy as np

from quantkit.graph.model import Tensor
from quantkit.kernels import Array

# A model with fewer bytes of new weights than this never touches the disk.
_IN_MEMORY_BYTES = 16 << 20
# A mapped file stays open, and a process may have only a few hundred open. So many weights share one.
_FILE_BYTES = 128 << 20
# A cache line.
_ALIGNMENT = 64
# Releasing drops the pages of the whole file, which a small array does not repay.
_MIN_RELEASED_BYTES = 1 << 20


def release_pages(array: Array) -> None:
    """Tell the system that a mapped file's pages are done with, so that converted weights do not pile up."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap) and array.nbytes >= _MIN_RELEASED_BYTES and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)


class Spill:
    """Moves new weights to temporary files once there are many. A file goes when the last of its weights does."""

    def __init__(self) -> None:
        self._seen_bytes = 0
        self._file: BinaryIO | None = None
        self._content: mmap.mmap | bytes = b""
        self._end = 0

    def take(self, weights: Tensor) -> None:
        """The values, and the scales of their blocks, may be read-only afterwards."""
        details = weights.quantization.detail_tensors.values() if weights.quantization else ()
        for tensor in (weights, *details):
            self._seen_bytes += tensor.values.nbytes
            if self._seen_bytes > _IN_MEMORY_BYTES and tensor.values.size:
                tensor.data = self._mapped(tensor.values)

    def close(self) -> None:
        """The weights stay mapped."""
        if self._file:
            self._file.close()

    def _mapped(self, values: Array) -> Array:
        start = self._end + -self._end % _ALIGNMENT
        if start + values.nbytes > len(self._content):
            self._start_file(max(values.nbytes, _FILE_BYTES))
            start = 0
        assert self._file is not None
        # Writing through the map would end the process with a signal if the disk is full.
        self._file.seek(start)
        self._file.write(np.ascontiguousarray(values).data)
        self._file.flush()
        self._end = start + values.nbytes
        return np.frombuffer(self._content, values.dtype, values.size, start).reshape(values.shape)

    def _start_file(self, size: int) -> None:
        self.close()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._file.truncate(size)
        self._content = mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ)
