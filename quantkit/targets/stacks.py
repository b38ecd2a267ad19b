"""Writes one step of a loop's results into their stack with an op whose sizes are fixed.

Converters cut the stack before and after the step's place, and join the pieces around the new row. The pieces change
size with every step, which a runtime that fixes all sizes cannot follow.
"""

from quantkit.graph.model import Op
from quantkit.graph.rewriting import Rewrite, rule


@rule("CONCATENATION", scope="update")
def stack_update(join: Op, build: Rewrite) -> None:
    """For stack[:step], row and stack[step + 1:], which together have the stack's own shape."""
    if len(join.inputs) != 3 or join.options.get("axis", 0) or join.activation:
        return
    head, tail = (build.edges.producer.get(join.input(place)) for place in (0, 2))
    if not (head and tail and head.kind == tail.kind == "SLICE" and head.input(0) is tail.input(0)):
        return
    stack, row = head.input(0), join.input(1)
    start, after, rest = head.input(1).data, tail.input(1), tail.input(2).data
    if start is None or start.any() or rest is None or (rest != -1).any() or after.dtype != "int32":
        return
    if join.output.dimensions != stack.dimensions or -1 in (stack.dimensions[0], row.dimensions[0]):
        return
    back = [-row.shape[0]] + [0] * (len(stack.shape) - 1)
    place = build("ADD", after, back, shape=after.shape, dtype="int32")
    build.op("DYNAMIC_UPDATE_SLICE", [stack, row, place], join.outputs)
