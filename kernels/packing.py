"""Storage forms of constants: several values to a byte, and sparse tensors."""

from collections.abc import Sequence

import numpy as np

from quantkit.kernels import Array


def pack_bits(values: Array, bits: int) -> Array:
    """Two's complement, first value in the lowest bits, with no padding between rows."""
    per_byte = 8 // bits
    fields = values.reshape(-1).view(np.uint8) & np.uint8(2**bits - 1)
    # The fields of one byte are read as one wide integer, since strided access is several times slower.
    words = np.pad(fields, (0, -fields.size % per_byte)).view(f"<u{per_byte}")
    packed = words.astype(np.uint8)
    for place in range(1, per_byte):
        packed |= (words >> place * (8 - bits)).astype(np.uint8)
    return packed


def unpack_bits(packed: Array, bits: int, count: int) -> Array:
    to_top = np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    return ((packed[:, None] << to_top).view(np.int8) >> np.int8(8 - bits)).reshape(-1)[:count]


def densify(
    stored: Array,
    shape: Sequence[int],
    order: Sequence[int],
    block_axes: Sequence[int],
    levels: Sequence[int | tuple[Array, Array]],
) -> Array:
    """Expand a sparse tensor. A level is a dense size, or the segments and indices of a compressed axis."""
    coordinates: list[Array] = []
    count = 1
    for level in levels:
        if isinstance(level, tuple):
            segments, here = (np.asarray(part, np.int64) for part in level)
            repeats = np.diff(segments)
            if repeats.sum() != len(here):
                raise ValueError("the segments of a sparse tensor do not match its indices")
        else:
            if count * level > np.prod(shape):
                raise ValueError("a sparse tensor holds more values than its shape")
            repeats = np.full(count, level)
            here = np.tile(np.arange(level), count)
        coordinates = [*(np.repeat(outer, repeats) for outer in coordinates), here]
        count = len(here)
    by_axis = dict(zip(order, coordinates, strict=True))
    size_of = dict(zip(order, levels, strict=True))
    for inner, axis in enumerate(block_axes, start=len(shape)):
        by_axis[axis] = by_axis[axis] * size_of[inner] + by_axis[inner]
    dense = np.zeros(shape, stored.dtype)
    dense[tuple(by_axis[axis] for axis in range(len(shape)))] = stored[:count]
    return dense
