"""The user's own function as a metric."""

import math
from functools import partial

from quantkit.errors import QuantkitError
from quantkit.evaluation.evaluator import Compared
from quantkit.evaluation.metrics.spec import GROUPS, MetricSpec, Score, Task
from quantkit.kernels import Array
from quantkit.results.tuning import Metric


def own_metric(function: Metric) -> MetricSpec:
    """It is named after the function, if that has a name."""
    name = getattr(function, "__name__", "")
    name = name if name.isidentifier() else "metric"
    return MetricSpec(name, partial(_OwnScorer, name, function), rules_out_classes=False)


class _OwnScorer:
    """Keeps what the function takes: each sample's label, and both models' outputs of its last call."""

    def __init__(self, name: str, function: Metric, task: Task) -> None:
        self._name = name
        self._function = function
        self._entries = task.columns.entries
        self._labels: list[Array | None] = []
        self._expected: list[dict[str, Array]] = []
        self._actual: list[dict[str, Array]] = []

    def add(self, compared: Compared) -> None:
        names = [port.name for port in self._entries[compared.sample.entry].outputs]
        self._labels.append(compared.sample.label)
        self._expected.append(dict(zip(names, compared.expected[-1], strict=True)))
        self._actual.append(dict(zip(names, compared.actual[-1], strict=True)))

    def scores(self) -> list[Score]:
        score = Score(
            name=self._name,
            title=self._name,
            output="",
            against_labels=True,
            samples=len(self._labels),
            figures=self._figures,
        )
        return [score]

    def _figures(self, groups: Array) -> tuple[float, float]:
        places = [place for place in range(len(self._labels)) if groups[place % GROUPS]]
        before = self._called(self._expected, places)
        if groups.all() and not math.isfinite(before):
            raise QuantkitError(f"The metric is {before} for the float model. Check the function and the labels.")
        return before, self._called(self._actual, places)

    def _called(self, outputs: list[dict[str, Array]], places: list[int]) -> float:
        result = self._function([outputs[place] for place in places], [self._labels[place] for place in places])
        try:
            return float(result)
        except (TypeError, ValueError):
            raise QuantkitError(f"The metric must return one number, not {type(result).__name__}.") from None
