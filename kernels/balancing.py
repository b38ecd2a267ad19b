"""Per-channel factors that minimize a model of the rounding noise.

A tensor's step is set by its widest channel, and a channel multiplied by s suffers 1/s of that step. A dense layer
that reads the channel divides its weights by s, which can widen the weights' own step. In log s the total is
convex. Maxima are softened into p-norms, which also leaves weak channels some headroom for unseen samples.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.kernels import Array

# The p of the p-norms. A higher one is nearer the true maximum, but leaves less headroom and converges more slowly.
_POWER = 8
# The rounds of the fixed-point iteration. More bring the factors nearer the optimum, and take longer.
_ROUNDS = 40
# The most that a round changes a factor. All factors move at once, so larger steps could overshoot.
_MAX_STEP = 2
# Keeps ratios defined where a factor has no noise on either side.
_TINY = 1e-200


@dataclass(frozen=True)
class ActivationNoise:
    """The rounding noise of one tensor, which has one scale."""

    factors: Array
    """Which factor each channel takes."""
    above: Array
    below: Array
    """How far each channel reaches on each side of zero."""
    sensitivity: Array
    """The output error per unit of noise variance in each channel, over the squared number of steps."""

    def gradient_parts(self, scale: Array) -> tuple[Array, Array]:
        """The two parts of the noise's gradient in log s: that which rises with each factor, and that which falls."""
        span = 0.0
        shares = np.zeros(len(scale))
        for side in (self.above * scale, self.below * scale):
            if (peak := side.max()) > 0:
                powers = (side / peak) ** _POWER
                norm = peak * powers.sum() ** (1 / _POWER)
                span += norm
                shares += norm * powers / powers.sum()
        suffered = self.sensitivity / scale**2
        return span * shares * suffered.sum(), span**2 * suffered


class WeightNoise:
    """The rounding noise of one layer's weights, which have a scale for each output."""

    def __init__(self, factors: Array, peaks: Array, variance: Array, sensitivity: Array) -> None:
        """`peaks` is [output, input channel]; `variance` is by input channel, and `sensitivity` by output."""
        self.factors = factors
        self._variance = variance
        row_peaks = np.maximum(peaks.max(axis=1), 1e-30).astype(np.float64)
        self._powers = (peaks / row_peaks[:, None]) ** _POWER
        self._sensitivity = sensitivity * row_peaks**2

    def gradient_parts(self, scale: Array) -> tuple[Array, Array]:
        shrink = scale**-_POWER
        sums = self._powers @ shrink + _TINY
        steps = self._sensitivity * sums ** (2 / _POWER)
        energy = self._variance * scale**2
        return steps.sum() * energy, energy.sum() * shrink * ((steps / sums) @ self._powers)


def balance(terms: Sequence[ActivationNoise | WeightNoise], lowest: Array, highest: Array) -> Array:
    """The factors, each between its limits."""
    factors = np.ones(len(lowest))
    for _ in range(_ROUNDS):
        down = np.full(len(factors), _TINY)
        up = np.full(len(factors), _TINY)
        for term in terms:
            lower, higher = term.gradient_parts(factors[term.factors])
            np.add.at(down, term.factors, lower)
            np.add.at(up, term.factors, higher)
        # For one tensor alone this exponent lands on the optimum.
        steps = np.clip((up / down) ** (1 / (_POWER + 2)), 1 / _MAX_STEP, _MAX_STEP)
        factors = np.clip(factors * steps, lowest, highest)
    return factors
