"""The light ops at either end of a model, such as those that decode boxes. Raising them costs next to nothing."""

from collections.abc import Callable, Sequence

from quantkit.graph.traversal import closure, connected
from quantkit.plan.nodes import Node
from quantkit.plan.work import PER_OP, multiplications, op_work

# A layer with no more than these shares of the weights and of the multiplications is part of the decoding, as the one
# that takes a distribution's mean is.
_MAX_WEIGHT_SHARE = 2e-4
_MAX_LAYER_SHARE = 5e-3
# An end may have this share of the model's work, or so many multiply-adds, which take some tens of microseconds.
_MAX_WORK_SHARE = 0.15
_TRIFLING_WORK = 1e6


def light_ends(nodes: Sequence[Node], step: Callable[[Node], list[Node]]) -> list[list[Node]]:
    """The connected groups that no walk from a real layer reaches by `step`, if they do little work."""
    heavy = _real_layers(nodes)
    most = max(_MAX_WORK_SHARE * sum(map(_work, nodes)), _TRIFLING_WORK)
    return [group for group in _groups_beyond(nodes, heavy, step) if sum(map(_work, group)) <= most] if heavy else []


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
