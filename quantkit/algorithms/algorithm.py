"""The one signature of an algorithm: from the best model so far to a candidate that may be better."""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from quantkit.calibration.collect import Collected, collect
from quantkit.calibration.observers import Request
from quantkit.data.splits import Splits
from quantkit.data.store import Subset
from quantkit.evaluation.activation_cache import bytes_per_sample
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evaluator import Evaluator
from quantkit.graph.model import Model, Subgraph
from quantkit.ops.layers import Layer
from quantkit.plan.plan import Plan
from quantkit.plan.planner import Planner
from quantkit.recipe import Recipe
from quantkit.results.model import Skipped, Step
from quantkit.rewrite.rewriter import rewrite
from quantkit.runtime.runner import Runner

# However large the model or the layer, fewer than these would fit noise.
_MIN_SAMPLES = 48
_MIN_ROWS = 256
# However little disk space there is.
_MIN_CACHED = 4


@dataclass(frozen=True, eq=False)
class Candidate:
    """A quantized model, with what it was made from."""

    planner: Planner
    """Its model is the float model that the plan was made for, after any equalization."""
    recipe: Recipe
    plan: Plan
    quantized: Model
    range_method: str
    skipped: tuple[Skipped, ...] = ()
    """What the algorithm that proposed it had to leave out."""
    steps: tuple[Step, ...] = ()
    """The algorithms that were tried on the way to it."""
    errors: Errors | None = None
    """On the held-out samples, once it is the end result of an effort that measures."""

    @classmethod
    def planned(cls, planner: Planner, recipe: Recipe, range_method: str) -> "Candidate":
        """With every weight rounded to nearest."""
        plan = planner.plan(recipe, range_method)
        return cls(planner, recipe, plan, rewrite(planner.model, plan), range_method)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """How much work an algorithm may do. These are counts, never times, so the result is the same on any machine."""

    activations: float
    """The activation values that one pass may compute, which sets how many samples it takes."""
    rows: int
    """The most rows of data that a layer is fitted to."""
    row_values: float
    """The most input values in those rows, which bounds the memory."""
    products: float
    """The most multiplications for a layer's Hessian."""
    replays: int
    """How often a stateful or looping model is run again while it is fitted, to see what the fits so far changed."""
    cached_bytes: float = math.inf
    """The most disk space for the activations of a fit, which then takes fewer samples."""

    def sample_count(self, model: Model) -> int:
        per_sample = sum(tensor.size for op in model.ops() for tensor in op.outputs)
        return max(int(self.activations / max(per_sample, 1)), _MIN_SAMPLES)

    def cacheable(self, samples: Subset, graphs: Sequence[Subgraph], stops: Collection[str]) -> Subset:
        """Those whose activations there is space for, if each graph is run up to the ops with these keys in turn."""
        room = self.cached_bytes / max(sum(bytes_per_sample(graph, stops) for graph in graphs), 1)
        return samples[: int(max(min(room, len(samples)), _MIN_CACHED))]

    def row_count(self, layer: Layer, groups: int) -> int:
        by_memory = self.row_values / max(groups * layer.width, layer.channels)
        by_time = self.products / layer.width**2
        return int(max(min(self.rows, by_memory, by_time), _MIN_ROWS))


@dataclass(frozen=True)
class Context:
    model: Model
    """The simplified float model, before any algorithm changed it."""
    recipe: Recipe
    samples: Splits
    evaluator: Evaluator
    """On the held-out samples."""
    workload: Workload
    memo: dict[Hashable, Any] = field(default_factory=dict)
    """Findings about the float model that one algorithm leaves for the next."""

    @property
    def runner(self) -> Runner:
        return self.evaluator.runner

    @property
    def fitting_samples(self) -> Subset:
        return self.samples.fit[: self.workload.sample_count(self.model)]

    @property
    def statistics_samples(self) -> Subset:
        """Twice as many, since a pass that only observes costs about half as much as one that fits."""
        return self.samples.fit[: 2 * self.workload.sample_count(self.model)]

    def collect(self, model: Model, requests: Sequence[Request], samples: Subset) -> Collected:
        """One pass on the reference's kernels, or none if there are no requests."""
        if not requests:
            return {}
        reference = self.evaluator.reference
        return collect(model, requests, samples, self.runner, reference.entries, xnnpack=reference.xnnpack)

    def difference(self, before: Model, after: Model, count: int) -> Errors:
        """Between two float models that should compute the same, on so many samples."""
        evaluator = self.evaluator
        first, second = (evaluator.like_reference(evaluator.view(model)) for model in (before, after))
        on_first = evaluator.on((self.samples.fit + self.samples.held)[:count], first)
        on_first.cache_reference()  # So that no worker holds both models at once.
        errors = on_first.evaluate(second).errors
        self.runner.discard(first)
        self.runner.discard(second)
        return errors


class Declined(Exception):
    """Raised by an algorithm that should apply to the model but cannot. The text is the reason that users read."""


@dataclass(frozen=True)
class Algorithm:
    name: str
    """As the summary shows it."""
    propose: Callable[[Context, Candidate], Candidate | None]
    """It must not change the candidate that it is given. It returns None if the model has no use for it."""
    part_of: "Algorithm | None" = None
    """An earlier algorithm that includes this one. If that was kept, this is not tried."""
    trusted: Callable[[Context], bool] = lambda context: False
    """Whether it nearly always helps such a model. It is then dropped only for a loss beyond chance."""
    work: float = 1.0
    """About how long it takes beside the others, for the estimate of the time left."""
