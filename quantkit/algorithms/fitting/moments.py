"""The source of data for a decoder's fit: sums over all tokens, of which no row is kept, so that any size will do."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from quantkit.algorithms.fitting.driver import Fitting, Turns
from quantkit.algorithms.fitting.padding import Fill, fill_of, row_weights
from quantkit.algorithms.fitting.shared import Skip, Weight
from quantkit.analysis.streams import is_residual_sum
from quantkit.data.store import Subset
from quantkit.evaluation.activation_cache import SHARD_SAMPLES, ActivationCache
from quantkit.graph.model import Edges, Op, Subgraph, Tensor
from quantkit.graph.traversal import closure
from quantkit.kernels import Array
from quantkit.kernels.gptq import HessianBlock, hessian_parts, ordered_blocks
from quantkit.rewrite.weights import own_grid
from quantkit.runtime.runner import Runner

# A decoder parks its attention on a few tokens, such as the first, whose activations are hundreds of times larger.
# Rows are scaled down to this many times the median length, or those few would be all that the Hessian describes.
_LONGEST_ROW = 3.0
# A shared table's Hessian takes a pass of its own. It is damped much, so half of the usual text is enough.
_HEAD_WINDOWS = 24
# A thread holds a few copies of one shard's rows.
_SHARD_ROWS = 4096

_Rows = Callable[[int], Array]
"""Gives a tensor's rows for one shard of the samples."""


@dataclass(frozen=True)
class Moments:
    """With X what a layer reads in the quantized model. The lists have an item for each block of the Hessian."""

    hessian: list[HessianBlock]
    """X' X"""
    drift: list[Array]
    """X' times what the float layer reads beyond X."""
    stream_drift: Array | None
    """If its result is added to the residual stream: X' times what the float model's stream holds beyond this one's."""


def summed_moments(fitting: Fitting, weights: Sequence[Weight]) -> Turns[Moments]:
    """For each dense layer of the view, in running order.

    A head that shares the table of tokens goes first, with what it reads in the float model. All other layers make up
    for that table's errors, so it must not change after them. An encoder's layers, which read no tokens, have a pass of
    their own: each sample gives them far more rows than it gives the decoder's, and takes as much more space.
    """
    (subgraph,) = fitting.view.entry_subgraphs()
    (exact,) = fitting.context.evaluator.view(fitting.model).entry_subgraphs()
    solvable = _solvable(fitting, weights, {op.key: op for op in subgraph.ops})
    samples = fitting.context.fitting_samples
    from_tokens = closure(subgraph.inputs[-1:], Edges(subgraph).results)
    late = {op.key for op in subgraph.ops if not from_tokens.isdisjoint(op.operands)}
    if heads := {key: weight for key, weight in solvable.items() if weight.tables}:
        yield from _in_order(fitting, heads, [exact], samples[:_HEAD_WINDOWS], source=-1)
    for source, reads_tokens in ((0, False), (-1, True)):
        if own := {key: one for key, one in solvable.items() if key not in heads and (key in late) == reads_tokens}:
            yield from _in_order(fitting, own, [subgraph, exact], samples, source)


def _in_order(
    fitting: Fitting, weights: dict[str, Weight], graphs: list[Subgraph], samples: Subset, source: int
) -> Turns[Moments]:
    """The layers read what the first graph gives them, and should give what they do in the last.

    Their rows follow the steps of the input at the position `source`.
    """
    runner = fitting.context.runner
    samples = fitting.context.workload.cacheable(samples, graphs, weights)
    most_rows = max(op.input(0).size // op.input(1).shape[1] for op in graphs[0].ops if op.key in weights)
    size = min(max(_SHARD_ROWS // most_rows, 1), SHARD_SAMPLES)
    with ExitStack() as stack:
        caches = (ActivationCache(graph, runner, samples, shard_samples=size) for graph in graphs)
        sides = [_Side(graph, stack.enter_context(closing(cache))) for graph, cache in zip(graphs, caches, strict=True)]
        fills = [[fill_of(sample.calls[0].inputs[source]) for sample in shard] for shard in sides[0].cache.shards]
        # Layers that read one tensor, such as a gate and its up projection, have one Hessian.
        for _, group in itertools.groupby(weights, lambda key: sides[0].ops[key].input(0)):
            keys = list(group)
            values = [side.values_at(keys[0], is_alone=len(keys) == 1) for side in sides]
            moments = _summed(values[0], values[-1], fills, runner) if all(values) else None
            for key in keys:
                if moments:
                    yield weights[key], moments
                else:
                    fitting.skips.add(Skip.NOT_FINITE if all(values) else Skip.NO_ROWS, *weights[key].ops)


class _Side:
    """One of the two models, run up to a layer."""

    def __init__(self, graph: Subgraph, cache: ActivationCache) -> None:
        self.cache = cache
        self.ops = {op.key: op for op in graph.ops}
        self._edges = Edges(graph)

    def values_at(self, key: str, is_alone: bool) -> list[_Rows]:
        """What the layer reads and, if it is the only reader, the stream that its result is added to."""
        op = self.ops[key]
        self.cache.run_before(op)
        stream = _stream_of(op, self._edges) if is_alone else None
        tensors = itertools.takewhile(self.cache.holds, filter(None, (op.input(0), stream)))
        channels, width = op.input(1).shape
        return [partial(self._rows, tensor, size) for tensor, size in zip(tensors, (width, channels), strict=False)]

    def _rows(self, tensor: Tensor, width: int, shard: int) -> Array:
        return np.concatenate([value.reshape(-1, width) for value in self.cache.values(tensor, shard)])


def _solvable(fitting: Fitting, weights: Sequence[Weight], ops: dict[str, Op]) -> dict[str, Weight]:
    """By the key of each one's layer, in the view's order. The others are noted as skipped."""
    found = {}
    for weight in weights:
        user = weight.users[0]
        if user.twin.op.kind != "FULLY_CONNECTED" or weight.form is None:
            fitting.skips.add(Skip.NO_SOLVER, *weight.ops)
        elif user.twin.op.key not in ops:
            fitting.skips.add(Skip.NO_ROWS, *weight.ops)
        elif weight.tied or len(weight.users) > 1:
            fitting.skips.add(Skip.TIED if weight.tied else Skip.REPEATED, *weight.ops)
        elif own_grid(user.layer.weights.values, weight.form) is not None:
            fitting.skips.add(Skip.ON_A_GRID, *weight.ops)
        else:
            found[user.twin.op.key] = weight
    return {key: found[key] for key in ops if key in found}


def _stream_of(op: Op, edges: Edges) -> Tensor | None:
    result = op.output
    while (reader := edges.only_consumer(result)) and reader.kind == "RESHAPE":
        result = reader.output
    if not (reader and is_residual_sum(reader)) or op.activation or reader.activation:
        return None
    stream = next((tensor for tensor in reader.operands if tensor is not result), None)
    # A stream that is reshaped only for the sum is still in its former shape when the layer runs.
    while (
        stream and edges.only_consumer(stream) and (writer := edges.producer.get(stream)) and writer.kind == "RESHAPE"
    ):
        stream = writer.input(0)
    return stream


def _summed(rounded: list[_Rows], exact: list[_Rows], fills: list[list[Fill]], runner: Runner) -> Moments | None:
    """Each list has the layer's input and perhaps the stream, and `fills` are by shard. None unless all is finite."""
    has_stream = len(rounded) == len(exact) == 2

    def of_shard(shard: int) -> list[Array]:
        rows, errors = rounded[0](shard), exact[0](shard)
        errors -= rows
        lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        counts = row_weights(fills[shard], len(rows))
        limit = _LONGEST_ROW * np.median(lengths[counts > 0])
        shares = limit / np.maximum(lengths, limit) if limit > 0 else np.ones_like(lengths)
        shares = (shares * np.sqrt(counts))[:, None]
        rows *= shares
        sums = hessian_parts(rows[None])
        rows *= shares
        blocks = zip(np.array_split(rows, len(sums), axis=1), np.array_split(errors, len(sums), axis=1), strict=True)
        sums += [own.T @ error for own, error in blocks]
        return [*sums, rows.T @ (exact[1](shard) - rounded[1](shard))] if has_stream else sums

    shards = runner.map(of_shard, range(len(fills)))
    total = next(shards)
    for parts in shards:
        for matrix, part in zip(total, parts, strict=True):
            matrix += part
    if not all(np.isfinite(matrix).all() for matrix in total):
        return None
    stream_drift = total.pop() if has_stream else None
    count = len(total) // 2
    return Moments(ordered_blocks(total[:count]), total[count:], stream_drift)
