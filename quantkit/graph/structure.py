"""What every pass may assume of a graph."""

from typing import NamedTuple

from quantkit.graph import limits
from quantkit.graph.limits import Damage
from quantkit.graph.model import Model, Subgraph


class _Extent(NamedTuple):
    depth: int
    """How deep a subgraph's calls go."""
    ops: int
    """How many ops it has, with a copy for every call."""


def check_structure(model: Model) -> None:
    """Raises Damage or OverLimit."""
    if not model.subgraphs:
        raise Damage("it has no subgraph")
    extents: dict[Subgraph, _Extent] = {}
    for subgraph in model.subgraphs:
        _check_order(subgraph)
        _extent(subgraph, [], extents)
    called = {inner for op in model.ops() for inner in op.subgraphs.values()}
    expanded = sum(extents[subgraph].ops for subgraph in model.subgraphs if subgraph not in called)
    limits.check_count(expanded, limits.MAX_OPS, "ops once its calls are expanded")
    for entry in model.entry_subgraphs():
        input_values = sum(tensor.size for tensor in entry.inputs)
        limits.check_count(input_values, limits.MAX_INPUT_ELEMENTS, "input values for one call")


def _check_order(subgraph: Subgraph) -> None:
    """Each tensor is written once, before it is read."""
    pending = {tensor for op in subgraph.ops for tensor in op.outputs}
    for op in subgraph.ops:
        if any(tensor in pending and not tensor.is_variable for tensor in op.operands):
            raise Damage(f"{op.type} reads a tensor before it is written")
        if not pending.issuperset(op.outputs):
            raise Damage(f"{op.type} writes a tensor that another op writes")
        pending.difference_update(op.outputs)


def _extent(subgraph: Subgraph, callers: list[Subgraph], known: dict[Subgraph, _Extent]) -> _Extent:
    if subgraph in callers:
        raise Damage("a subgraph calls itself")
    if subgraph not in known and len(callers) <= limits.MAX_NESTING:
        called = [_extent(inner, [*callers, subgraph], known) for op in subgraph.ops for inner in op.subgraphs.values()]
        depth = max((1 + extent.depth for extent in called), default=0)
        known[subgraph] = _Extent(depth, len(subgraph.ops) + sum(extent.ops for extent in called))
    if subgraph not in known or len(callers) + known[subgraph].depth > limits.MAX_NESTING:
        raise limits.OverLimit(f"has subgraphs that nest over {limits.MAX_NESTING} deep, which is the limit")
    return known[subgraph]
