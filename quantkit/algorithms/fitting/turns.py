"""The sources of data for a fit. Each says in which order the weights are fitted, and to what."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from quantkit.algorithms.fitting.driver import Fitting, Turns
from quantkit.algorithms.fitting.row_sources import CachedRows, ReplayedRows
from quantkit.algorithms.fitting.rows import Rows
from quantkit.algorithms.fitting.shared import Skip, User, Weight
from quantkit.graph.model import Subgraph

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
                stops = {layer.op.key for user in own for layer in (user.layer, user.twin)}
                # The float model's cache may hold a layer's output beside its input, so it counts twice.
                samples = fitting.context.workload.cacheable(samples, [source, source, quantized], stops)
                caches[source] = CachedRows(fitting.context, source, quantized, own, samples)
        yield caches
        finished = True
    finally:
        for cache in caches.values():
            cache.close(finished)
