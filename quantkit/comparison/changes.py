"""The few samples whose outputs changed most."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.calibration.samples.sample import Sample
from quantkit.comparison.classes import ClassScores, score_rows
from quantkit.comparison.errors import Key, OutputErrors
from quantkit.comparison.result import ChangedSample
from quantkit.kernels import Array
from quantkit.kernels.measures import decibels

MOST_CHANGED = 8
_PREVIEW_SIDE = 128
_SMALLEST_PICTURE = 8
# A wider output is not kept for naming its class.
_MOST_CLASSES = 1 << 18


@dataclass(frozen=True)
class _Candidate:
    name: str
    label: int | None
    rows: dict[int, tuple[Array, Array]]
    """By output: the scores of both models, for the item of the batch that changed most."""
    preview: Array | None


class Changes:
    """Holds the worst few of each output, since outputs can be weighed against each other only at the end."""

    def __init__(self) -> None:
        self._heaps: dict[Key, list[tuple[float, int, _Candidate]]] = defaultdict(list)
        self._seen: Counter[int] = Counter()

    def add(
        self, sample: Sample, noise: Mapping[int, float], expected: Sequence[Array], actual: Sequence[Array]
    ) -> None:
        self._seen[sample.entry] += 1
        candidate = None
        for position, amount in noise.items():
            heap = self._heaps[sample.entry, position]
            if amount > (heap[0][0] if len(heap) == MOST_CHANGED else 0):
                candidate = candidate or _candidate(sample, expected, actual, position)
                push = heapq.heapreplace if len(heap) == MOST_CHANGED else heapq.heappush
                push(heap, (amount, -self._seen[sample.entry], candidate))

    def worst(self, errors: OutputErrors, classes: tuple[Key, ClassScores] | None) -> tuple[ChangedSample, ...]:
        ranked = []
        for key in errors.judged():
            mean_signal = (errors.sums[key].signal or errors.sums[key].count or 1) / self._seen[key[0]]
            ranked += [(decibels(noise / mean_signal), -order, key, one) for noise, order, one in self._heaps[key]]
        found: dict[tuple[int, int], ChangedSample] = {}
        for sqnr_db, order, key, one in sorted(ranked, key=lambda item: item[:3]):
            before = after = label = None
            if classes and classes[0][0] == key[0] and classes[0][1] in one.rows:
                before, after = map(classes[1].class_of, one.rows[classes[0][1]])
                label = one.label
            changed = ChangedSample(
                name=one.name,
                output=errors.name(*key),
                sqnr_db=sqnr_db,
                label=label,
                float_class=before,
                quantized_class=after,
                _preview=one.preview,
            )
            found.setdefault((key[0], order), changed)
        return tuple(found.values())[:MOST_CHANGED]


def _candidate(sample: Sample, expected: Sequence[Array], actual: Sequence[Array], position: int) -> _Candidate:
    scores = {}
    for place, pair in enumerate(zip(expected, actual, strict=True)):
        wanted, got = (score_rows(value, sample.label) for value in pair)
        if wanted is not None and got is not None and wanted.shape == got.shape and wanted.shape[1] <= _MOST_CLASSES:
            scores[place] = wanted, got
    row = 0
    if position in scores:
        with np.errstate(invalid="ignore"):
            row = int(np.square(np.subtract(*scores[position], dtype=np.float64)).sum(1).argmax())
    rows = {place: (pair[0][row].copy(), pair[1][row].copy()) for place, pair in scores.items() if row < len(pair[0])}
    label = int(sample.label[row]) if sample.label is not None and row < len(sample.label) else None
    pictures = (_picture(value, row) for value in sample.calls[-1])
    return _Candidate(sample.name, label, rows, next((picture for picture in pictures if picture is not None), None))


def _picture(value: Array, row: int) -> Array | None:
    """A small copy of an input that is a photo or a plane, such as a spectrogram, with any colours last."""
    if value.ndim < 3 or value.dtype.kind not in "iuf" or row >= len(value):
        return None
    item = np.squeeze(value[row])
    if item.ndim == 3 and item.shape[0] == 3 != item.shape[2]:
        item = item.transpose(1, 2, 0)
    if item.ndim < 2 or item.shape[2:] not in ((), (3,)) or min(item.shape[:2]) < _SMALLEST_PICTURE:
        return None
    rows, columns = (-(-size // _PREVIEW_SIDE) for size in item.shape[:2])
    return item[::rows, ::columns].astype(np.float32)
