"""Simplifies the ways in which converters write a mask, so that no op without an integer kernel is left in one."""

from quantkit.graph.model import UNSTAMPED, Op, Tensor
from quantkit.graph.rewriting import Rewrite, rule
from quantkit.ops.table import SELECTS

_FILLS = ("FILL", "ZEROS_LIKE")


@rule(*SELECTS, scope="fill", when=lambda op: op.output.is_float)
def broadcast_fills(op: Op, build: Rewrite) -> None:
    """A tensor that is filled with one value can be that value, if the condition has the whole shape."""
    if not op.output.shape or op.input(0).free_dimensions != op.output.free_dimensions:
        return
    inputs = [op.input(0), *(_fill_value(choice, build) or choice for choice in op.operands[1:])]
    if inputs != op.inputs:
        build.changed(kind="SELECT_V2", inputs=inputs, options_table="", version=UNSTAMPED)  # SELECT cannot broadcast.


def _fill_value(tensor: Tensor, build: Rewrite) -> Tensor | None:
    fill = build.edges.producer.get(tensor)
    if fill is None or fill.kind not in _FILLS:
        return None
    value = fill.input(1) if fill.kind == "FILL" else build.constant(0.0)
    return None if value.data is None else value


@rule("FILL", when=lambda op: op.output.is_float and op.input(1).data is not None)
def fill_as_broadcast(op: Op, build: Rewrite) -> None:
    """A recurrent layer's first state is filled to the size of the batch. BROADCAST_TO does that in integers too."""
    broadcast = build.op("BROADCAST_TO", [op.input(1), op.input(0)], op.outputs)
    broadcast.version = 2  # No runtime has a version 1, which a new op otherwise has while it is calibrated.


@rule("CAST", scope="")
def cast_as_comparison(op: Op, build: Rewrite) -> None:
    """A float is true unless it is zero."""
    if op.output.dtype == "bool" and op.input(0).is_float:
        build.op("NOT_EQUAL", [op.input(0), 0.0], op.outputs)
