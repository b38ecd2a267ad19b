"""Walks from the starting model to the cheapest one that meets the budgets on the search's samples.

A forecast orders the upgrades, drafts say how far along that order to go and which upgrades to undo, and a few
finished models, made exactly as `quantize` makes them, correct the drafts' aim.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from quantkit.algorithms.algorithm import Candidate
from quantkit.algorithms.improve import improve
from quantkit.evaluation.evaluator import Evaluator
from quantkit.job import Job
from quantkit.kernels.measures import worst_db
from quantkit.results.tuning import Trial
from quantkit.tuning.budgets import Budgets, Judgement, judge
from quantkit.tuning.clock import Clock
from quantkit.tuning.cost import Costs
from quantkit.tuning.drafts import Draft, Drafts
from quantkit.tuning.noises import measure_noises
from quantkit.tuning.panel import Panel
from quantkit.tuning.path import Forecast
from quantkit.tuning.samples import Split
from quantkit.tuning.upgrades import DYNAMIC, Ladder, State, Upgrade, raised_ops

# Finished models for one search: when to stop economizing, and when to stop trying.
_ROUNDS_TO_SAVE, _ROUNDS_TO_MEET = 4, 7
_CLOSE_ENOUGH_DB = 0.5
_LOWERINGS_MEASURED = 16
# An upgrade is undone on trial if the forecast misses the goal by no more than this.
_FORECAST_DOUBT_DB = 0.3
# The check and the verification take part of the time of one more finish.
_FINISHES_TO_END = 1.5


@dataclass(frozen=True, eq=False)
class Finished:
    state: State
    job: Job
    outcome: Candidate
    judgement: Judgement


class Search:
    def __init__(self, split: Split, budgets: Budgets, clock: Clock, advance: Callable[[int], object]) -> None:
        self._split, self._budgets, self._clock, self._advance = split, budgets, clock, advance
        self._drafted: dict[State, Draft] = {}
        self._walked: list[tuple[State, Draft | Finished]] = []
        self._finished: dict[State, Finished] = {}
        job = split.job
        searching = Evaluator(job.runner, job.reference, split.search, graph=job.model)
        self._evaluators = [searching, Evaluator(job.runner, job.reference, split.check, columns=searching.columns)]
        self._start = self._finish(State())
        self._panel = Panel(split.search, self._start.judgement.errors)
        self._ladder = Ladder(split.job, self._start.outcome, bits_only=not budgets.on_accuracy)
        self._costs = Costs(self._ladder, self._start.outcome.planner.network, self._start.judgement.size_bytes)

    def judge(self, outcome: Candidate, final: bool = False) -> Judgement:
        split = self._split
        unfitted = len(split.check) if final else split.unfitted
        return judge(self._evaluators[final], outcome.quantized, self._budgets, unfitted, len(split.check))

    def _finish(self, state: State) -> Finished:
        if state not in self._finished:
            start = self._split.job
            job = replace(
                start, recipe=self._ladder.recipe(state) if state else start.recipe, warnings=[*start.warnings]
            )
            with self._clock.finishing():
                outcome = improve(job)
                self._finished[state] = Finished(state, job, outcome, self.judge(outcome))
            self._walked.append((state, self._finished[state]))
            self._advance(1)
        return self._finished[state]

    @cached_property
    def _drafts(self) -> Drafts:
        return Drafts(self._split.job, self._start.outcome, self._panel)

    def _draft(self, state: State) -> Draft:
        if state not in self._drafted:
            self._drafted[state] = self._drafts.measure(self._ladder.recipe(state))
            self._walked.append((state, self._drafted[state]))
            self._advance(1)
        return self._drafted[state]

    def _is_late(self) -> bool:
        return self._clock.too_late_for(_FINISHES_TO_END)

    @cached_property
    def _forecast(self) -> Forecast | None:
        noises = measure_noises(self._split.job, self._start.outcome, self._ladder, self._panel, self._is_late)
        return Forecast(noises, self._costs) if noises else None

    def _fits(self, size: int) -> bool:
        return self._budgets.max_size is None or size <= self._budgets.max_size

    def best(self, better_than: Finished | None = None, by_db: float = 0.0) -> Finished:
        """The cheapest model that passes on the search's samples, or else the most accurate that fits."""
        if not self._fits(self._start.judgement.size_bytes):
            return self._start
        if not self._budgets.on_accuracy:
            self._fill_size()
            return self._most_accurate()
        floor = better_than.judgement.sqnr_db + by_db if better_than else None

        def slack(model: Finished) -> float:
            found = model.judgement
            return found.slack_db if floor is None else min(found.slack_db, found.sqnr_db - floor)

        self._close_in(better_than or self._start, slack)
        passing = [m for m in self._finished.values() if slack(m) >= 0 and self._fits(m.judgement.size_bytes)]
        return min(passing, key=lambda model: self._costs.of(model.state), default=self._most_accurate())

    def _most_accurate(self) -> Finished:
        fitting = [model for model in self._finished.values() if self._fits(model.judgement.size_bytes)]
        return max(fitting, key=lambda model: (model.judgement.slack_db, model.judgement.sqnr_db))

    def _close_in(self, latest: Finished, slack: Callable[[Finished], float]) -> None:
        if slack(latest) >= 0 or self._is_late() or not (forecast := self._forecast):
            return
        limit = budget = self._budgets.max_size
        path = forecast.path(limit)
        failed, passed = -math.inf, math.inf  # The drafts' figures for the models that did so.
        for done in range(_ROUNDS_TO_MEET):
            reached, room = self._draft(latest.state).sqnr_db, slack(latest)
            if limit and budget and (excess := latest.judgement.size_bytes - budget) > 0:
                limit = min(limit, int(self._costs.size(latest.state))) - excess
                path = forecast.path(limit)
            elif room >= 0:
                passed = min(passed, reached)
            else:
                failed = max(failed, reached)
            near = 0 <= room < _CLOSE_ENOUGH_DB or passed - failed < _CLOSE_ENOUGH_DB or done >= _ROUNDS_TO_SAVE
            if (passed < math.inf and near) or self._is_late():
                return
            # Each failure aims further past the mark, so that a few rounds are sure to reach it.
            goal = max(reached - room, failed) + _CLOSE_ENOUGH_DB / 2 * (2**done if passed == math.inf else 1)
            if passed < math.inf and not failed < reached - room < goal < passed:
                goal = (failed + passed) / 2
            state = self._lowered(forecast, self._first_reaching(path, goal), goal)
            if state in self._finished and (passed < math.inf or state == path[-1]):
                return
            latest = self._finish(state)

    def _first_reaching(self, path: list[State], goal: float) -> State:
        """The last state if none does. Cheap states come first, so the steps double before they halve."""

        def reaches(place: int) -> bool:
            return (path[place] not in self._drafted and self._is_late()) or self._draft(path[place]).sqnr_db >= goal

        low, high, last = 0, min(8, len(path) - 1), len(path) - 1
        while high < last and not reaches(high):
            low, high = high + 1, min(2 * high, last)
        return path[bisect.bisect_left(range(high), True, low, key=reaches)]

    def _lowered(self, forecast: Forecast, state: State, goal: float) -> State:
        """Undoes whatever the goal can do without, the best bargain first."""
        if self._is_late() or self._draft(state).sqnr_db < goal:
            return state
        tried: set[State] = set()
        for _ in range(_LOWERINGS_MEASURED):
            now, cost, offers = self._draft(state), self._costs.of(state), []
            for step, lower in self._steps_down(forecast, state):
                expected = worst_db(now.ratios + forecast.removed(lower, state))
                saved = -self._costs.change(state, lower, raised_ops(state ^ lower))[0]
                if step not in tried and saved > 0 and expected >= goal - _FORECAST_DOUBT_DB:
                    offers.append((saved / cost / (now.sqnr_db - expected + 0.01), step, lower))
            if not offers or self._is_late():
                break
            _, step, lower = max(offers, key=lambda offer: offer[0])
            tried.add(step)
            state = lower if self._draft(lower).sqnr_db >= goal else state
        return state

    def _steps_down(self, forecast: Forecast, state: State) -> list[tuple[State, State]]:
        """Each is what changes, and the state that results."""
        undone = [State([upgrade]) for upgrade in sorted(state) if upgrade.kind != DYNAMIC]
        dense = [Upgrade(key, DYNAMIC) for key in sorted(raised_ops(state)) if self._ladder.may_be_dynamic(key, state)]
        dynamic = [State(dense), *(State([upgrade]) for upgrade in dense)]
        return [(step, forecast.without(state, step)) for step in undone] + [(step, state | step) for step in dynamic]

    def _fill_size(self) -> None:
        limit = budget = self._budgets.max_size
        for _ in range(_ROUNDS_TO_SAVE):
            if limit is None or budget is None or self._is_late() or not self._forecast:
                return
            path = self._forecast.path(limit)
            for state in path[:: max(len(path) // 4, 1)]:  # For the trade-off that the user is shown.
                if not self._is_late():
                    self._draft(state)
            size = self._finish(path[-1]).judgement.size_bytes
            if size <= budget:
                return
            limit = int(self._costs.size(path[-1])) - (size - budget)

    def tradeoff(self, chosen: Finished) -> tuple[Trial, ...]:
        return tuple(
            Trial(
                raised_ops=len(raised_ops(state)),
                size_bytes=figures.size_bytes,
                cost=self._costs.of(state),
                sqnr_db=figures.sqnr_db,
                finished=isinstance(model, Finished),
                chosen=model is chosen,
            )
            for state, model in self._walked
            for figures in [model.judgement if isinstance(model, Finished) else model]
        )
