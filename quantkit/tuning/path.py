"""Orders the precision changes greedily, by the error that they remove for their cost.

It assumes that errors add in power. That is only roughly true, so the search measures the states that it picks.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from quantkit.tuning.cost import Costs
from quantkit.tuning.sensitivities import RoundingSensitivity
from quantkit.tuning.space import WIDE_INTERFACE, State, raised_ops

# A change that saves a cast can cost nothing or less, and must still rank by its gain.
_MIN_COST = 1e-6
# A path keeps a state once it has grown by this share. A proxy cannot tell finer steps apart, and each takes memory.
_MIN_GROWTH = 0.01


def greedy_path(
    sensitivities: Sequence[RoundingSensitivity], costs: Costs, spare_bytes: float, base: State
) -> list[State]:
    """Ever larger states, from the base to all that fit into the spare bytes. A step removes one rounding."""
    steps = [item.needs for item in sensitivities if item.needs]
    errors = [item.ratios.sum() for item in sensitivities if item.needs]
    by_op: dict[str, set[int]] = defaultdict(set)
    for place, step in enumerate(steps):
        for change in step:
            by_op[change.at].add(place)

    def steps_at(keys: Iterable[str]) -> list[int]:
        return sorted({place for key in keys for place in by_op[key]})

    state = base
    spare_bytes -= costs.change(State(), base).size_bytes
    path = [state]
    benefits = np.zeros(len(steps))
    sizes = np.zeros(len(steps))
    taken = np.zeros(len(steps), bool)
    stale = steps_at(by_op)
    while True:
        for place in stale:
            after = state | steps[place]
            price = costs.change(state, after)
            # A step is also credited with the other roundings that it removes.
            near = steps_at(change.at for change in after - state)
            gain = sum(errors[other] for other in near if steps[other] <= after and not steps[other] <= state)
            benefits[place] = gain / max(price.cost, _MIN_COST)
            sizes[place] = price.size_bytes
            taken[place] = after == state
        fitting = np.flatnonzero(~taken & (sizes <= spare_bytes))
        if not len(fitting):
            return path if state is path[-1] else [*path, state]
        best = fitting[benefits[fitting].argmax()]
        added = steps[best] - state
        state |= added
        spare_bytes -= sizes[best]
        if len(state) >= len(path[-1]) * (1 + _MIN_GROWTH):
            path.append(state)
        stale = steps_at({WIDE_INTERFACE.at, *costs.neighbours(raised_ops(added))})
