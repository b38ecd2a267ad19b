"""What tune takes and returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from quantkit.errors import Notice
from quantkit.files import PathLike
from quantkit.kernels import Array
from quantkit.recipe import Recipe
from quantkit.results.base import Warned
from quantkit.results.comparison import Check
from quantkit.results.model import QuantizedModel

Metric = Callable[[list[dict[str, Array]], list[Any]], float]
"""From each sample's outputs by name, and each sample's label, to a score. Higher is better."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """A model that the search measured."""

    raised_ops: int
    """How many ops have a higher precision, or more weight bits, than at the start."""
    size_bytes: int
    """Of its file."""
    cost: float
    """Size and estimated latency together; the starting model costs 1."""
    sqnr_db: float
    """Of the worst output or part, on the search's samples."""
    finished: bool
    """True for a full evaluation. A proxy evaluation has no refitted weights, so it scores lower."""
    chosen: bool = False
    """Whether it is the result."""


@dataclass(frozen=True, kw_only=True)
class TunedModel(Warned):
    """What the search found, and how it did in the final check."""

    model: QuantizedModel
    """The cheapest found that meets the budget, or else the one that came closest."""
    met: bool
    """False if any check was missed."""
    summary: str
    """The verdict, in a sentence or two."""
    checks: tuple[Check, ...]
    """One for each budget."""
    checked_on: str
    """validation, held-out for samples that were set aside, or calibration if none could be."""
    checked_samples: int
    """How many samples the final check had."""
    raised: tuple[str, ...]
    """The addresses of the ops that the search gave a higher precision."""
    tradeoff: tuple[Trial, ...] = field(repr=False)
    """In the order that they were tried."""
    warnings: tuple[Notice, ...]
    """The model's own, and the search's."""

    @property
    def recipe(self) -> Recipe:
        """Given to `quantize` with the same model and samples, it makes the same bytes."""
        return self.model.recipe

    def to_bytes(self) -> bytes:
        """The content of the .tflite file."""
        return self.model.to_bytes()

    def save(self, path: PathLike) -> None:
        """Write the file whole, or leave what was there."""
        self.model.save(path)
