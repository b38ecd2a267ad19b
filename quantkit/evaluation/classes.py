"""Top-1 and top-5 scores of a pair of classifiers."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantkit.errors import Kind, Notice
from quantkit.evaluation.evaluator import Compared
from quantkit.evaluation.masks import LOGIT, PROBABILITY, threshold_of
from quantkit.evaluation.output_parts import Key, is_numeric
from quantkit.kernels import Array
from quantkit.kernels.measures import Z_95
from quantkit.results.comparison import AccuracyChange
from quantkit.runtime.program import Entry

NO_CLASS = -1
# A softmax that was stored in float16 or in 8 bits does not add up exactly.
_SUM_TOLERANCE = 0.05
# Fewer matches than this could follow a shifted label by chance.
_MIN_TO_JUDGE_LABELS = 10
# These say when the float model is at chance, by Cohen's kappa: the share of the way from guessing to being always
# right. It is if kappa is under the first, or if it is under the second and three standard errors could explain it.
_CHANCE_KAPPA = 0.05
_WEAK_KAPPA = 0.3
_MIN_TO_JUDGE_CHANCE = 16
# When guessing is right this often, nearly all labels are of one class, and they cannot show any skill.
_MAX_CHANCE = 0.9


def paired_change(lost: int, gained: int, count: int) -> AccuracyChange:
    """Bonett and Price's interval: Wald's, after one more sample each way, so it holds when few answers change."""
    down = (lost + 1) / (count + 2)
    up = (gained + 1) / (count + 2)
    margin = Z_95 * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    low = max(up - down - margin, -1)
    high = min(up - down + margin, 1)
    return AccuracyChange(100 * (gained - lost) / count, 100 * low, 100 * high, lost, gained)


def score_rows(value: Array, labels: Array | None) -> Array | None:
    """An output as a row for each item of its batch, if it could be class scores, one score or a class."""
    if not value.size or not is_numeric(value) or sum(size > 1 for size in value.shape[1:]) > 1:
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
    rows = rows[known]
    labels = labels[known, None]
    own = np.take_along_axis(rows, labels, 1)
    ahead = (rows > own) | ((rows == own) & (np.arange(rows.shape[1]) < labels))
    return int((ahead.sum(1) < 5).sum())


@dataclass
class ClassCounts:
    """Numbers of rows."""

    rows: int = 0
    agreed: int = 0
    labelled: int = 0
    float_top1: int = 0
    quantized_top1: int = 0
    float_top5: int = 0
    quantized_top5: int = 0
    lost: int = 0
    """Those that only the float model got right."""
    gained: int = 0
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)
    """By label and the float model's class."""

    def add(self, wanted: Array, got: Array, labels: Array | None, threshold: float) -> None:
        first = _classes(wanted, threshold)
        second = _classes(got, threshold)
        self.rows += len(first)
        self.agreed += int((first == second).sum())
        if labels is None:
            return
        known = ~np.isnan(labels)
        wanted, got, first, second = (values[known] for values in (wanted, got, first, second))
        labels = labels[known].astype(np.int64)
        before = (first == labels) & (first != NO_CLASS)
        after = (second == labels) & (second != NO_CLASS)
        self.labelled += len(labels)
        self.float_top1 += int(before.sum())
        self.quantized_top1 += int(after.sum())
        self.lost += int((before & ~after).sum())
        self.gained += int((after & ~before).sum())
        self.confusion.update(zip(labels.tolist(), first.tolist(), strict=True))
        if wanted.shape[1] > 5:
            self.float_top5 += _in_top5(wanted, labels)
            self.quantized_top5 += _in_top5(got, labels)

    @property
    def chance(self) -> float:
        """How often the float model would be right if it gave the same answers to the samples in a random order."""
        labels: Counter[int] = Counter()
        answers: Counter[int] = Counter()
        for (label, answer), count in self.confusion.items():
            labels[label] += count
            answers[answer] += count
        return sum(count * answers[label] for label, count in labels.items()) / self.labelled**2


class ClassScores:
    """Counts for one output, taken as a classifier's until its values or the labels show that it is not."""

    def __init__(self) -> None:
        # Only at the end is it known whether a lone score is a probability, so both thresholds are counted.
        self._counts = {PROBABILITY: ClassCounts(), LOGIT: ClassCounts()}
        self._threshold = PROBABILITY
        self._refuted = False
        self._width = 0
        self._sums_to_one = True
        self.is_flat = True
        """Whether the output has no axis but the batch and the classes, as is usual for a classifier."""

    def add(self, expected: Array, actual: Array, labels: Array | None) -> Array | None:
        """Returns which rows of the batch changed their class."""
        wanted = score_rows(expected, labels)
        got = score_rows(actual, labels)
        if wanted is None or got is None or wanted.shape != got.shape:
            return None
        self._width = wanted.shape[1]
        lone_score = self._width == 1 and wanted.dtype.kind == "f"
        if labels is not None:
            known = labels[~np.isnan(labels)]
            whole = len(labels) == len(wanted) and bool((known == np.rint(known.astype(np.float64))).all())
            self._refuted |= not whole or (lone_score and not np.isin(known, (0, 1)).all())
        if self._refuted:
            return None
        self.is_flat = expected.ndim <= 2
        if self._sums_to_one and self._width > 1:
            self._sums_to_one = wanted.min() >= 0 and np.abs(wanted.sum(axis=1) - 1).max() < _SUM_TOLERANCE
        if lone_score and threshold_of(wanted) == LOGIT:
            self._threshold = LOGIT
        for threshold in self._counts if lone_score else [PROBABILITY]:
            self._counts[threshold].add(wanted, got, labels, threshold)
        return _classes(wanted, self._threshold) != _classes(got, self._threshold)

    @property
    def counts(self) -> ClassCounts:
        """Empty if the output is not a classifier's."""
        counts = self._counts[self._threshold]
        is_a_quantity = self._threshold == LOGIT and not counts.labelled
        return ClassCounts() if self._refuted or is_a_quantity else counts

    @property
    def are_surely_classes(self) -> bool:
        """Without labels, logits look just like an embedding or a spectrum, whose largest value means little."""
        return bool(self._sums_to_one) or self.counts.labelled > 0

    @property
    def change(self) -> AccuracyChange | None:
        counts = self.counts
        return paired_change(counts.lost, counts.gained, counts.labelled) if counts.labelled else None

    @property
    def float_at_chance(self) -> bool:
        counts = self.counts
        if counts.labelled < _MIN_TO_JUDGE_CHANCE or (chance := counts.chance) > _MAX_CHANCE:
            return False
        skill = counts.float_top1 / counts.labelled - chance
        by_luck = skill <= 3 * math.sqrt(chance * (1 - chance) / counts.labelled)
        return skill / (1 - chance) < (_WEAK_KAPPA if by_luck else _CHANCE_KAPPA)

    def class_of(self, row: Array) -> int | None:
        found = int(_classes(row[None], self._threshold)[0])
        return None if found == NO_CLASS else found

    def figures(self) -> dict[str, Any]:
        """By the names of Comparison's fields."""
        counts = self.counts
        found: dict[str, Any] = {"top1_change": self.change}
        if counts.rows:
            found["top1_agreement"] = 100 * counts.agreed / counts.rows
        if counts.labelled:
            found["float_top1"] = 100 * counts.float_top1 / counts.labelled
            found["quantized_top1"] = 100 * counts.quantized_top1 / counts.labelled
        if counts.labelled and self._width > 5:
            found["float_top5"] = 100 * counts.float_top5 / counts.labelled
            found["quantized_top5"] = 100 * counts.quantized_top5 / counts.labelled
        return found

    def label_warnings(self) -> Iterator[Notice]:
        """Signs that the labels do not number the classes as the model does."""
        counts = self.counts
        for way, step in (("higher", 1), ("lower", -1)):
            matches = sum(count for (label, answer), count in counts.confusion.items() if answer == label + step)
            if matches >= _MIN_TO_JUDGE_LABELS and 2 * matches > counts.labelled and self._width > 2:
                yield Notice(
                    Kind.LABELS,
                    f"The labels look off by one: for {matches} of {counts.labelled} the float model's class is "
                    f"one {way}. Count classes from 0, with the model's background class if it has one.",
                )
                return
        unknown = sum(count for (label, _), count in counts.confusion.items() if not 0 <= label < self._width)
        if unknown and self._width > 1:
            yield Notice(
                Kind.LABELS,
                f"{unknown} label(s) are not among the model's classes, 0 to {self._width - 1}, and count as wrong "
                "answers. Check the labels.",
            )


class Classification:
    """Finds which output holds classes, and scores it."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries
        self._scores: dict[Key, ClassScores] = defaultdict(ClassScores)
        self.flips: dict[int, Array | None] = {}
        """By output: the rows of the latest call that changed their class."""

    def add(self, compared: Compared) -> None:
        sample = compared.sample
        answers = self._entries[sample.entry].answers
        self.flips = {}
        # Among several outputs, only labels can say which holds classes.
        if sample.label is None and len(answers) > 1:
            return
        for call, place in itertools.product(compared.by_call(), answers):
            scores = self._scores[sample.entry, place]
            self.flips[place] = scores.add(call.expected[-1][place], call.actual[-1][place], call.sample.label)

    def classifier(self) -> tuple[Key, ClassScores] | None:
        """The output that holds classes: of those that could, the one where the float model is right most often."""
        able = [(key, scores) for key, scores in sorted(self._scores.items()) if scores.counts.rows]
        return max(able, key=lambda item: item[1].figures().get("float_top1", -1), default=None)
