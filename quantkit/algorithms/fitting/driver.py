"""Walks a model's weights in running order, and fits each to what the layers before it now give.

Only one layer's rows and Hessian are in memory at a time, except for the layers that need the whole model replayed.
"""

import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from enum import Enum, auto

from quantkit.algorithms.algorithm import Candidate, Context
from quantkit.algorithms.fitting.activation_cache import ActivationCache
from quantkit.algorithms.fitting.rounding import cached_hessian, round_weight
from quantkit.algorithms.fitting.row_sources import CachedRows, ReplayedRows
from quantkit.algorithms.fitting.rows import Rows
from quantkit.algorithms.fitting.solve import correct_bias, fit_weight, pass_bias_on
from quantkit.algorithms.fitting.weights import Skip, Skips, User, Weight, weights_of
from quantkit.graph.model import Model, Subgraph, reachable
from quantkit.graph.pages import Spill
from quantkit.progress import progress_bar

logger = logging.getLogger(__name__)


class Fit(Enum):
    ROUNDING = auto()
    """GPTQ on the float model's activations, for the weights that cannot be fitted strictly in order."""
    ROUNDING_IN_ORDER = auto()
    """GPTQ alone, one Hessian at a time and with no bias added. It is the one that a large decoder can afford."""
    WEIGHTS = auto()
    """Refit, GPTQ and bias correction, on the quantized model's activations."""
    BIASES = auto()


def fit_model(context: Context, current: Candidate, fit: Fit) -> Iterator[Candidate]:
    """Yields a fitted copy of the candidate, unless it has no weights for that kind of fit."""
    driver = _Driver(context, current.planner.model, current.quantized.copy())
    weights = weights_of(driver.model, driver.quantized, current.plan, driver.skips, driver.idle)
    if fit is Fit.ROUNDING:
        weights = [weight for weight in weights if not driver.is_in_order(weight)]
    if not weights:
        return
    if fit is Fit.ROUNDING:
        driver.round(weights)
    elif fit is Fit.ROUNDING_IN_ORDER:
        driver.round_in_order(weights)
    else:
        driver.walk(weights, refit=fit is Fit.WEIGHTS)
    yield replace(current, quantized=driver.quantized, skipped=driver.skips.listed())


def _input_of(user: User) -> object:
    """Equal for the layers whose rows of data are the same."""
    return user.layer.data if user.layer.op.kind == "FULLY_CONNECTED" else user


def _by_block(weights: Sequence[Weight]) -> list[Sequence[Weight]]:
    """Cuts the weights where the shapes of their layers begin to repeat. Only the progress bar goes by it."""
    shapes = [weight.users[0].layer.weights.shape for weight in weights]
    half = len(shapes) // 2
    periods = (period for period in range(2, half + 1) if shapes[:half] == shapes[period : period + half])
    size = next(periods, max(len(shapes), 1))
    # The head, which follows the last whole block, counts as a block too.
    return [weights[start : start + size] for start in range(0, len(weights), size)]


class _Driver:
    def __init__(self, context: Context, model: Model, quantized: Model) -> None:
        self.model = model
        self.quantized = quantized
        self.skips = Skips()
        self._context = context
        entries = model.entry_subgraphs()
        self._cacheable = [] if context.job.reference.is_stateful else entries
        called = {call.entry for item in context.fitting_samples.items for call in item.sample.calls}
        self.idle = set(model.subgraphs) - set(reachable([entries[number] for number in called]))

    def is_in_order(self, weight: Weight) -> bool:
        """Whether it has one user, whose input is settled once the layers before it are."""
        return len(weight.users) == 1 and weight.users[0].subgraph in self._cacheable

    def round(self, weights: Sequence[Weight]) -> None:
        weights = self._replayable(weights)
        # Rounding needs no outputs, but the refit that follows does, and can then share this run.
        refit_follows = not any(user.subgraph in self._cacheable for weight in weights for user in weight.users)
        replay = self._replay(weights, with_outputs=refit_follows)
        for weight in weights:
            self._fit(weight, [replay.float_rows(user) for user in weight.users])

    def round_in_order(self, weights: Sequence[Weight]) -> None:
        """For the weights of the first entry point, which is a decoder's window."""
        source = self.model.subgraphs[0]
        own = []
        for weight in weights:
            if weight.users[0].subgraph is not source:
                self.skips.add(Skip.NO_ROWS, *weight.ops)
            elif weight.tied or len(weight.users) > 1:
                self.skips.add(Skip.TIED if weight.tied else Skip.REPEATED, *weight.ops)
            else:
                own.append(weight)
        runner = self._context.job.runner
        # Each Hessian comes from the layers before it as they are now rounded, which is what the layer will read.
        cache = ActivationCache(self.quantized.subgraphs[0], runner, self._context.fitting_samples.of_entry(0))
        blocks = _by_block(own)
        bar = progress_bar("Fitting", len(blocks), runner.progress, "blocks")
        with bar as advance, closing(Spill()) as spill:
            for number, block in enumerate(blocks, start=1):
                logger.info("Fitting block %d of %d.", number, len(blocks))
                # Layers that read one tensor, such as a gate and its up projection, have one Hessian.
                for _, readers in itertools.groupby(block, lambda weight: _input_of(weight.users[0])):
                    group = list(readers)
                    first = group[0].users[0].twin
                    cache.run_before(first.op)
                    hessian = cached_hessian(cache, first, runner)
                    for weight in group:
                        if reason := round_weight(weight, hessian, runner, spill):
                            self.skips.add(reason, *weight.ops)
                advance(1)
        cache.close()

    def walk(self, weights: Sequence[Weight], refit: bool) -> None:
        cached = [user for weight in weights for user in weight.users if user.subgraph in self._cacheable]
        replayed = self._replayable([w for w in weights if not any(u.subgraph in self._cacheable for u in w.users)])
        replay = self._replay(replayed, with_outputs=True)
        # The replayed weights are fitted in a few stages, so that the work grows only linearly with their number.
        stage_size = -(-len(replayed) // self._context.workload.replays)

        weight_of = {user: weight for weight in weights for user in weight.users}
        turns = [*cached, *(weight.users[0] for weight in replayed)]
        turns.sort(key=lambda user: user.place)
        runner = self._context.job.runner
        with self._caches(turns) as caches, progress_bar("Fitting", len(turns), runner.progress, "layers") as advance:
            for user in turns:
                weight = weight_of[user]
                if user.subgraph in self._cacheable:
                    cache = caches.get(user.subgraph)
                    self._fit_one_user(weight, user, cache.rows(user) if cache else None, refit)
                else:
                    if not replay.has_run(user):
                        stage = replayed[replayed.index(weight) :][:stage_size]
                        replay.run_quantized(self.quantized, [each for other in stage for each in other.users])
                    self._fit_all_users(weight, [replay.rows(each) for each in weight.users], refit)
                advance(1)

    def _fit_one_user(self, weight: Weight, user: User, rows: Rows | None, refit: bool) -> None:
        if refit and len(weight.users) == 1:
            self._fit(weight, [rows])
        elif refit:
            # The cache has already passed the other users, or has yet to reach them.
            self.skips.add(Skip.SHARED, *weight.ops)
        self._correct_bias(user, rows)
        if user is weight.users[0]:
            pass_bias_on(weight)

    def _fit_all_users(self, weight: Weight, rows: Sequence[Rows | None], refit: bool) -> None:
        if refit:
            self._fit(weight, rows)
        for user, own in zip(weight.users, rows, strict=True):
            self._correct_bias(user, own)
        pass_bias_on(weight)

    def _fit(self, weight: Weight, rows: Sequence[Rows | None]) -> None:
        found = [own for own in rows if own is not None]
        if weight.tied:
            reason: Skip | None = Skip.TIED
        elif len(found) < len(rows):
            reason = Skip.NO_ROWS
        else:
            reason = fit_weight(weight, found, self._context.workload.ridges)
        if reason:
            self.skips.add(reason, *weight.ops)

    def _correct_bias(self, user: User, rows: Rows | None) -> None:
        if reason := Skip.NO_ROWS if rows is None else correct_bias(user, rows):
            self.skips.add(reason, user.layer.op)

    def _replayable(self, weights: Sequence[Weight]) -> list[Weight]:
        """Those whose users' inputs have a fixed size. The others are noted as skipped."""
        fixed = []
        for weight in weights:
            if any(-1 in (user.layer.data.shape_signature or ())[1:] for user in weight.users):
                self.skips.add(Skip.VARYING_SIZE, *weight.ops)
            else:
                fixed.append(weight)
        return fixed

    def _replay(self, weights: Sequence[Weight], with_outputs: bool) -> ReplayedRows:
        replay = ReplayedRows(self._context, self.model, weights)
        if weights:
            replay.run_float(with_outputs)
        return replay

    @contextmanager
    def _caches(self, users: Sequence[User]) -> Iterator[dict[Subgraph, CachedRows]]:
        """One for each entry point that has both layers and samples."""
        caches = {}
        pairs = zip(self._cacheable, self.quantized.entry_subgraphs(), strict=False)
        finished = False
        try:
            for entry, (source, quantized) in enumerate(pairs):
                own = [user for user in users if user.subgraph is source]
                samples = self._context.fitting_samples.of_entry(entry)
                if own and len(samples):
                    caches[source] = CachedRows(self._context, source, quantized, own, samples)
            yield caches
            finished = True
        finally:
            for cache in caches.values():
                cache.close(finished)
