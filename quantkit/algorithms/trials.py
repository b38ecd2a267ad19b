"""Tries each technique in turn, and keeps those that lower the error on held-out samples."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace

from quantkit.algorithms.effort import EFFORTS
from quantkit.algorithms.equalization import equalize
from quantkit.algorithms.outcome import Outcome
from quantkit.algorithms.pooled import pooled_layers, round_pooled
from quantkit.algorithms.sequential import fit_in_order, layer_pairs
from quantkit.evaluation.evaluator import Evaluator
from quantkit.job import Job
from quantkit.kernels.measures import decibels
from quantkit.observe.statistics import observe_model
from quantkit.plan.planner import Planner
from quantkit.recipe import Recipe
from quantkit.results.model import Step
from quantkit.rewrite.rewriter import rewrite

# Equalization that changes the float outputs by more than this has not kept the function.
_SAME_FUNCTION_DB = 60.0
_SAME_FUNCTION_SAMPLES = 4
# With fewer samples to fit to, ranges are taken over the held-out ones as well.
_ENOUGH_FOR_RANGES = 96
_EQUALIZATION = "channel equalization"


def _planned(planner: Planner, recipe: Recipe, method: str) -> Outcome:
    plan = planner.plan(recipe, method)
    return Outcome(planner, plan, rewrite(planner.model, plan), method=method)


class Trials:
    def __init__(self, job: Job, plain: Outcome) -> None:
        self._job, self._effort = job, EFFORTS[job.recipe.effort]
        self._count = self._effort.sample_count(job.model)
        self._best, self._error = plain, job.evaluator().evaluate(plain.quantized).errors.mean_ratio
        self._steps: list[Step] = []
        self._is_recurrent = job.reference.state != "none" or bool(job.recipe.feedback)

    def run(self) -> Outcome:
        if not self._best.plan.written:
            return self._finish()
        self._try("ranges of least error", self._other_ranges(self._best.planner))
        if self._effort.finishes_rivals:
            return self._best_of_rivals()
        self._try(_EQUALIZATION, self._equalized())
        return self._finish()

    def _best_of_rivals(self) -> Outcome:
        """How well a model can be fitted shows only afterwards."""
        leader: tuple[float, Outcome] | None = None
        for by_activity in (False, True):
            rival = copy.copy(self)
            rival._steps = [*self._steps]
            if rival._try(_EQUALIZATION, self._equalized(by_activity), always=True):
                outcome = rival._finish()
                leader = leader if leader and leader[0] <= rival._error else (rival._error, outcome)
        place, plain = len(self._steps), self._finish()
        if leader is None:
            return plain
        if leader[0] < self._error:
            return leader[1]
        plain.steps.insert(place, Step(_EQUALIZATION, False, decibels(leader[0]) - decibels(self._error)))
        return plain

    def _finish(self) -> Outcome:
        self._try("compensated rounding", self._rounded())
        if not self._try("refit and compensated rounding", self._fitted(weights=True)):
            self._try("bias correction", self._fitted(weights=False))
        return replace(self._best, steps=self._steps)

    def _try(self, name: str, candidates: Iterable[Outcome], always: bool = False) -> bool:
        """Keeps the best candidate if it beats what there is. With no candidate, the step does not apply."""
        scored = (
            (self._job.evaluator().evaluate(candidate.quantized).errors.mean_ratio, candidate)
            for candidate in candidates
        )
        error, candidate = min(scored, key=lambda pair: pair[0], default=(0.0, None))
        if candidate is None:
            return False
        kept = always or error < self._error
        self._steps.append(Step(name, kept, decibels(error) - decibels(self._error)))
        if kept:
            self._best, self._error = candidate, error
        return kept

    def _other_ranges(self, planner: Planner) -> Iterator[Outcome]:
        if self._job.recipe.ranges is None:
            yield _planned(planner, self._job.recipe, "mse")

    def _equalized(self, by_activity: bool = False) -> Iterator[Outcome]:
        job, samples = self._job, self._job.fit[: 2 * self._count]
        equalized = equalize(job, self._best.plan, samples, by_activity)
        if equalized is None:
            return
        check = Evaluator(job.runner, job.reference, iter(samples[:_SAME_FUNCTION_SAMPLES]))
        if decibels(check.evaluate(equalized.model).errors.mean_ratio) < _SAME_FUNCTION_DB:
            return
        samples = samples if len(samples) >= _ENOUGH_FOR_RANGES else job.kept
        observed = observe_model(
            equalized.model, job.runner, samples, len(samples), histograms=True, feedback=job.recipe.feedback
        )
        # A branch that these samples missed keeps what all the samples showed; equalization stays out of branches.
        planner = Planner(equalized.model, job.observed | observed, equalized.float_ops)
        for method in [job.recipe.ranges] if job.recipe.ranges else ["mse", "minmax"]:
            yield _planned(planner, job.recipe, method)

    def _rounded(self) -> Iterator[Outcome]:
        best, quantized = self._best, self._best.quantized.copy()
        if groups := pooled_layers(best.planner.model, quantized, in_order=not self._is_recurrent):
            round_pooled(self._job, best.planner.model, best.plan, groups, self._job.fit[: self._count], self._effort)
            yield replace(best, quantized=quantized)

    def _fitted(self, *, weights: bool) -> Iterator[Outcome]:
        best, quantized = self._best, self._best.quantized.copy()
        model, samples = best.planner.model, self._job.fit[: self._count]
        entries = zip(model.entry_subgraphs(), quantized.entry_subgraphs(), strict=True)
        if not self._is_recurrent and any(any(layer_pairs(*pair)) for pair in entries):
            fit_in_order(model, quantized, best.plan, self._job.runner, samples, self._effort, weights=weights)
            yield replace(best, quantized=quantized)
