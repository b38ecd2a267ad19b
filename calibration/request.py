"""What can be asked about a tensor. An observer adds probes to the model, and makes its result from their totals."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from quantkit.graph.build import Builder
from quantkit.graph.model import Tensor
from quantkit.kernels import Array
from quantkit.runtime.program import Reduction


@dataclass(frozen=True, eq=False)
class Probe:
    """A scalar or a vector of fixed length, computed each time that the observed tensor is, and how to reduce it.

    The total of max, min and mean is a vector. That of histogram is a Histogram. That of values is a dict from each
    sample's number to what `thin` made of that sample's values.
    """

    reduction: Reduction
    tensor: Tensor
    thin: Callable[[int, Array], Any] = lambda sample, values: values.copy()
    """Takes a sample's number, and its values with a row for each time that the probe ran."""


class Observer(Protocol):
    """It must be hashable, since equal requests are answered once."""

    def probes(self, build: Builder, tensor: Tensor, nested: bool) -> list[Probe]:
        """Add the ops that watch a float tensor. `nested` says that it lies in a loop or a branch."""

    def result(self, *totals: Any) -> Any:
        """The answer, from the total of each probe in turn. None means that there is none."""


class Request(NamedTuple):
    tensor: str
    """Its key."""
    observer: Observer
