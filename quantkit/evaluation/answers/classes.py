"""Scores of classes, for a whole sample or for each token of it. They are judged by divergence and by agreement."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from quantkit.evaluation.answers.outputs import FloatOutputs, comparable, paired_rows, rows_of
from quantkit.evaluation.answers.scores import (
    are_log_probabilities,
    are_probabilities,
    commonest,
    look_like_logits,
    softmax,
)
from quantkit.evaluation.measures import Answer, Calls, Gauge, Tally, percent_kept, share_of_events
from quantkit.kernels import Array

DIVERGENCE = Gauge(name="kl", title="KL divergence", damaged=0.1)
AGREEMENT = share_of_events(name="agreement", title="Same class, near ties forgiven", damaged=0.1, shown=percent_kept)
# This share of the best class's probability is added to every class. One that is far less likely decides nothing, and
# an 8-bit softmax, which rounds it to zero, would otherwise have no finite divergence.
_FLOOR = 0.05
# The same for a row of independent scores, which may all be near zero.
_FAINTEST_BEST = 0.2
# Another class is as good an answer if the float model put it less than this share of the best one's probability
# behind. Where all classes are about as likely, the share is of the spread between them.
NEAR_TIE = 0.33
# Sigmoids are classes if most of them say a clear yes or no.
_UNDECIDED = (0.2, 0.8)
_MIN_DECIDED = 0.75
# A blank or a background that wins this share of all rows would hide the others, so it counts only for a little.
_MOSTLY_BLANK = 0.5
_BLANK_WEIGHT = 0.01

_ToProbabilities = Callable[[Array], Array]


@dataclass(frozen=True)
class _Scores:
    """One output whose rows score classes."""

    place: int
    width: int
    convert: _ToProbabilities
    spread: float
    """How far a row's best class usually lies above its worst."""
    blank: int | None

    @classmethod
    def of(cls, outputs: FloatOutputs, place: int, width: int, convert: _ToProbabilities, has_blank: bool) -> "_Scores":
        rows = convert(_finite_rows(outputs, place, width))
        winners = rows.argmax(axis=1)
        usual = commonest(winners)
        blank = usual if has_blank and (winners == usual).mean() > _MOSTLY_BLANK else None
        return cls(place, width, convert, float(np.ptp(rows, axis=1).mean()), blank)

    def tally(self, expected: Calls, actual: Calls) -> Tally:
        wanted, got = map(self.convert, paired_rows(self.place, self.width, expected, actual))
        best = wanted.max(axis=1).astype(np.float64)
        mass = wanted.sum(axis=1)
        floor = _FLOOR * np.where(np.abs(mass - 1) < _FLOOR, best, np.maximum(best, _FAINTEST_BEST))
        # This form of the divergence is never negative, even where the rows do not add up to 1.
        first = wanted + floor[:, None]
        second = got + floor[:, None]
        divergence = (first * np.log(first / second) - first + second).sum(axis=1) / np.maximum(mass, 1)
        chosen = np.take_along_axis(wanted, got.argmax(axis=1)[:, None], axis=1)[:, 0]
        changed = best - chosen > NEAR_TIE * np.minimum(best + floor, self.spread)
        count = len(wanted) if self.blank is None else np.maximum(1 - wanted[:, self.blank], _BLANK_WEIGHT).sum()
        return (max(float(divergence.sum()), 0.0), float(count)), (float(changed.sum()), float(count))


def find_classes(outputs: FloatOutputs) -> Iterator[Answer]:
    for place in outputs.free():
        width = outputs.flat_width(place)
        if width and (convert := _form(outputs, place, width)):
            scores = _Scores.of(outputs, place, width, convert, has_blank=False)
            yield outputs.take("classes", [place], [DIVERGENCE, AGREEMENT], scores.tally)
    for place in outputs.free("iub"):
        if outputs.flat_width(place) == 1 and (outputs.is_told or outputs.is_made_by(place, "ARG_MAX")):
            yield outputs.take("classes", [place], [AGREEMENT], partial(_tally_indices, place), parts=())


def find_tokens(outputs: FloatOutputs) -> Iterator[Answer]:
    for place in outputs.free():
        widths = {value.shape[-1] if value.ndim > 1 else 0 for value in outputs.values(place)}
        width = widths.pop()
        if not widths and width > 1 and (convert := _form(outputs, place, width, is_flat=False)):
            scores = _Scores.of(outputs, place, width, convert, has_blank=True)
            yield outputs.take("tokens", [place], [DIVERGENCE, AGREEMENT], scores.tally)


def _finite_rows(outputs: FloatOutputs, place: int, width: int) -> Array:
    rows = rows_of(outputs.values(place), width)
    return rows[np.isfinite(rows.max(axis=1))]


def _form(outputs: FloatOutputs, place: int, width: int, is_flat: bool = True) -> _ToProbabilities | None:
    """How the output's rows become probabilities. None if they are not scores of classes."""
    rows = _finite_rows(outputs, place, width)
    if not len(rows):
        return None
    if are_probabilities(rows):
        return _clipped
    is_known = outputs.is_told or _is_declared(outputs, place, rows)
    if rows.min() >= 0 and rows.max() <= 1:
        by_sigmoid = is_flat and outputs.is_made_by(place, "LOGISTIC") and _are_decided(rows)
        return (_clipped if width > 1 else _with_complement) if is_known or by_sigmoid else None
    if width == 1:
        return (lambda logits: softmax(np.concatenate([0 * logits, logits], axis=1))) if is_known else None
    is_named = outputs.is_named(place, "logit")
    # A detector's raw head has rows with a winner too, but each of its columns matters by itself.
    may_guess = outputs.is_linear(place) and (is_flat or not outputs.photo)
    are_logits = is_known or is_named or (may_guess and look_like_logits(rows))
    return softmax if are_logits or are_log_probabilities(rows) else None


def _is_declared(outputs: FloatOutputs, place: int, rows: Array) -> bool:
    """Whether the metadata names that many classes, or the labels are mostly the rows' winners."""
    width = rows.shape[1]
    if width > 1 and outputs.parts.layouts[outputs.number].declared.classes == width:
        return True
    hits = [
        answers[-1][place].reshape(-1, width).argmax(axis=1) == sample.label
        for sample, answers in (outputs.survey if outputs.trusts_labels and width > 1 else ())
        if sample.entry == outputs.number and sample.label is not None
        if sample.label.size * width == answers[-1][place].size
    ]
    return bool(hits) and np.concatenate(hits).mean() > 0.5


def _are_decided(rows: Array) -> bool:
    """Of several classes, few are present at once. A mask over frequencies has many high values."""
    decided = (rows < _UNDECIDED[0]) | (rows > _UNDECIDED[1])
    is_sparse = rows.shape[1] == 1 or (rows > _UNDECIDED[0]).sum(axis=1).mean() < np.sqrt(rows.shape[1])
    return bool(is_sparse and decided.mean() >= _MIN_DECIDED and rows.max() > 0.5)


def _clipped(rows: Array) -> Array:
    return rows.clip(0, 1)


def _with_complement(rows: Array) -> Array:
    return np.concatenate([1 - rows, rows], axis=1).clip(0, 1)


def _tally_indices(place: int, expected: Calls, actual: Calls) -> Tally:
    pairs = comparable(place, expected, actual)
    return ((sum(float((wanted != got).sum()) for wanted, got in pairs), sum(wanted.size for wanted, _ in pairs)),)
