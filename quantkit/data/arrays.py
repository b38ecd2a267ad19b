""".npy and .npz files, read one sample at a time so that they may be larger than memory."""

import lzma
import math
import threading
import tokenize
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from quantkit import archives
from quantkit.data.records import LABEL_KEYS, Record, Records
from quantkit.errors import QuantkitError, listed
from quantkit.kernels import Array

# A small archive can claim to hold any amount. These limits are far above real samples, and turn that into a message.
MAX_UNPACKED_BYTES = 64 << 30
MAX_BYTES_AT_ONCE = 2 << 30
# What numpy and zipfile raise on a damaged file. A .npy header is parsed as Python, hence the syntax errors.
_DAMAGE = (*archives.DAMAGE, OSError, TypeError, SyntaxError, lzma.LZMAError, tokenize.TokenError)


@contextmanager
def reading_errors(name: str) -> Iterator[None]:
    """Turns the errors of a damaged file into a message that names it."""
    try:
        yield
    except _DAMAGE as error:
        raise QuantkitError(f"Cannot read {name}: {error}. Save it again with numpy.save or numpy.savez.") from error


def as_array(value: Any, name: str) -> Array:
    """Any array, tensor or nested list as a numpy array. `name` is what a message calls it."""
    if hasattr(value, "detach"):  # A PyTorch tensor may track gradients or live on another device.
        value = value.detach().cpu()
    try:
        return np.asarray(value)
    except (ValueError, TypeError) as error:
        raise QuantkitError(f"{name} is not an array of numbers: {error}") from error


class StoredArray:
    """The rows of an array that starts at a file's current position."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any], name: str) -> None:
        self.shape = shape
        self._file = file
        self._dtype = dtype
        self._name = name
        self._start = file.tell()
        self._lock = threading.Lock()  # The threads that decode photos also read their labels.

    def _values(self, row: int, shape: tuple[int, ...]) -> Array:
        """The values of the nth block of this shape."""
        size = math.prod(shape) * self._dtype.itemsize
        if size > MAX_BYTES_AT_ONCE:
            raise QuantkitError(
                f"{self._name} needs {size >> 20} MiB at once; the limit is {MAX_BYTES_AT_ONCE >> 20}. "
                "Save it as one .npy file in C order, with the samples on the first axis."
            )
        with reading_errors(self._name), self._lock:
            self._file.seek(self._start + row * size)
            return np.frombuffer(self._file.read(size), self._dtype).reshape(shape)

    def __getitem__(self, row: int) -> Array:
        return self._values(row, self.shape[1:])

    def whole(self) -> Array:
        return self._values(0, self.shape)


def whole(array: StoredArray | Array) -> Array:
    return array.whole() if isinstance(array, StoredArray) else array


def _stored(file: IO[bytes], size: int, name: str) -> StoredArray | Array:
    """The array in an open .npy file of `size` bytes, of which only the header is read now."""
    with reading_errors(name):
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, column_major, dtype = read_header(file)
        if dtype.hasobject:
            raise QuantkitError(f"{name} holds Python objects, which are not loaded. Save numeric arrays.")
        if min(shape, default=0) < 0 or file.tell() + math.prod(shape) * dtype.itemsize > size:
            raise ValueError("the file is cut short")
        if not isinstance(file, zipfile.ZipExtFile):
            _check_alone(file, math.prod(shape) * dtype.itemsize, name)
        if not column_major:
            return StoredArray(file, shape, dtype, name)
        # In Fortran order a sample is scattered over the whole file, so it cannot be read on its own.
        if isinstance(file, zipfile.ZipExtFile):
            return StoredArray(file, shape[::-1], dtype, name).whole().T
        return np.memmap(file, dtype, "r", file.tell(), shape, "F")


def _check_alone(file: IO[bytes], data_bytes: int, name: str) -> None:
    """Saving to an open file again appends a second array, which numpy.load passes over in silence."""
    start = file.tell()
    file.seek(start + data_bytes)
    if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
        raise QuantkitError(
            f"{name} holds several arrays, saved one after another. Join them into one with numpy.stack or "
            "numpy.concatenate, or save each to its own file in a folder."
        )
    file.seek(start)


def _row_count(arrays: Mapping[str, Any], source: str) -> int:
    """The length of the first axis, which all the arrays must share."""
    for name, array in arrays.items():
        if not len(array.shape):
            raise QuantkitError(f"{name} in {source} is a single number. Put the samples on the first axis.")
    counts = {name: int(array.shape[0]) for name, array in arrays.items()}
    if len(set(counts.values())) > 1:
        sizes = listed(f"{name} has {count}" for name, count in counts.items())
        raise QuantkitError(f"The arrays in {source} hold different numbers of samples: {sizes}. Make them equal.")
    return next(iter(counts.values()), 0)


def rows_of(array: Any, source: str) -> Records:
    """Samples along the first axis of one array."""
    return Records(_row_count({"The array": array}, source), lambda row: Record(array[row], name=f"{source}[{row}]"))


def named_rows_of(arrays: Mapping[str, Any], source: str) -> Records:
    """Samples along the first axis of an array per input. A single number among them is the same in every sample."""
    constants = {name: whole(array) for name, array in arrays.items() if not array.shape and name not in LABEL_KEYS}
    varying = {name: array for name, array in arrays.items() if name not in constants}

    def read(row: int) -> Record:
        return Record({name: array[row] for name, array in varying.items()} | constants, name=f"{source}[{row}]")

    return Records(_row_count(varying or arrays, source), read)


def open_npy(path: Path, files: ExitStack) -> StoredArray | Array:
    """The array in a file, which stays open until `files` is closed."""
    with reading_errors(str(path)):
        return _stored(files.enter_context(path.open("rb")), path.stat().st_size, str(path))


def open_npz(path: Path, files: ExitStack) -> dict[str, StoredArray | Array]:
    """The arrays in an archive by name. It stays open until `files` is closed."""
    with reading_errors(str(path)):
        archive = files.enter_context(zipfile.ZipFile(path))
        members = [m for m in archive.infolist() if m.filename.endswith(".npy") and "__MACOSX/" not in m.filename]
        if (size := sum(member.file_size for member in members)) > MAX_UNPACKED_BYTES:
            raise QuantkitError(
                f"{path} unpacks to {size >> 30} GiB; the limit is {MAX_UNPACKED_BYTES >> 30}. "
                "Use fewer samples, or a .npy file for each input."
            )
        arrays = {}
        for member in members:
            file = files.enter_context(archive.open(member))
            name = member.filename.removesuffix(".npy")
            arrays[name] = _stored(file, member.file_size, f"{member.filename} in {path}")
        return arrays
