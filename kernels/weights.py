"""Symmetric quantization of weights.

Weights are handled as a matrix with one row per output channel. Scales have one row per channel and one
column per block of that row.
"""

from collections.abc import Iterator

import numpy as np

from quantkit.kernels import Array

# The accumulator wraps if the bias alone fills it, so half of it is left for the products.
# An Ethos-U NPU holds the biases of int16 layers in 40 bits. Keeping to that everywhere costs nothing: the weight scale
# that so large a bias forces is still far finer than an int16 output beside that bias can show.
BIAS_LIMIT = {"int32": 2.0**30, "int64": 2.0**38}
# Kernels flush a smaller requantization multiplier to zero, and the channel's bias with it.
LEAST_MULTIPLIER = 2.0**-30
_LEAST_SCALE = 1e-18
_CHUNK_ELEMENTS = 1 << 18
_SHRINK_STEPS = np.linspace(1.0, 0.3, 15)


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


def choose_scales(rows: Array, bits: int, blocks: int = 1, per_tensor: bool = False) -> Array:
    """Scales that reach each block's peak or, below 8 bits, that give the least squared error."""
    if per_tensor:
        return np.repeat(choose_scales(rows.reshape(1, -1), bits), len(rows), axis=0)
    scales = np.empty((len(rows), blocks), np.float32)
    for chunk in _chunks(rows):
        part = rows[chunk].reshape(-1, blocks, rows.shape[1] // blocks)
        peak = np.maximum(part.max(axis=2), -part.min(axis=2))
        full = np.maximum(peak / levels(bits)[1], _LEAST_SCALE).astype(np.float32)
        scales[chunk] = full if bits >= 8 else _least_squares_scales(part, full, bits)
    return scales


def _least_squares_scales(blocks: Array, full: Array, bits: int) -> Array:
    errors = []
    for shrink in _SHRINK_STEPS:
        steps = blocks / (full * np.float32(shrink))[..., None]
        errors.append(np.square(np.clip(np.rint(steps), *levels(bits)) - steps).sum(axis=2) * shrink**2)
    return full * _SHRINK_STEPS[np.argmin(errors, axis=0)]


def least_scales(bias: Array, bias_dtype: str, input_scale: float, output_scale: float) -> Array:
    """For each channel, the weight scale below which its bias overflows or its multiplier vanishes."""
    fits_bias = np.abs(bias.astype(np.float64)) / (input_scale * BIAS_LIMIT[bias_dtype])
    return (np.maximum(fits_bias, LEAST_MULTIPLIER * output_scale / input_scale) * 1.001).astype(np.float32)[:, None]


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
    limit = BIAS_LIMIT[dtype]
    return np.clip(np.rint(bias.astype(np.float64) / scales), -limit, limit).astype(dtype)
