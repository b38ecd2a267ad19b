"""A simplified float model with its statistics and samples, from which any recipe's quantized model can be made."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from quantkit.algorithms.algorithm import Candidate
from quantkit.algorithms.improve import improve
from quantkit.calibration.statistics import Observed
from quantkit.data.splits import Splits
from quantkit.device.budgets import Device
from quantkit.evaluation.budget import Budget
from quantkit.evaluation.evaluator import Evaluator
from quantkit.graph.model import Model
from quantkit.plan.advice import Adviser
from quantkit.plan.planner import Planner
from quantkit.preparation import prepare
from quantkit.recipe import Recipe
from quantkit.tasks.task import Task


@dataclass(frozen=True)
class Calibrated:
    task: Task
    model: Model
    observed: Mapping[str, Observed]
    """The statistics, by tensor key."""
    samples: Splits
    evaluator: Evaluator
    """On the held-out samples. Every stage shares it, so that the float model runs on them only once."""
    given: frozenset[str]
    """The command and the flags that the user gave, which no advice should name."""
    budget: Budget = field(default_factory=Budget)
    """The accuracy that the finished file is scored by and checked against. It changes no file."""

    @cached_property
    def checking(self) -> Evaluator:
        """On the samples that give the figures."""
        return self.evaluator.on(self.samples.checked)

    @property
    def device(self) -> Device:
        return Device.of(self.task.recipe, self.task.runner, self.task.source.beside_bytes)

    def with_scheme(self, scheme: str) -> "Calibrated":
        """The same model and samples, as a run with a scheme that needs no statistics would have prepared them."""
        task = replace(self.task, recipe=replace(self.task.recipe, scheme=scheme))
        return replace(self, task=task, model=prepare(task.model, task.recipe, task.runner), observed={})

    def adviser(self, recipe: Recipe) -> Adviser:
        return Adviser(recipe, self.given)

    def quantized(self, recipe: Recipe) -> Candidate:
        """The most accurate model that the task's algorithms find at the recipe's effort."""
        planner = Planner(self.model, self.observed)
        return improve(planner, self.adviser(recipe), self.task.efforts, self.samples, self.evaluator)
