"""The signal-to-quantization-noise ratio (SQNR), which every figure in decibels comes from.

    SQNR = 10 log10(sum(reference ** 2) / sum((actual - reference) ** 2))

Values that are not finite in the reference are left out. A value that is finite in the reference alone is an error
without bound, however good the others are.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from quantkit.kernels import Array

# Identical or broken arrays get a finite figure, so that results stay valid JSON.
DECIBEL_LIMIT = 200.0
WORST_RATIO = 10 ** (DECIBEL_LIMIT / 10)
# How many standard errors a 95% interval reaches to either side.
Z_95 = 1.959964


def decibels(noise_ratio: float) -> float:
    """The SQNR for a ratio of noise to signal."""
    return -10 * math.log10(min(max(noise_ratio, 1 / WORST_RATIO), WORST_RATIO))


def worst_db(noise_ratios: Array) -> float:
    """The lowest SQNR among several ratios of noise to signal."""
    return decibels(float(noise_ratios.max(initial=0)))


def sum_of_squares(values: Array) -> float:
    """In float64. It avoids BLAS, whose dot product depends on the number of threads."""
    flat = values.reshape(-1)
    return float(np.einsum("i,i->", flat, flat, dtype=np.float64))


class ErrorSums(NamedTuple):
    """All that an SQNR needs, in sums that add up over arrays. Each field is a number, or an array of such numbers."""

    signal: Any = 0.0
    noise: Any = 0.0
    values: Any = 0
    """How many values were compared."""
    not_finite: Any = 0
    """How many arrays held a NaN or an infinity where the reference has a number."""
    other_shape: Any = 0
    """How many arrays could not be compared, since their shapes differed."""

    @property
    def scale(self) -> Array:
        """What the noise is divided by. A reference that is always zero is judged by the mean squared error."""
        return np.where(self.signal > 0, self.signal, np.maximum(self.values, 1))

    @property
    def noise_ratio(self) -> Array:
        never_comparable = np.logical_and(self.other_shape > 0, self.values == 0)
        broken = np.logical_or(self.not_finite > 0, never_comparable)
        return np.where(broken, WORST_RATIO, np.minimum(self.noise / self.scale, WORST_RATIO))

    @property
    def sqnr_db(self) -> float:
        """Of the worst, if the fields are arrays."""
        return worst_db(self.noise_ratio)


def error_sums(reference: Array, actual: Array) -> ErrorSums:
    """Compare two numeric arrays."""
    if reference.shape != actual.shape:
        return ErrorSums(other_shape=1)
    signal = sum_of_squares(reference)
    if not math.isfinite(signal):
        finite = np.isfinite(reference)
        reference, actual = reference[finite], actual[finite]
        signal = sum_of_squares(reference)
    noise = sum_of_squares(np.subtract(actual, reference, dtype=np.float64))
    if not math.isfinite(noise):
        return ErrorSums(signal, values=reference.size, not_finite=1)
    return ErrorSums(signal, noise, reference.size)


def distinct_values(values: Array, most: int) -> Array:
    """Up to `most` of the distinct values, without NaN. It is quick both when there are many and when few."""
    rest = values.reshape(-1)
    found: set[float] = set()
    while rest.size and len(found) < most:
        step = max(rest.size // (8 * most), 1)
        found.update(value for value in rest[::step].tolist() if value == value)
        if step == 1 or len(found) >= most:
            break
        rest = rest[~np.isin(rest, np.array(list(found), rest.dtype)) & (rest == rest)]
    return np.array(sorted(found)[:most], np.float32)
