"""Orders upgrades by the error that they remove for their cost, and finds those that could be undone."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from quantkit.kernels import Array
from quantkit.tuning.cost import Costs
from quantkit.tuning.noises import Noise
from quantkit.tuning.upgrades import ACTIVATIONS, DYNAMIC, State, Upgrade, raised_ops

# The worst output matters most, but not alone, or the search would serve the outputs in turn and pay twice.
_NORM = 3
_LEAST_COST = 1e-6


def _size(ratios: Array) -> Array:
    return np.linalg.norm(np.maximum(ratios, 0), _NORM, axis=-1)


class Forecast:
    """Takes errors to add up, which is near enough to choose what to measure."""

    def __init__(self, noises: Sequence[Noise], costs: Costs) -> None:
        self._noises, self._costs = noises, costs
        self._ratios = np.stack([noise.ratios for noise in noises])
        self._by_op: dict[str, set[int]] = defaultdict(set)
        for place, noise in enumerate(noises):
            for upgrade in noise.needs:
                self._by_op[upgrade.at].add(place)

    def _near(self, keys: set[str]) -> list[int]:
        return sorted({place for key in keys for place in self._by_op[key]})

    def removed(self, before: State, after: State) -> Array:
        """The noise that `after` is rid of and `before` is not."""
        places = self._near(raised_ops(after - before))
        return self._ratios[[p for p in places if (n := self._noises[p].needs) <= after and not n <= before]].sum(
            axis=0
        )

    def path(self, max_size: float | None) -> list[State]:
        """Ever dearer states, from no upgrade to all that fit."""
        states, left = [State()], self._ratios.sum(axis=0)
        gains, prices = np.zeros_like(self._ratios), np.zeros((len(self._noises), 2))
        waiting, stale = np.ones(len(self._noises), bool), list(range(len(self._noises)))
        room = np.inf if max_size is None else max_size - self._costs.start_bytes
        while True:
            state = states[-1]
            for place in stale:
                after = state | self._noises[place].needs
                waiting[place] = after != state
                gains[place] = self.removed(state, after)
                prices[place] = self._costs.change(state, after, raised_ops(after - state))
            if not (possible := waiting & (prices[:, 1] <= room)).any():
                return states
            price = np.maximum(prices[:, 0], _LEAST_COST)
            if max_size is not None:
                price += np.maximum(prices[:, 1], 0) / max(max_size - self._costs.start_bytes, 1)
            best = int(np.where(possible, (_size(left) - _size(left - gains)) / price, -np.inf).argmax())
            states.append(state | self._noises[best].needs)
            left, room = left - gains[best], room - prices[best, 1]
            stale = self._near(self._costs.neighbours(raised_ops(states[-1] - state)))

    def without(self, state: State, upgrades: State) -> State:
        """Also without the upgrades that were of use only together with those."""
        state -= upgrades
        useful = State().union(*(noise.needs for noise in self._noises if noise.needs <= state))
        return useful | {u for u in state if u.kind == DYNAMIC and Upgrade(u.at, ACTIVATIONS) in useful}
