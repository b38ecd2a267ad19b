"""How far each channel may be stretched or shrunk."""

from collections.abc import Mapping

import numpy as np

from quantkit.algorithms.equalization.flow import FIXED, ChannelFlow
from quantkit.calibration.statistics import Channels
from quantkit.graph import codes
from quantkit.kernels import Array

# A larger factor gains little more, and magnifies any value that the samples did not show.
_MAX_FACTOR = 32.0
_RELU6_CEILING = 6.0
# A stretched channel must stay this far below that ceiling, however well the samples show it.
_RELU6_HEADROOM = 1.1
# On CNNs, about 99 channels in 100 pass their peak on new samples by less than this many times the square root of
# the peak's share of their energy. More would forgo factors that are safe.
_PEAK_MARGIN = 4.0


def factor_limits(flow: ChannelFlow, channels: Mapping[str, Channels], samples: int) -> tuple[Array, Array]:
    """The lowest and the highest that each factor may be. `samples` is how many the statistics were taken on."""
    lowest = np.full(flow.count, 1 / _MAX_FACTOR)
    highest = np.full(flow.count, _MAX_FACTOR)
    unobserved = [numbers for tensor, numbers in flow.numbers.items() if tensor.key not in channels]
    pinned = [np.array([FIXED]), *unobserved]
    for op in flow.roles:
        if op.activation == codes.RELU6 and (seen := channels.get(op.output.key)):
            peaks = _likely_peaks(seen, samples * op.output.size // len(seen.high))
            room = _RELU6_CEILING / np.maximum(_RELU6_HEADROOM * peaks, 1e-9)
            np.minimum.at(highest, flow.of(op.output), np.maximum(room, 1))
            # Shrinking a channel lifts its ceiling, which matters only if it was seen to come near.
            pinned.append(flow.of(op.output)[_RELU6_HEADROOM * seen.high > _RELU6_CEILING])
    for limit in (lowest, highest):
        limit[np.concatenate(pinned)] = 1
    return lowest, highest


def _likely_peaks(seen: Channels, values: int) -> Array:
    """What each channel may reach on new samples, given so many values of it.

    A channel that fires everywhere has shown its peak. One that fired on a few samples, or on none, may be as large
    as any other. The share of its energy that lies in its one largest value tells the two apart.
    """
    reach = seen.high - seen.mean
    energy = seen.variance * values
    share = np.minimum(np.divide(reach**2, energy, out=np.ones_like(reach), where=energy > 0), 1)
    widest = seen.high.max()
    return np.minimum(seen.high + _PEAK_MARGIN * np.sqrt(share) * reach + share * (widest - seen.high), widest)
