"""What a rescue did, region by region, and what kept it from doing more."""

from quantkit.errors import shortened
from quantkit.graph.disjoint import DisjointSets
from quantkit.kernels.measures import decibels, worst_db
from quantkit.plan.advice import FLOAT_PORTS
from quantkit.results.model import Region
from quantkit.tuning.noises import Origin
from quantkit.tuning.search import Finished, Search
from quantkit.tuning.upgrades import State, raised_ops

# With more regions than this, their gains are forecast instead of measured with a draft each.
_MAX_MEASURED = 8
# Noises that together make less than this share of the error do not explain it.
_MIN_EXPLAINED = 0.25


def describe_regions(search: Search, chosen: Finished) -> tuple[Region, ...]:
    """Raised ops that share a tensor are one region. They come in running order."""
    raised = raised_ops(chosen.state)
    sets = DisjointSets[str]()
    for key in raised:
        for neighbour in search.costs.neighbours([key]) & raised:
            sets.union(key, neighbour)
    groups = sets.groups(key for key in search.ladder.ops if key in raised)
    return tuple(_region(search, chosen, keys, measured=len(groups) <= _MAX_MEASURED) for keys in groups)


def _region(search: Search, chosen: Finished, keys: list[str], measured: bool) -> Region:
    assert search.forecast is not None
    whole = search.draft(chosen.state)
    without = State(upgrade for upgrade in chosen.state if upgrade.at not in keys)
    if measured:
        lowered_db = search.draft(without).sqnr_db
    else:
        lowered_db = worst_db(whole.ratios + search.forecast.removed(without, chosen.state))
    price = search.costs.change(without, chosen.state)
    precisions = dict.fromkeys(search.ladder.setting(key, chosen.state).precision for key in keys)
    return Region(
        at=tuple(dict.fromkeys(at for key in keys for at in search.ladder.addresses(key))),
        name=search.ladder.ops[keys[0]].name,
        precisions=tuple(precisions),
        gain_db=whole.sqnr_db - lowered_db,
        added_bytes=round(price.size_bytes),
        added_time=100 * price.time_share,
    )


def name_limit(search: Search, chosen: Finished, goal_db: float) -> str:
    """The largest cause of the error that is left in the worst part, as a sentence with a remedy."""
    errors = chosen.judgement.errors
    column = errors.worst
    left = [noise for noise in search.noises if not (noise.needs and noise.needs <= chosen.state)]
    if sum(noise.ratios[column] for noise in left) < _MIN_EXPLAINED * errors.ratios[column]:
        return (
            "Rounding tensors and weights one at a time does not explain the rest. It may arise inside a kernel, or in "
            "a part of the model that came quantized. `quantkit compare --layers` shows where it grows."
        )

    # What no upgrade removes is the limit if it alone keeps the model from the goal. Otherwise the price is.
    fixed = [noise for noise in left if not noise.needs]
    if decibels(sum(noise.ratios[column] for noise in fixed)) < goal_db:
        left = fixed
    else:
        left = [noise for noise in left if noise.needs] or left
    by_origin = [[noise for noise in left if noise.origin is origin] for origin in Origin]
    noises = max(filter(None, by_origin), key=lambda group: sum(noise.ratios[column] for noise in group))
    largest = max(noises, key=lambda noise: noise.ratios[column])
    alone_db = decibels(sum(noise.ratios[column] for noise in noises))
    subject = _SUBJECTS[largest.origin].format(name=shortened(largest.name))
    limit = f"The limit is {subject}. That alone allows about {alone_db:.0f} dB."
    if largest.needs:
        return f"{limit} {_NOT_WORTH_IT}"
    if largest.origin is not Origin.INTERFACE:
        return f"{limit} {_FIXED_BY[largest.origin]}"
    is_joined = len(errors.columns.of_output[errors.columns.keys[column]]) > 1
    return limit + search.calibrated.adviser(chosen.candidate.recipe).advice(
        FLOAT_PORTS, {"io": "int16"}, *[{"split_outputs": True}] * is_joined
    )


_SUBJECTS = {
    Origin.ACTIVATIONS: "the rounding of activations, above all {name}",
    Origin.INTERFACE: "the 8 bits of the inputs and outputs, above all {name}",
    Origin.WEIGHTS: "the rounding of weights, above all those of {name}",
}
_NOT_WORTH_IT = "Raising more would cost much for little gain; `quantkit tune --min-sqnr` pays that price if you ask."
_FIXED_BY = {
    Origin.ACTIVATIONS: "A rule or the scheme fixes the precision there, or the target has no wider kernel.",
    Origin.WEIGHTS: "They are as wide as the settings and the target allow.",
}
