"""Room in a range for the values that calibration did not see.

One sample in n + 1 passes the extreme of n others. For a tensor with few values in a sample, clipping that one does
far more harm than rounding all the rest. If the tail falls off exponentially with scale b, then n samples with N
values in all, on a grid of s steps over a span R, have the least squared error when an end moves out by

    b ln(12 s^2 b / (N R))

That is nothing for a feature map, and some tenths of the span for a short vector. The scale is measured: the extremes
of each channel on the held-out samples and on the others differ by a known multiple of it.
"""

import math

import numpy as np

from quantkit.calibration.statistics import Observed
from quantkit.kernels import Array
from quantkit.kernels.affine import Range

# The mean distance between the extremes of two sets, one three times the other's size, over the tail's scale.
_MEAN_DISTANCE = math.log(16 / 3)
# Most tails fall off faster than that. On generated networks this share of the move gains as much, and risks less.
_SHARE_TAKEN = 0.75
# No end moves by more than this share of the span, which costs a bit in all.
_MAX_SHARE = 0.5


def with_headroom(seen: Observed, steps: int, low_values: float, high_values: float) -> Range:
    """The last two say how many values of one call suffer from a coarser step, when the low or the high end moves."""
    fitted, held = seen.channels, seen.held_channels
    if fitted is None or held is None or not (fitted.is_finite and held.is_finite):
        return seen.range
    low, high = seen.range
    span = max(high, 0) - min(low, 0)

    def room(first: Array, second: Array, values: float) -> float:
        scale = _tail_scale(first.astype(np.float64), second.astype(np.float64))
        if not scale or not span:
            return 0.0
        worth = 12 * steps**2 * scale / (max(seen.calls * values, 1) * span)
        return min(_SHARE_TAKEN * scale * math.log(max(worth, 1)), _MAX_SHARE * span)

    return Range(low - room(-fitted.low, -held.low, low_values), high + room(fitted.high, held.high, high_values))


def _tail_scale(first: Array, second: Array) -> float:
    """From each channel's highest value in two sets. The channels that come nearest to the end count most."""
    weights = np.square(np.maximum(first, second).clip(0))
    return float(np.average(np.abs(first - second), weights=weights)) / _MEAN_DISTANCE if weights.any() else 0.0
