"""The sources of data for a fit. Each says in which order the weights are fitted, and to what."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np

from quantkit.algorithms.fitting.driver import Fitting, Turns
from quantkit.algorithms.fitting.row_sources import CachedRows, ReplayedRows
from quantkit.algorithms.fitting.rows import Rows
from quantkit.algorithms.fitting.shared import Skip, User, Weight
from quantkit.evaluation.activation_cache import ActivationCache
from quantkit.graph.model import Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.kernels.gptq import HessianBlock, hessian_parts, ordered_blocks
from quantkit.runtime.runner import Runner

# A decoder parks its attention on a few tokens, such as the first, whose activations are hundreds of times larger.
# Rows are scaled down to this many times the median length, or those few would be all that the Hessian describes.
_LONGEST_ROW = 3.0

RowsByUser = dict[User, Rows | None]
"""For some users of a weight. A user has None if no sample reached it."""


def float_rows(fitting: Fitting, weights: Sequence[Weight]) -> Turns[RowsByUser]:
    """What every user of each weight reads in the float model."""
    weights = _replayable(fitting, weights)
    # Rounding needs no outputs, but the refit that follows does, and can then share this run.
    refit_follows = not any(user.subgraph in fitting.stateless for weight in weights for user in weight.users)
    replay = ReplayedRows(fitting.context, fitting.model, weights, with_outputs=refit_follows)
    for weight in weights:
        yield weight, {user: replay.float_rows(user) for user in weight.users}


def quantized_rows(fitting: Fitting, weights: Sequence[Weight]) -> Turns[RowsByUser]:
    """What each layer reads in the quantized model and should give, in running order.

    A cache walks a stateless entry point once, so there each user of a shared weight has a turn of its own.
    """
    stateless = fitting.stateless
    cached = [user for weight in weights for user in weight.users if user.subgraph in stateless]
    replayed = _replayable(fitting, [weight for weight in weights if set(cached).isdisjoint(weight.users)])
    replay = ReplayedRows(fitting.context, fitting.model, replayed, with_outputs=True)
    # The replayed weights are fitted in a few stages, so that the work grows only linearly with their number.
    stage_size = -(-len(replayed) // fitting.context.workload.replays)
    weight_of = {user: weight for weight in weights for user in weight.users}
    turns = sorted([*cached, *(weight.users[0] for weight in replayed)], key=lambda user: user.place)
    with _caches(fitting, turns) as caches:
        for user in turns:
            weight = weight_of[user]
            if user.subgraph in stateless:
                cache = caches.get(user.subgraph)
                yield weight, {user: cache.rows(user) if cache else None}
                continue
            if not replay.has_run(user):
                stage = replayed[replayed.index(weight) :][:stage_size]
                replay.run_quantized(fitting.quantized, [each for other in stage for each in other.users])
            yield weight, {each: replay.rows(each) for each in weight.users}


def summed_hessians(fitting: Fitting, weights: Sequence[Weight]) -> Turns[list[HessianBlock]]:
    """The Hessian of each dense layer's input in the view, over all samples. It keeps no rows, so any size will do."""
    (subgraph,) = fitting.view.entry_subgraphs()
    ops = {op.key: op for op in subgraph.ops}
    own = []
    for weight in sorted(weights, key=lambda weight: weight.users[0].place):
        op = weight.users[0].twin.op
        if op.key not in ops:
            fitting.skips.add(Skip.NO_ROWS, *weight.ops)
        elif weight.tied or len(weight.users) > 1:
            fitting.skips.add(Skip.TIED if weight.tied else Skip.REPEATED, *weight.ops)
        elif op.kind != "FULLY_CONNECTED" or weight.form is None:
            fitting.skips.add(Skip.NO_SOLVER, *weight.ops)
        else:
            own.append((ops[op.key], weight))
    runner = fitting.context.runner
    with closing(ActivationCache(subgraph, runner, fitting.context.fitting_samples)) as cache:
        # Layers that read one tensor, such as a gate and its up projection, have one Hessian.
        for data, turns in itertools.groupby(own, lambda turn: turn[0].input(0)):
            readers = list(turns)
            cache.run_before(readers[0][0])
            hessian = _summed_hessian(cache, data, runner) if cache.holds(data) else None
            for _, weight in readers:
                if hessian:
                    yield weight, hessian
                else:
                    fitting.skips.add(Skip.NOT_FINITE if cache.holds(data) else Skip.NO_ROWS, *weight.ops)


def _summed_hessian(cache: ActivationCache, data: Tensor, runner: Runner) -> list[HessianBlock] | None:
    """None if it is not finite."""

    def of_shard(shard: int) -> list[Array]:
        rows = np.concatenate([value.reshape(-1, data.shape[-1]) for value in cache.values(data, shard)])
        lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        limit = _LONGEST_ROW * np.median(lengths)
        long = (lengths > limit) & (limit > 0)
        rows[long] *= (limit / lengths[long])[:, None]
        return hessian_parts(rows[None])

    shards = runner.map(of_shard, range(len(cache.shard_sizes)))
    total = next(shards)
    for parts in shards:
        for matrix, part in zip(total, parts, strict=True):
            matrix += part
    return ordered_blocks(total) if all(np.isfinite(matrix).all() for matrix in total) else None


def _replayable(fitting: Fitting, weights: Sequence[Weight]) -> list[Weight]:
    """Those whose users' inputs have a fixed size. The others are noted as skipped."""
    fixed = []
    for weight in weights:
        if any(-1 in (user.layer.data.shape_signature or ())[1:] for user in weight.users):
            fitting.skips.add(Skip.VARYING_SIZE, *weight.ops)
        else:
            fixed.append(weight)
    return fixed


@contextmanager
def _caches(fitting: Fitting, users: Sequence[User]) -> Iterator[dict[Subgraph, CachedRows]]:
    """One for each stateless entry point that has both layers and samples."""
    caches = {}
    pairs = zip(fitting.stateless, fitting.quantized.entry_subgraphs(), strict=False)
    finished = False
    try:
        for entry, (source, quantized) in enumerate(pairs):
            own = [user for user in users if user.subgraph is source]
            samples = fitting.context.fitting_samples.of_entry(entry)
            if own and len(samples):
                caches[source] = CachedRows(fitting.context, source, quantized, own, samples)
        yield caches
        finished = True
    finally:
        for cache in caches.values():
            cache.close(finished)
