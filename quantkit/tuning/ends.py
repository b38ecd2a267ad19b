"""The light ops at either end of a model, such as those that decode boxes. Raising them costs next to nothing."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from quantkit.evaluation.measures import CLOSE_DB
from quantkit.graph.model import Op
from quantkit.graph.traversal import closure, connected
from quantkit.kernels.measures import decibels, worst_db
from quantkit.plan.nodes import Network, Node
from quantkit.plan.work import PER_OP, multiplications, op_work
from quantkit.tuning.search import Search
from quantkit.tuning.sensitivities import Origin, RoundingSensitivity
from quantkit.tuning.space import SearchSpace, State, has_weights

logger = logging.getLogger(__name__)

# A layer with no more than these shares of the weights and of the multiplications is part of the decoding, as the one
# that takes a distribution's mean is.
_MAX_WEIGHT_SHARE = 2e-4
_MAX_LAYER_SHARE = 5e-3
# An end may have this share of the model's work, or so many multiply-adds, which take some tens of microseconds.
_MAX_WORK_SHARE = 0.15
_TRIFLING_WORK = 1e6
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
    found = []
    for end in ends:
        removed = before - search.proxies.rough_ratios(end)
        logger.info("An end of %d op(s) alone allows %.1f dB.", len(end), worst_db(removed))
        if (removed >= np.maximum(_MUCH_OF_THE_ERROR * ratios, _BEYOND_CHANCE * before))[falls_short].any():
            found.append(RoundingSensitivity(Origin.ACTIVATIONS, "", removed.clip(0, ratios), end))
    return found


def _light_ends(network: Network, space: SearchSpace) -> list[State]:
    """What it takes to raise each connected group of ops that has no real layer before it, or none after it."""
    nodes = [node for node in network.nodes if node.op.key in space.ops]
    heavy = _real_layers(nodes)
    if not heavy:
        return []
    total = sum(map(_work, nodes))
    found = []
    for step in (network.after, network.before):
        for group in _groups_beyond(nodes, heavy, step):
            ops = [op for node in group for op in node.ops if op.key in space.ops]
            needs = State().union(*(_raising(op, space) for op in ops))
            rounds = any(not node.tied or len(node.activations) > 1 for node in group)
            if needs and rounds and sum(map(_work, group)) <= max(_MAX_WORK_SHARE * total, _TRIFLING_WORK):
                found.append(needs)
    return list(dict.fromkeys(found))


def _raising(op: Op, space: SearchSpace) -> State:
    """A layer of an end has too few weights for narrow ones to save anything, so they go to float as well."""
    activations = space.wide_activations([op]) or State()
    return space.wider_weights(op).get(None, activations) if activations and has_weights(op) else activations


def _work(node: Node) -> int:
    return op_work(node.op) - PER_OP


def _real_layers(nodes: Sequence[Node]) -> list[Node]:
    """A loop or a variable counts as one, since what passes through it is no longer at an end."""
    layers = [node for node in nodes if node.is_heavy or node.layer]
    all_weights = sum(node.layer.weights.size for node in layers if node.layer)
    all_products = sum(multiplications(node.op) for node in layers)

    def is_trifling(node: Node) -> bool:
        has_few_weights = node.layer is not None and node.layer.weights.size <= _MAX_WEIGHT_SHARE * all_weights
        return has_few_weights and multiplications(node.op) <= _MAX_LAYER_SHARE * all_products

    real = [node for node in layers if not is_trifling(node)]
    return real and [*real, *(node for node in nodes if len(node.ops) > 1 or node.op.subgraphs)]


def _groups_beyond(
    nodes: Sequence[Node], heavy: Sequence[Node], step: Callable[[Node], list[Node]]
) -> list[list[Node]]:
    """Of the nodes that no walk from a real layer reaches, in the direction of `step`."""
    reached = closure(heavy, step)
    rest = dict.fromkeys(node for node in nodes if node not in reached)
    return connected(rest, ([node, *(other for other in step(node) if other in rest)] for node in rest))
