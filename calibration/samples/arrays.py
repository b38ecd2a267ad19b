""".npy and .npz files, read one sample at a time so that they may be larger than memory."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from quantkit.calibration.errors import QuantkitError, listed
from quantkit.calibration.samples.sample import Record, Records
from quantkit.kernels import Array

LABELS = "labels"
_DAMAGE = (
    ValueError,
    EOFError,
    OSError,
    SyntaxError,
    RuntimeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise QuantkitError(f"Cannot read {name}: {error}. Save it again with numpy.save or numpy.savez.") from error


class _StoredArray:
    """The rows of an array in .npy format."""

    def __init__(self, file: IO[bytes], size: int, name: str) -> None:
        self._file, self._name = file, name
        with _reading(name):
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            self.shape, column_major, self._dtype = read_header(file)
            if self._dtype.hasobject:
                raise QuantkitError(f"{name} holds Python objects, which are not loaded. Save numeric arrays.")
            self._start = file.tell()
            if min(self.shape, default=0) < 0 or self._start + math.prod(self.shape) * self._dtype.itemsize > size:
                raise ValueError("the file is cut short")
            self._whole = self._values(self.shape[::-1]).T if column_major else None

    def _values(self, shape: tuple[int, ...]) -> Array:
        return np.frombuffer(self._file.read(math.prod(shape) * self._dtype.itemsize), self._dtype).reshape(shape)

    def __getitem__(self, row: int) -> Array:
        if self._whole is not None:
            return np.asarray(self._whole[row])
        with _reading(self._name):
            self._file.seek(self._start + row * math.prod(self.shape[1:]) * self._dtype.itemsize)
            return self._values(self.shape[1:])


def _row_count(arrays: Mapping[str, Any], source: str) -> int:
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
    """Samples along the first axis of an array per input."""

    def read(row: int) -> Record:
        return Record({name: array[row] for name, array in arrays.items()}, name=f"{source}[{row}]")

    return Records(_row_count(arrays, source), read)


def read_npy(path: Path, files: ExitStack) -> Records:
    with _reading(str(path)):
        array = _StoredArray(files.enter_context(path.open("rb")), path.stat().st_size, str(path))
    return rows_of(array, path.name)


def read_npz(path: Path, files: ExitStack) -> Records:
    with _reading(str(path)):
        archive = files.enter_context(zipfile.ZipFile(path))
        arrays = {
            member.filename.removesuffix(".npy"): _StoredArray(
                files.enter_context(archive.open(member)), member.file_size, f"{member.filename} in {path}"
            )
            for member in archive.infolist()
            if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/")
        }
    return named_rows_of(arrays, path.name)
