"""The user's own function as a metric."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.evaluation.evaluator import Compared
from quantkit.evaluation.metrics.spec import GROUPS, MetricSpec, Score, Survey
from quantkit.kernels import Array
from quantkit.results.tuning import Metric


def own_metric(function: Metric) -> MetricSpec:
    """It is named after the function, if that has a name."""
    name = getattr(function, "__name__", "")
    name = name if name.isidentifier() else "metric"
    return MetricSpec(name, partial(_OwnScorer, name, function), rules_out_classes=False)


class _Kept(NamedTuple):
    """What the function takes of one sample: its label, and both models' outputs of its last call."""

    label: Array | None
    expected: dict[str, Array]
    actual: dict[str, Array]


class _OwnScorer:
    """Keeps every sample until the end, since the function takes them all at once."""

    def __init__(self, name: str, function: Metric, survey: Survey) -> None:
        self._name = name
        self._function = function
        self._entries = survey.parts.entries
        self._labelled: list[_Kept] = []
        self._unlabelled: list[_Kept] = []

    def add(self, compared: Compared) -> None:
        sample = compared.sample
        names = [port.name for port in self._entries[sample.entry].outputs]
        label = sample.label
        sides = [compared.expected[-1], compared.actual[-1]]
        if label is not None and any(sample.missing_labels):  # Only some rows of a batch have one.
            known = ~np.array(sample.missing_labels)
            label = label.reshape(len(known), -1)[known].reshape(-1)
            sides = [[value[known] if value.shape[:1] == known.shape else value for value in side] for side in sides]
        expected, actual = (dict(zip(names, side, strict=True)) for side in sides)
        (self._unlabelled if label is None else self._labelled).append(_Kept(label, expected, actual))

    @property
    def _scored(self) -> list[_Kept]:
        """A function may need no labels at all. If there are some, the samples without one are left out."""
        return self._labelled or self._unlabelled

    def scores(self) -> list[Score]:
        score = Score(
            name=self._name,
            title=self._name,
            output="",
            against_labels=True,
            samples=len(self._scored),
            left_out=None if self._labelled else 0,
            figures=self._figures,
        )
        return [score]

    def _figures(self, groups: Array) -> tuple[float, float]:
        chosen = [kept for place, kept in enumerate(self._scored) if groups[place % GROUPS]]
        labels = [kept.label for kept in chosen]
        before = self._called([kept.expected for kept in chosen], labels)
        if groups.all() and not math.isfinite(before):
            raise QuantkitError(f"The metric is {before} for the float model. Check the function and the labels.")
        return before, self._called([kept.actual for kept in chosen], labels)

    def _called(self, outputs: list[dict[str, Array]], labels: list[Array | None]) -> float:
        result = self._function(outputs, list(labels))
        try:
            return float(result)
        except (TypeError, ValueError):
            raise QuantkitError(f"The metric must return one number, not {type(result).__name__}.") from None
