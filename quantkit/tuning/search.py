"""Walks from the starting model to the cheapest one that meets a budget on the search's samples.

A forecast orders the precision changes. Proxy evaluations say how far along that order to go, and which changes to
undo. A few full evaluations, of models made as `quantize` makes them, correct the proxy.
Both `tune` and the rescue use it.
"""

import bisect
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from quantkit.algorithms.algorithm import Candidate
from quantkit.data.store import Subset
from quantkit.evaluation.errors import Errors
from quantkit.graph.model import Model
from quantkit.kernels.measures import worst_db
from quantkit.recipe import Recipe
from quantkit.results.tuning import Trial
from quantkit.tasks.calibrated import Calibrated
from quantkit.tuning.clock import Clock
from quantkit.tuning.cost import Costs
from quantkit.tuning.forecast import Forecast
from quantkit.tuning.importance import ImportanceSampler
from quantkit.tuning.proxy import Proxy, ProxyEvaluation
from quantkit.tuning.sensitivities import RoundingSensitivity, measure_sensitivities
from quantkit.tuning.space import ChangeKind, Freedom, PrecisionChange, SearchSpace, State, raised_ops

logger = logging.getLogger(__name__)

# A model this near the budget is not worth another round to make cheaper.
_CLOSE_ENOUGH_DB = 0.5
# A change is undone on trial if the forecast misses the goal by no more than this.
_FORECAST_DOUBT_DB = 0.3
# The time that must be left: one more full evaluation, and part of another for the check and the verification.
_RESERVED_EVALUATIONS = 1.5
# Most searches end within the first few states of the path, so that is where the proxy looks first.
_FIRST_PROBE = 8


class Judgement(Protocol):
    """How a model did on the search's samples."""

    @property
    def errors(self) -> Errors: ...

    @property
    def size_bytes(self) -> int: ...

    @property
    def slack_db(self) -> float:
        """About how much more error it could have and still meet the budget; negative if it misses."""


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """What a search may change, what it must keep to, and how much work it may do."""

    freedom: Freedom = field(default_factory=Freedom)
    on_accuracy: bool = True
    """False if the size is the only budget, so that the search fills it."""
    max_size: int | None = None
    worth: Callable[[float, float], float] | None = None
    """Rates a model by its SQNR and its cost. With it, the search may stop short of a dear budget."""
    rounds_to_save: int = 4
    """After so many full evaluations it stops looking for a cheaper one that passes."""
    max_rounds: int = 7
    lowerings: int = 16
    """How many proxy evaluations each round may spend on undoing changes."""
    sensitivity_work: float = 1e12
    """In multiply-adds. This is about a minute of one core."""


@dataclass(frozen=True, eq=False)
class FullEvaluation:
    state: State
    candidate: Candidate
    judgement: Judgement

    @property
    def sqnr_db(self) -> float:
        return self.judgement.errors.sqnr_db

    @property
    def size_bytes(self) -> int:
        return self.judgement.size_bytes


class Search:
    def __init__(
        self,
        calibrated: Calibrated,
        recipe: Recipe,
        samples: Subset,
        judge: Callable[[Model], Judgement],
        settings: SearchSettings,
        clock: Clock,
        advance: Callable[[int], object],
        start: FullEvaluation | None = None,
    ) -> None:
        """`judge` measures on `samples`. `start` is the model that the recipe gives, if that is at hand."""
        self.calibrated = calibrated
        self._recipe = recipe
        self._judge = judge
        self._settings = settings
        self._clock = clock
        self._advance = advance
        self._by_proxy: dict[State, ProxyEvaluation] = {}
        self._in_full: dict[State, FullEvaluation] = {start.state: start} if start else {}
        self._trials: list[tuple[State, ProxyEvaluation | FullEvaluation]] = list(self._in_full.items())
        self._start = self._evaluate_in_full(State())
        self._sampler = ImportanceSampler(calibrated.evaluator, samples, self._start.judgement.errors)
        self.space = SearchSpace(calibrated, self._start.candidate, settings.freedom)
        self.costs = Costs(self.space, self._start.candidate.planner.network, self._start.size_bytes)

    def best(self, better_than: FullEvaluation | None = None, by_db: float = 0.0) -> FullEvaluation:
        """The cheapest model that passes on the search's samples, or else the best of those that fit the size."""
        if not self._fits(self._start):
            return self._start
        if not self._settings.on_accuracy:
            self._fill_size()
            return self._best_short_of_budget()

        def slack(model: FullEvaluation) -> float:
            lead = model.sqnr_db - better_than.sqnr_db - by_db if better_than else math.inf
            return min(model.judgement.slack_db, lead)

        self._close_in(better_than or self._start, slack)
        passing = [model for model in self._in_full.values() if slack(model) >= 0 and self._fits(model)]
        return min(passing, key=lambda model: self.costs.of(model.state), default=self._best_short_of_budget())

    def by_proxy(self, state: State) -> ProxyEvaluation:
        if state not in self._by_proxy:
            self._by_proxy[state] = self._proxy.measure(self.space.recipe(state))
            self._note(state, self._by_proxy[state], "A proxy evaluation")
        return self._by_proxy[state]

    @cached_property
    def sensitivities(self) -> list[RoundingSensitivity]:
        work = self._settings.sensitivity_work
        return measure_sensitivities(
            self.calibrated.task, self._proxy.basis, self.space, self._sampler, work, self._is_late
        )

    @cached_property
    def forecast(self) -> Forecast | None:
        """None if no change is open."""
        return Forecast(self.sensitivities, self.costs) if any(item.needs for item in self.sensitivities) else None

    def tradeoff(self, chosen: FullEvaluation) -> tuple[Trial, ...]:
        """Every model that was measured, in order."""
        return tuple(
            Trial(
                raised_ops=len(raised_ops(state)),
                size_bytes=model.size_bytes,
                cost=self.costs.of(state),
                sqnr_db=model.sqnr_db,
                finished=isinstance(model, FullEvaluation),
                chosen=model is chosen,
            )
            for state, model in self._trials
        )

    def _evaluate_in_full(self, state: State) -> FullEvaluation:
        if state not in self._in_full:
            recipe = self.space.recipe(state) if state else self._recipe
            with self._clock.timing_evaluation():
                candidate = self.calibrated.quantized(recipe)
                self._in_full[state] = FullEvaluation(state, candidate, self._judge(candidate.quantized))
            self._note(state, self._in_full[state], "A full evaluation")
        return self._in_full[state]

    def _note(self, state: State, model: ProxyEvaluation | FullEvaluation, title: str) -> None:
        logger.info("%s with %d op(s) raised gives %.1f dB.", title, len(raised_ops(state)), model.sqnr_db)
        self._trials.append((state, model))
        self._advance(1)

    @cached_property
    def _proxy(self) -> Proxy:
        widest = self.space.recipe(self.space.all_activations())
        return Proxy(self.calibrated.task.view(self.calibrated.model), self._start.candidate, self._sampler, widest)

    def _is_late(self) -> bool:
        return self._clock.too_late_for(_RESERVED_EVALUATIONS)

    def _fits(self, model: FullEvaluation) -> bool:
        return self._settings.max_size is None or model.size_bytes <= self._settings.max_size

    def _best_short_of_budget(self) -> FullEvaluation:
        fitting = [model for model in self._in_full.values() if self._fits(model)]
        if worth := self._settings.worth:
            return max(fitting, key=lambda model: worth(model.sqnr_db, self.costs.of(model.state)))
        return max(fitting, key=lambda model: (model.judgement.slack_db, model.sqnr_db))

    def _close_in(self, latest: FullEvaluation, slack: Callable[[FullEvaluation], float]) -> None:
        """Evaluates models in full until one passes and is not much better than it needs to be."""
        if slack(latest) >= 0 or self._is_late() or not (forecast := self.forecast):
            return
        size_limit = self._settings.max_size
        path = forecast.path(size_limit)
        # The proxy's figures for the best model that failed, and for the worst that passed.
        failed = -math.inf
        passed = math.inf
        for done in range(self._settings.max_rounds):
            proxy_db = self.by_proxy(latest.state).sqnr_db
            room = slack(latest)
            if size_limit and not self._fits(latest):
                size_limit = min(size_limit, self._corrected_size_limit(latest))
                path = forecast.path(size_limit)
            elif room >= 0:
                passed = min(passed, proxy_db)
            else:
                failed = max(failed, proxy_db)

            has_passed = passed < math.inf
            is_near = 0 <= room < _CLOSE_ENOUGH_DB or passed - failed < _CLOSE_ENOUGH_DB
            if (has_passed and (is_near or done >= self._settings.rounds_to_save)) or self._is_late():
                return
            wanted = _next_goal(proxy_db - room, failed, passed, done)
            state, goal = self._aim(path, wanted, latest.sqnr_db - proxy_db)
            state = self._lowered(forecast, state, goal)
            is_the_end = has_passed or state == path[-1] or goal < wanted
            if state in self._in_full and is_the_end:
                return
            latest = self._evaluate_in_full(state)

    def _aim(self, path: list[State], goal: float, lead_db: float) -> tuple[State, float]:
        """The state to try next, and the SQNR that its proxy must keep while changes are undone.

        That is the first state to reach the goal, or else the last, unless an earlier one is worth more. A full
        evaluation is expected to be `lead_db` better than the proxy.
        """
        state = self._first_reaching(path, goal)
        if (worth := self._settings.worth) is None:
            return state, goal

        def rating(place: int) -> float:
            return worth(self.by_proxy(path[place]).sqnr_db + lead_db, self.costs.of(path[place]))

        last = path.index(state)
        # A state that reaches the goal wins unless stopping short is worth clearly more.
        best = _highest(rating, last)
        if best == last or (self.by_proxy(state).sqnr_db >= goal and rating(last) >= rating(best) - _CLOSE_ENOUGH_DB):
            best = last
        reached = self.by_proxy(path[best]).sqnr_db
        return path[best], goal if reached >= goal else reached - _FORECAST_DOUBT_DB

    def _first_reaching(self, path: list[State], goal: float) -> State:
        """The last state if none does. Cheap states come first, so the steps double before they halve."""

        def reaches(place: int) -> bool:
            no_time_to_look = path[place] not in self._by_proxy and self._is_late()
            return no_time_to_look or self.by_proxy(path[place]).sqnr_db >= goal

        last = len(path) - 1
        low = 0
        high = min(_FIRST_PROBE, last)
        while high < last and not reaches(high):
            low = high + 1
            high = min(2 * high, last)
        if high == last and not reaches(last):
            return path[last]
        return path[bisect.bisect_left(range(high), True, low, key=reaches)]

    def _lowered(self, forecast: Forecast, state: State, goal: float) -> State:
        """Undoes whatever the goal can do without, first what saves most for the SQNR that it loses."""
        if self._is_late() or self.by_proxy(state).sqnr_db < goal:
            return state
        tried: set[State] = set()
        for _ in range(self._settings.lowerings):
            now = self.by_proxy(state)
            offers = []
            for step in self._steps_down(state):
                lower = _stepped_down(forecast, state, step)
                expected = worst_db(now.ratios + forecast.removed(lower, state))
                saved = -self.costs.change(state, lower).cost
                if step not in tried and saved > 0 and expected >= goal - _FORECAST_DOUBT_DB:
                    # The hundredth of a decibel ranks the steps that lose nothing by what they save.
                    offers.append((saved / (now.sqnr_db - expected + 0.01), step))
            if not offers or self._is_late():
                break
            _, step = max(offers, key=lambda offer: offer[0])
            tried.add(step)
            lower = _stepped_down(forecast, state, step)
            if self.by_proxy(lower).sqnr_db >= goal:
                state = lower
        return state

    def _steps_down(self, state: State) -> list[State]:
        """Each is a change to undo, or dense layers to make dynamic."""
        undone = [State([change]) for change in sorted(state) if change.kind is not ChangeKind.DYNAMIC]
        dense = [key for key in sorted(raised_ops(state)) if self.space.may_be_dynamic(key, state)]
        each_dynamic = [State([PrecisionChange(key, ChangeKind.DYNAMIC)]) for key in dense]
        return [*undone, State().union(*each_dynamic), *each_dynamic]

    def _fill_size(self) -> None:
        """Takes as many changes as the size allows."""
        size_limit = self._settings.max_size
        for _ in range(self._settings.rounds_to_save):
            if self._is_late() or not self.forecast:
                return
            path = self.forecast.path(size_limit)
            for state in path[:: max(len(path) // 4, 1)]:  # For the trade-off that the user is shown.
                if not self._is_late():
                    self.by_proxy(state)
            model = self._evaluate_in_full(path[-1])
            if self._fits(model):
                return
            size_limit = self._corrected_size_limit(model)

    def _corrected_size_limit(self, too_large: FullEvaluation) -> int:
        """The estimated size to aim at, now that a real file has shown how far off the estimate is."""
        assert self._settings.max_size is not None
        return int(self.costs.size(too_large.state)) - (too_large.size_bytes - self._settings.max_size)


def _stepped_down(forecast: Forecast, state: State, step: State) -> State:
    return forecast.without(state, step) if step <= state else state | step


def _next_goal(estimate: float, failed: float, passed: float, rounds: int) -> float:
    """What the proxy should reach. `estimate` is its figure at which the last full evaluation would just pass."""
    if passed == math.inf:
        # Each failure aims further past the mark, so that a few rounds are sure to reach it.
        return max(estimate, failed) + _CLOSE_ENOUGH_DB / 2 * 2**rounds
    goal = max(estimate, failed) + _CLOSE_ENOUGH_DB / 2
    return goal if failed < estimate and goal < passed else (failed + passed) / 2


def _highest(rating: Callable[[int], float], last: int) -> int:
    """About where from 0 to `last` the rating peaks: the best power of two, then the best in the gaps beside it."""
    tried = sorted({0, last, *(2**power for power in range(last.bit_length()))})
    while True:
        best = max(tried, key=rating)
        index = tried.index(best)
        beside = tried[max(index - 1, 0) : index + 2]
        # Within an eighth of its place is near enough, since the lowerings trim what is left.
        fresh = {(best + other) // 2 for other in beside if abs(other - best) > max(best // 8, 1)}
        if not fresh:
            return best
        tried = sorted({*tried, *fresh})
