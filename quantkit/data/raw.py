"""Files of bare values, which say nothing of their own type or shape."""

import math
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from quantkit.data.arrays import StoredArray, reading_errors
from quantkit.errors import Kind, QuantkitError, Warn
from quantkit.kernels import Array
from quantkit.runtime.program import Port

# The start of a file shows its type as well as the whole, which may be larger than memory.
_MAX_BYTES_INSPECTED = 1 << 20
# Real data seldom lies above this or below its inverse. The low halves of float64 values are random bits, so when they
# are read as float32 they reach both extremes.
_MAX_PLAUSIBLE = 1e15
# With fewer nonzero values than this, a pattern among them may be chance.
_MIN_VALUES = 3


def open_raw(path: Path, port: Port, files: ExitStack, warn: Warn) -> StoredArray:
    """Little-endian values in the input's own type and shape, one sample after another."""
    if port.dtype == "string":
        raise QuantkitError(f"The input {port.name} takes text, which a raw file cannot hold. Give a .npy file.")
    dtype = np.dtype(port.dtype).newbyteorder("<")
    sample_bytes = math.prod(port.shape) * dtype.itemsize
    with reading_errors(str(path)):
        size = path.stat().st_size
        if not size or not sample_bytes or size % sample_bytes:
            raise QuantkitError(
                f"{path} has {size} bytes, but the input {port.name} takes {sample_bytes}: {list(port.shape)} of "
                f"{port.dtype}. Write the values in that type, or as .npy."
            )
        file = files.enter_context(path.open("rb"))
        if port.dtype in ("float32", "int32") and size % (2 * sample_bytes) == 0:
            _check_not_64_bit(file.read(_MAX_BYTES_INSPECTED), path, port, warn)
            file.seek(0)
        return StoredArray(file, (size // sample_bytes, *port.shape), dtype, str(path))


def _check_not_64_bit(start: bytes, path: Path, port: Port, warn: Warn) -> None:
    """numpy writes 64 bits unless told otherwise, and such a file has the size of twice as many samples."""
    wide_type = port.dtype.replace("32", "64")
    remedy = f"the input {port.name} takes {port.dtype}. Write it with .astype('{port.dtype}').tofile(), or as .npy."
    halves = np.frombuffer(start, "<i4").reshape(-1, 2)
    halves = halves[halves.any(axis=1)]
    low, high = halves.T
    if port.dtype == "int32":
        every_second_is_empty = (high == low >> 31).all()
    else:
        if any(extreme.any() for extreme in _extremes(halves.view("<f8"))):
            return
        tiny, huge = _extremes(low.view("<f4"))
        if tiny.any() and huge.any():
            raise QuantkitError(f"{path} holds {wide_type} values, but {remedy}")
        every_second_is_empty = not (low & 0x1FFFFFFF).any()  # A float64 that a float32 could hold ends in 29 zeros.
    if every_second_is_empty and len(halves) >= _MIN_VALUES:
        warn(Kind.SAMPLES, f"Every second value in the raw samples is empty, as if they were {wide_type}, but {remedy}")


def _extremes(values: Array) -> tuple[Array, Array]:
    """Which values are implausibly near zero, and which are implausibly large or NaN."""
    with np.errstate(invalid="ignore"):
        sizes = np.abs(values)
        return (sizes > 0) & (sizes < 1 / _MAX_PLAUSIBLE), ~(sizes < _MAX_PLAUSIBLE)
