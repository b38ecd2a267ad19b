"""Orders upgrades by the error that they remove for their cost, and finds those that could be undone.

Independent errors add in power. That is only roughly true here, but near enough to choose what to measure.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from quantkit.kernels import Array
from quantkit.tuning.cost import Costs
from quantkit.tuning.noises import Noise
from quantkit.tuning.upgrades import WIDE_INTERFACE, Kind, State, Upgrade, raised_ops

# The worst output matters most, but not alone, or the search would serve the outputs in turn and pay twice.
_NORM = 3
# An upgrade that saves a cast can cost nothing or less, and must still rank by its gain.
_LEAST_COST = 1e-6


def _overall(ratios: Array) -> Array:
    return np.linalg.norm(np.maximum(ratios, 0), _NORM, axis=-1)


class Forecast:
    def __init__(self, noises: Sequence[Noise], costs: Costs) -> None:
        """There must be at least one noise that some upgrade removes."""
        self._costs = costs
        self._needs = [noise.needs for noise in noises if noise.needs]
        self._ratios = np.stack([noise.ratios for noise in noises if noise.needs])
        self._by_op: dict[str, set[int]] = defaultdict(set)
        for place, needs in enumerate(self._needs):
            for upgrade in needs:
                self._by_op[upgrade.at].add(place)

    def _noises_at(self, keys: Iterable[str]) -> list[int]:
        return sorted({place for key in keys for place in self._by_op[key]})

    def removed(self, before: State, after: State) -> Array:
        """The noise that `after` is rid of and `before` is not."""
        near = self._noises_at(upgrade.at for upgrade in after - before)
        gone = [place for place in near if self._needs[place] <= after and not self._needs[place] <= before]
        return self._ratios[gone].sum(axis=0)

    def path(self, max_size: float | None) -> list[State]:
        """Ever dearer states, from no upgrade to all that fit. Each step is the best bargain that is left."""
        states = [State()]
        count = len(self._needs)
        waiting = np.ones(count, bool)
        gains = np.zeros_like(self._ratios)
        costs = np.zeros(count)
        sizes = np.zeros(count)
        spare_bytes = np.inf if max_size is None else max_size - self._costs.start_bytes
        room = spare_bytes
        stale = list(range(count))
        while True:
            state = states[-1]
            for place in stale:
                after = state | self._needs[place]
                price = self._costs.change(state, after)
                waiting[place] = after != state
                gains[place] = self.removed(state, after)
                costs[place] = max(price.cost, _LEAST_COST)
                sizes[place] = price.size_bytes
            possible = waiting & (sizes <= room)
            if not possible.any():
                return states

            left = self._ratios[waiting].sum(axis=0)
            # Under a limit on the size, bytes also cost their share of the room.
            prices = costs + np.maximum(sizes, 0) / max(spare_bytes, 1)
            bargains = (_overall(left) - _overall(left - gains)) / prices
            best = int(np.where(possible, bargains, -np.inf).argmax())
            states.append(state | self._needs[best])
            room -= sizes[best]
            stale = self._noises_at({WIDE_INTERFACE.at, *self._costs.neighbours(raised_ops(states[-1] - state))})

    def without(self, state: State, upgrades: State) -> State:
        """Also without the upgrades that were of use only together with those."""
        state -= upgrades
        useful = State().union(*(needs for needs in self._needs if needs <= state))
        return useful | {u for u in state if u.kind is Kind.DYNAMIC and Upgrade(u.at, Kind.ACTIVATIONS) in useful}
