"""Measures the harm that the light ops at either end of a model do."""

import logging

import numpy as np

from quantkit.evaluation.measures import CLOSE_DB
from quantkit.graph.model import Op
from quantkit.kernels.measures import decibels, worst_db
from quantkit.plan.ends import light_ends
from quantkit.plan.nodes import Network
from quantkit.tuning.search import Search
from quantkit.tuning.sensitivities import Origin, RoundingSensitivity
from quantkit.tuning.space import SearchSpace, State, has_weights

logger = logging.getLogger(__name__)

_MUCH_OF_THE_ERROR = 0.3
# A trial's weights are not fitted, so it has more error than the model, and any change moves that by some percent.
_BEYOND_CHANCE = 0.15


def harmful_ends(search: Search) -> list[RoundingSensitivity]:
    """The ends that make much of the error by a measure on which the model is not yet close, with that error.

    Each is tried in the quantized model, since much of its harm may lie in the scale that it makes layers share.
    """
    ratios = search.start.errors.by_task.ratios
    falls_short = np.array([decibels(ratio) < CLOSE_DB for ratio in ratios])
    ends = _light_ends(search.start.candidate.planner.network, search.space) if falls_short.any() else []
    if not ends:
        return []
    before = search.proxies.rough_ratios(State())
    found: list[RoundingSensitivity] = []
    for end in ends:
        if not search.has_room_for(end.union(*(other.needs or () for other in found))):
            continue
        removed = before - search.proxies.rough_ratios(end)
        logger.info("An end of %d op(s) alone allows %.1f dB.", len(end), worst_db(removed))
        if (removed >= np.maximum(_MUCH_OF_THE_ERROR * ratios, _BEYOND_CHANCE * before))[falls_short].any():
            found.append(RoundingSensitivity(Origin.ACTIVATIONS, "", removed.clip(0, ratios), end))
    return found


def _light_ends(network: Network, space: SearchSpace) -> list[State]:
    """What it takes to raise each connected group of ops that has no real layer before it, or none after it."""
    nodes = [node for node in network.nodes if node.op.key in space.ops]
    found = []
    for step in (network.after, network.before):
        for group in light_ends(nodes, step):
            ops = [op for node in group for op in node.ops if op.key in space.ops]
            needs = State().union(*(_raising(op, space) for op in ops))
            rounds = any(not node.tied or len(node.activations) > 1 for node in group)
            if needs and rounds:
                found.append(needs)
    return list(dict.fromkeys(found))


def _raising(op: Op, space: SearchSpace) -> State:
    """A layer of an end has too few weights for narrow ones to save anything, so they go to float as well."""
    activations = space.wide_activations([op]) or State()
    return space.wider_weights(op).get(None, activations) if activations and has_weights(op) else activations
