"""Histograms binned on the top 16 bits of a float32.

They need no range in advance, merge by addition, and resolve every magnitude to 1 part in 128.
"""

from dataclasses import dataclass, field

import numpy as np

from quantkit.kernels import Array


@dataclass(frozen=True)
class Histogram:
    bins: Array = field(default_factory=lambda: np.zeros(0, np.uint16))
    counts: Array = field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def of(cls, values: Array) -> "Histogram":
        bits = np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint32)
        return cls(*np.unique((bits >> 16).astype(np.uint16), return_counts=True))

    def merge(self, other: "Histogram") -> "Histogram":
        bins = np.concatenate([self.bins, other.bins])
        order = np.argsort(bins, kind="stable")  # A radix sort, many times faster than that of np.unique.
        bins = bins[order]
        counts = np.concatenate([self.counts, other.counts])[order]
        starts = np.flatnonzero(np.diff(bins.astype(np.int32), prepend=-1))
        return Histogram(bins[starts], np.add.reduceat(counts, starts))

    def finite_values(self) -> tuple[Array, Array]:
        """The centres of the finite bins in ascending order, and their counts."""
        finite = (self.bins & 0x7F80) != 0x7F80
        bins = self.bins[finite].astype(np.uint32)
        centres = np.where(bins & 0x7FFF, ((bins << 16) | 0x8000).view(np.float32), 0).astype(np.float64)
        order = np.argsort(centres, kind="stable")
        return centres[order], self.counts[finite][order].astype(np.float64)
