"""Error measures that accumulate over a stream of array pairs."""

import math
from dataclasses import dataclass

import numpy as np

from quantkit.kernels import Array

# Identical or unrelated arrays get a finite figure, so that results stay valid JSON.
DECIBEL_LIMIT = 200.0


def decibels(noise_ratio: float) -> float:
    if not math.isfinite(noise_ratio):
        return -DECIBEL_LIMIT
    return max(-DECIBEL_LIMIT, -10 * math.log10(max(noise_ratio, 10 ** (-DECIBEL_LIMIT / 10))))


@dataclass
class ErrorSums:
    signal: float = 0.0
    noise: float = 0.0
    energy: float = 0.0
    product: float = 0.0
    largest_error: float = 0.0
    count: int = 0
    unusable: int = 0
    """Pairs whose shapes differed, or that were finite in the reference only."""

    def add(self, reference: Array, actual: Array) -> None:
        if reference.shape != actual.shape:
            self.unusable += 1
            return
        finite = np.isfinite(reference)
        expected, got = reference[finite].astype(np.float64), actual[finite].astype(np.float64)
        if not np.isfinite(got).all():
            self.unusable += 1
            return
        error = got - expected
        # Plain sums, since a BLAS dot product depends on the thread count.
        self.signal += float(np.square(expected).sum())
        self.noise += float(np.square(error).sum())
        self.energy += float(np.square(got).sum())
        self.product += float((expected * got).sum())
        self.largest_error = max(self.largest_error, float(np.abs(error).max(initial=0)))
        self.count += expected.size

    @property
    def noise_ratio(self) -> float:
        if self.unusable and not self.count:
            return math.inf
        if not self.signal:
            return self.noise / max(self.count, 1)
        return self.noise / self.signal

    @property
    def sqnr_db(self) -> float:
        return decibels(self.noise_ratio)

    @property
    def cosine(self) -> float:
        norms = math.sqrt(self.signal * self.energy)
        return min(self.product / norms, 1.0) if norms else float(self.signal == self.energy and not self.unusable)
