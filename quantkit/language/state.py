"""Turns a decode step, which reads and writes state, into ops on all the tokens of a window at once.

A cache is filled with every token's entry in one go, however the step itself writes it. The masks then hide from each
token the entries that it could not have seen. Any other state is carried from token to token.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from quantkit.graph.codes import TYPE_CODES
from quantkit.graph.model import FLOAT, Edges, Op, Signature, Tensor
from quantkit.graph.traversal import closure, connected, walk
from quantkit.language.chaining import inputs_of, outputs_of
from quantkit.language.decoder import Decoder
from quantkit.language.vectorize import NotVectorizable, Vectorizer


class CacheWrite(NamedTuple):
    name: str
    before: Tensor
    after: Tensor
    axis: int
    entry: Tensor
    """What one token adds. Its values are in the order of the cache's other axes."""


def cache_writes(step: Signature, decoder: Decoder) -> list[CacheWrite]:
    """For a step with no composites. A cache whose entry is not found is left out, and so counts as other state."""
    edges = Edges(step.subgraph)
    computed = closure((op.output for op in step.subgraph.ops if op.kind == "FULLY_CONNECTED"), _later(edges))
    inputs, outputs = inputs_of(step), outputs_of(step)
    found = []
    for name, (axis, _) in decoder.caches.items():
        before, after = inputs[name], outputs[name]
        size = before.size // before.shape[axis]
        entries = (tensor for tensor in walk([after], edges.sources) if tensor.size == size and tensor in computed)
        if entry := next(entries, None):
            found.append(CacheWrite(name, before, after, axis, entry))
    return found


def entries_key(cache: str) -> str:
    """That of the window's tensor with a row for each token's entry in this cache."""
    return f"entries/{cache}"


def _later(edges: Edges) -> Callable[[Tensor], Iterator[Tensor]]:
    return lambda tensor: (output for op in edges.consumers[tensor] for output in op.outputs)


@dataclass(frozen=True, eq=False)
class Recurrence:
    ops: list[Op]
    carried: dict[Tensor, Tensor]
    """From each input of state to its output."""


_Piece = TypeVar("_Piece", bound=CacheWrite | Recurrence)


def add_step(new: Vectorizer, step: Signature, decoder: Decoder, wanted: Tensor) -> None:
    """Adds all that the wanted tensor needs. The inputs other than the state must have their stacks."""
    writes = cache_writes(step, decoder)
    inputs, outputs = inputs_of(step), outputs_of(step)
    others = {port.name for port in decoder.entry.caches} - {write.name for write in writes}
    recurrences = _recurrences(step, {inputs[name]: outputs[name] for name in sorted(others)})
    pieces: list[CacheWrite | Recurrence] = [*writes, *recurrences]
    for piece in in_order(step, [wanted], pieces):
        if isinstance(piece, Op):
            new.add(piece)
        elif isinstance(piece, CacheWrite):
            _fill(new, piece)
        else:
            new.unroll(piece.ops, piece.carried)


def in_order(step: Signature, wanted: Sequence[Tensor], pieces: Sequence[_Piece]) -> list[Op | _Piece]:
    """The ops that the wanted tensors need, with the pieces in place of the ops that they stand for."""
    writer: dict[Tensor, Op | _Piece] = {tensor: op for op in step.subgraph.ops for tensor in op.outputs}
    reads: dict[Op | _Piece, list[Tensor]] = {op: op.operands for op in step.subgraph.ops}
    for piece in pieces:
        own, reads[piece] = _ports(piece)
        writer |= dict.fromkeys(own, piece)
    needed = closure(wanted, lambda tensor: reads[writer[tensor]] if tensor in writer else ())
    started = set()
    order: dict[Op | _Piece, None] = {}

    def add(tensor: Tensor) -> None:
        if tensor not in writer or writer[tensor] in order:
            return
        if writer[tensor] in started:
            raise NotVectorizable("what it writes into a cache depends on that same cache")
        started.add(writer[tensor])
        for source in reads[writer[tensor]]:
            add(source)
        order[writer[tensor]] = None

    # In the step's own order, the recursion goes no further than to the entry of a cache that is read early.
    for tensor in (tensor for op in step.subgraph.ops for tensor in op.outputs if tensor in needed):
        add(tensor)
    return list(order)


def _ports(piece: CacheWrite | Recurrence) -> tuple[Collection[Tensor], list[Tensor]]:
    """What it gives, and what it reads."""
    if isinstance(piece, CacheWrite):
        return (piece.before, piece.after), [piece.entry]
    own = {*piece.carried, *(tensor for op in piece.ops for tensor in op.outputs)}
    return own, [tensor for op in piece.ops for tensor in op.operands if tensor not in own]


def _recurrences(step: Signature, state: dict[Tensor, Tensor]) -> Iterator[Recurrence]:
    """The ops on the way from each state's input to its output. Those that share an op come together."""
    edges = Edges(step.subgraph)
    ways = {old: closure([old], _later(edges)) & closure([new], edges.sources) | {new} for old, new in state.items()}
    links = ([old, *way] for old, way in ways.items())
    for tensors in map(set, connected([*state, *(tensor for way in ways.values() for tensor in way)], links)):
        ops = [op for op in step.subgraph.ops if not tensors.isdisjoint(op.outputs)]
        yield Recurrence(ops, {old: new for old, new in state.items() if old in tensors})


def _fill(new: Vectorizer, write: CacheWrite) -> None:
    cache, axis = write.after, write.axis
    if cache.shape[axis] < new.count:
        raise NotVectorizable(f"its cache {write.name} is shorter than a window")
    outer = math.prod(cache.shape[:axis])
    inner = math.prod(cache.shape[axis + 1 :])
    rows = new.stack(write.entry, [outer * inner])
    if cache.affine and rows.affine != cache.affine:
        rows = new.new("QUANTIZE", [rows], rows.shape, cache)
    # Not every kernel that moves values takes float16, so those are moved as float32.
    rows = _cast(new, rows, FLOAT) if rows.dtype == "float16" else rows
    rows = new.new("RESHAPE", [rows, np.array(rows.shape, np.int32)], rows.shape, rows)
    rows.key = entries_key(write.name)
    by_token = new.reshape(rows, (new.count, outer, inner))
    entries = new.new("TRANSPOSE", [by_token, [1, 0, 2]], (outer, new.count, inner), rows)
    padding = [[0, 0], [0, cache.shape[axis] - new.count], [0, 0]]
    filled = new.new("PAD", [entries, padding], (outer, cache.shape[axis], inner), rows)
    filled = _cast(new, filled, cache.dtype) if cache.dtype == "float16" else filled
    for tensor in dict.fromkeys((write.before, write.after)):
        new.build.op("RESHAPE", [filled, np.array(cache.shape, np.int32)], [new.shared(tensor)])


def _cast(new: Vectorizer, tensor: Tensor, dtype: str) -> Tensor:
    types = {"inDataType": TYPE_CODES[tensor.dtype], "outDataType": TYPE_CODES[dtype]}
    return new.build("CAST", tensor, shape=tensor.shape, dtype=dtype, **types)
