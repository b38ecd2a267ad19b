"""Groups the tensors that some ops link, such as those that must share a scale."""

from collections.abc import Iterable, Sequence

from quantkit.graph.disjoint import DisjointSets
from quantkit.graph.model import Tensor
from quantkit.plan.nodes import Network


def connected(tensors: Iterable[Tensor], links: Iterable[Sequence[Tensor]]) -> list[list[Tensor]]:
    """The tensors, grouped so that those of one link are together. Both levels keep the given order."""
    sets = DisjointSets[Tensor]()
    for link in links:
        for tensor in link[1:]:
            sets.union(link[0], tensor)
    return sets.groups(tensors)


def scale_groups(network: Network) -> list[list[Tensor]]:
    """The float activations, grouped by the ops that keep one scale for their inputs and outputs."""
    links = [[*node.activations, *node.writes] for node in network.nodes if node.tied]
    return connected(network.activations, links)
