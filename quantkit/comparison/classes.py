"""Top-1 and top-5 scores of a pair of classifiers."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from quantkit.calibration.running.program import Port
from quantkit.kernels import Array


def class_output(outputs: Sequence[Port], labelled: bool) -> int | None:
    """The output that holds class scores. Among several, only labels say that there is one."""
    rows = [place for place, port in enumerate(outputs) if sum(size > 1 for size in port.shape[1:]) <= 1]
    wide = [
        place for place in rows if outputs[place].shape and max(outputs[place].shape[1:] or outputs[place].shape) > 1
    ]
    if labelled:
        return next(iter(wide or rows), None)
    return wide[0] if wide and len(outputs) == 1 else None


def _ranked(scores: Array, threshold: float) -> Array:
    """For each row, its five best classes."""
    rows = scores.reshape(len(scores) if scores.ndim > 1 else 1, -1)
    if rows.shape[1] > 1:
        return np.argsort(-rows.astype(np.float64), axis=1, kind="stable")[:, :5]
    return (rows > threshold if rows.dtype.kind == "f" else rows).astype(np.int64)


class ClassScores:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._single_scores: list[tuple[Array, Array, Array | None]] = []
        self._ranks_five = True

    def add(self, expected: Array, actual: Array, labels: Array | None) -> None:
        if expected.shape != actual.shape or not expected.size:
            return
        if expected.dtype.kind == "f" and expected.size == (len(expected) if expected.ndim > 1 else 1):
            self._single_scores.append((expected, actual, labels))  # Probability or logit: all must be seen to tell.
        else:
            self._count(expected, actual, labels, 0.0)

    def _count(self, expected: Array, actual: Array, labels: Array | None, threshold: float) -> None:
        wanted, got = _ranked(expected, threshold), _ranked(actual, threshold)
        self._ranks_five &= wanted.shape[1] == 5
        self.counts.update(rows=len(wanted), agreed=int((wanted[:, 0] == got[:, 0]).sum()))
        if labels is None or len(labels) != len(wanted) or (labels != np.rint(labels)).any():
            return
        before, after = wanted == labels[:, None], got == labels[:, None]
        self.counts.update(
            labelled=len(labels),
            float_top1=int(before[:, 0].sum()),
            quantized_top1=int(after[:, 0].sum()),
            float_top5=int(before.sum()),
            quantized_top5=int(after.sum()),
            lost=int((before[:, 0] & ~after[:, 0]).sum()),
            gained=int((after[:, 0] & ~before[:, 0]).sum()),
        )

    def percentages(self) -> dict[str, float]:
        is_probability = all(scores.min() >= 0 and scores.max() <= 1 for scores, _, _ in self._single_scores)
        while self._single_scores:
            self._count(*self._single_scores.pop(), 0.5 if is_probability else 0.0)
        found = {"top1_agreement": 100 * self.counts["agreed"] / self.counts["rows"]} if self.counts["rows"] else {}
        names = ["float_top1", "quantized_top1", *(["float_top5", "quantized_top5"] if self._ranks_five else [])]
        if labelled := self.counts["labelled"]:
            found |= {name: 100 * self.counts[name] / labelled for name in names}
        return found
