"""Tries an effort's algorithms in turn, and keeps or drops each by the task's measures on held-out samples."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.algorithms.algorithm import Algorithm, Candidate, Context, Declined
from quantkit.algorithms.efforts import Effort
from quantkit.data.splits import Splits
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evaluator import Evaluator
from quantkit.evaluation.scoring import require_values
from quantkit.kernels.measures import decibels
from quantkit.plan.advice import Adviser
from quantkit.plan.planner import Planner
from quantkit.plan.reasons import Reason
from quantkit.plan.refusals import refuse_if_unmet
from quantkit.progress import time_left_bar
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
        return decibels(self.errors.by_task.mean_ratio)

    def after(self, steps: Sequence[Step]) -> "Judged":
        """Takes all the steps so far, since a candidate that was planned anew has none."""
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
    is_blind = bool(len(samples.made_up))
    if is_blind:
        samples, evaluator = Splits(held=samples.made_up), evaluator.on(samples.made_up)
    elif not len(samples.fit):
        return plain
    start = judge(evaluator, plain)
    logger.info("With nearest rounding, the held-out samples give %.1f dB.", start.mean_db)

    def result_of(effort: str, kept: Splits) -> Judged:
        context = Context(planner.model, recipe, kept, evaluator, efforts[effort].workload)
        steps = efforts[effort].steps
        current = start
        with time_left_bar("Improving", sum(step.work for step in steps), evaluator.runner.progress) as advance:
            for step in steps:
                current = _try(context, current, step)
                advance(step.work)
        return current

    # BLAS gives other bits with another number of threads. A step that overflows is dropped like any that loses.
    with threadpool_limits(1), np.errstate(all="ignore"):
        best = result_of(recipe.effort, samples)
        if cheaper := efforts[recipe.effort].never_behind:
            best = _better(evaluator.on(samples.kept), result_of(cheaper, samples.at_effort(cheaper)), best)
    return replace(best.candidate, errors=None if is_blind else best.errors)


def _try(context: Context, current: Judged, algorithm: Algorithm) -> Judged:
    """The algorithm's candidate if that is kept, and otherwise the current model."""
    if algorithm.part_of and any(s.kept and s.name == algorithm.part_of.name for s in current.candidate.steps):
        return current
    try:
        candidate = algorithm.propose(context, current.candidate)
    except Declined as reason:
        logger.info("%s: not tried, since %s.", algorithm.name, reason)
        return current.after([*current.candidate.steps, Step(algorithm.name, False, 0.0, (Skipped(str(reason)),))])
    if candidate is None:
        logger.info("%s: the model has no use for it.", algorithm.name)
        return current

    judged = judge(context.evaluator, candidate)
    gains = judged.errors.by_task.mean_ratio < current.errors.by_task.mean_ratio
    kept = gains or (algorithm.trusted(context) and _loses_by_chance(judged, current))
    step = Step(algorithm.name, kept, judged.mean_db - current.mean_db, judged.candidate.skipped)
    logger.info("%s: %+.1f dB, %s.", step.name, step.gain_db, "kept" if kept else "dropped")
    return (judged if kept else current).after([*current.candidate.steps, step])


def _loses_by_chance(candidate: Judged, current: Judged) -> bool:
    """A paired test, on what each held-out sample adds to the error."""
    losses = (candidate.errors.by_task.shares() - current.errors.by_task.shares()).sum(axis=1)
    standard_error = losses.std() * np.sqrt(len(losses))
    is_small = current.mean_db - candidate.mean_db < _MAX_DOUBTFUL_LOSS_DB
    return is_small and bool(losses.sum() < _STANDARD_ERRORS * standard_error)


def _better(on_all: Evaluator, floor: Judged, other: Judged) -> Judged:
    """The other one only if it is not behind on the held-out samples, and has less error on all the samples.

    A few hard samples make most of the error, so the held-out ones alone would choose largely by chance. The rest
    flatter both about equally, since both were fitted to them.
    """
    if other.errors.by_task.db < floor.errors.by_task.db:
        return floor
    return min(floor, other, key=lambda item: on_all.evaluate(item.candidate.quantized).errors.by_task.mean_ratio)
