"""The few samples whose outputs changed most."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from quantkit.evaluation import previews
from quantkit.evaluation.agreement import Agreement
from quantkit.evaluation.classes import ClassScores, score_rows
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evaluator import Compared
from quantkit.evaluation.masks import PROBABILITY, threshold_of
from quantkit.evaluation.output_parts import Key
from quantkit.evaluation.scoring import Scoring
from quantkit.kernels import Array
from quantkit.kernels.measures import decibels
from quantkit.results.comparison import ChangedSample

MAX_CHANGED = 8
# A wider output is not kept for naming its class.
_MAX_CLASSES = 1 << 18


@dataclass(frozen=True)
class _Kept:
    """What is shown of one sample. In a batch, that is the item that changed most."""

    entry: int
    noise: Array
    """For each part."""
    scores: dict[int, tuple[Array, Array]]
    """By output: the rows of both models, which may turn out to be class scores."""
    label: int | None
    shown: ChangedSample
    """Without its figures, which depend on all samples."""


@dataclass(frozen=True, order=True)
class _Ranked:
    amount: float
    earliness: int
    """Settles ties, and tells the samples apart."""
    kept: _Kept = field(compare=False)


class Changes:
    """Holds the worst few by each measure, since only at the end is it known which measures count."""

    def __init__(self, scoring: Scoring, agreement: Agreement | None) -> None:
        """Both must see each sample before this does."""
        self._scoring = scoring
        self._agreement = agreement
        self._parts = scoring.survey.parts
        self._noisiest: dict[int, list[_Ranked]] = defaultdict(list)
        """By part."""
        self._flipped: dict[Key, list[_Ranked]] = defaultdict(list)
        self._redrawn: list[_Ranked] = []
        """Those whose objects or whose mask changed."""
        self._seen: Counter[int] = Counter()

    def add(self, compared: Compared) -> None:
        entry = compared.sample.entry
        self._seen[entry] += 1
        noise = np.where(compared.sums.not_finite > 0, np.inf, compared.sums.noise)

        def offer(heap: list[_Ranked], amount: float, row: Callable[[], int]) -> None:
            is_full = len(heap) == MAX_CHANGED
            if amount > (heap[0].amount if is_full else 0):
                push = heapq.heapreplace if is_full else heapq.heappush
                push(heap, _Ranked(amount, -self._seen.total(), self._kept(compared, noise, row())))

        for part, (owner, place) in enumerate(self._parts.keys):
            if owner == entry and self._parts.judged[part]:
                offer(self._noisiest[part], noise[part], partial(_noisiest_row, compared, place))
        for place, flipped in self._scoring.classification.flips.items():
            if flipped is not None and flipped.any():
                amount = noise[self._parts.of_output[entry, place]].sum()
                offer(self._flipped[entry, place], amount, partial(_noisiest_row, compared, place, flipped))
        if self._agreement and self._agreement.latest:
            amounts = [sum(one.detections.scores[one.alone].sum() for one in pair) for pair in self._agreement.latest]
            offer(self._redrawn, max(amounts), lambda: int(np.argmax(amounts)))
        elif masks := self._masks(compared):
            shares = (masks[0] != masks[1]).mean(axis=(1, 2))
            offer(self._redrawn, float(shares.max()), lambda: int(shares.argmax()))

    def _kept(self, compared: Compared, noise: Array, row: int) -> _Kept:
        sample = compared.sample
        shown = self._with_drawings(ChangedSample(name=sample.name, output="", sqnr_db=0), compared, row)
        side = previews.DRAWING_SIDE if shown._boxes or shown._masks else previews.THUMBNAIL_SIDE
        scores = {}
        for place in range(len(compared.expected[-1])):
            if (pair := _score_pair(compared, place)) and row < len(pair[0]):
                scores[place] = (pair[0][row].copy(), pair[1][row].copy())
        has_label = sample.label is not None and row < len(sample.label) and np.isfinite(sample.label[row])
        label = int(sample.label[row]) if sample.label is not None and has_label else None
        return _Kept(sample.entry, noise, scores, label, replace(shown, _preview=previews.picture(sample, row, side)))

    def _with_drawings(self, shown: ChangedSample, compared: Compared, row: int) -> ChangedSample:
        if self._agreement and row < len(self._agreement.latest):
            before, after = self._agreement.latest[row]
            detector = self._agreement.detector
            draw = partial(previews.drawn_boxes, detector, compared.sample, row)
            if prototypes := detector.prototypes:
                size = detector.input_size(compared.sample)
                first, second = (
                    previews.drawn_masks(seen.detections, prototypes.maps(outputs[-1], row), size)
                    for seen, outputs in ((before, compared.expected), (after, compared.actual))
                )
                shown = replace(shown, _masks=(first, second))
            lost = int(before.alone.sum())
            return replace(shown, lost=lost, gained=int(after.alone.sum()), _boxes=(draw(before), draw(after)))
        if (masks := self._masks(compared)) and row < len(masks[0]):
            first, second = (previews.thinned(mask[row], previews.DRAWING_SIDE) for mask in masks)
            changed = 100 * float((masks[0][row] != masks[1][row]).mean())
            return replace(shown, changed_pixels=changed, _masks=(first, second))
        return shown

    def _masks(self, compared: Compared) -> tuple[Array, Array] | None:
        """Both models' classes as [batch, height, width], for the first output that is a mask."""
        for (entry, place), form in self._scoring.masks.items():
            if entry != compared.sample.entry:
                continue
            expected = compared.expected[-1][place]
            actual = compared.actual[-1][place]
            threshold = threshold_of(expected) if form.is_score else PROBABILITY
            wanted = form.pixels(expected, threshold)
            if expected.shape == actual.shape and wanted.ndim == 3:
                return wanted, form.pixels(actual, threshold)
        return None

    def worst(self, errors: Errors, classifier: tuple[Key, ClassScores] | None) -> tuple[ChangedSample, ...]:
        """Those whose class, objects or mask changed come first."""
        other_answers = self._flipped[classifier[0]] if classifier else self._redrawn
        noisiest = sorted((one for heap in self._noisiest.values() for one in heap), key=lambda one: -one.earliness)
        described = {
            one.earliness: self._described(one.kept, errors, classifier) for one in [*noisiest, *other_answers]
        }
        first = [one.earliness for one in sorted(other_answers, reverse=True)]
        rest = sorted(described, key=lambda earliness: described[earliness].sqnr_db)
        return tuple(described[earliness] for earliness in dict.fromkeys(first + rest))[:MAX_CHANGED]

    def _described(self, kept: _Kept, errors: Errors, classifier: tuple[Key, ClassScores] | None) -> ChangedSample:
        ratios = np.where(self._parts.judged, kept.noise * self._seen[kept.entry] / errors.total.scale, -1)
        part = int(ratios.argmax())
        output = self._parts.name(self._parts.keys[part])
        shown = replace(kept.shown, output=output, sqnr_db=decibels(float(ratios[part])))
        if classifier is None:
            return shown
        (entry, place), classes = classifier
        if entry != kept.entry or place not in kept.scores:
            return shown
        before, after = map(classes.class_of, kept.scores[place])
        return replace(shown, label=kept.label, float_class=before, quantized_class=after)


def _score_pair(compared: Compared, place: int) -> tuple[Array, Array] | None:
    """Both models' rows of one output, if it could hold classes."""
    wanted = score_rows(compared.expected[-1][place], compared.sample.label)
    got = score_rows(compared.actual[-1][place], compared.sample.label)
    if wanted is None or got is None or wanted.shape != got.shape or wanted.shape[1] > _MAX_CLASSES:
        return None
    return wanted, got


def _noisiest_row(compared: Compared, place: int, among: Array | None = None) -> int:
    """The item of the batch with the largest error in this output."""
    pair = _score_pair(compared, place) or (compared.expected[-1][place], compared.actual[-1][place])
    if pair[0].shape != pair[1].shape or pair[0].ndim == 0 or len(pair[0]) < 2:
        return 0
    with np.errstate(invalid="ignore"):
        noise = np.square(np.subtract(*pair, dtype=np.float64)).reshape(len(pair[0]), -1).sum(axis=1)
    return int((noise if among is None else np.where(among, noise, -1)).argmax())
