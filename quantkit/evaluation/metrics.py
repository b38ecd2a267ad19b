"""Measures for outputs that are not one class: regression errors and the overlap of masks."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from quantkit.calibration.runtime.program import Entry
from quantkit.errors import QuantkitError, listed
from quantkit.evaluation.columns import Columns, Key
from quantkit.evaluation.evaluator import Compared
from quantkit.kernels import Array
from quantkit.results.comparison import Metric

METRICS = ("mae", "rmse", "iou")
# Datasets mark the pixels that nobody labelled with this.
_VOID = 255


def metric_names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else tuple(dict.fromkeys(given or ()))
    if unknown := [name for name in names if name not in METRICS]:
        raise QuantkitError(f"metric must be one of {listed(METRICS)}, not {unknown[0]!r}.")
    return names


class _Regression:
    def __init__(self, power: int) -> None:
        self._power = power
        self._sums = np.zeros(3)
        self._count = 0
        self.labels_fit = True

    def add(self, expected: Array, actual: Array, labels: Array | None) -> None:
        self.labels_fit &= labels is not None and labels.size == expected.size
        wanted, got = (value.reshape(-1).astype(np.float64) for value in (expected, actual))
        truth = labels if labels is not None and self.labels_fit else wanted
        finite = np.isfinite(wanted) & np.isfinite(got)
        pairs = ((wanted, truth), (got, truth), (got, wanted))
        self._sums += [(np.abs(first[finite] - second[finite]) ** self._power).sum() for first, second in pairs]
        self._count += int(finite.sum())

    def values(self) -> list[float] | None:
        """Float against labels, quantized against labels, and quantized against float."""
        return ((self._sums / self._count) ** (1 / self._power)).tolist() if self._count else None

    @property
    def merit(self) -> float:
        return -float(self._sums[0]) / max(self._count, 1)


def _class_axis(value: Array) -> int | None:
    """Where a mask's scores have their classes: the shorter of the first and last of three axes after the batch."""
    axes = [axis for axis in range(1, value.ndim) if value.shape[axis] > 1]
    if value.dtype.kind != "f" or len(axes) < 3:
        return None
    return min(axes[-1], axes[0], key=lambda axis: value.shape[axis])


class _Overlap:
    """Intersection over union of the pixels of all samples: the foreground's, or the mean over classes."""

    def __init__(self) -> None:
        # By threshold, pair of masks and class. Only at the end is it known whether scores are probabilities.
        self._shared: dict[tuple[float, int], Counter[int]] = defaultdict(Counter)
        self._total: dict[tuple[float, int], Counter[int]] = defaultdict(Counter)
        self._probabilities = True
        self._binary = True
        self.labels_fit = True

    def add(self, expected: Array, actual: Array, labels: Array | None) -> None:
        if sum(size > 1 for size in expected.shape[1:] or expected.shape) < 2:
            return
        axis = _class_axis(expected)
        scored = axis is None and expected.dtype.kind == "f"
        self._probabilities &= not scored or not ((expected < 0) | (expected > 1)).any()
        for threshold in (0.5, 0.0) if scored else (0.5,):
            wanted, got = (
                (value > threshold if scored else value if axis is None else value.argmax(axis)).reshape(-1)
                for value in (expected, actual)
            )
            self._binary &= axis is None and max(wanted.max(), got.max()) <= 1
            self._count(threshold, 2, got, wanted)
            self.labels_fit &= labels is not None and labels.size == wanted.size
            if labels is None or not self.labels_fit:
                continue
            truth = labels > 0.5 if scored or expected.dtype.kind == "b" else np.rint(labels.astype(np.float64))
            known = (truth >= 0) & ((truth != _VOID) | (axis is not None and expected.shape[axis] > _VOID))
            self._count(threshold, 0, wanted[known], truth[known])
            self._count(threshold, 1, got[known], truth[known])

    def _count(self, threshold: float, pair: int, mask: Array, truth: Array) -> None:
        for counts, values in ((self._shared, mask[mask == truth]), (self._total, mask), (self._total, truth)):
            if values.dtype.kind == "b":
                counts[threshold, pair][1] += int(np.count_nonzero(values))
            else:
                classes, sizes = np.unique(values.astype(np.int64), return_counts=True)
                counts[threshold, pair].update(dict(zip(classes.tolist(), sizes.tolist(), strict=True)))

    def _iou(self, pair: int) -> float:
        key = (0.5 if self._probabilities else 0.0, pair)
        shared, total = self._shared[key], self._total[key]
        present = [index for index, size in total.items() if size and (index or not self._binary)]
        ratios = [shared[index] / (total[index] - shared[index]) for index in present]
        return 100 * math.fsum(ratios) / len(ratios) if ratios else 100.0

    def values(self) -> list[float] | None:
        return [self._iou(pair) for pair in range(3)] if self._total else None

    @property
    def merit(self) -> float:
        return self._iou(0)


class Metrics:
    """Labels go to the output of their size that the float model does best on. Others are held against float."""

    def __init__(self, names: Sequence[str], entries: Sequence[Entry]) -> None:
        self._entries = entries
        self._measures: dict[str, dict[Key, _Regression | _Overlap]] = {name: {} for name in names}

    def add(self, compared: Compared) -> None:
        sample = compared.sample
        for place in self._entries[sample.entry].answers:
            self._add((sample.entry, place), compared.expected[-1][place], compared.actual[-1][place], sample.label)

    def _add(self, key: Key, expected: Array, actual: Array, labels: Array | None) -> None:
        if expected.shape != actual.shape or expected.dtype.kind not in "biuf" or not expected.size:
            return
        for name, measures in self._measures.items():
            if key not in measures:
                measures[key] = _Overlap() if name == "iou" else _Regression(1 if name == "mae" else 2)
            measures[key].add(expected, actual, labels)

    def results(self, columns: Columns) -> tuple[Metric, ...]:
        found = []
        for name, measures in self._measures.items():
            values = {key: figures for key in sorted(measures) if (figures := measures[key].values())}
            fitting = [key for key in values if measures[key].labels_fit]
            labelled = max(fitting, key=lambda key: measures[key].merit, default=None)
            for key, (before, after, apart) in values.items():
                output = columns.name(key)
                found.append(
                    Metric(name, output, before, after) if key == labelled else Metric(name, output, None, apart)
                )
        return tuple(found)
