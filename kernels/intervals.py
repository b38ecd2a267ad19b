"""The 95% interval of a ratio of two sums over samples, such as noise over signal, when a few samples make most of it.

The usual interval takes the spread of the samples at hand. With a heavy tail, those often lack the rare hard sample,
and the interval is then narrowest just when the figure is most wrong. So the upper end adds one sample that was not
seen, and takes the sum to be gamma distributed (Fay and Feuer, 1997).
"""

import numpy as np

from quantkit.kernels import Array
from quantkit.kernels.measures import Z_95

# With fewer samples, their spread says too little about the spread of others.
MIN_SAMPLES_TO_TELL = 20
# With a heavy tail it takes this many. The tail is heavy if as few equal samples as the second would vary as much.
_MIN_SAMPLES_IF_HEAVY = 40
_MIN_EFFECTIVE_SAMPLES = 6.0
# The sample that was not seen exceeds its fair share by this many times as much as the third hardest that was. The two
# hardest are too much a matter of luck to go by.
_UNSEEN = 5.0
_RANK = 3


def sum_bounds(losses: Array, weights: Array, least_unseen: Array | float = 0.0) -> tuple[Array, Array]:
    """Both are [sample, column]. Returns the ends for each column's sum of losses, given its sum of weights."""
    count = len(losses)
    total = losses.sum(axis=0)
    shares = np.divide(weights, weights.sum(axis=0), out=np.zeros(weights.shape), where=weights.any(axis=0))
    excess = losses - total * shares
    variance = np.square(excess).sum(axis=0) * count / max(count - 1, 1)
    if count < MIN_SAMPLES_TO_TELL:
        # So few may be alike by chance. At least one of them could have had no loss, or twice as much.
        variance = np.maximum(variance, np.square(total / max(count, 1)))
    third_hardest = np.sort(excess, axis=0)[-min(_RANK, count)] if count else total
    unseen = np.maximum(_UNSEEN * third_hardest, least_unseen)
    return _gamma_quantile(total, variance, -Z_95), _gamma_quantile(total + unseen, variance + unseen**2, Z_95)


def can_tell(losses: Array, counts: Array) -> Array:
    """For each column, measured on so many samples: whether those are enough for its bounds to hold."""
    is_light = np.square(losses.sum(axis=0)) >= _MIN_EFFECTIVE_SAMPLES * np.square(losses).sum(axis=0)
    return counts >= np.where(is_light, MIN_SAMPLES_TO_TELL, _MIN_SAMPLES_IF_HEAVY)


def _gamma_quantile(mean: Array, variance: Array, normal_quantile: float) -> Array:
    """The cube root of a gamma variable is nearly normal (Wilson and Hilferty, 1931)."""
    spread = np.divide(variance, 9 * mean**2, out=np.zeros(mean.shape), where=mean**2 > 0)
    return mean * np.maximum(1 - spread + normal_quantile * np.sqrt(spread), 0) ** 3


def share_bounds(percent: float, count: int) -> tuple[float, float]:
    """Wilson's interval for a share of so many independent trials, in percent."""
    share = percent / 100
    centre = share + Z_95**2 / (2 * count)
    spread = Z_95 * np.sqrt(max(share * (1 - share), 0) / count + Z_95**2 / (4 * count**2))
    low, high = (100 * float(end) / (1 + Z_95**2 / count) for end in (centre - spread, centre + spread))
    return max(low, 0.0), min(high, 100.0)
