"""The accuracy that a user asks for, and whether a model has it. `compare` and `tune` judge by the same rules."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.evaluation.detection.detector import BoxLayout
from quantkit.evaluation.metrics import metric_specs
from quantkit.evaluation.metrics.spec import MetricSpec
from quantkit.evaluation.scoring import TaskScores
from quantkit.results.comparison import Metric
from quantkit.results.tuning import Check

NEEDS_LABELS = "--max-drop needs labels and an output of class scores, or a --metric. Add one, or use --min-sqnr."
# With fewer samples, their spread says too little about the spread of others.
FEWEST_TO_TELL = 20
# A figure that equals its limit meets it, whatever the rounding of the sums behind it.
_ROUNDING = 1e-9


@dataclass(frozen=True, kw_only=True)
class Budget:
    """As the user gave them. Making one checks them."""

    min_sqnr: float | None = None
    max_drop: float | None = None
    max_kl: float | None = None
    metric: Any = None
    box_layout: str | None = None

    def __post_init__(self) -> None:
        check_limit("min_sqnr", self.min_sqnr)
        check_limit("max_drop", self.max_drop)
        check_limit("max_kl", self.max_kl)
        if self.max_kl is not None and self.max_kl <= 0:
            raise QuantkitError("--max-kl must be more than 0.")
        metric_specs(self.metric)
        BoxLayout.parse(self.box_layout)

    @cached_property
    def specs(self) -> tuple[MetricSpec, ...]:
        return metric_specs(self.metric)

    @property
    def layout(self) -> BoxLayout | None:
        return BoxLayout.parse(self.box_layout)

    def check_applies(self, is_decoder: bool) -> None:
        """A language model that is run on text is judged by its next token alone, and no other model is."""
        if is_decoder and (self.min_sqnr is not None or self.max_drop is not None or self.specs):
            raise QuantkitError(
                "A language model on text is judged by the KL divergence of its next token. "
                "Use --max-kl, and not --min-sqnr, --max-drop or --metric."
            )
        if not is_decoder and self.max_kl is not None:
            raise QuantkitError("--max-kl is for a language model with text as --data. Use --min-sqnr.")

    def missed_kl(self, kl: float) -> tuple[str, ...]:
        """For the `missed` of a comparison of language models."""
        if self.max_kl is None or kl <= self.max_kl:
            return ()
        return (f"The KL divergence is {kl:.4f}, more than --max-kl {self.max_kl:g}.",)


def flag(budget: str) -> str:
    return f"--{budget.replace('_', '-')}"


def check_limit(budget: str, limit: object) -> None:
    if limit is not None and not (isinstance(limit, int | float | np.number) and math.isfinite(limit)):
        raise QuantkitError(f"{flag(budget)} must be a finite number, not {limit!r}.")


def _verdict(room: float, margin: float, samples: int) -> str:
    """`room` is how far the figure is on the right side of its limit, and `margin` how far chance could move it."""
    if room < -_ROUNDING:
        return "missed"
    return "met" if room >= margin - _ROUNDING and samples >= FEWEST_TO_TELL else "unsure"


def sqnr_check(limit: float, sqnr_db: float, worst: str, margin: float, samples: int) -> Check:
    verdict = _verdict(sqnr_db - limit, margin, samples)
    return Check(budget="min_sqnr", limit=float(limit), value=sqnr_db, margin=margin, verdict=verdict, worst=worst)


def kl_check(limit: float, in_decibels: Check) -> Check:
    """A decoder's noise ratio is its KL divergence, so a check of its SQNR only needs other units."""
    kl = 10 ** (-in_decibels.value / 10)
    margin = kl * (10 ** (in_decibels.margin / 10) - 1)
    return Check(budget="max_kl", limit=float(limit), value=kl, margin=margin, verdict=in_decibels.verdict)


def drop_check(limit: float, scores: TaskScores) -> Check:
    """A drop is a change for the worse, in the metric's own units."""
    metric = scores.main
    if metric is None:
        raise QuantkitError(NEEDS_LABELS)
    drop, _, most = drop_of(metric)
    verdict = _verdict(limit - drop, most - drop, metric.samples)
    if verdict == "met" and metric.float_at_chance:
        verdict = "unsure"  # A model that only guesses has nothing to lose.
    return Check(budget="max_drop", limit=float(limit), value=drop, margin=most - drop, verdict=verdict, metric=metric)


def drop_of(metric: Metric) -> tuple[float, float, float]:
    """The drop, and the least and the most that its interval allows."""
    if metric.higher_is_better:
        return 0.0 - metric.change, -metric.high, -metric.low
    return metric.change, metric.low, metric.high
