"""The planner's result: plain data, by key."""

from collections.abc import Mapping
from dataclasses import dataclass

from quantkit.errors import Notice
from quantkit.kernels.affine import Affine
from quantkit.ops.layers import WeightFormat
from quantkit.plan.reasons import Cause, Ground, Reason


@dataclass(frozen=True)
class Choice:
    """How one op runs."""

    precision: str
    """float, or the name of a scheme."""
    weights: WeightFormat | None = None
    cause: Cause | None = None
    """Why it is not what was asked for."""

    @property
    def reason(self) -> Reason | None:
        return self.cause.reason if self.cause else None

    @property
    def message(self) -> str:
        """The cause in words, for people. It is empty if the op is as asked."""
        return self.cause.message if self.cause else ""


@dataclass(frozen=True)
class Plan:
    choices: Mapping[str, Choice]
    """By op. Ops that touch no float tensor have none."""
    written: Mapping[str, Affine]
    """By tensor: the form that its producer gives it. Any other tensor is written as float."""
    read: Mapping[tuple[str, int], Affine]
    """By op and input position, or subgraph and output position. Any other port reads float."""
    runtime: str
    """Whose column of the op table applies."""
    warnings: tuple[Notice, ...] = ()

    @property
    def has_wide_region(self) -> bool:
        """Whether some op is wider than int8 for the sake of accuracy, or for want of a kernel."""
        grounds = (Ground.KERNEL, Ground.EXACTNESS, Ground.ACCURACY)
        wide = (choice for choice in self.choices.values() if choice.precision != "int8")
        return any(choice.reason and choice.reason.ground in grounds for choice in wide)
