"""Tells the layers that make a model from those that only decode its answers."""

from quantkit.graph.model import Edges, Op
from quantkit.graph.traversal import walk
from quantkit.ops.layers import layer_of
from quantkit.ops.table import WEIGHT_AXES

# The mean of a distribution is written as a layer with one output and a weight for each bin.
_MAX_BINS = 64


def takes_a_mean(op: Op) -> bool:
    layer = layer_of(op)
    return layer is not None and layer.channels == 1 and layer.width <= _MAX_BINS


def leads_to_a_layer(op: Op, edges: Edges) -> bool:
    """Whether its results reach a real layer, or may do so in a loop or through a variable."""

    def readers(writer: Op) -> list[Op]:
        return [reader for tensor in writer.outputs for reader in edges.consumers[tensor]]

    later = walk(readers(op), readers)
    return any(
        found.subgraphs or not found.outputs or (found.kind in WEIGHT_AXES and not takes_a_mean(found))
        for found in later
    )
