"""Finds the cheapest model that meets a budget on the search's samples. Both `tune` and the rescue use it.

1. Measure the error that each rounding causes.
2. Order the precision changes by the error that they remove for their cost, which gives a path of states.
3. Bisect the path with proxy evaluations, for the first state that is expected to meet the budget.
4. Evaluate that state in full. Unless it passes narrowly, correct what the proxy must reach and go back to 3.

A full evaluation makes the model as `quantize` does, and runs all the search's samples.
"""

import bisect
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

from quantkit.algorithms.algorithm import Candidate
from quantkit.data.store import Subset
from quantkit.device.budgets import Fit
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.losses import Losses
from quantkit.kernels.measures import worst_db
from quantkit.progress import time_left_bar
from quantkit.results.tuning import Trial
from quantkit.tasks.calibrated import Calibrated
from quantkit.tuning.clock import Clock
from quantkit.tuning.cost import Costs
from quantkit.tuning.importance import ImportanceSampler
from quantkit.tuning.path import greedy_path
from quantkit.tuning.proxies import Proxies
from quantkit.tuning.sensitivities import (
    RoundingSensitivity,
    after_fitting,
    measure_sensitivities,
    predicted_ratios,
    remaining_db,
    without_float_weights,
)
from quantkit.tuning.space import (
    DYNAMIC_DENSE,
    WIDER_ACTIVATIONS,
    Freedom,
    PrecisionChange,
    SearchSpace,
    State,
    raised_ops,
)
from quantkit.tuning.work import SearchWork

logger = logging.getLogger(__name__)

# Models that differ by less than this count as equally accurate. Another seed can move an SQNR by more.
TOLERANCE_DB = 0.5
# Dynamic layers have rare large errors that a few samples may miss, so they must save this much of the cost.
_LEAST_SAVING = 0.01
# Each decibel of damage counts this many times more than one that only misses the budget.
_DAMAGE_WEIGHT = 3.0
# It looks about this many times as far along the path.
_BEYOND_THE_PREDICTION = 2
# About so many proxy evaluations go with each full one, and so many samples with each rounding that is ranked.
_PROXIES_IN_A_ROUND = 4
_SAMPLES_IN_A_RUN = 16
# How often a round may choose again, after a state that the device has no room for.
_MAX_VETOES = 8


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """What a search may change, what it must keep to, and how much work it may do."""

    freedom: Freedom = field(default_factory=Freedom)
    by_task: bool = True
    """Whether it steers by the task's measures, or else by the SQNR."""
    max_size: float = math.inf
    """A limit of the search's own. It keeps to the device's budgets in any case."""
    db_per_cost: float = 0.0
    """What one unit of cost must gain. Above 0, the search stops short of a budget that costs more than that."""
    damaged_under_db: float = math.inf
    """How far under the budget a model is damaged. A damaged model is no bargain, however cheap."""
    weights_at_fault_db: float = math.inf
    """Layers may get float weights only as far as the rounding of weights alone leaves the model under this."""
    max_rounds: int = 7
    """Each takes one full evaluation, which is most of the search's time."""
    rounds_to_save: int = 4
    """After so many, a model that passes ends the search even if a cheaper one might."""
    sensitivity_work: float = 1e12
    """In multiply-adds. This is about a minute of one core."""
    proxy_work: float = math.inf
    """Once that is spent, the sum of the sensitivities stands in for a proxy evaluation."""

    def losses(self, errors: Errors) -> Losses:
        return errors.by_task if self.by_task else errors.by_sqnr


@dataclass(frozen=True, eq=False)
class FullEvaluation:
    candidate: Candidate
    errors: Errors
    size_bytes: int
    slack_db: float
    """About how much more error it could have and still meet the budget; negative if it misses."""
    state: State = frozenset()


class Search:
    def __init__(
        self,
        calibrated: Calibrated,
        start: FullEvaluation,
        samples: Subset,
        evaluate: Callable[[Candidate], FullEvaluation],
        settings: SearchSettings,
        clock: Clock,
    ) -> None:
        """`evaluate` measures on `samples`, and gave `start`."""
        self.calibrated = calibrated
        self.space = SearchSpace(calibrated, start.candidate, settings.freedom)
        self.costs = Costs(self.space, start.candidate.planner.network, start.size_bytes)
        self.base = State()
        """The changes that every state of the path has."""
        self.start = start
        self._device = calibrated.device
        self._evaluate = evaluate
        self._settings = settings
        self._clock = clock
        self._advance: Callable[[float], object] = lambda work: None
        self._sampler = ImportanceSampler(calibrated.evaluator, samples, start.errors, settings.losses)
        self._work = SearchWork(calibrated, self._sampler.calls)
        self._evaluated = {start.state: start}
        self._fits: dict[State, Fit] = {}
        self._spare_bytes = math.inf
        self._barred: set[PrecisionChange] = set()
        """The changes that take more RAM than there is."""
        self._order: dict[tuple[State, bool], None] = {(start.state, True): None}

    def db(self, model: FullEvaluation) -> float:
        """By what the search steers by."""
        return self._settings.losses(model.errors).db

    @contextmanager
    def showing_progress(self, title: str, ranks: bool = True) -> Iterator[None]:
        """With an estimate of the time left. `ranks` says whether the roundings are likely to be ranked."""
        work, settings = self._work, self._settings
        ranking = min(settings.sensitivity_work, self._ranking_work)
        proxies = _PROXIES_IN_A_ROUND * (work.planning + work.proxy(self.space, State(), _SAMPLES_IN_A_RUN))
        a_round = self._full_work + min(proxies, settings.proxy_work)
        total = ranking + min(settings.rounds_to_save, settings.max_rounds) * a_round if ranks else self._full_work
        with time_left_bar(title, total, self.calibrated.task.runner.progress) as self._advance:
            yield

    @property
    def _ranking_work(self) -> float:
        return 2 * len(self.space.ops) * (self._work.loading + _SAMPLES_IN_A_RUN * self._work.sample)

    @property
    def _full_work(self) -> float:
        return self._work.making + len(self._sampler.samples) * self._work.sample

    def best(self, least_db: float = -math.inf) -> FullEvaluation:
        """The cheapest model that meets the budget and is this accurate, or else the closest that fits the size."""

        def slack(model: FullEvaluation) -> float:
            return min(model.slack_db, self.db(model) - least_db)

        if not self._fitting():
            return self.start
        self._run_rounds(slack)
        if passing := [model for model in self._fitting() if slack(model) >= 0]:
            return min(passing, key=lambda model: self.costs.of(model.state))
        return max(self._fitting(), key=lambda model: (self._worth(model.slack_db, model.state), self.db(model)))

    def in_full(self, state: State) -> FullEvaluation:
        if state not in self._evaluated:
            with self._clock.timing_evaluation():
                candidate = self.calibrated.quantized(self.space.recipe(state))
                self._evaluated[state] = replace(self._evaluate(candidate), state=state)
            self._fits.pop(state, None)  # Its own equalization may have added other ops than the start's.
            self._order[state, True] = None
            self._advance(self._full_work)
            found = self.db(self._evaluated[state])
            logger.info("A full evaluation with %d op(s) raised gives %.1f dB.", len(raised_ops(state)), found)
        return self._evaluated[state]

    def tradeoff(self, chosen: FullEvaluation) -> tuple[Trial, ...]:
        """Every model that was measured, in order."""
        trials = []
        for state, in_full in self._order:
            model = self._evaluated[state] if in_full else self.proxies.measured[state]
            trial = Trial(
                raised_ops=len(raised_ops(state)),
                size_bytes=model.size_bytes,
                cost=self.costs.of(state),
                sqnr_db=model.errors.sqnr_db if isinstance(model, FullEvaluation) else model.sqnr_db,
                finished=in_full,
                chosen=model is chosen,
            )
            trials.append(trial)
        return tuple(trials)

    @cached_property
    def _measured(self) -> list[RoundingSensitivity]:
        """With weights rounded to nearest."""
        start = self.proxies.unfitted(State())
        work = self._settings.sensitivity_work
        found = measure_sensitivities(self.calibrated.task, start, self.space, self._sampler, work, self._clock.is_late)
        self._advance(min(work, self._ranking_work))
        return found

    @cached_property
    def sensitivities(self) -> list[RoundingSensitivity]:
        """As they will be in a full evaluation."""
        is_fitted = len(self.calibrated.samples.fit) > 0
        found = after_fitting(self._measured) if is_fitted else self._measured
        return without_float_weights(found, self._settings.weights_at_fault_db)

    def _fitting_gain_db(self, state: State) -> float:
        """The more of a state's error comes from weights, the more a proxy understates it."""
        return remaining_db(self.sensitivities, state) - remaining_db(self._measured, state)

    def _proxy_db(self, state: State, goal: float | None = None) -> float:
        """With a `goal`, it is exact only near that."""
        gain_db = self._fitting_gain_db(state)
        found = self.proxies.db(state, None if goal is None else goal - gain_db)
        self._order |= dict.fromkeys((measured, False) for measured in self.proxies.measured)
        how = "The sensitivities" if found is None else "A proxy evaluation"
        if found is None:
            # Errors add only roughly, so the sum is corrected by the nearest state that was measured.
            near = min(self.proxies.measured, key=lambda other: len(other ^ state))
            found = self._predicted_db(state) - self._predicted_db(near) + self.proxies.measured[near].db
        logger.debug("%s, with %d op(s) raised: %.1f dB.", how, len(raised_ops(state)), found + gain_db)
        return found + gain_db

    def _predicted_db(self, state: State) -> float:
        """What a proxy evaluation would give."""
        assert self.proxies.start_ratios is not None
        return worst_db(predicted_ratios(self.proxies.start_ratios, self._measured, state))

    def _run_rounds(self, slack: Callable[[FullEvaluation], float]) -> None:
        """Evaluates models in full until one passes and is not much better than it needs to be."""
        failing = [model for model in self._fitting() if slack(model) < 0]
        if not failing or self._clock.is_late() or not any(item.needs for item in self.sensitivities):
            return
        latest = min(self._fitting(), key=lambda model: abs(slack(model)))
        self._spare_bytes = min(self._spare_bytes, self._spare_size(self.start))
        path = self._path()
        for rounds in range(self._settings.max_rounds):
            if not self._is_fitting(latest):
                path = self._path_without(latest.state, path, self._spare_size(latest))
            # The proxy's figures for the best model that failed, and for the worst that passed.
            failed = max(self._proxy_db(model.state) for model in self._fitting() if slack(model) < 0)
            passed = min((self._proxy_db(m.state) for m in self._fitting() if slack(m) >= 0), default=math.inf)
            is_narrow = 0 <= slack(latest) < TOLERANCE_DB or passed - failed < TOLERANCE_DB
            if (passed < math.inf and (is_narrow or rounds >= self._settings.rounds_to_save)) or self._clock.is_late():
                return
            goal = _next_goal(self._just_passing(latest, slack), failed, passed)
            state = self._choose(path, goal)
            for _ in range(_MAX_VETOES):
                if self.has_room_for(state):
                    break
                path = self._path_without(state, path, self._fit(state).spare_size)
                state = self._choose(path, goal)
            if state in self._evaluated or not self.has_room_for(state):
                return
            latest = self.in_full(state)

    def _path(self) -> list[State]:
        allowed = [item for item in self.sensitivities if self._barred.isdisjoint(item.needs or ())]
        return greedy_path(allowed, self.costs, self._spare_bytes, self.base)

    def _path_without(self, state: State, path: list[State], spare_size: float) -> list[State]:
        """A new path, after one of the last one's states turned out to be too large."""
        if spare_size < 0:
            # The estimate of the size was too low, so the next one must be lower by as much.
            self._spare_bytes = min(self._spare_bytes, self.costs.change(State(), state).size_bytes + spare_size)
        if self._device.max_ram and (fit := self._fit(state)).spare_ram < 0:
            wider = {change for change in state - self.base if change.kind in WIDER_ACTIVATIONS}
            crowding = {change for change in wider if change.at in fit.crowding}
            if not crowding:
                # Micro's records are to blame. They grow with every step, so the path ends where they pass the budget.
                earlier = [other for other in path if other < state]
                return earlier[: max(bisect.bisect_left(earlier, True, key=self._is_short_of_ram), 1)] or [self.base]
            self._barred |= crowding
        return self._path()

    def _is_short_of_ram(self, state: State) -> bool:
        return self._fit(state).spare_ram < 0

    def has_room_for(self, state: State) -> bool:
        """Whether the device has, once the steps that change no output are taken."""
        return not self._device.has_budgets or self._fit(state).met

    def _fit(self, state: State) -> Fit:
        """Fitting weights changes no size, so a state is weighed before it is evaluated in full."""
        if state not in self._fits:
            model = self._evaluated[state].candidate if state in self._evaluated else self.proxies.unfitted(state)
            self._fits[state] = self._device.trial(model.quantized, model.plan)
        return self._fits[state]

    def _spare_size(self, model: FullEvaluation) -> float:
        of_device = self._fit(model.state).spare_size if self._device.has_budgets else math.inf
        return min(self._settings.max_size - model.size_bytes, of_device)

    def _is_fitting(self, model: FullEvaluation) -> bool:
        return model.size_bytes <= self._settings.max_size and self.has_room_for(model.state)

    def _just_passing(self, latest: FullEvaluation, slack: Callable[[FullEvaluation], float]) -> float:
        """The proxy's figure at which a model like this one would just pass."""
        own = self._proxy_db(latest.state)
        spare = slack(latest)
        if spare > 0 and [model for model in self._fitting() if slack(model) < 0] == [self.start]:
            # Fitting may gain far more here than nearer the start, so the line between the two is the safer guide.
            spare *= min((own - self._proxy_db(self.start.state)) / (spare - slack(self.start)), 1)
        return own - spare

    def _choose(self, path: list[State], goal: float) -> State:
        """The first state whose proxy reaches the goal, or else the last, unless an earlier one is worth more."""

        def reaches(state: State) -> bool:
            return not self._clock.is_late() and self._proxy_db(state, goal) >= goal

        def predicted_worth(state: State) -> float:
            return self._worth(self._predicted_db(state) + self._fitting_gain_db(state) - goal, state)

        if self._settings.db_per_cost:
            # Far beyond the state that the sensitivities make worth most, none is worth a proxy evaluation.
            best = max(range(len(path)), key=lambda at: predicted_worth(path[at]))
            path = path[: _BEYOND_THE_PREDICTION * (best + _BEYOND_THE_PREDICTION)]
        last = bisect.bisect_left(path, True, hi=len(path) - 1, key=reaches)
        state = path[last]
        if self._settings.db_per_cost:
            # The first steps of the path gain most, so it is sampled most densely there.
            places = sorted({0, last, *(2**power for power in range(last.bit_length())), 3 * last // 4})
            shortlist = [path[place] for place in places]
            state = max(shortlist, key=lambda state: self._worth(self._proxy_db(state, goal) - goal, state))
            if not reaches(state):
                # It stops short, so dynamic layers need only keep about what it has.
                goal = self._proxy_db(state) - TOLERANCE_DB
        dynamic = state | {DYNAMIC_DENSE}
        if self.costs.of(dynamic) > self.costs.of(state) - _LEAST_SAVING or self._clock.is_late():
            return state
        # No sensitivity tells what dynamic layers lose, so only a measurement can allow them.
        return dynamic if reaches(dynamic) and dynamic in self.proxies.measured else state

    def _worth(self, slack_db: float, state: State) -> float:
        return self.worth(slack_db, self.costs.of(state))

    def worth(self, slack_db: float, cost: float) -> float:
        """In decibels. Accuracy beyond the budget is worth nothing."""
        damage_db = min(slack_db + self._settings.damaged_under_db, 0)
        return min(slack_db, 0) + _DAMAGE_WEIGHT * damage_db - self._settings.db_per_cost * cost

    def _fitting(self) -> list[FullEvaluation]:
        return [model for model in self._evaluated.values() if self._is_fitting(model)]

    @cached_property
    def proxies(self) -> Proxies:
        allowed = self._settings.proxy_work
        start = self.start.candidate
        return Proxies(start, self.space, self._sampler, self._work, allowed, lambda work: self._advance(work))


def _next_goal(estimate: float, failed: float, passed: float) -> float:
    """What the proxy must reach next: a little above the estimate, or midway if that is outside the bracket.

    `estimate` is the proxy's figure at which the latest model would just pass.
    """
    goal = max(estimate, failed) + TOLERANCE_DB / 2
    return goal if passed == math.inf or (failed < estimate and goal < passed) else (failed + passed) / 2
