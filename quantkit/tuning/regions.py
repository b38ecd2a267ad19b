"""What a rescue did, region by region, and what kept it from doing more."""

from collections.abc import Sequence

from quantkit.graph.names import short_name
from quantkit.graph.traversal import connected
from quantkit.kernels.measures import decibels, worst_db
from quantkit.plan.advice import FLOAT_PORTS
from quantkit.results.model import Region
from quantkit.tuning.search import FullEvaluation, Search
from quantkit.tuning.sensitivities import Origin, RoundingSensitivity
from quantkit.tuning.space import State, raised_ops

# If the sensitivities add up to less than this share of the error, which is 6 dB short, its cause lies elsewhere.
_MIN_EXPLAINED = 0.25


def describe_regions(
    search: Search, chosen: FullEvaluation, causes: Sequence[RoundingSensitivity]
) -> tuple[Region, ...]:
    """Raised ops that share a tensor are one region. They come in running order."""
    raised = raised_ops(chosen.state)
    links = ([key, *(search.costs.neighbours([key]) & raised)] for key in raised)
    groups = connected((key for key in search.space.ops if key in raised), links)
    return tuple(_region(search, chosen, keys, causes) for keys in groups)


def _region(search: Search, chosen: FullEvaluation, keys: list[str], causes: Sequence[RoundingSensitivity]) -> Region:
    without = State(change for change in chosen.state if change.at not in keys)
    removed = [item for item in causes if item.remains_in(without) != item.remains_in(chosen.state)]
    losses = chosen.errors.by_task
    ratios = losses.ratios * losses.smooth
    # Roundings that each ruin the model do not add up, so no region is credited with more than the whole gain.
    gain_db = worst_db(ratios) - max(worst_db(ratios + sum(item.ratios for item in removed)), search.db(search.start))
    price = search.costs.change(without, chosen.state)
    precisions = dict.fromkeys(search.space.setting(key, chosen.state).precision for key in keys)
    return Region(
        at=tuple(dict.fromkeys(at for key in keys for at in search.space.addresses(key))),
        name=search.space.ops[keys[0]].name,
        precisions=tuple(precisions),
        gain_db=gain_db,
        added_bytes=round(price.size_bytes),
        added_time=100 * price.time_share,
    )


def name_limit(search: Search, chosen: FullEvaluation, goal_db: float) -> str:
    """The largest cause of the error that is left in the worst measure, as a sentence with a remedy."""
    errors = chosen.errors
    part = errors.by_task.worst_smooth
    left = [item for item in search.sensitivities if item.remains_in(chosen.state)]
    if sum(item.ratios[part] for item in left) < _MIN_EXPLAINED * errors.by_task.ratios[part]:
        return (
            "Rounding tensors and weights one at a time does not explain the rest. It may arise inside a kernel, or in "
            "a part of the model that came quantized. `quantkit compare --layers` shows where it grows."
        )

    # Blame the roundings that cannot be removed if they alone miss the goal, and otherwise those that cost too much.
    fixed = [item for item in left if not item.needs]
    if decibels(sum(item.ratios[part] for item in fixed)) < goal_db:
        left = fixed
    else:
        left = [item for item in left if item.needs] or left
    by_origin = [[item for item in left if item.origin is origin] for origin in Origin]
    sensitivities = max(filter(None, by_origin), key=lambda group: sum(item.ratios[part] for item in group))
    largest = max(sensitivities, key=lambda item: item.ratios[part])
    subject = _SUBJECTS[largest.origin].format(name=short_name(largest.name))
    limit = f"The limit is {subject}."
    if largest.needs:
        has_room = search.has_room_for(chosen.state | largest.needs)
        return f"{limit} {_NOT_WORTH_IT if has_room else _NO_ROOM}"
    if largest.origin is not Origin.INTERFACE:
        return f"{limit} {_FIXED_BY[largest.origin]}"
    is_joined = any(len(parts) > 1 for parts in errors.parts.of_output.values())
    adviser = search.calibrated.adviser(chosen.candidate.recipe)
    return limit + adviser.advice(FLOAT_PORTS, {"io": "int16"}, *[{"split_outputs": True}] * is_joined)


_SUBJECTS = {
    Origin.ACTIVATIONS: "the rounding of activations, above all {name}",
    Origin.INTERFACE: "the 8 bits of the inputs and outputs, above all {name}",
    Origin.WEIGHTS: "the rounding of weights, above all those of {name}",
}
_NOT_WORTH_IT = "Raising more would cost much for little gain; `quantkit tune --min-sqnr` pays that price if you ask."
_NO_ROOM = "Raising that would miss the budget of RAM or size."
_FIXED_BY = {
    Origin.ACTIVATIONS: "A rule or the scheme fixes the precision there, or the target has no wider kernel.",
    Origin.WEIGHTS: "No one layer's are to blame, or they are as wide as the settings and the target allow.",
}
