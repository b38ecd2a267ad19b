"""Affine quantization of activations: real = scale * (stored - zero_point)."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from quantkit.kernels import Array

# A tensor that was always zero needs some scale. A small one costs its neighbours no precision.
_DEAD_SPAN = 2.0**-12
# Products of two scales must stay normal float32 numbers.
MIN_SCALE = 1e-18
# A scale that is raised to a limit goes this far past it, so that rounding to float32 cannot bring it back under.
SCALE_MARGIN = 1.001


class Range(NamedTuple):
    low: float
    high: float

    @property
    def span(self) -> float:
        """The width that a quantized type must cover, which always includes zero."""
        return max(self.high, 0.0) - min(self.low, 0.0)

    @property
    def peak(self) -> float:
        return max(abs(self.low), abs(self.high))

    def union(self, other: "Range") -> "Range":
        return Range(min(self.low, other.low), max(self.high, other.high))

    def within(self, limits: "Range") -> "Range":
        return Range(*(min(max(end, limits.low), limits.high) for end in self))


EVERYTHING = Range(-math.inf, math.inf)


def hull(ranges: Iterable[Range]) -> Range:
    """The smallest range that holds all of one or more."""
    return reduce(Range.union, ranges)


def combined(operation: np.ufunc, first: Range, second: Range) -> Range:
    """Interval arithmetic for a sum, difference or product, whose extremes lie where both operands are at an end."""
    corners = operation.outer(np.array(first), np.array(second))
    return Range(float(corners.min()), float(corners.max()))


@dataclass(frozen=True)
class Affine:
    dtype: str
    scale: float
    zero_point: int

    @property
    def range(self) -> Range:
        limits = np.iinfo(self.dtype)
        return Range(self.scale * (limits.min - self.zero_point), self.scale * (limits.max - self.zero_point))

    def quantize(self, values: Array) -> Array:
        limits = np.iinfo(self.dtype)
        with np.errstate(over="ignore"):
            steps = np.rint(np.asarray(values, np.float32) / np.float32(self.scale))
        return np.asarray(np.clip(steps + self.zero_point, limits.min, limits.max)).astype(self.dtype)

    def dequantize(self, stored: Array) -> Array:
        real = np.subtract(stored, np.float32(self.zero_point), dtype=np.float32)
        real *= np.float32(self.scale)
        return real

    def as_type(self, dtype: str) -> "Affine":
        """The same grid in the other 8-bit type."""
        return Affine(dtype, self.scale, self.zero_point + int(np.iinfo(dtype).min) - int(np.iinfo(self.dtype).min))


def step_count(dtype: str) -> int:
    """How many steps an integer type has between its ends."""
    limits = np.iinfo(dtype)
    return int(limits.max - limits.min)


def covering(values: Range, dtype: str, least_scale: float = 0.0) -> Affine:
    """The finest grid that covers the range to half a step and holds zero exactly. int16 is symmetric."""
    low = min(values.low, 0.0)
    high = max(values.high, 0.0)
    if low == high:
        high = _DEAD_SPAN
    limits = np.iinfo(dtype)
    symmetric = dtype == "int16"
    scale = max(-low, high) / limits.max if symmetric else (high - low) / step_count(dtype)
    scale = float(np.float32(max(scale, least_scale, MIN_SCALE)))
    zero_point = 0 if symmetric else int(np.clip(round(limits.min - low / scale), limits.min, limits.max))
    return Affine(dtype, scale, zero_point)
