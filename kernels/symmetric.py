"""Symmetric quantization of weights.

Weights are handled as a matrix with one row per output channel. Scales have one row per channel and one
column per block of that row.
"""

from collections.abc import Iterator

import numpy as np

from quantkit.kernels import Array
from quantkit.kernels.affine import MIN_SCALE, SCALE_MARGIN

# The accumulator wraps if the bias alone fills it, so half of it is left for the products.
# An int16 layer stores its biases as int64, but Qualcomm's and MediaTek's compilers narrow them to int32, and fail if
# one does not fit. Keeping to this for every target costs nothing: the weight scale that so large a bias forces adds
# about one step of error to an int16 output beside that bias.
BIAS_LIMIT = 2.0**30
# Kernels flush a smaller requantization multiplier to zero, and the channel's bias with it.
MIN_MULTIPLIER = 2.0**-30
# A megabyte of float32, which stays in the processor's cache from one pass to the next.
_CHUNK_ELEMENTS = 1 << 18
# The shares of the unclipped scale that a search tries. Each costs one pass over the weights. The largest of 32
# weights is seldom far from the rest, so blocks need less clipping than rows.
_ROW_SHRINKS = np.linspace(1.0, 0.3, 15)
_CAUTIOUS_SHRINKS = np.linspace(1.0, 0.4, 7)
_BLOCK_SHRINKS = np.linspace(1.05, 0.7, 8)


def levels(bits: int) -> tuple[int, int]:
    """The lowest and highest stored value. Optimized 8-bit kernels assume that -128 never occurs."""
    highest = 2 ** (bits - 1) - 1
    return (-highest if bits >= 8 else -highest - 1), highest


def as_rows(weights: Array, axis: int) -> Array:
    return np.moveaxis(weights, axis, 0).reshape(weights.shape[axis], -1)


def from_rows(rows: Array, shape: tuple[int, ...], axis: int) -> Array:
    moved = (shape[axis], *shape[:axis], *shape[axis + 1 :])
    return np.ascontiguousarray(np.moveaxis(rows.reshape(moved), 0, axis))


def _chunks(rows: Array) -> Iterator[slice]:
    """Pieces that fit the cache, so that a large table needs no large temporary."""
    step = max(1, _CHUNK_ELEMENTS // rows.shape[1])
    return (slice(start, start + step) for start in range(0, len(rows), step))


def choose_scales(
    rows: Array,
    bits: int,
    blocks: int = 1,
    per_tensor: bool = False,
    *,
    importance: Array | None = None,
    cautious: bool = False,
) -> Array:
    """At 8 bits, scales that reach each block's peak. With fewer, clipping some weights gives the rest finer steps.

    `importance` is how much an error in each column counts, such as the Hessian's diagonal. Without it there is no
    telling what clipping costs, and in a transformer the few large weights matter most. So blocks are then not clipped
    at all, and `cautious` rows go by the fourth power of the error, which clips less than least squares does.
    """
    if per_tensor:
        repeated = None if importance is None else np.tile(importance, len(rows))
        scale = choose_scales(rows.reshape(1, -1), bits, importance=repeated, cautious=cautious)
        return np.repeat(scale, len(rows), axis=0)
    scales = np.empty((len(rows), blocks), np.float32)
    for chunk in _chunks(rows):
        part = rows[chunk].reshape(-1, blocks, rows.shape[1] // blocks)
        if bits >= 8:
            scales[chunk] = _as_scales(np.maximum(part.max(axis=2), -part.min(axis=2)) / levels(bits)[1])
        else:
            # With each block's weights along the first axis, numpy works on all the blocks at once.
            scales[chunk] = _narrow_scales(np.ascontiguousarray(np.moveaxis(part, 2, 0)), bits, importance, cautious)
    return scales


def _as_scales(scales: Array) -> Array:
    return np.maximum(scales, MIN_SCALE).astype(np.float32)


def _narrow_scales(values: Array, bits: int, importance: Array | None, cautious: bool) -> Array:
    """`values` is [weight, row, block]."""
    lowest, highest = levels(bits)
    has_blocks = values.shape[2] > 1
    unclipped = _as_scales(np.maximum(values.max(axis=0) / highest, values.min(axis=0) / lowest))
    if importance is not None:
        by_weight = importance.reshape(values.shape[2], 1, -1).T.astype(np.float32)
        return _searched(values, unclipped, bits, _BLOCK_SHRINKS if has_blocks else _ROW_SHRINKS, 2, by_weight)
    if has_blocks:
        return unclipped
    if cautious:
        return _searched(values, unclipped, bits, _CAUTIOUS_SHRINKS, 4)
    return _searched(values, _as_scales(np.abs(values).max(axis=0) / highest), bits, _ROW_SHRINKS, 2)


def _searched(values: Array, start: Array, bits: int, shrinks: Array, power: int, counts: Array | None = None) -> Array:
    """The multiple of each starting scale with the least sum of that power of the error, which is 2 or 4."""
    values = values / start
    steps = np.empty_like(values)
    error = np.empty_like(values)
    sums = []
    for shrink in shrinks:
        np.multiply(values, np.float32(1 / shrink), out=steps)
        np.clip(np.rint(steps, out=error), *levels(bits), out=error)
        error -= steps
        error *= error
        if power == 4:
            error *= error
        if counts is not None:
            error *= counts
        sums.append(error.sum(axis=0) * shrink**power)
    return start * shrinks[np.argmin(sums, axis=0)]


def least_scales(bias: Array, input_scale: float, output_scale: float) -> Array:
    """For each channel, the weight scale below which its bias overflows or its multiplier vanishes."""
    fits_bias = np.abs(bias.astype(np.float64)) / (input_scale * BIAS_LIMIT)
    keeps_multiplier = MIN_MULTIPLIER * output_scale / input_scale
    return (np.maximum(fits_bias, keeps_multiplier) * SCALE_MARGIN).astype(np.float32)[:, None]


def round_nearest(rows: Array, scales: Array, bits: int) -> Array:
    stored = np.empty(rows.shape, np.int8 if bits <= 8 else np.int16)
    blocks = scales.shape[1]
    for chunk in _chunks(rows):
        steps = rows[chunk].reshape(-1, blocks, rows.shape[1] // blocks) / scales[chunk, :, None]
        np.clip(np.rint(steps, out=steps), *levels(bits), out=steps)
        stored[chunk] = steps.reshape(-1, rows.shape[1])
    return stored


def step_sizes(scales: Array, width: int) -> Array:
    """The scale of every single weight."""
    return np.repeat(scales, width // scales.shape[1], axis=1)


def quantize_bias(bias: Array, scales: Array, dtype: str) -> Array:
    return np.clip(np.rint(bias.astype(np.float64) / scales), -BIAS_LIMIT, BIAS_LIMIT).astype(dtype)
