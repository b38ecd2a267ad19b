"""From a simplified model, its statistics and a recipe to a plan: precisions first, then ranges, then scales."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from quantkit.calibration.statistics import Observed
from quantkit.graph.model import Model, Op
from quantkit.kernels.affine import Range
from quantkit.plan.advice import Adviser
from quantkit.plan.choices import choices_of
from quantkit.plan.nodes import Network
from quantkit.plan.plan import Choice, Plan
from quantkit.plan.precisions import Precisions, choose_precisions
from quantkit.plan.ranges import chosen_ranges, exact_ranges
from quantkit.plan.requests import OpRequest, needs_ranges, requests_of
from quantkit.plan.scales import Scales, choose_scales
from quantkit.plan.warnings import plan_warnings
from quantkit.recipe import Recipe
from quantkit.targets.catalog import target_of


class Planner:
    """Holds what does not depend on the recipe, so that a search can make many plans cheaply."""

    def __init__(self, model: Model, observed: Mapping[str, Observed], gains: Mapping[str, str] | None = None) -> None:
        """`gains` are the ops that an algorithm added to rescale channels, by key, with their precisions."""
        self.model = model
        self.observed = observed
        self.gains = gains or {}
        self.network = Network(model)

    @cached_property
    def exact(self) -> dict[str, Range]:
        """The extremes of each tensor, before any clipping."""
        return exact_ranges(self.network, self.observed)

    def precisions(self, recipe: Recipe) -> Precisions:
        return self._precisions(recipe, self._requests(recipe))

    def _requests(self, recipe: Recipe) -> dict[Op, OpRequest]:
        """A gain is tiny and a whole tensor passes through it, so it never gets fewer than 8 bits."""
        requests = requests_of(self.model, recipe).items()
        return {op: replace(asked, weight_bits=8) if op.key in self.gains else asked for op, asked in requests}

    def _precisions(self, recipe: Recipe, requests: Mapping[Op, OpRequest]) -> Precisions:
        ranges = self.exact if needs_ranges(recipe) else {}
        return choose_precisions(self.network, recipe, requests, ranges, self.observed, self.gains)

    def preview(self, recipe: Recipe) -> dict[str, Choice]:
        """The choices that the graph alone decides, before any sample is seen."""
        requests = self._requests(recipe)
        precisions = choose_precisions(self.network, recipe, requests, None, {}, self.gains)
        return choices_of(self.model, self.network, requests, precisions)

    def plan(self, recipe: Recipe, method: str = "minmax") -> Plan:
        """`method` chooses the ranges that no rule does."""
        requests = self._requests(recipe)
        precisions = self._precisions(recipe, requests)
        scales = Scales()
        if needs_ranges(recipe):
            ranges = chosen_ranges(
                self.network, self.observed, self.exact, precisions.dtypes, requests, method, recipe.ranges is not None
            )
            scales = choose_scales(self.model, self.network, recipe, precisions.dtypes, ranges)
        return Plan(
            choices_of(self.model, self.network, requests, precisions),
            scales.written,
            scales.read,
            target_of(recipe).runtime,
            tuple(plan_warnings(self.network, precisions, scales, Adviser(recipe))),
        )
