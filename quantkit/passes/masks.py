"""Simplifies the ways in which converters write a mask, so that no op without an integer kernel is left in one."""

import numpy as np

from quantkit.graph.build import Builder, new_op
from quantkit.graph.model import Edges, Op, Subgraph, Tensor
from quantkit.passes.settings import Settings

_FILLS = ("FILL", "ZEROS_LIKE")


def simplify_masks(subgraph: Subgraph, settings: Settings) -> None:
    if not settings.integers:
        return
    producer = Edges(subgraph).producer
    for place, op in enumerate(subgraph.ops):
        if op.kind in ("SELECT", "SELECT_V2") and op.output.is_float:
            _broadcast_fills(op, producer)
        elif op.kind == "CAST" and op.output.dtype == "bool" and op.input(0).is_float:
            subgraph.ops[place] = _as_comparison(op)
    if any(op.kind in _FILLS for op in subgraph.ops):
        subgraph.prune(lambda op: op.kind in (*_FILLS, "SHAPE"))


def _broadcast_fills(select: Op, producer: dict[Tensor, Op]) -> None:
    """A tensor that is filled with one value can be that value, if the condition has the whole shape."""
    if not select.output.shape or select.input(0).free_dimensions != select.output.free_dimensions:
        return
    build = Builder(f"{select.key}/fill")
    for position in (1, 2):
        fill = producer.get(select.input(position))
        if fill is None or fill.kind not in _FILLS:
            continue
        value = fill.input(1) if fill.kind == "FILL" else build.constant(np.float32(0))
        if value.data is not None:
            select.inputs[position] = value
            select.formerly = select.identities
            select.kind = "SELECT_V2"  # SELECT does not broadcast.
            select.version = 1
            select.options_table = ""


def _as_comparison(cast: Op) -> Op:
    """A float is true unless it is zero."""
    comparison = new_op(cast.key, "NOT_EQUAL", [cast.input(0), Builder(cast.key).constant(0.0)], cast.outputs)
    comparison.formerly = cast.identities
    return comparison
