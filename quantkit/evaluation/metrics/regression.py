"""The mean absolute error and the root mean squared error."""

from collections import defaultdict
from functools import partial

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.evaluation.evaluator import Compared
from quantkit.evaluation.metrics.spec import GROUPS, MetricSpec, Score, Survey
from quantkit.evaluation.output_parts import Key, is_numeric
from quantkit.kernels import Array
from quantkit.kernels.measures import sum_of_squares

# With fewer samples, a sound model can lose to the labels' own mean by chance.
_MIN_TO_JUDGE = 20


class _Distances:
    """For one output: sums of both models' distances from some labels, to some power, by group."""

    def __init__(self, power: int) -> None:
        self._power = power
        self.samples = 0
        self.labels_fit = True
        """Whether every label so far had the output's size."""
        self._counts = np.zeros(GROUPS)
        self._float_to_labels = np.zeros(GROUPS)
        self._quantized_to_labels = np.zeros(GROUPS)
        self._float_squares = 0.0
        self._label_squares = 0.0
        self._label_totals: dict[int, tuple[int, Array]] = {}
        """By the labels' length: how many there were, and their sum."""

    def add(self, expected: Array, actual: Array, labels: Array) -> None:
        group = self.samples % GROUPS
        self.samples += 1
        self.labels_fit &= labels.size == expected.size
        wanted = expected.reshape(-1).astype(np.float64)
        got = actual.reshape(-1).astype(np.float64)
        truth = labels.reshape(-1).astype(np.float64) if self.labels_fit else wanted
        known = np.isfinite(wanted) & np.isfinite(truth)
        self._counts[group] += known.sum()
        self._float_to_labels[group] += self._distance(wanted[known], truth[known])
        self._quantized_to_labels[group] += self._distance(got[known], truth[known])
        if self.labels_fit and known.all():
            self._float_squares += sum_of_squares(wanted - truth)
            self._label_squares += sum_of_squares(truth)
            count, total = self._label_totals.get(truth.size, (0, np.zeros(truth.size)))
            self._label_totals[truth.size] = (count + 1, total + truth)

    def _distance(self, first: Array, second: Array) -> float:
        return float((np.abs(first - second) ** self._power).sum())

    def _mean(self, sums: Array, groups: Array) -> float:
        return float(sums[groups].sum() / max(self._counts[groups].sum(), 1)) ** (1 / self._power)

    def figures(self, groups: Array) -> tuple[float, float]:
        return self._mean(self._float_to_labels, groups), self._mean(self._quantized_to_labels, groups)

    @property
    def has_values(self) -> bool:
        return bool(self._counts.any())

    @property
    def float_error(self) -> float:
        return self.figures(np.ones(GROUPS, bool))[0]

    @property
    def float_at_chance(self) -> bool:
        """Whether always answering with the labels' mean would be as good."""
        of_means = sum(sum_of_squares(total) / count for count, total in self._label_totals.values())
        variation = self._label_squares - of_means
        return self.samples >= _MIN_TO_JUDGE and 1e-12 * self._label_squares < variation <= self._float_squares


class _Regression:
    """Labels go to the output of their size that the float model does best on. Others are held against float."""

    def __init__(self, name: str, power: int, survey: Survey) -> None:
        if any(layout.detections for layout in survey.parts.layouts):
            raise QuantkitError(
                f"--metric {name} makes no sense for a list of detections, whose order means nothing. Use --metric map."
            )
        self._name = name
        self._parts = survey.parts
        self._to_labels: dict[Key, _Distances] = defaultdict(partial(_Distances, power))
        self._to_float: dict[Key, _Distances] = defaultdict(partial(_Distances, power))
        """With the float model's values as the labels."""

    def add(self, compared: Compared) -> None:
        sample = compared.sample
        for place in self._parts.entries[sample.entry].answers:
            calls = [(call.expected[-1][place], call.actual[-1][place]) for call in compared.by_call()]
            if not all(wanted.shape == got.shape and is_numeric(wanted) and wanted.size for wanted, got in calls):
                continue
            # The calls of one sample are not independent, so they go into one group of the interval.
            expected, actual = (np.concatenate(side, axis=None) for side in zip(*calls, strict=True))
            self._to_float[sample.entry, place].add(expected, actual, expected)
            if sample.label is not None:
                self._to_labels[sample.entry, place].add(*calls[-1], sample.label)

    def scores(self) -> list[Score]:
        outputs = {key: distances for key, distances in sorted(self._to_float.items()) if distances.has_values}
        fitting = {key: one for key, one in sorted(self._to_labels.items()) if one.labels_fit and one.has_values}
        labelled = min(fitting, key=lambda key: fitting[key].float_error, default=None)
        if labelled is not None:
            outputs[labelled] = fitting[labelled]
        return [
            Score(
                name=self._name,
                title=self._name.upper(),
                output=self._parts.name(key),
                higher_is_better=False,
                against_labels=key == labelled,
                samples=distances.samples,
                figures=distances.figures,
                float_at_chance=key == labelled and distances.float_at_chance,
            )
            for key, distances in outputs.items()
        ]


SPECS = [MetricSpec(name, partial(_Regression, name, power)) for name, power in (("mae", 1), ("rmse", 2))]
