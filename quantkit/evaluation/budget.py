"""The accuracy that a user asks for, and whether a model has it. `compare` and `tune` judge by the same rules."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from quantkit.errors import QuantkitError, listed
from quantkit.evaluation.detection.detector import BoxLayout
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evidence import Evidence
from quantkit.evaluation.metrics import metric_specs
from quantkit.evaluation.metrics.spec import MetricSpec
from quantkit.evaluation.scoring import TaskScores
from quantkit.kernels.measures import Z_95, decibels
from quantkit.results.comparison import Metric
from quantkit.results.tuning import Check

NEEDS_LABELS = "--max-drop needs labels and an output of class scores, or a --metric. Add one, or use --min-sqnr."
# With fewer samples, their spread says too little about the spread of others.
MIN_SAMPLES_TO_TELL = 20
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

    @property
    def accepted_db(self) -> float:
        """The lowest SQNR that the user has said will do. A decoder's noise ratio is its KL divergence."""
        if self.max_kl is not None:
            return decibels(self.max_kl)
        return math.inf if self.min_sqnr is None else self.min_sqnr

    def checks(self, evidence: Evidence) -> list[Check]:
        """One for each budget on accuracy."""
        checks = []
        if self.min_sqnr is not None:
            checks.append(_sqnr_check(self.min_sqnr, evidence.errors))
        if self.max_kl is not None:
            checks.append(_kl_check(self.max_kl, evidence.errors))
        if self.max_drop is not None:
            checks.append(_drop_check(self.max_drop, evidence.scores))
        return [held_against(check, evidence) for check in checks]


def held_against(check: Check, evidence: Evidence) -> Check:
    """Whatever its figure, no budget is met by a damaged model, or on figures that prove nothing."""
    # A size is a fact, whatever the samples.
    no_grounds = [] if check.budget == "max_size" else list(evidence.no_grounds)
    if check.metric and check.metric.float_at_chance:
        no_grounds.append("the float model is no better than chance on the labels")
    if evidence.damage:
        objection = f"The model is damaged, since {listed(evidence.damage, 3)}."
    elif no_grounds:
        objection = f"The figures prove nothing, since {listed(no_grounds)}."
    else:
        return check
    return replace(check, verdict="missed", objection=objection)


def is_within(check: Check) -> bool:
    """Whether the figure itself is on the right side of its limit."""
    room = check.value - check.limit if check.budget == "min_sqnr" else check.limit - check.value
    return room >= -_ROUNDING


def flag(budget: str) -> str:
    return f"--{budget.replace('_', '-')}"


def check_limit(budget: str, limit: object) -> None:
    if limit is not None and not (isinstance(limit, int | float | np.number) and math.isfinite(limit)):
        raise QuantkitError(f"{flag(budget)} must be a finite number, not {limit!r}.")


def _verdict(room: float, margin: float, samples: int) -> str:
    """`room` is how far the figure is on the right side of its limit, and `margin` how far chance could move it."""
    if room < -_ROUNDING:
        return "missed"
    return "met" if room >= margin - _ROUNDING and samples >= MIN_SAMPLES_TO_TELL else "unsure"


def _sqnr_check(limit: float, errors: Errors) -> Check:
    margin = errors.margin_db(Z_95)
    verdict = _verdict(errors.sqnr_db - limit, margin, len(errors))
    worst = errors.columns.title(errors.worst)
    return Check(
        budget="min_sqnr", limit=float(limit), value=errors.sqnr_db, margin=margin, verdict=verdict, worst=worst
    )


def _kl_check(limit: float, errors: Errors) -> Check:
    in_decibels = _sqnr_check(decibels(limit), errors)
    kl = 10 ** (-in_decibels.value / 10)
    margin = kl * (10 ** (in_decibels.margin / 10) - 1)
    return Check(budget="max_kl", limit=float(limit), value=kl, margin=margin, verdict=in_decibels.verdict)


def _drop_check(limit: float, scores: TaskScores | None) -> Check:
    """A drop is a change for the worse, in the metric's own units."""
    metric = scores.main if scores else None
    if metric is None:
        raise QuantkitError(NEEDS_LABELS)
    drop, _, most = drop_of(metric)
    verdict = _verdict(limit - drop, most - drop, metric.samples)
    return Check(budget="max_drop", limit=float(limit), value=drop, margin=most - drop, verdict=verdict, metric=metric)


def drop_of(metric: Metric) -> tuple[float, float, float]:
    """The drop, and the least and the most that its interval allows."""
    if metric.higher_is_better:
        return 0.0 - metric.change, -metric.high, -metric.low
    return metric.change, metric.low, metric.high
