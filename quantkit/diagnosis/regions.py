"""Groups of tensors."""

from collections.abc import Iterable, Sequence

from quantkit.graph.model import Tensor
from quantkit.plan.nodes import Network


def connected(tensors: Iterable[Tensor], links: Iterable[Sequence[Tensor]]) -> list[list[Tensor]]:
    """The tensors, grouped so that those of one link are together. Both levels keep the given order."""
    parents: dict[Tensor, Tensor] = {}

    def root(tensor: Tensor) -> Tensor:
        while (parent := parents.get(tensor, tensor)) is not tensor:
            parents[tensor] = parents.get(parent, parent)
            tensor = parents[tensor]
        return tensor

    for link in links:
        for tensor in link[1:]:
            parents[root(tensor)] = root(link[0])
    groups: dict[Tensor, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(root(tensor), []).append(tensor)
    return list(groups.values())


def scale_groups(network: Network) -> list[list[Tensor]]:
    """The float activations, grouped by the ops that keep one scale for their inputs and outputs."""
    inputs = [tensor for subgraph in network.entries for tensor in subgraph.inputs if tensor.is_float]
    links = [[*node.activations, *node.writes] for node in network.nodes if node.tied]
    return connected([*inputs, *network.writer], links)
