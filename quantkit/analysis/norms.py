"""Finds layer, instance and RMS norms that are written out as single ops, by the structure of the graph alone.

Converters spell a norm in many ways, but each takes the root of a variance and scales the data by it. So the search
starts at a root, goes back to a square, and gathers the ops that share those statistics. It needs no runtime, and may
take in an op too many. `norm_probe.py` runs a norm to learn exactly what it computes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from quantkit.graph.model import Edges, Op, Tensor
from quantkit.graph.traversal import closure
from quantkit.ops.layers import layer_of
from quantkit.ops.table import ARITHMETIC, SUMS, moves_values

ROOTS = ("RSQRT", "SQRT")
NORM_MATH = (*ARITHMETIC, *SUMS, *ROOTS, "SQUARED_DIFFERENCE")
# No norm has more ops than this between its square and its root, or between two uses of its data.
_MAX_CHAIN = 8


@dataclass(frozen=True, eq=False)
class Norm:
    square: Op
    root: Op
    ops: set[Op]
    """From the square to the gain and the offset: all that compute or read a statistic of the data."""


def find_norms(ops: Iterable[Op], edges: Edges) -> list[Norm]:
    """In the order of their roots."""
    norms = []
    for chain in variance_chains(ops, edges):
        region = _sharing_statistics(chain, edges)
        if any(op.kind in ("RSQRT", "DIV") for op in region):  # Otherwise it only measures a length.
            norms.append(Norm(chain[0], chain[-1], closure(region, lambda op: _gain_and_offset(op, edges))))
    return norms


def variance_chains(ops: Iterable[Op], edges: Edges) -> list[list[Op]]:
    """For each root of a sum of squares, in a norm or not, the ops from the square to the root."""
    roots = (op for op in ops if op.kind in ROOTS and op.float_inputs())
    return [chain for root in roots if (chain := _chain_to(root, edges))]


def is_square(op: Op) -> bool:
    """Whether it squares each value, or each difference."""
    if op.kind == "POW":
        return op.input(1).data is not None and bool((op.input(1).values == 2).all())
    return op.kind in ("SQUARE", "SQUARED_DIFFERENCE") or (op.kind == "MUL" and op.input(0) is op.input(1))


def is_plain_math(op: Op, edges: Edges) -> bool:
    """Whether it only moves values or does the kind of arithmetic that statistics are made of, with no weights."""
    if op.kind in (*NORM_MATH, "ABS", "EXP") or _squares(op):
        return True
    return moves_values(op.kind) and layer_of(op, edges) is None


def activations(op: Op) -> list[Tensor]:
    """Its distinct float inputs that are no constants."""
    return [tensor for tensor in dict.fromkeys(op.operands) if tensor.is_float and tensor.data is None]


def _squares(op: Op) -> bool:
    """The product of a row with itself squares and sums in one op."""
    return is_square(op) or (op.kind == "BATCH_MATMUL" and op.input(0) is op.input(1))


def _squared_size(square: Op) -> int:
    return max(tensor.size for tensor in square.operands)


def _math_before(op: Op, edges: Edges) -> list[Op]:
    writers = (edges.producer.get(tensor) for tensor in activations(op))
    return [writer for writer in writers if writer and is_plain_math(writer, edges)]


def _chain_to(root: Op, edges: Edges) -> list[Op]:
    """Empty if the root reads no sum of squares."""
    chain = [root]
    while not _squares(chain[0]):
        earlier = _math_before(chain[0], edges)
        if not earlier or len(chain) > _MAX_CHAIN:
            return []
        chain.insert(0, earlier[0])
    return chain if root.output.size < _squared_size(chain[0]) else []


def _sharing_statistics(chain: list[Op], edges: Edges) -> set[Op]:
    """The chain, and the ops that a mean or a variance joins to it."""
    data_size = _squared_size(chain[0])

    @cache
    def is_statistic(tensor: Tensor, depth: int = 0) -> bool:
        """A statistic is smaller than the data, unless a constant has broadcast it, as Keras's gain and offset do."""
        if tensor.size < data_size:
            return True
        writer = edges.producer.get(tensor)
        if writer is None or depth > _MAX_CHAIN or writer.kind not in ("ADD", "SUB", "MUL"):
            return False
        sources = activations(writer)
        return bool(sources) and all(is_statistic(source, depth + 1) for source in sources)

    def neighbours(op: Op) -> Iterator[Op]:
        for tensor in filter(is_statistic, op.float_outputs()):
            yield from (reader for reader in edges.consumers[tensor] if is_plain_math(reader, edges))
        yield from (writer for writer in _math_before(op, edges) if any(map(is_statistic, writer.float_outputs())))

    return closure(chain, neighbours)


def _gain_and_offset(op: Op, edges: Edges) -> Iterator[Op]:
    """The readers that only scale, shift or reshape its result."""
    for tensor in op.float_outputs():
        for reader in edges.consumers[tensor]:
            if reader.kind in ("ADD", "MUL", "RESHAPE") and len(activations(reader)) == 1 and not is_square(reader):
                yield reader
