"""What every pass may assume of a graph. A breach is a ValueError."""

from quantkit.graph.model import Model, Subgraph

MOST_NESTING = 32


def check_structure(model: Model) -> None:
    if not model.subgraphs:
        raise ValueError("it has no subgraph")
    depths: dict[Subgraph, int] = {}
    for subgraph in model.subgraphs:
        _check_order(subgraph)
        _depth(subgraph, [], depths)


def _check_order(subgraph: Subgraph) -> None:
    pending = {tensor for op in subgraph.ops for tensor in op.outputs}
    for op in subgraph.ops:
        if any(tensor in pending and not tensor.is_variable for tensor in op.operands):
            raise ValueError(f"{op.type} reads a tensor before it is written")
        if not pending.issuperset(op.outputs):
            raise ValueError(f"{op.type} writes a tensor that another op writes")
        pending.difference_update(op.outputs)


def _depth(subgraph: Subgraph, callers: list[Subgraph], depths: dict[Subgraph, int]) -> int:
    if subgraph in callers:
        raise ValueError("a subgraph calls itself")
    if subgraph not in depths and len(callers) <= MOST_NESTING:
        called = [inner for op in subgraph.ops for inner in op.subgraphs.values()]
        depths[subgraph] = max((1 + _depth(inner, [*callers, subgraph], depths) for inner in called), default=0)
    if len(callers) + depths.get(subgraph, 0) > MOST_NESTING:
        raise ValueError(f"its subgraphs nest over {MOST_NESTING} deep")
    return depths[subgraph]
