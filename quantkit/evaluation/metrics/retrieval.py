"""The cosine between two models' vectors, and the recall of ranked lists and of nearest neighbours."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from quantkit.errors import QuantkitError, listed
from quantkit.evaluation.answers.rankings import holds_ids
from quantkit.evaluation.evaluator import Compared
from quantkit.evaluation.metrics.spec import GROUPS, MetricSpec, Score, Survey
from quantkit.evaluation.output_parts import Key, is_numeric
from quantkit.kernels import Array
from quantkit.kernels.ranking import FIRST, cosines, directions, first_items, highest, overlap

# Neighbours are looked for among this many samples at a time, which bounds the time and the memory.
_BLOCK = 2000
# With fewer samples than this for each neighbour, many would be the same by chance.
_SAMPLES_FOR_A_NEIGHBOUR = 10


@dataclass
class _Means:
    """Of one figure of both models, by group."""

    samples: int = 0
    sums: Array = field(default_factory=lambda: np.zeros((GROUPS, 3)))

    def add(self, before: Array, after: Array) -> None:
        """The figures of one sample's rows."""
        self.sums[self.samples % GROUPS] += (before.sum(), after.sum(), len(after))
        self.samples += 1

    def figures(self, factor: float, groups: Array) -> tuple[float, float]:
        before, after, count = self.sums[groups].sum(axis=0).tolist()
        return factor * before / max(count, 1), factor * after / max(count, 1)


def _vectors(survey: Survey, name: str, fits: Callable[[Array], bool]) -> dict[Key, int]:
    """The outputs that the metric is for, with their widths. Those of a task that it suits come first."""
    found = {}
    for sample, outputs in survey.answers:
        for place in survey.parts.entries[sample.entry].answers:
            value = outputs[-1][place]
            if is_numeric(value) and value.ndim and value.shape[-1] > 1 and fits(value):
                found[sample.entry, place] = value.shape[-1]
    if not found or survey.detector:
        shapes = listed(str(list(port.shape)) for entry in survey.parts.entries for port in entry.outputs)
        advice = " For a detector, use --metric map." if survey.detector else ""
        raise QuantkitError(f"--metric {name} makes no sense for outputs of the shapes {shapes}.{advice}")
    suited = {key: width for key, width in found.items() if survey.parts.task_of(key) in ("ranking", "embedding")}
    return dict(sorted((suited or found).items()))


def _rows(compared: Compared, key: Key, width: int) -> tuple[Array, Array] | None:
    """Both models' vectors in the last call."""
    if compared.sample.entry != key[0]:
        return None
    wanted, got = compared.expected[-1][key[1]], compared.actual[-1][key[1]]
    if wanted.shape != got.shape or wanted.shape[-1:] != (width,):
        return None
    return wanted.reshape(-1, width), got.reshape(-1, width)


class _Cosine:
    """The mean over an output's vectors, which lie along its last axis. It takes no labels."""

    def __init__(self, survey: Survey) -> None:
        self._parts = survey.parts
        self._widths = _vectors(survey, "cosine", lambda value: value.dtype.kind == "f")
        self._means = {key: _Means() for key in self._widths}

    def add(self, compared: Compared) -> None:
        for key, width in self._widths.items():
            if pairs := [pair for call in compared.by_call() if (pair := _rows(call, key, width))]:
                found = cosines(*map(np.concatenate, zip(*pairs, strict=True)))
                self._means[key].add(np.ones_like(found), found)

    def scores(self) -> list[Score]:
        return [
            Score(
                name="cosine",
                title="Cosine",
                output=self._parts.name(key),
                against_labels=False,
                samples=means.samples,
                figures=partial(means.figures, 1),
            )
            for key, means in self._means.items()
        ]


class _Lists:
    """The recall of one output that lists ids, or scores all items."""

    def __init__(self, are_ids: bool) -> None:
        self._are_ids = are_ids
        self.to_float = _Means()
        self.to_labels = _Means()
        self.first = self.labelled_first = FIRST

    def add(self, wanted: Array, got: Array, labels: Array | None) -> None:
        wanted, got = (first_items(rows, self._are_ids) for rows in (wanted, got))
        self.first = self.labelled_first = wanted.shape[1]
        self.to_float.add(np.ones(len(wanted)), overlap(wanted, got))
        if labels is not None and labels.size % len(wanted) == 0:
            relevant = labels.reshape(len(wanted), -1)
            known = ~np.isnan(relevant).any(axis=1)
            self.to_labels.add(overlap(relevant[known], wanted[known]), overlap(relevant[known], got[known]))

    def finish(self) -> None:
        pass


class _Neighbours:
    """The recall of one output's embeddings. Each model looks for a sample's neighbours among its own."""

    def __init__(self) -> None:
        self._block: list[tuple[Array, Array, float]] = []
        self.to_float = _Means()
        self.to_labels = _Means()
        self.first = 0
        self.labelled_first = 1

    def add(self, wanted: Array, got: Array, labels: Array | None) -> None:
        known = labels if labels is not None and len(labels) == len(wanted) else np.full(len(wanted), np.nan)
        self._block += zip(wanted.copy(), got.copy(), known.tolist(), strict=True)
        # The last block then has at least as many samples as the others.
        if len(self._block) >= 2 * _BLOCK:
            self._score(self._block[:_BLOCK])
            del self._block[:_BLOCK]

    def finish(self) -> None:
        if len(self._block) < 3:
            raise QuantkitError("--metric recall looks for neighbours among the samples, so it needs at least 3.")
        self._score(self._block)

    def _score(self, block: list[tuple[Array, Array, float]]) -> None:
        wanted, got, labels = map(np.array, zip(*block, strict=True))
        self.first = min(max(len(block) // _SAMPLES_FOR_A_NEIGHBOUR, 1), FIRST)
        before, after = (_nearest(directions(rows), self.first) for rows in (wanted, got))
        for kept in overlap(before, after)[:, None]:
            self.to_float.add(np.ones(1), kept)
        known = ~np.isnan(labels)
        if known.sum() > 1:
            labels = labels[known]
            hits = [labels[_nearest(directions(rows[known]), 1)] == labels[:, None] for rows in (wanted, got)]
            for both in zip(*hits, strict=True):
                self.to_labels.add(*both)


def _nearest(vectors: Array, count: int) -> Array:
    likeness = vectors @ vectors.T
    np.fill_diagonal(likeness, -np.inf)
    return highest(likeness, count)


class _Recall:
    """With labels: how many of the right items come first, or how often the nearest sample has the same label."""

    def __init__(self, survey: Survey) -> None:
        self._parts = survey.parts
        self._widths = _vectors(survey, "recall", lambda value: value.size <= value.shape[-1] * len(value))
        self._outputs = {key: self._counter(survey, key) for key in self._widths}

    def _counter(self, survey: Survey, key: Key) -> _Lists | _Neighbours:
        values = [outputs[-1][key[1]] for sample, outputs in survey.answers if sample.entry == key[0]]
        if all(holds_ids(value.reshape(-1, value.shape[-1])) for value in values):
            return _Lists(are_ids=True)
        return _Lists(are_ids=False) if self._parts.task_of(key) in ("ranking", "classes") else _Neighbours()

    def add(self, compared: Compared) -> None:
        for key, output in self._outputs.items():
            if pair := _rows(compared, key, self._widths[key]):
                output.add(*pair, compared.sample.label)

    def scores(self) -> list[Score]:
        found = []
        for key, output in self._outputs.items():
            output.finish()
            labelled = output.to_labels.samples > 0
            means = output.to_labels if labelled else output.to_float
            score = Score(
                name="recall",
                title=f"Recall at {output.labelled_first if labelled else output.first}",
                output=self._parts.name(key),
                unit="%",
                against_labels=labelled,
                samples=means.samples,
                figures=partial(means.figures, 100),
            )
            found.append(score)
        return found


SPECS = [MetricSpec("cosine", _Cosine), MetricSpec("recall", _Recall)]
