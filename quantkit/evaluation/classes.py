"""Top-1 and top-5 scores of a pair of classifiers."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from quantkit.calibration.runtime.program import Entry
from quantkit.evaluation.columns import Key
from quantkit.evaluation.evaluator import Compared
from quantkit.kernels import Array
from quantkit.results.comparison import AccuracyChange

NO_CLASS = -1
_Z_95 = 1.959964
# A lone score is a probability if all that were seen lie from 0 to 1, and a logit otherwise.
_PROBABILITY, _LOGIT = 0.5, 0.0
_FEWEST_TO_JUDGE_LABELS = 10


def paired_change(lost: int, gained: int, count: int) -> AccuracyChange:
    """Bonett and Price's interval: Wald's, after one more sample each way, so it holds when few answers change."""
    down, up = (lost + 1) / (count + 2), (gained + 1) / (count + 2)
    margin = _Z_95 * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    low, high = max(up - down - margin, -1), min(up - down + margin, 1)
    return AccuracyChange(100 * (gained - lost) / count, 100 * low, 100 * high, lost, gained)


def score_rows(value: Array, labels: Array | None) -> Array | None:
    """An output as a row for each item of its batch, if it could be class scores, one score or a class."""
    if not value.size or value.dtype.kind not in "biuf" or sum(size > 1 for size in value.shape[1:]) > 1:
        return None
    batched = value.ndim > 1 or (labels is not None and len(labels) == value.size)
    rows = value.reshape(len(value) if batched and value.ndim else 1, -1)
    return rows if rows.dtype.kind == "f" or rows.shape[1] == 1 else None


def _classes(rows: Array, threshold: float) -> Array:
    if rows.dtype.kind != "f":
        return rows[:, 0].astype(np.int64)
    chosen = rows.argmax(1) if rows.shape[1] > 1 else rows[:, 0] > threshold
    return np.where(np.isnan(rows).any(1), NO_CLASS, chosen)


def _in_top5(rows: Array, labels: Array) -> int:
    """Ties go to the lower index, as in argmax."""
    known = (labels >= 0) & (labels < rows.shape[1]) & ~np.isnan(rows).any(1)
    rows, labels = rows[known], labels[known, None]
    own = np.take_along_axis(rows, labels, 1)
    ahead = (rows > own) | ((rows == own) & (np.arange(rows.shape[1]) < labels))
    return int((ahead.sum(1) < 5).sum())


class ClassScores:
    """Counts for one output, taken as a classifier's until its values or the labels show that it is not."""

    def __init__(self) -> None:
        self._counts: dict[float, Counter[str]] = {_PROBABILITY: Counter(), _LOGIT: Counter()}
        self._lone_score = False
        self._probabilities = True
        self._refuted = False
        self._width = 0

    def add(self, expected: Array, actual: Array, labels: Array | None) -> Array | None:
        """Returns which rows of the batch changed their class."""
        wanted, got = score_rows(expected, labels), score_rows(actual, labels)
        if wanted is None or got is None or wanted.shape != got.shape:
            return None
        self._width = wanted.shape[1]
        self._lone_score = self._width == 1 and wanted.dtype.kind == "f"
        if labels is not None:
            whole = len(labels) == len(wanted) and bool((labels == np.rint(labels.astype(np.float64))).all())
            self._refuted |= not whole or (self._lone_score and not np.isin(labels, (0, 1)).all())
        if self._refuted:
            return None
        if self._lone_score:
            self._probabilities &= not ((wanted < 0) | (wanted > 1)).any()
        for threshold in self._counts if self._lone_score else [_PROBABILITY]:
            self._count(wanted, got, None if labels is None else labels.astype(np.int64), threshold)
        return _classes(wanted, self._threshold) != _classes(got, self._threshold)

    def _count(self, wanted: Array, got: Array, labels: Array | None, threshold: float) -> None:
        first, second, counts = _classes(wanted, threshold), _classes(got, threshold), self._counts[threshold]
        counts.update(rows=len(first), agreed=int((first == second).sum()))
        if labels is None:
            return
        before, after = ((classes == labels) & (classes != NO_CLASS) for classes in (first, second))
        counts.update(
            labelled=len(labels),
            float_top1=int(before.sum()),
            quantized_top1=int(after.sum()),
            lost=int((before & ~after).sum()),
            gained=int((after & ~before).sum()),
        )
        if self._width > 1:
            counts.update(
                unknown=int(((labels < 0) | (labels >= self._width)).sum()),
                one_higher=int((first == labels + 1).sum()),
                one_lower=int((first == labels - 1).sum()),
            )
        if self._width > 5:
            counts.update(float_top5=_in_top5(wanted, labels), quantized_top5=_in_top5(got, labels))

    @property
    def _threshold(self) -> float:
        return _PROBABILITY if self._probabilities else _LOGIT

    @property
    def counts(self) -> Counter[str]:
        """Empty if the output is not a classifier's."""
        counts = self._counts[self._threshold]
        return Counter() if self._refuted or not (self._probabilities or counts["labelled"]) else counts

    def class_of(self, row: Array) -> int | None:
        found = int(_classes(row[None], self._threshold)[0])
        return None if found == NO_CLASS else found

    def percentages(self) -> dict[str, float]:
        counts = self.counts
        found = {"top1_agreement": 100 * counts["agreed"] / counts["rows"]} if counts["rows"] else {}
        if labelled := counts["labelled"]:
            names = ["float_top1", "quantized_top1", *(["float_top5", "quantized_top5"] if self._width > 5 else [])]
            found |= {name: 100 * counts[name] / labelled for name in names}
        return found

    def figures(self) -> dict[str, Any]:
        """By the names of Comparison's fields."""
        counts = self.counts
        change = paired_change(counts["lost"], counts["gained"], counts["labelled"]) if counts["labelled"] else None
        return {**self.percentages(), "top1_change": change}

    def warnings(self) -> Iterator[str]:
        counts = self.counts
        shifted = max(("higher", "lower"), key=lambda way: counts[f"one_{way}"])
        matches = counts[f"one_{shifted}"]
        if matches >= _FEWEST_TO_JUDGE_LABELS and 2 * matches > counts["labelled"] and self._width > 2:
            yield (
                f"The labels look off by one: for {matches} of {counts['labelled']} the float model's class is one "
                f"{shifted}. Count classes from 0, with the model's background class if it has one."
            )
        elif counts["unknown"]:
            yield (
                f"{counts['unknown']} label(s) are not among the model's classes, 0 to {self._width - 1}, and count "
                "as wrong answers. Check the labels."
            )


class Classification:
    """A metric that finds which output holds classes, and scores it."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries
        self._scores: dict[Key, ClassScores] = defaultdict(ClassScores)
        self.flips: dict[int, Array | None] = {}
        """By output: the rows of the latest sample that changed their class."""

    def add(self, compared: Compared) -> None:
        sample = compared.sample
        answers = self._entries[sample.entry].answers
        self.flips = {}
        # Among several outputs, only labels can say which holds classes.
        if sample.label is None and len(answers) > 1:
            return
        for place in answers:
            scores = self._scores[sample.entry, place]
            self.flips[place] = scores.add(compared.expected[-1][place], compared.actual[-1][place], sample.label)

    def classifier(self) -> tuple[Key, ClassScores] | None:
        """The output that holds classes: of those that could, the one where the float model is right most often."""
        able = [(key, scores) for key, scores in sorted(self._scores.items()) if scores.counts]
        return max(able, key=lambda item: item[1].percentages().get("float_top1", -1), default=None)
