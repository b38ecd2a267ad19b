"""The accuracy that a user asks for."""

import math
from dataclasses import dataclass

from quantkit.errors import QuantkitError
from quantkit.results.comparison import Comparison

NEEDS_LABELS = "--max-drop needs labels and an output of class scores. Add labels, or use --min-sqnr."


@dataclass(frozen=True)
class Budget:
    min_sqnr: float | None = None
    max_drop: float | None = None

    def __post_init__(self) -> None:
        for flag, limit in (("--min-sqnr", self.min_sqnr), ("--max-drop", self.max_drop)):
            if limit is not None and not math.isfinite(limit):
                raise QuantkitError(f"{flag} must be a finite number, not {limit}.")

    def missed(self, comparison: Comparison) -> tuple[str, ...]:
        missed = []
        if self.min_sqnr is not None and comparison.sqnr_db < self.min_sqnr:
            missed.append(
                f"The worst output, {comparison.worst}, is at {comparison.sqnr_db:.2f} dB, "
                f"below --min-sqnr {self.min_sqnr:g}."
            )
        if self.max_drop is not None:
            if (change := comparison.top1_change) is None:
                raise QuantkitError(NEEDS_LABELS)
            if -change.points > self.max_drop + 1e-9:
                missed.append(f"Top-1 fell by {-change.points:.2f} points, more than --max-drop {self.max_drop:g}.")
        return tuple(missed)

    def warnings(self, comparison: Comparison) -> list[str]:
        change = comparison.top1_change
        if self.max_drop is None or change is None or not -change.points <= self.max_drop < -change.low:
            return []
        return [
            f"Top-1 is within --max-drop {self.max_drop:g} on these samples, but they are too few to rule out a drop "
            f"of {-change.low:.2f} points. More labelled samples would tell."
        ]
