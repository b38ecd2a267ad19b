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
_MIN_COST = 1e-6
# A path keeps a state once it has grown by this share. No draft could tell finer steps apart, and each takes memory.
_MIN_GROWTH = 0.01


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
        state = State()
        states = [state]
        count = len(self._needs)
        waiting = np.ones(count, bool)
        gains = np.zeros_like(self._ratios)
        costs = np.zeros(count)
        sizes = np.zeros(count)
        spare_bytes = np.inf if max_size is None else max_size - self._costs.start_bytes
        room = spare_bytes
        stale = list(range(count))
        while True:
            for place in stale:
                after = state | self._needs[place]
                price = self._costs.change(state, after)
                waiting[place] = after != state
                gains[place] = self.removed(state, after)
                costs[place] = max(price.cost, _MIN_COST)
                sizes[place] = price.size_bytes
            possible = waiting & (sizes <= room)
            if not possible.any():
                return states if state is states[-1] else [*states, state]

            left = self._ratios[waiting].sum(axis=0)
            # Under a limit on the size, bytes also cost their share of the room.
            prices = costs + np.maximum(sizes, 0) / max(spare_bytes, 1)
            bargains = (_overall(left) - _overall(left - gains)) / prices
            best = int(np.where(possible, bargains, -np.inf).argmax())
            added = self._needs[best] - state
            state |= added
            if len(state) >= len(states[-1]) * (1 + _MIN_GROWTH):
                states.append(state)
            room -= sizes[best]
            stale = self._noises_at({WIDE_INTERFACE.at, *self._costs.neighbours(raised_ops(added))})

    def without(self, state: State, upgrades: State) -> State:
        """Also without the upgrades that were of use only together with those."""
        rest = state - upgrades
        partners = State().union(*(self._needs[place] for place in self._noises_at(u.at for u in upgrades)))
        idle = {upgrade for upgrade in partners & rest if not self._is_useful(upgrade, rest)}
        # A layer is dynamic only as a step back from raised activations.
        idle |= {Upgrade(u.at, Kind.DYNAMIC) for u in upgrades | idle if u.kind is Kind.ACTIVATIONS}
        return rest - idle if idle & rest else rest

    def _is_useful(self, upgrade: Upgrade, state: State) -> bool:
        return any(upgrade in self._needs[place] <= state for place in self._by_op[upgrade.at])
