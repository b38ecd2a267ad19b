"""Finds residual streams: back from the norms that read one, or on from the table of tokens that starts one."""

from collections.abc import Callable, Iterable, Iterator

from quantkit.analysis.norms import activations, is_square
from quantkit.graph.model import Edges, Op, Tensor
from quantkit.graph.traversal import closure
from quantkit.ops.table import ARITHMETIC, RESHAPES, ROW_LOOKUPS

MOVES_ROWS = (*RESHAPES, "SLICE")


def is_residual_sum(op: Op) -> bool:
    """Whether it adds two activations, and broadcasts neither."""
    return op.kind == "ADD" and all(t.data is None and t.size == op.output.size for t in op.operands)


def sums_before(tensors: Iterable[Tensor], edges: Edges, is_sum: Callable[[Op], bool] = is_residual_sum) -> set[Op]:
    """The unbroken run of sums that leads to the tensors, with the reshapes among them."""

    def writers(results: Iterable[Tensor]) -> Iterator[Op]:
        ops = filter(None, map(edges.producer.get, results))
        return (op for op in ops if op.kind == "RESHAPE" or is_sum(op))

    return closure(writers(tensors), lambda op: writers(activations(op)))


def token_stream(ops: Iterable[Op], edges: Edges, width: int, embeddings: Iterable[Tensor] = ()) -> set[Tensor]:
    """The activations that the embeddings, or a lookup of this width, are joined to by ops that keep channels apart.

    Those are the stream's sums, and each norm's values from its input to the layers that read it.
    """

    def joined(tensor: Tensor) -> Iterator[Tensor]:
        for op in (edges.producer.get(tensor), *edges.consumers[tensor]):
            if op and op.kind in (*MOVES_ROWS, *ARITHMETIC) and not is_square(op):
                yield from (other for other in (*activations(op), op.output) if has_width(other, width))

    return closure([*embeddings, *(op.output for op in ops if table_of(op) and has_width(op.output, width))], joined)


def has_width(tensor: Tensor, width: int) -> bool:
    return tensor.is_float and tensor.shape[-1:] == (width,)


def table_of(op: Op) -> Tensor | None:
    """The float table, if the op looks up whole rows of one."""
    if op.kind not in ROW_LOOKUPS or op.options.get("axis"):
        return None
    table = op.input(1 if op.kind == "EMBEDDING_LOOKUP" else 0)
    return table if table.data is not None and table.is_float and len(table.shape) == 2 else None
