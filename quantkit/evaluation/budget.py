"""The accuracy and the size that a user asks for."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.evaluation.detection.detector import BoxLayout
from quantkit.evaluation.metrics import metric_specs
from quantkit.evaluation.metrics.spec import MetricSpec
from quantkit.results.comparison import Check
from quantkit.spelling import flag

NEEDS_LABELS = (
    "--max-drop needs labels and an output of class scores or detections, or a --metric. Add one, or use --min-sqnr."
)
# A figure that equals its limit meets it, whatever the rounding of the sums behind it.
_ROUNDING = 1e-9
_ACCURACY_LIMITS = ("min_sqnr", "max_drop", "max_kl")
DEVICE_LIMITS = ("max_ram", "max_size")


@dataclass(frozen=True, kw_only=True)
class Budget:
    """As the user gave them. Making one checks them."""

    min_sqnr: float | None = None
    max_drop: float | None = None
    max_kl: float | None = None
    max_ram: int | None = None
    max_size: int | None = None
    metric: Any = None
    box_layout: str | None = None

    def __post_init__(self) -> None:
        for name in (*_ACCURACY_LIMITS, *DEVICE_LIMITS):
            limit = getattr(self, name)
            if limit is not None and not (isinstance(limit, int | float | np.number) and math.isfinite(limit)):
                raise QuantkitError(f"{flag(name)} must be a finite number, not {limit!r}.")
            if limit is not None and limit <= 0 and name in ("max_kl", *DEVICE_LIMITS):
                raise QuantkitError(f"{flag(name)} must be more than 0.")
        metric_specs(self.metric)
        BoxLayout.parse(self.box_layout)

    def check_drop(self) -> None:
        if self.max_drop is not None and self.max_drop < 0:
            raise QuantkitError("--max-drop is how much may be lost, so it cannot be negative.")

    def check_searchable(self) -> None:
        self.check_drop()
        if len(self.specs) > 1 or (self.specs and self.max_drop is None):
            raise QuantkitError("The search takes one metric, with --max-drop for how far it may fall.")
        if not self.on_accuracy and self.max_size is None and self.max_ram is None:
            raise QuantkitError(
                "There is no budget to meet. Give --min-sqnr, --max-drop, --max-kl, --max-size or --max-ram."
            )

    @cached_property
    def specs(self) -> tuple[MetricSpec, ...]:
        return metric_specs(self.metric)

    @property
    def layout(self) -> BoxLayout | None:
        return BoxLayout.parse(self.box_layout)

    @property
    def on_accuracy(self) -> set[str]:
        """The fields that ask about accuracy, and were given. A metric of texts counts as text_metric."""
        limits = {name for name in _ACCURACY_LIMITS if getattr(self, name) is not None}
        return limits | {"text_metric" if spec.reads_text else "metric" for spec in self.specs}

    @property
    def reads_text(self) -> bool:
        return any(spec.reads_text for spec in self.specs)

    @property
    def needs_labels(self) -> bool:
        """Whether it limits the drop of top-1 or of a detector's own score, which need labels."""
        return self.max_drop is not None and not self.specs


def room_of(check: Check) -> float:
    """How far the figure is on the right side of its limit."""
    return _ROUNDING + (check.value - check.limit if check.budget == "min_sqnr" else check.limit - check.value)


def is_within(check: Check) -> bool:
    return room_of(check) >= 0
