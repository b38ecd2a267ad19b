"""The one form of a decision to keep ops wide, and what a rule may look at to make it."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from quantkit.calibration.statistics import Observed
from quantkit.graph.model import Op
from quantkit.kernels.affine import Range
from quantkit.plan.nodes import Network, Node
from quantkit.plan.reasons import Cause
from quantkit.plan.requests import OpRequest, insists_on_integers, io_type
from quantkit.recipe import MIXED, Recipe
from quantkit.targets.catalog import target_of
from quantkit.targets.target import Target


class Decision(NamedTuple):
    """These nodes should run at this precision, in place of the integer type that was asked for."""

    nodes: Collection[Node]
    precision: str
    """float, or the other integer type."""
    cause: Cause


@dataclass(frozen=True)
class Situation:
    network: Network
    recipe: Recipe
    requests: Mapping[Op, OpRequest]
    ranges: Mapping[str, Range] | None
    """By tensor. It is None before any sample is seen, when only the graph can be judged."""
    observed: Mapping[str, Observed]
    gains: Mapping[str, str]
    """The ops that an algorithm added to rescale channels, by key, with their precisions."""
    dtypes: Mapping[Node, str]
    """The type of each node that the earlier rules left in integers."""

    @cached_property
    def target(self) -> Target:
        return target_of(self.recipe)

    @property
    def insists(self) -> bool:
        """Whether every op that can run in integers must."""
        return insists_on_integers(self.recipe)

    @property
    def mixes(self) -> bool:
        """Whether int16 takes the place of float, wherever float is not a must."""
        return self.recipe.scheme == MIXED

    @cached_property
    def float_io(self) -> bool:
        """A language model's ports each have a type of their own."""
        return io_type(self.recipe) == "float" and not self.network.buffers

    def range_of(self, key: str) -> Range | None:
        return self.ranges.get(key) if self.ranges else None


WideningRule = Callable[[Situation], Iterable[Decision]]
