"""Choosing the range to quantize from a tensor's histogram."""

from collections.abc import Callable

import numpy as np

from quantkit.calibration.statistics import Observed
from quantkit.kernels import Array
from quantkit.kernels.affine import Range

METHODS = ("minmax", "percentile", "mse", "entropy")
# The share of the values that the percentile method clips at each end. It gives the customary 99.99th percentile.
_PERCENTILE_TAIL = 1e-4
# The candidates for each end, as shares of the extreme. They lie about 4% apart, which is a sixteenth of a bit.
_SHRINKS = np.geomspace(1, 1e-4, 213)
# Each candidate of the entropy method costs a pass over the histogram, so it has fewer.
_ENTROPY_SHRINKS = np.geomspace(1, 0.05, 24)
# Eight cells for each step of 8 bits.
_ENTROPY_CELLS = 2048
# A cell that holds only clipped values gets this count, so that the divergence stays finite.
_MIN_CELL_COUNT = 1e-3
# The histogram holds only some of the values. Each extreme is known to have occurred, but is rarer than those it holds.
_EXTREME_COUNT = 0.5


def choose_range(observed: Observed, method: str, steps: int = 255, clip_cost: float = 1.0) -> Range:
    """`clip_cost` weighs clipping against rounding in the mse method."""
    full = observed.range
    if method == "minmax" or not np.isfinite(full).all() or not full.span:
        return full
    values, counts = observed.histogram.finite_values()
    if not counts.sum():
        return full
    values = np.clip(values, *full)
    if method == "percentile":
        share = np.cumsum(counts) / counts.sum()
        chosen = Range(
            *(float(values[np.searchsorted(share, end)]) for end in (_PERCENTILE_TAIL, 1 - _PERCENTILE_TAIL))
        )
        return chosen if chosen.span else full
    if method == "entropy":
        return _least_cost(full, lambda candidate: _divergence(values, counts, candidate, steps))
    values = np.concatenate([[full.low], values, [full.high]])
    counts = np.concatenate([[_EXTREME_COUNT], counts, [_EXTREME_COUNT]])
    return _least_squared_error(values, counts, full, steps, clip_cost)


def _clipped_energy(values: Array, counts: Array, limits: Array) -> Array:
    """For each limit, the squared error of clipping ascending values from above."""
    first_clipped = np.searchsorted(values, limits)

    def over_clipped(terms: Array) -> Array:
        from_each_on = np.cumsum(terms[::-1])[::-1]
        return np.append(from_each_on, 0)[first_clipped]

    # The sum of (value - limit)^2, multiplied out.
    squares = over_clipped(counts * values**2)
    return np.maximum(squares - 2 * limits * over_clipped(counts * values) + limits**2 * over_clipped(counts), 0)


def _least_squared_error(values: Array, counts: Array, full: Range, steps: int, clip_cost: float) -> Range:
    """Tries every pair of ends at once. Rounding to a step s adds s^2 / 12 for each value."""
    lows = min(full.low, 0) * _SHRINKS
    highs = max(full.high, 0) * _SHRINKS
    clipping = _clipped_energy(-values[::-1], counts[::-1], -lows)[:, None] + _clipped_energy(values, counts, highs)
    # Zero is on every grid, so the zeros after a RELU carry no rounding error.
    rounding = counts[values != 0].sum() * ((highs - lows[:, None]) / steps) ** 2 / 12
    low, high = np.unravel_index(np.argmin(clip_cost * clipping + rounding), rounding.shape)
    return Range(float(lows[low]), float(highs[high]))


def _least_cost(full: Range, cost: Callable[[Range], float]) -> Range:
    """Searches the high end first, and then the low one."""
    high = 0.0
    if full.high > 0:
        high = min((Range(full.low, float(full.high * shrink)) for shrink in _ENTROPY_SHRINKS), key=cost).high
    if full.low >= 0:
        return Range(0.0, high)
    return min((Range(float(full.low * shrink), high) for shrink in _ENTROPY_SHRINKS), key=cost)


def _divergence(values: Array, counts: Array, candidate: Range, steps: int) -> float:
    """How far the quantized distribution is from the clipped one, in the Kullback-Leibler sense (Migacz, 2017)."""
    low = min(candidate.low, 0.0)
    high = max(candidate.high, 0.0)
    values, counts = values[values != 0], counts[values != 0]
    cell = np.clip((values - low) / (high - low) * _ENTROPY_CELLS, 0, _ENTROPY_CELLS - 1).astype(np.int64)
    clipped = np.bincount(cell, counts, _ENTROPY_CELLS)
    inside = np.bincount(cell, counts * ((values >= low) & (values <= high)), _ENTROPY_CELLS)
    used = clipped > 0
    if not inside.sum():
        return np.inf
    level = (np.arange(_ENTROPY_CELLS) * min(steps + 1, _ENTROPY_CELLS) // _ENTROPY_CELLS)[used]
    spread = np.maximum(np.bincount(level, inside[used])[level] / np.bincount(level)[level], _MIN_CELL_COUNT)
    return float(np.sum(clipped[used] * np.log(clipped[used] / spread)) / clipped.sum())
