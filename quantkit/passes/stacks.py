"""Writes one step of a loop's results into their stack with an op whose sizes are fixed.

Converters cut the stack before and after the step's place, and join the pieces around the new row. The pieces change
size with every step, which a runtime that fixes all sizes cannot follow.
"""

from dataclasses import replace

from quantkit.graph.build import Builder, new_op
from quantkit.graph.model import Edges, Op, Subgraph
from quantkit.passes.settings import Settings


def fix_stack_sizes(subgraph: Subgraph, settings: Settings) -> None:
    if settings.resizes or not settings.has_op("DYNAMIC_UPDATE_SLICE"):
        return
    edges = Edges(subgraph)
    updates = {op: parts for op in subgraph.ops if op.kind == "CONCATENATION" and (parts := _as_update(op, edges))}
    if updates:
        subgraph.replace_ops(updates)
        subgraph.prune(lambda op: op.kind in ("SLICE", "CONCATENATION", "RESHAPE", "PACK"))


def _as_update(join: Op, edges: Edges) -> list[Op]:
    """For stack[:step], row and stack[step + 1:], which together have the stack's own shape."""
    if len(join.inputs) != 3 or join.options.get("axis", 0) or join.activation:
        return []
    head, tail = (edges.producer.get(join.input(place)) for place in (0, 2))
    if not (head and tail and head.kind == tail.kind == "SLICE" and head.input(0) is tail.input(0)):
        return []
    stack, row = head.input(0), join.input(1)
    start, after, rest = head.input(1).data, tail.input(1), tail.input(2).data
    if start is None or start.any() or rest is None or (rest != -1).any() or after.dtype != "int32":
        return []
    if join.output.dimensions != stack.dimensions or -1 in (stack.dimensions[0], row.dimensions[0]):
        return []
    build = Builder(f"{join.key}/update")
    back = [-row.shape[0]] + [0] * (len(stack.shape) - 1)
    place = build("ADD", after, back, shape=after.shape, dtype="int32")
    update = new_op(join.key, "DYNAMIC_UPDATE_SLICE", [stack, row, place], join.outputs)
    return [replace(op, formerly=join.identities) for op in (*build.ops, update)]
