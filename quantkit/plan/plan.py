"""The planner's result: plain data, by key."""

from collections.abc import Mapping
from dataclasses import dataclass

from quantkit.kernels.affine import Affine
from quantkit.ops.forms import WeightFormat


@dataclass(frozen=True)
class Choice:
    precision: str
    """float, or the name of a scheme."""
    weights: WeightFormat | None = None
    reason: str = ""
    """Why it is not what was asked for."""


@dataclass(frozen=True)
class Plan:
    choices: Mapping[str, Choice]
    """By op. Ops that touch no float tensor have none."""
    written: Mapping[str, Affine]
    """By tensor: the form that its producer gives it. Any other tensor is written as float."""
    read: Mapping[tuple[str, int], Affine]
    """By op and input position, or subgraph and output position. Any other port reads float."""
    runtime: str
    warnings: tuple[str, ...] = ()
