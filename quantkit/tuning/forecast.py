"""Orders changes by the error that they remove for their cost, and finds those that could be undone.

It assumes that errors add in power. That is only roughly true, so the search measures the states that it picks.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from quantkit.kernels import Array
from quantkit.tuning.cost import Costs
from quantkit.tuning.sensitivities import RoundingSensitivity
from quantkit.tuning.space import WIDE_INTERFACE, ChangeKind, PrecisionChange, State, raised_ops

# The outputs' errors are combined by this norm. It favours the worst, and still credits a change that helps several.
_NORM = 3
# A change that saves a cast can cost nothing or less, and must still rank by its gain.
_MIN_COST = 1e-6
# A path keeps a state once it has grown by this share. A proxy cannot tell finer steps apart, and each takes memory.
_MIN_GROWTH = 0.01


def _overall(ratios: Array) -> Array:
    return np.linalg.norm(np.maximum(ratios, 0), _NORM, axis=-1)


class Forecast:
    def __init__(self, sensitivities: Sequence[RoundingSensitivity], costs: Costs) -> None:
        """There must be at least one sensitivity that some change removes."""
        self._costs = costs
        self._needs = [item.needs for item in sensitivities if item.needs]
        self._ratios = np.stack([item.ratios for item in sensitivities if item.needs])
        self._by_op: dict[str, set[int]] = defaultdict(set)
        for place, needs in enumerate(self._needs):
            for change in needs:
                self._by_op[change.at].add(place)

    def _sensitivities_at(self, keys: Iterable[str]) -> list[int]:
        return sorted({place for key in keys for place in self._by_op[key]})

    def removed(self, before: State, after: State) -> Array:
        """The noise that `after` is rid of and `before` is not."""
        near = self._sensitivities_at(change.at for change in after - before)
        gone = [place for place in near if self._needs[place] <= after and not self._needs[place] <= before]
        return self._ratios[gone].sum(axis=0)

    def path(self, max_size: float | None) -> list[State]:
        """From no change to all that fit. Each step is the one that removes most error for its cost."""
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
            benefits = (_overall(left) - _overall(left - gains)) / prices
            best = int(np.where(possible, benefits, -np.inf).argmax())
            added = self._needs[best] - state
            state |= added
            if len(state) >= len(states[-1]) * (1 + _MIN_GROWTH):
                states.append(state)
            room -= sizes[best]
            stale = self._sensitivities_at({WIDE_INTERFACE.at, *self._costs.neighbours(raised_ops(added))})

    def without(self, state: State, changes: State) -> State:
        """Also without the changes that were of use only together with those."""
        rest = state - changes
        partners = State().union(*(self._needs[place] for place in self._sensitivities_at(c.at for c in changes)))
        idle = {change for change in partners & rest if not self._is_useful(change, rest)}
        # A layer is dynamic only as a step back from raised activations.
        idle |= {PrecisionChange(c.at, ChangeKind.DYNAMIC) for c in changes | idle if c.kind is ChangeKind.ACTIVATIONS}
        return rest - idle if idle & rest else rest

    def _is_useful(self, change: PrecisionChange, state: State) -> bool:
        return any(change in self._needs[place] <= state for place in self._by_op[change.at])
