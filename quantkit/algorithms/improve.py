"""Tries an effort's algorithms in turn, and keeps or drops each by the error on held-out samples."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.algorithms.algorithm import Algorithm, Candidate, Context, Declined
from quantkit.algorithms.efforts import Effort, Rivals
from quantkit.calibration.collect import Collected
from quantkit.data.splits import Splits
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evaluator import Evaluator
from quantkit.evaluation.scoring import require_values
from quantkit.kernels.measures import decibels
from quantkit.plan.advice import Adviser
from quantkit.plan.planner import Planner
from quantkit.plan.reasons import Reason
from quantkit.plan.refusals import refuse_if_unmet
from quantkit.results.model import Skipped, Step
from quantkit.rewrite.rewriter import rewrite

logger = logging.getLogger(__name__)

# A trusted algorithm is dropped if it loses by this many standard errors. With none, one hard sample can cost a model
# every technique.
_STANDARD_ERRORS = 1.5
# A loss that comes from one sample alone is always within that, so its size has a limit too.
_MAX_DOUBTFUL_LOSS_DB = 3.0


@dataclass(frozen=True, eq=False)
class Judged:
    candidate: Candidate
    errors: Errors
    """On the held-out samples."""

    @property
    def mean_db(self) -> float:
        return decibels(self.errors.mean_ratio)

    def after(self, steps: Sequence[Step]) -> "Judged":
        return replace(self, candidate=replace(self.candidate, steps=tuple(steps), skipped=()))


def judge(evaluator: Evaluator, candidate: Candidate) -> Judged:
    return Judged(candidate, evaluator.evaluate(candidate.quantized).errors)


def improve(
    planner: Planner, adviser: Adviser, efforts: Mapping[str, Effort], samples: Splits, evaluator: Evaluator
) -> Candidate:
    """For the adviser's recipe. With no samples to fit to, every weight is rounded to nearest."""
    from threadpoolctl import threadpool_limits

    recipe = adviser.recipe
    method = recipe.ranges or "minmax"
    plan = planner.plan(recipe, method)
    if len(samples.held) and all(choice.reason is Reason.NEVER_RAN for choice in plan.choices.values()):
        # No range is known, most likely since the float model gives only NaN. That is the cause to name.
        require_values(evaluator.evaluate(evaluator.reference).errors)
    refuse_if_unmet(planner, plan, adviser)
    plain = Candidate(planner, recipe, plan, rewrite(planner.model, plan), method)
    if not len(samples.fit):
        return plain
    start = judge(evaluator, plain)
    logger.info("With nearest rounding, the held-out samples give %.1f dB.", start.mean_db)

    def results_of(effort: str, kept: Splits) -> list[Judged]:
        context = Context(planner.model, recipe, kept, evaluator, efforts[effort].workload)
        return list(_run(context, efforts[effort].steps, start))

    # BLAS gives other bits with another number of threads. A step that overflows is dropped like any that loses.
    with threadpool_limits(1), np.errstate(all="ignore"):
        finalists = results_of(recipe.effort, samples)
        cheaper = efforts[recipe.effort].never_behind
        floor = results_of(cheaper, samples.at_effort(cheaper))[0] if cheaper else None
    best = _choose(evaluator.on(samples.fit), finalists, floor)
    return replace(best.candidate, errors=best.errors)


def _run(context: Context, steps: Sequence[Algorithm | Rivals], current: Judged) -> Iterator[Judged]:
    """The end result of the steps, or several where they have rivals."""
    for place, step in enumerate(steps):
        if isinstance(step, Rivals):
            yield from _run_rivals(context, step, steps[place + 1 :], current)
            return
        kept = {done.name for done in current.candidate.steps if done.kept}
        is_done = step.part_of is not None and step.part_of.name in kept
        if not is_done and step.applies(context, current.candidate):
            current = _try(context, step, current, _statistics(context, [step], current.candidate))
    yield current


def _run_rivals(context: Context, rivals: Rivals, rest: Sequence[Algorithm | Rivals], start: Judged) -> list[Judged]:
    statistics = _statistics(context, rivals.algorithms, start.candidate)
    place = len(start.candidate.steps)
    ends: list[Judged] = []
    dropped: tuple[Step, ...] = ()
    for algorithm in rivals.algorithms:
        tried = _try(context, algorithm, start, statistics, keep_anyway=True)
        step = tried.candidate.steps[place:]
        dropped = step or dropped
        if step and step[0].kept:
            ends += _run(context, rest, tried)

    (without,) = _run(context, rest, start)
    if ends:
        # Where the step is left out, its gain is what it did to the end result.
        gain_db = max(end.mean_db for end in ends) - without.mean_db
        dropped = (Step(rivals.algorithms[0].name, False, gain_db),)
    steps = without.candidate.steps
    return [without.after([*steps[:place], *dropped, *steps[place:]]), *ends]


def _statistics(context: Context, algorithms: Sequence[Algorithm], current: Candidate) -> Collected:
    """All that the algorithms need, in one pass."""
    requests = [request for algorithm in algorithms for request in algorithm.statistics(current)]
    return context.collect(current.planner.model, requests, algorithms[0].samples(context))


def _try(
    context: Context, algorithm: Algorithm, current: Judged, statistics: Collected, keep_anyway: bool = False
) -> Judged:
    """The algorithm's best candidate if that is kept, and otherwise the current model."""
    try:
        candidates = algorithm.propose(context, current.candidate, statistics)
        judged = (judge(context.evaluator, candidate) for candidate in candidates)
        best = min(judged, key=lambda item: item.errors.mean_ratio, default=None)
    except Declined as reason:
        logger.info("%s: not tried, since %s.", algorithm.name, reason)
        return current.after([*current.candidate.steps, Step(algorithm.name, False, 0.0, (Skipped(str(reason)),))])
    if best is None:
        logger.info("%s: the model has no use for it.", algorithm.name)
        return current

    gains = best.errors.mean_ratio < current.errors.mean_ratio
    kept = keep_anyway or gains or (algorithm.trusted(context) and _loses_by_chance(best, current))
    step = Step(algorithm.name, kept, best.mean_db - current.mean_db, best.candidate.skipped)
    logger.info("%s: %+.1f dB, %s.", step.name, step.gain_db, "kept" if kept else "dropped")
    return (best if kept else current).after([*current.candidate.steps, step])


def _loses_by_chance(candidate: Judged, current: Judged) -> bool:
    """A paired test, on what each held-out sample adds to the error."""
    losses = (candidate.errors.shares() - current.errors.shares()).sum(axis=1)
    standard_error = losses.std() * np.sqrt(len(losses))
    is_small = current.mean_db - candidate.mean_db < _MAX_DOUBTFUL_LOSS_DB
    return is_small and bool(losses.sum() < _STANDARD_ERRORS * standard_error)


def _choose(fitted: Evaluator, finalists: list[Judged], floor: Judged | None) -> Judged:
    """The finalist with the least error on all the samples, among those not behind the floor on the held-out ones.

    A few hard samples make most of the error, so the held-out ones alone would choose largely by chance. The others
    flatter every finalist about equally, since all were fitted to them.
    """
    if floor is not None:
        finalists = [floor, *(item for item in finalists if item.errors.sqnr_db >= floor.errors.sqnr_db)]
    if len(finalists) == 1:
        return finalists[0]
    ratios = [item.errors.joined(fitted.evaluate(item.candidate.quantized).errors).mean_ratio for item in finalists]
    for item, ratio in zip(finalists, ratios, strict=True):
        logger.info("A finalist gives %.1f dB on the held-out samples, and %.1f on all.", item.mean_db, decibels(ratio))
    return finalists[int(np.argmin(ratios))]
