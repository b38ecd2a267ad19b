"""The first stages of `quantize`, done once for all the recipes of a sweep."""

import logging
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

from quantkit.calibration.calibrator import Calibrator
from quantkit.calibration.statistics import Observed
from quantkit.data.store import Kept, Shelf, Subset
from quantkit.errors import QuantkitError
from quantkit.evaluation.evaluator import Evaluator
from quantkit.graph.model import Model
from quantkit.pipeline.start import Opened, Prepared, calibrate_task, calibrator_of, evaluator_of, prepare_task
from quantkit.plan.requests import quantizes_activations
from quantkit.recipe import Recipe
from quantkit.runtime.program import Sample
from quantkit.tasks.calibrated import Calibrated
from quantkit.tasks.task import SearchNeeds

_log = logging.getLogger(__name__)

_COMMAND = "quantkit sweep"


class SharedStart:
    """Reads the samples once. Recipes that prepare the same float graph also share its statistics."""

    def __init__(self, opened: Opened, data: Any, recipes: Iterable[Recipe], needs: SearchNeeds) -> None:
        self._opened = opened
        self._data = data
        self._needs = needs
        self._evaluators: dict[Hashable, Evaluator] = {}
        task = opened.outputs.task
        graphs: dict[Hashable, Prepared] = {}
        for recipe in filter(quantizes_activations, recipes if task.calibrates_as_it_reads else ()):
            with suppress(QuantkitError):  # It is refused again when its turn comes.
                prepared = self.prepared(recipe)
                graphs.setdefault(_shape_of(prepared.model), prepared)
        first = next(iter(graphs.values()), None)
        self._first = _Repeatable.like(calibrator_of(first, task.program), len(graphs) > 1) if first else None
        self.samples = task.read(self._first, needs)
        self._observed: dict[Hashable, Mapping[str, Observed]] = {}
        if self._first:
            self._observed[next(iter(graphs))] = self._first.observed

    def prepared(self, recipe: Recipe) -> Prepared:
        """As `prepare_task` would give it. A language model's task depends on the scheme, so that is chosen again."""
        task = self._opened.outputs.task
        if task.model.buffers:
            return prepare_task(task.source, self._data, recipe, task.runner)
        return self._opened.prepared(replace(recipe, task=task.recipe.task))

    def calibrated(self, prepared: Prepared) -> Calibrated:
        """As `calibrate_task` would give it."""
        task = prepared.task
        if not task.calibrates_as_it_reads:
            return calibrate_task(prepared, _COMMAND, search=self._needs)
        shape = _shape_of(prepared.model)
        if shape not in self._evaluators:
            evaluator = evaluator_of(prepared, task.reference(prepared.model), self.samples)
            evaluator.caches = next(iter(self._evaluators.values()), evaluator).caches
            self._evaluators[shape] = evaluator
        observed = self._statistics(prepared, shape) if quantizes_activations(task.recipe) else {}
        given = frozenset([_COMMAND, "--data"])
        return Calibrated(task, prepared.model, observed, self.samples, self._evaluators[shape], given)

    def _statistics(self, prepared: Prepared, shape: Hashable) -> Mapping[str, Observed]:
        if shape not in self._observed:
            assert self._first
            _log.info("%s has other float ops, so those are calibrated too.", prepared.task.recipe.scheme)
            self._observed[shape] = self._first.repeat_on(calibrator_of(prepared, prepared.task.program))
        return self._observed[shape]


def _shape_of(model: Model) -> Hashable:
    """The same for two prepared forms of one model if they are the same graph, since keys name the passes' work."""
    return tuple((op.key, op.kind, *(tensor.key for tensor in (*op.operands, *op.outputs))) for op in model.ops())


@dataclass
class _Repeatable(Calibrator):
    """Can give another graph the same samples in the same order, on which the last bits of the statistics depend."""

    shelf: Shelf | None = None
    """None if no other graph will need them."""
    usual: list[Kept] = field(default_factory=list)
    held_out: list[Kept] = field(default_factory=list)

    @classmethod
    def like(cls, calibrator: Calibrator, keeps: bool) -> "_Repeatable":
        settings = {item.name: getattr(calibrator, item.name) for item in fields(calibrator)}
        return cls(**settings, shelf=Shelf(calibrator.runner.scratch_file) if keeps else None)

    def observe(self, samples: Iterable[Sample], count: int | None = None) -> None:
        super().observe(self._keeping(samples, self.usual), count)

    def observe_held_out(self, samples: Iterable[Sample]) -> None:
        super().observe_held_out(self._keeping(samples, self.held_out))

    def _keeping(self, samples: Iterable[Sample], kept: list[Kept]) -> Iterator[Sample]:
        for sample in samples:
            if self.shelf:
                kept.append(self.shelf.keep(sample))
            yield sample

    def repeat_on(self, other: Calibrator) -> Mapping[str, Observed]:
        other.observe(Subset(self.usual), len(self.usual))
        if self.held_out:
            other.observe_held_out(Subset(self.held_out))
        return other.observed
