"""Recovers the factor and shift that equalization gave each channel of a tensor."""

from dataclasses import dataclass

import numpy as np

from quantkit.graph.build import Builder
from quantkit.graph.model import Tensor
from quantkit.kernels import Array
from quantkit.kernels.affine import Affine

# A map must divide the error by this much to be believed. Less could be ordinary error, which it would hide.
_MIN_GAIN = 2.0
# A channel's factor must be this many standard errors above zero to be taken as known.
_MIN_CERTAINTY = 3.0
# Two numbers are fitted for each channel, so fewer rows than this could show any map.
MIN_ROWS = 4
# Keeps a fitted factor and its inverse finite. Equalization stays far within it.
MAX_FACTOR = 1e6


@dataclass(frozen=True, eq=False)
class ChannelMap:
    """equalized = factors * original + shifts, along the last axis."""

    factors: Array
    shifts: Array

    def forward(self, values: Array) -> Array:
        return values * self.factors + self.shifts

    def backward(self, values: Array) -> Array:
        return (values - self.shifts) / self.factors

    def apply(self, build: Builder, tensor: Tensor) -> Tensor:
        """Add the ops that take a tensor into equalized units."""
        return build("ADD", build("MUL", tensor, self.factors, shape=tensor.shape), self.shifts, shape=tensor.shape)

    def undo(self, build: Builder, tensor: Tensor) -> Tensor:
        """Add the ops that take it back."""
        return build("MUL", build("SUB", tensor, self.shifts, shape=tensor.shape), 1 / self.factors, shape=tensor.shape)


def recover(original: Array, equalized: Array, grid: Affine | None) -> ChannelMap | None:
    """From matching rows of values. The simplest map that explains them; None if that is no map at all."""
    usable = np.isfinite(original) & np.isfinite(equalized)
    if grid:  # Clipped values would flatten the slope. The end that is zero belongs to a RELU.
        for end, sign in ((grid.range.low, -1), (grid.range.high, 1)):
            usable &= (sign * (end - equalized) > grid.scale / 2) | (end == 0)
    if len(original) < MIN_ROWS or not usable.any():
        return None
    x, y = (np.where(usable, values, 0).astype(np.float64) for values in (original, equalized))
    best = None
    least = float(np.square(y - x).sum())
    for shifted in (False, True):
        found = _fit(x, y, usable, shifted)
        freedom = len(x) / (len(x) - 1 - shifted)
        error = freedom * float(np.square(np.where(usable, y - found.forward(x), 0)).sum())
        if _MIN_GAIN * error < least:
            best = found
            least = error
    return best


def _fit(x: Array, y: Array, usable: Array, shifted: bool) -> ChannelMap:
    """Least squares for each column, through the origin unless `shifted`."""
    counts = np.maximum(usable.sum(axis=0), 1)
    x_mean, y_mean = (shifted * values.sum(axis=0) / counts for values in (x, y))
    x = np.where(usable, x - x_mean, 0)
    y = np.where(usable, y - y_mean, 0)
    spread = np.maximum(np.square(x).sum(axis=0), 1e-60)
    slopes = (x * y).sum(axis=0) / spread
    doubt = np.sqrt(np.square(y - slopes * x).sum(axis=0) / counts / spread)
    known = slopes > _MIN_CERTAINTY * doubt
    # A channel that was dead, or drowned in noise, says nothing of its factor.
    typical = np.median(slopes[known]) if known.any() else 1.0
    slopes = np.clip(np.where(known, slopes, typical), 1 / MAX_FACTOR, MAX_FACTOR)
    return ChannelMap(slopes.astype(np.float32), (y_mean - slopes * x_mean).astype(np.float32))
