"""Finds the cheapest model that meets a budget on the search's samples. Both `tune` and the rescue use it.

1. Measure the error that each rounding causes.
2. Order the precision changes by the error that they remove for their cost, which gives a path of states.
3. Bisect the path with proxy evaluations, for the first state that is expected to meet the budget.
4. Evaluate that state in full. Unless it passes narrowly, correct what the proxy must reach and go back to 3.

A proxy evaluation rounds the weights to nearest, keeps the starting model's equalization and runs a few samples. A full
evaluation makes the model as `quantize` does, and runs all the search's samples.
"""

import bisect
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from quantkit.algorithms.algorithm import Candidate
from quantkit.data.store import Subset
from quantkit.diagnosis.attribution import Weigh
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evaluator import Evaluator
from quantkit.kernels.measures import worst_db
from quantkit.plan.work import model_work
from quantkit.results.tuning import Trial
from quantkit.tasks.calibrated import Calibrated
from quantkit.tuning.clock import Clock
from quantkit.tuning.cost import Costs
from quantkit.tuning.importance import ImportanceSampler
from quantkit.tuning.path import greedy_path
from quantkit.tuning.sensitivities import RoundingSensitivity, measure_sensitivities
from quantkit.tuning.space import DYNAMIC_DENSE, Freedom, SearchSpace, State, raised_ops

logger = logging.getLogger(__name__)

# Models that differ by less than this count as equally accurate. Another seed can move an SQNR by more.
TOLERANCE_DB = 0.5
# In multiply-adds for one proxy evaluation: about a second of one core. The bounds on its samples keep a large model's
# figure steady and a small model's search quick.
_PROXY_WORK = 3e10
_MIN_PROXY_SAMPLES = 16
_MAX_PROXY_SAMPLES = 48


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """What a search may change, what it must keep to, and how much work it may do."""

    freedom: Freedom = field(default_factory=Freedom)
    max_size: float = math.inf
    db_per_cost: float = 0.0
    """What one unit of cost must gain. Above 0, the search stops short of a budget that costs more than that."""
    max_rounds: int = 7
    """Each takes one full evaluation, which is most of the search's time."""
    rounds_to_save: int = 4
    """After so many, a model that passes ends the search even if a cheaper one might."""
    sensitivity_work: float = 1e12
    """In multiply-adds. This is about a minute of one core."""


@dataclass(frozen=True, eq=False)
class FullEvaluation:
    candidate: Candidate
    errors: Errors
    size_bytes: int
    slack_db: float
    """About how much more error it could have and still meet the budget; negative if it misses."""
    state: State = frozenset()

    @property
    def sqnr_db(self) -> float:
        return self.errors.sqnr_db


class Search:
    def __init__(
        self,
        calibrated: Calibrated,
        start: FullEvaluation,
        samples: Subset,
        evaluate: Callable[[Candidate], FullEvaluation],
        settings: SearchSettings,
        clock: Clock,
        advance: Callable[[int], object],
    ) -> None:
        """`evaluate` measures on `samples`, and gave `start`. `advance` counts the trials."""
        self.calibrated = calibrated
        self.space = SearchSpace(calibrated, start.candidate, settings.freedom)
        self.costs = Costs(self.space, start.candidate.planner.network, start.size_bytes)
        self._start = start
        self._evaluate = evaluate
        self._settings = settings
        self._clock = clock
        self._advance = advance
        self._sampler = ImportanceSampler(calibrated.evaluator, samples, start.errors)
        self._evaluated = {start.state: start}
        self._trials: dict[tuple[State, bool], Trial] = {}
        self._record(start.state, start.size_bytes, start.sqnr_db, in_full=True)

    def best(self, min_sqnr_db: float = -math.inf) -> FullEvaluation:
        """The cheapest model that meets the budget and has this SQNR, or else the closest that fits the size."""

        def slack(model: FullEvaluation) -> float:
            return min(model.slack_db, model.sqnr_db - min_sqnr_db)

        if not self._fitting():
            return self._start
        self._run_rounds(slack)
        if passing := [model for model in self._fitting() if slack(model) >= 0]:
            return min(passing, key=lambda model: self.costs.of(model.state))
        return max(self._fitting(), key=lambda model: (self._worth(model.slack_db, model.state), model.sqnr_db))

    def tradeoff(self, chosen: FullEvaluation) -> tuple[Trial, ...]:
        """Every model that was measured, in order."""
        return tuple(replace(trial, chosen=key == (chosen.state, True)) for key, trial in self._trials.items())

    @cached_property
    def sensitivities(self) -> list[RoundingSensitivity]:
        start = self._unfitted(State())
        work = self._settings.sensitivity_work
        return measure_sensitivities(self.calibrated.task, start, self.space, self._sampler, work, self._clock.is_late)

    def proxy_db(self, state: State) -> float:
        if (state, False) not in self._trials:
            evaluator, weigh = self._proxy
            evaluation = evaluator.evaluate(self._unfitted(state).quantized)
            self._record(state, evaluation.size_bytes, worst_db(weigh(evaluation.errors)), in_full=False)
        return self._trials[state, False].sqnr_db

    def _run_rounds(self, slack: Callable[[FullEvaluation], float]) -> None:
        """Evaluates models in full until one passes and is not much better than it needs to be."""
        failing = [model for model in self._fitting() if slack(model) < 0]
        if not failing or self._clock.is_late() or not any(item.needs for item in self.sensitivities):
            return
        latest = max(failing, key=lambda model: model.sqnr_db)
        spare_bytes = self._settings.max_size - self._start.size_bytes
        path = greedy_path(self.sensitivities, self.costs, spare_bytes)
        for rounds in range(self._settings.max_rounds):
            if (excess := latest.size_bytes - self._settings.max_size) > 0:
                # The estimate of the size was too low, so the next one must be lower by as much.
                spare_bytes = min(spare_bytes, self.costs.change(State(), latest.state).size_bytes - excess)
                path = greedy_path(self.sensitivities, self.costs, spare_bytes)
            # The proxy's figures for the best model that failed, and for the worst that passed.
            failed = max(self.proxy_db(model.state) for model in self._fitting() if slack(model) < 0)
            passed = min((self.proxy_db(m.state) for m in self._fitting() if slack(m) >= 0), default=math.inf)
            is_narrow = 0 <= slack(latest) < TOLERANCE_DB or passed - failed < TOLERANCE_DB
            if (passed < math.inf and (is_narrow or rounds >= self._settings.rounds_to_save)) or self._clock.is_late():
                return
            goal = _next_goal(self.proxy_db(latest.state) - slack(latest), failed, passed)
            state = self._choose(path, goal)
            if state in self._evaluated:
                return
            with self._clock.timing_evaluation():
                candidate = self.calibrated.quantized(self.space.recipe(state))
                latest = self._evaluated[state] = replace(self._evaluate(candidate), state=state)
            self._record(state, latest.size_bytes, latest.sqnr_db, in_full=True)

    def _choose(self, path: list[State], goal: float) -> State:
        """The first state whose proxy reaches the goal, or else the last, unless an earlier one is worth more."""

        def reaches(state: State) -> bool:
            return not self._clock.is_late() and self.proxy_db(state) >= goal

        last = bisect.bisect_left(path, True, hi=len(path) - 1, key=reaches)
        state = path[last]
        if self._settings.db_per_cost:
            # The first steps of the path gain most, so it is sampled most densely there.
            places = sorted({0, last, *(2**power for power in range(last.bit_length()))})
            shortlist = [path[place] for place in places]
            state = max(shortlist, key=lambda state: self._worth(self.proxy_db(state) - goal, state))
            if not reaches(state):
                # It stops short, so dynamic layers need only keep about what it has.
                goal = self.proxy_db(state) - TOLERANCE_DB
        dynamic = state | {DYNAMIC_DENSE}
        return dynamic if self.costs.of(dynamic) < self.costs.of(state) and reaches(dynamic) else state

    def _worth(self, slack_db: float, state: State) -> float:
        """In decibels. Accuracy beyond the budget is worth nothing."""
        return min(slack_db, 0) - self._settings.db_per_cost * self.costs.of(state)

    def _fitting(self) -> list[FullEvaluation]:
        return [model for model in self._evaluated.values() if model.size_bytes <= self._settings.max_size]

    def _unfitted(self, state: State) -> Candidate:
        """Fitted weights cancel the error of the layers before them, and would hide what raising those gains."""
        start = self._start.candidate
        return Candidate.planned(start.planner, self.space.recipe(state), start.range_method)

    @cached_property
    def _proxy(self) -> tuple[Evaluator, Weigh]:
        sample_work = model_work(self.calibrated.task.view(self.calibrated.model)) * self._sampler.calls
        return self._sampler.draw(min(max(int(_PROXY_WORK / sample_work), _MIN_PROXY_SAMPLES), _MAX_PROXY_SAMPLES))

    def _record(self, state: State, size_bytes: int, sqnr_db: float, in_full: bool) -> None:
        count = len(raised_ops(state))
        self._trials[state, in_full] = Trial(
            raised_ops=count, size_bytes=size_bytes, cost=self.costs.of(state), sqnr_db=sqnr_db, finished=in_full
        )
        logger.info(
            "A %s evaluation with %d op(s) raised gives %.1f dB.", "full" if in_full else "proxy", count, sqnr_db
        )
        self._advance(1)


def _next_goal(estimate: float, failed: float, passed: float) -> float:
    """What the proxy must reach next: a little above the estimate, or midway if that is outside the bracket.

    `estimate` is the proxy's figure at which the latest model would just pass.
    """
    goal = max(estimate, failed) + TOLERANCE_DB / 2
    return goal if passed == math.inf or (failed < estimate and goal < passed) else (failed + passed) / 2
