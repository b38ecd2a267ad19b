"""A softmax that is written out, as Keras does for more than two axes, becomes the op that has integer kernels."""

from quantkit.graph.model import Edges, Op, Tensor
from quantkit.graph.rewriting import Rewrite, on_floats, rule


@rule("DIV", when=lambda op: on_floats(op) and not op.activation)
def softmax_in_pieces(op: Op, build: Rewrite) -> None:
    """exp(x - max(x)) / sum(exp(x - max(x))) along the last axis, with or without the maximum."""
    edges = build.edges
    power = edges.producer.get(op.input(0))
    if power is None or power.kind != "EXP" or not _reduces_rows(op.input(1), "SUM", power.output, edges):
        return
    scores = power.input(0)
    pieces = [op, power, edges.producer[op.input(1)]]
    shift = edges.producer.get(scores)
    is_shifted = shift is not None and shift.kind == "SUB" and not shift.activation
    if shift and is_shifted and _reduces_rows(shift.input(1), "REDUCE_MAX", shift.input(0), edges):
        scores = shift.input(0)
        pieces += [shift, edges.producer[shift.input(1)]]
    build.origins[build.op("SOFTMAX", [scores], op.outputs, beta=1.0)] = pieces


def _reduces_rows(result: Tensor, kind: str, source: Tensor, edges: Edges) -> bool:
    op = edges.producer.get(result)
    if op is None or op.kind != kind or op.input(0) is not source or op.input(1).data is None:
        return False
    is_last_axis = op.input(1).values.reshape(-1).tolist() in ([-1], [len(source.shape) - 1])
    return is_last_axis and bool(op.options.get("keepDims"))
