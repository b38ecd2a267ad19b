"""The mean absolute error and the root mean squared error."""

from functools import partial

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.evaluation.columns import Key, is_numeric
from quantkit.evaluation.evaluator import Compared
from quantkit.evaluation.metrics.spec import GROUPS, MetricSpec, Score, Task
from quantkit.kernels import Array
from quantkit.kernels.measures import sum_of_squares

# With fewer samples, a sound model can lose to the labels' own mean by chance.
_FEWEST_TO_JUDGE = 20


class _Distances:
    """For one output: sums of the distances to some power, by group."""

    def __init__(self, power: int) -> None:
        self._power = power
        self.samples = 0
        self.labels_fit = True
        self._counts = np.zeros(GROUPS)
        self._float_to_labels = np.zeros(GROUPS)
        self._quantized_to_labels = np.zeros(GROUPS)
        self._quantized_to_float = np.zeros(GROUPS)
        self._float_squares = 0.0
        self._label_squares = 0.0
        self._label_totals: dict[int, tuple[int, Array]] = {}
        """By the labels' length: how many there were, and their sum."""

    def add(self, expected: Array, actual: Array, labels: Array | None) -> None:
        group = self.samples % GROUPS
        self.samples += 1
        self.labels_fit &= labels is not None and labels.size == expected.size
        wanted = expected.reshape(-1).astype(np.float64)
        got = actual.reshape(-1).astype(np.float64)
        truth = labels.astype(np.float64) if labels is not None and self.labels_fit else wanted
        known = np.isfinite(wanted) & np.isfinite(truth)
        self._counts[group] += known.sum()
        self._float_to_labels[group] += self._distance(wanted[known], truth[known])
        self._quantized_to_labels[group] += self._distance(got[known], truth[known])
        self._quantized_to_float[group] += self._distance(got[known], wanted[known])
        if self.labels_fit and known.all():
            self._float_squares += sum_of_squares(wanted - truth)
            self._label_squares += sum_of_squares(truth)
            count, total = self._label_totals.get(truth.size, (0, np.zeros(truth.size)))
            self._label_totals[truth.size] = (count + 1, total + truth)

    def _distance(self, first: Array, second: Array) -> float:
        return float((np.abs(first - second) ** self._power).sum())

    def _mean(self, sums: Array, groups: Array) -> float:
        return float(sums[groups].sum() / max(self._counts[groups].sum(), 1)) ** (1 / self._power)

    def against_labels(self, groups: Array) -> tuple[float, float]:
        return self._mean(self._float_to_labels, groups), self._mean(self._quantized_to_labels, groups)

    def against_float(self, groups: Array) -> tuple[float, float]:
        return 0.0, self._mean(self._quantized_to_float, groups)

    @property
    def has_values(self) -> bool:
        return bool(self._counts.any())

    @property
    def float_error(self) -> float:
        return self.against_labels(np.ones(GROUPS, bool))[0]

    @property
    def float_at_chance(self) -> bool:
        """Whether always answering with the labels' mean would be as good."""
        of_means = sum(sum_of_squares(total) / count for count, total in self._label_totals.values())
        variation = self._label_squares - of_means
        return self.samples >= _FEWEST_TO_JUDGE and 1e-12 * self._label_squares < variation <= self._float_squares


class _Regression:
    """Labels go to the output of their size that the float model does best on. Others are held against float."""

    def __init__(self, name: str, power: int, task: Task) -> None:
        if any(layout.detections for layout in task.columns.layouts):
            raise QuantkitError(
                f"--metric {name} makes no sense for a list of detections, whose order means nothing. Use --metric map."
            )
        self._name = name
        self._power = power
        self._columns = task.columns
        self._outputs: dict[Key, _Distances] = {}

    def add(self, compared: Compared) -> None:
        sample = compared.sample
        for place in self._columns.entries[sample.entry].answers:
            expected = compared.expected[-1][place]
            actual = compared.actual[-1][place]
            if expected.shape == actual.shape and is_numeric(expected) and expected.size:
                distances = self._outputs.setdefault((sample.entry, place), _Distances(self._power))
                distances.add(expected, actual, sample.label)

    def scores(self) -> list[Score]:
        outputs = {key: distances for key, distances in sorted(self._outputs.items()) if distances.has_values}
        fitting = [key for key, distances in outputs.items() if distances.labels_fit]
        labelled = min(fitting, key=lambda key: outputs[key].float_error, default=None)
        return [
            Score(
                name=self._name,
                title=self._name.upper(),
                output=self._columns.name(key),
                higher_is_better=False,
                against_labels=key == labelled,
                samples=distances.samples,
                figures=distances.against_labels if key == labelled else distances.against_float,
                float_at_chance=key == labelled and distances.float_at_chance,
            )
            for key, distances in outputs.items()
        ]


MAE = MetricSpec("mae", partial(_Regression, "mae", 1))
RMSE = MetricSpec("rmse", partial(_Regression, "rmse", 2))
