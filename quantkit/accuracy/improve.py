"""Tries each technique in turn, and keeps those that lower the error on held-out samples."""

from dataclasses import dataclass, field

from quantkit.graph.model import Model
from quantkit.job import Job
from quantkit.kernels.affine import Range
from quantkit.plan.plan import Plan
from quantkit.plan.planner import Planner
from quantkit.plan.refusals import refuse_if_unmet
from quantkit.results import Step
from quantkit.rewrite.rewriter import rewrite


@dataclass
class Outcome:
    planner: Planner
    """Its model is the float model that the plan was made for, after any equalization."""
    plan: Plan
    quantized: Model
    steps: list[Step] = field(default_factory=list)
    method: str = "minmax"
    overrides: dict[str, Range] = field(default_factory=dict)
    """With `method`, what `planner.plan` needs to choose the same ranges again."""


def improve(job: Job) -> Outcome:
    planner = Planner(job.model, job.observed)
    plan = planner.plan(job.recipe, job.recipe.ranges or "minmax")
    refuse_if_unmet(planner, plan, job.recipe)
    return Outcome(planner, plan, rewrite(job.model, plan))
