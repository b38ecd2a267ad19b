"""Checks that every op on a signature's residual stream would work in a rotated basis, and lists what must change.

Each op is checked by itself, so a norm may be a composite or plain ops, and an RMS norm or a layer norm.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from quantkit.analysis.norms import is_square
from quantkit.analysis.streams import MOVES_ROWS, has_width, table_of, token_stream
from quantkit.graph.model import Edges, Op, Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.ops.layers import Layer, layer_of
from quantkit.ops.table import SUMS
from quantkit.passes.inlining import COMPOSITE, DECOMPOSITION


class NotRotatable(Exception):
    """The message says why, as a clause."""


@dataclass
class StreamConstants:
    """What must change for the stream to be rotated. A gain is what a norm multiplies each channel by."""

    tables: list[Tensor] = field(default_factory=list)
    writers: list[Layer] = field(default_factory=list)
    readers: list[tuple[Layer, Array]] = field(default_factory=list)
    """Each with the gain of the norm before it."""
    gains: list[Tensor] = field(default_factory=list)
    shifts: list[tuple[Tensor, Array]] = field(default_factory=list)
    """Constants that are added to it, each with the gain that it has there."""
    takes_means: bool = False
    """Whether some op takes the mean over the channels, or adds one number to them all, as a layer norm does."""


def stream_constants(
    subgraph: Subgraph, width: int, embeddings: Tensor | None = None, start: Tensor | None = None
) -> StreamConstants:
    """The stream holds the lookups of this width, and any `start` or port of embeddings. Raises NotRotatable."""
    flat = replace(subgraph, ops=list(_through_composites(subgraph.ops, {})))
    return _Checker(flat, width, [embeddings] if embeddings else [], start).stream()


def _through_composites(ops: list[Op], same: dict[Tensor, Tensor]) -> Iterator[Op]:
    """The ops with those of decompositions in their place. Unlike inlining, it keeps the model's own constants."""
    for op in ops:
        operands = [tensor and same.get(tensor, tensor) for tensor in op.inputs]
        if op.kind != COMPOSITE:
            yield replace(op, inputs=operands)
            continue
        body = op.subgraphs[DECOMPOSITION]
        same.update(zip(body.inputs, filter(None, operands), strict=True))
        yield from _through_composites(body.ops, same)
        same.update((outer, same.get(inner, inner)) for outer, inner in zip(op.outputs, body.outputs, strict=True))


class _Checker:
    def __init__(self, flat: Subgraph, width: int, embeddings: list[Tensor], start: Tensor | None) -> None:
        self._embeddings = embeddings
        self._flat = flat
        self._width = width
        self._edges = Edges(flat)
        self._found = StreamConstants()
        self._members = token_stream(flat.ops, self._edges, width, [*embeddings, *filter(None, [start])])
        # After a norm's gain is taken out, a tensor holds the true values divided by that gain.
        self._gain: dict[Tensor, Array] = dict.fromkeys(self._members, np.ones(width, np.float32))

    def _is_wide(self, tensor: Tensor) -> bool:
        return has_width(tensor, self._width)

    def stream(self) -> StreamConstants:
        if not self._members:
            raise NotRotatable("one of its signatures does not start with a table of tokens")
        if self._members & {*self._flat.inputs, *self._flat.outputs} - {*self._embeddings}:
            raise NotRotatable("the residual stream is an input or an output of the model")
        for op in self._flat.ops:
            if not self._members.isdisjoint((*op.operands, *op.outputs)):
                self._take(op)
        if not all(map(self._has_no_gain, self._embeddings)):
            raise NotRotatable("its embedder ends with a gain")
        return self._found

    def _take(self, op: Op) -> None:
        layer = layer_of(op)
        if op.activation and op.output in self._members:
            raise _blocked_by(op, "has an activation function on the residual stream")
        if table := table_of(op):
            self._found.tables.append(table)
        elif op.kind == "FULLY_CONNECTED" and layer and layer.weights.is_float:
            self._dense(layer)
        elif op.kind in MOVES_ROWS and self._is_wide(op.input(0)) and self._is_wide(op.output):
            self._gain[op.output] = self._gain[op.input(0)]
        elif is_square(op) or op.kind in SUMS:
            self._statistic(op)
        elif op.kind in ("ADD", "SUB"):
            self._sum(op)
        elif op.kind in ("MUL", "DIV"):
            self._product(op)
        else:
            raise _blocked_by(op, "works on single channels of the residual stream")

    def _dense(self, layer: Layer) -> None:
        if layer.data in self._members:
            if layer.width != self._width:
                raise _blocked_by(layer.op, "reads only a part of the residual stream at a time")
            self._found.readers.append((layer, self._gain[layer.data]))
        if layer.op.output in self._members:
            self._found.writers.append(layer)

    def _statistic(self, op: Op) -> None:
        """A rotation keeps each row's sum of squares, and can be made to keep its sum."""
        others = [tensor for tensor in op.operands if tensor not in self._members]
        unscaled = all(self._has_no_gain(tensor) for tensor in op.operands if tensor in self._members)
        if not unscaled or op.output in self._members or not self._is_summed(op):
            raise _blocked_by(op, "measures the residual stream in a way that a rotation would change")
        self._found.takes_means |= not is_square(op) or (op.kind == "SQUARED_DIFFERENCE" and bool(others))

    def _is_summed(self, op: Op) -> bool:
        """Whether the op sums over the channels, or only such ops read its result."""
        if op.kind in SUMS:
            axes = op.input(1).data
            rank = len(op.input(0).shape)
            return axes is not None and rank - 1 in axes % rank
        readers = self._edges.consumers[op.output]
        passes_on = self._is_wide(op.output) and op.output not in self._edges.outputs
        return passes_on and all(r.kind in (*SUMS, "RESHAPE") and self._is_summed(r) for r in readers)

    def _has_no_gain(self, tensor: Tensor) -> bool:
        return bool((self._gain[tensor] == 1).all())

    def _sum(self, op: Op) -> None:
        terms = [tensor for tensor in op.operands if tensor in self._members]
        if not terms or not np.array_equal(self._gain[terms[0]], self._gain[terms[-1]]):
            raise _blocked_by(op, "adds a norm's result to the residual stream, so that norm's gain cannot be folded")
        gain = self._gain[op.output] = self._gain[terms[0]]
        for other in (tensor for tensor in op.operands if tensor not in self._members):
            if self._is_wide(other):
                self._found.shifts.append((other, gain))
            elif self._has_no_gain(op.output):
                self._found.takes_means = True
            else:
                raise _blocked_by(op, "adds one number to every channel after a norm's gain")

    def _product(self, op: Op) -> None:
        factors = [tensor for tensor in op.operands if tensor in self._members]
        if len(factors) != 1 or (op.kind == "DIV" and factors[0] is not op.input(0)):
            raise _blocked_by(op, "multiplies the residual stream channel by channel")
        (other,) = (tensor for tensor in op.operands if tensor not in self._members)
        gain = self._gain[factors[0]]
        if self._is_wide(other):
            if other.size != self._width:
                raise _blocked_by(op, "scales the residual stream by other gains at each position")
            self._found.gains.append(other)
            values = other.values.reshape(-1)
            gain = gain * values if op.kind == "MUL" else gain / values
        self._gain[op.output] = gain


def _blocked_by(op: Op, what: str) -> NotRotatable:
    return NotRotatable(f"the {op.type} at {op.identities[-1][2]} {what}")
