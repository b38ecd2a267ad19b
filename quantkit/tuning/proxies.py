"""Quick estimates of how accurate a state of the search would be.

A proxy evaluation rounds the weights to nearest, keeps the starting model's equalization and runs a few samples.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from quantkit.algorithms.algorithm import Candidate
from quantkit.formats.exporter import model_bytes
from quantkit.formats.programs import export_program
from quantkit.kernels import Array
from quantkit.kernels.measures import worst_db
from quantkit.tuning.importance import Draw, ImportanceSampler
from quantkit.tuning.space import SearchSpace, State
from quantkit.tuning.work import SearchWork

# In multiply-adds for one proxy evaluation: about a second of one core. The bounds on its samples keep a large model's
# figure steady and a small model's search quick.
_PROXY_WORK = 3e10
_MIN_SAMPLES = 16
_MAX_SAMPLES = 48
# It first runs this share of them, and stops there if that lands so far from the goal.
_FIRST_SHARE = 3
_CLEAR_DB = 2.5
# That is less exact, so it must save this much work, and more than loading the model again takes.
_LEAST_SAVING = 2e9


class Proxy(NamedTuple):
    db: float
    """By what the search steers by."""
    sqnr_db: float
    size_bytes: int
    is_rough: bool
    """Whether it stopped after the first few samples."""


class Proxies:
    def __init__(
        self,
        start: Candidate,
        space: SearchSpace,
        sampler: ImportanceSampler,
        work: SearchWork,
        allowed: float,
        spend: Callable[[float], object],
    ) -> None:
        """They may take `allowed` work in all. `spend` is told of each piece."""
        self.measured: dict[State, Proxy] = {}
        self.start_ratios: Array | None = None
        self._start = start
        self._space = space
        self._work = work
        self._left = allowed
        self._spend = spend
        count = min(max(int(_PROXY_WORK / work.sample), _MIN_SAMPLES), _MAX_SAMPLES)
        self._all = sampler.draw(count)
        self._few = sampler.draw(max(count // _FIRST_SHARE, _MIN_SAMPLES // 2))
        saving = (len(self._all) - len(self._few)) * work.sample
        self._stops_early = saving > max(work.loading, _LEAST_SAVING)
        self._shift_db = 0.0
        """What the few samples' figure lacks to that of all, for the starting model."""

    def unfitted(self, state: State) -> Candidate:
        """Fitted weights cancel the error of the layers before them, and would hide what raising those gains."""
        return Candidate.planned(self._start.planner, self._space.recipe(state), self._start.range_method)

    def db(self, state: State, goal: float | None = None) -> float | None:
        """With a `goal`, it is exact only near that. None if the work that is left does not pay for it."""
        if state and State() not in self.measured:
            self.db(State())
        known = self.measured.get(state)
        if known and (not known.is_rough or self._is_clear(known.db, goal)):
            return known.db
        if state and self._work.planning + self._work.proxy(self._space, state, len(self._all)) > self._left:
            return known.db if known else None
        self.measured[state] = self._measure(state, goal, tries_few=self._stops_early and not known)
        return self.measured[state].db

    @staticmethod
    def _is_clear(db: float, goal: float | None) -> bool:
        return goal is not None and abs(db - goal) > _CLEAR_DB

    def rough_ratios(self, state: State) -> Array:
        """On the first few samples alone."""
        with self._written(state) as run:
            return run(self._few)[0]

    def _measure(self, state: State, goal: float | None, tries_few: bool) -> Proxy:
        with self._written(state) as run:
            rough_db = math.nan
            if tries_few and (goal is not None or not state):
                _, rough = run(self._few)
                rough_db = rough.db + self._shift_db
                if state and self._is_clear(rough_db, goal):
                    return rough._replace(db=rough_db)
            ratios, proxy = run(self._all)
        if not state:
            self.start_ratios = ratios
            self._shift_db = proxy.db - rough_db if tries_few else 0.0
        return proxy

    @contextmanager
    def _written(self, state: State) -> Iterator[Callable[[Draw], tuple[Array, Proxy]]]:
        """Writes the state's model once, and yields a function that runs it on some samples."""
        evaluator = self._all.evaluator
        quantized = self.unfitted(state).quantized
        view = evaluator.view(quantized)
        program = export_program(view, evaluator.runner, "the quantized model")
        self._charge(self._work.planning)

        def run(draw: Draw) -> tuple[Array, Proxy]:
            self._charge(self._work.proxy(self._space, state, len(draw)))
            evaluation = draw.evaluator.evaluate(program)
            size = evaluation.size_bytes if view is quantized else len(model_bytes(quantized))
            ratios = draw.ratios(evaluation.errors)
            return ratios, Proxy(worst_db(ratios), draw.sqnr_db(evaluation.errors), size, draw is self._few)

        try:
            yield run
        finally:
            evaluator.runner.discard(program)

    def _charge(self, work: float) -> None:
        self._left -= work
        self._spend(work)
