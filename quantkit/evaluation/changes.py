"""The few samples whose outputs changed most."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from quantkit.calibration.runtime.sample import Sample
from quantkit.evaluation.classes import Classification, ClassScores, score_rows
from quantkit.evaluation.columns import Columns, Key
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evaluator import Compared
from quantkit.kernels import Array
from quantkit.kernels.measures import decibels
from quantkit.results.comparison import ChangedSample

MOST_CHANGED = 8
_PREVIEW_SIDE = 128
_SMALLEST_PICTURE = 8
# A wider output is not kept for naming its class.
_MOST_CLASSES = 1 << 18


@dataclass(frozen=True, order=True)
class _Candidate:
    noise: float
    earliness: int
    name: str = field(compare=False)
    label: int | None = field(compare=False)
    scores: dict[int, tuple[Array, Array]] = field(compare=False)
    """By output: the rows of both models, for the item of the batch that changed most."""
    preview: Array | None = field(compare=False)


class Changes:
    """Holds the worst few of each output, since only at the end is it known how they weigh and which has classes."""

    def __init__(self, columns: Columns, classification: Classification) -> None:
        """The classification must see each sample before this does."""
        self._columns = columns
        self._classification = classification
        self._noisiest: dict[int, list[_Candidate]] = defaultdict(list)
        self._flipped: dict[int, list[_Candidate]] = defaultdict(list)
        self._seen: Counter[int] = Counter()

    def add(self, compared: Compared) -> None:
        sample, expected, actual = compared.sample, compared.expected[-1], compared.actual[-1]
        noise = np.where(compared.sums.not_finite > 0, np.inf, compared.sums.noise)
        self._seen[sample.entry] += 1
        for column, (entry, position) in enumerate(self._columns.keys):
            if entry != sample.entry:
                continue
            amount = float(noise[column])
            flipped = self._classification.flips.get(position)
            heaps: list[tuple[list[_Candidate], Array | None]] = [(self._noisiest[column], None)]
            if flipped is not None and flipped.any():
                heaps.append((self._flipped[column], flipped))
            for heap, among in heaps:
                full = len(heap) == MOST_CHANGED
                if amount > (heap[0].noise if full else 0):
                    details = _details(sample, expected, actual, position, among)
                    push = heapq.heapreplace if full else heapq.heappush
                    push(heap, _Candidate(amount, -self._seen[sample.entry], sample.name, *details))

    def worst(self, errors: Errors, classes: tuple[Key, ClassScores] | None) -> tuple[ChangedSample, ...]:
        """Those whose class changed come first."""

        def sqnr_db(column: int, one: _Candidate) -> float:
            return decibels(one.noise * self._seen[errors.columns.keys[column][0]] / errors.total.scale[column])

        of_classes = errors.columns.of_output[classes[0]] if classes else ()
        flipped = [(column, one) for column in of_classes for one in sorted(self._flipped[column], reverse=True)]
        judged = np.flatnonzero(errors.columns.judged).tolist()
        noisiest = [(column, one) for column in judged for one in sorted(self._noisiest[column], reverse=True)]
        found: dict[tuple[int, int], ChangedSample] = {}
        for column, one in flipped + sorted(noisiest, key=lambda item: sqnr_db(*item)):
            key = errors.columns.keys[column]
            changed = ChangedSample(
                name=one.name, output=errors.columns.name(key), sqnr_db=sqnr_db(column, one), _preview=one.preview
            )
            if classes and classes[0][0] == key[0] and classes[0][1] in one.scores:
                before, after = map(classes[1].class_of, one.scores[classes[0][1]])
                changed = replace(changed, label=one.label, float_class=before, quantized_class=after)
            found.setdefault((key[0], one.earliness), changed)
        return tuple(found.values())[:MOST_CHANGED]


def _details(
    sample: Sample, expected: Sequence[Array], actual: Sequence[Array], position: int, among: Array | None
) -> tuple[int | None, dict[int, tuple[Array, Array]], Array | None]:
    scores = {}
    for place, pair in enumerate(zip(expected, actual, strict=True)):
        wanted, got = (score_rows(value, sample.label) for value in pair)
        if wanted is not None and got is not None and wanted.shape == got.shape and wanted.shape[1] <= _MOST_CLASSES:
            scores[place] = wanted, got
    row = 0
    if position in scores:
        with np.errstate(invalid="ignore"):
            noise = np.square(np.subtract(*scores[position], dtype=np.float64)).sum(1)
        row = int((noise if among is None else np.where(among, noise, -1)).argmax())
    rows = {place: (pair[0][row].copy(), pair[1][row].copy()) for place, pair in scores.items() if row < len(pair[0])}
    label = int(sample.label[row]) if sample.label is not None and row < len(sample.label) else None
    pictures = (_picture(value, row) for value in sample.calls[-1].inputs)
    return label, rows, next((picture for picture in pictures if picture is not None), None)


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
