"""A quantized model, with what it was made from."""

from dataclasses import dataclass, field

from quantkit.graph.model import Model
from quantkit.plan.plan import Plan
from quantkit.plan.planner import Planner
from quantkit.results.model import Step


@dataclass
class Outcome:
    planner: Planner
    """Its model is the float model that the plan was made for, after any equalization."""
    plan: Plan
    quantized: Model
    steps: list[Step] = field(default_factory=list)
    method: str = "minmax"
    """How the plan's ranges were chosen."""
