"""The error of each part of each output on each sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from quantkit.evaluation.losses import Column, Losses
from quantkit.evaluation.measures import SIGNAL, SQNR
from quantkit.evaluation.output_parts import Key, OutputParts
from quantkit.kernels import Array
from quantkit.kernels.measures import ErrorSums

# A part is mostly an offset if its variation has less than this share of its power: a standard deviation under a
# tenth of its size. With more variation than that, the plain SQNR is within 20 dB of the truth.
_MOSTLY_OFFSET = 1e-2
# Under this share, a hundredth of a percent of its size, it is a constant with rounding errors.
_CONSTANT = 1e-8
# Fewer samples say too little about how a part varies.
_MIN_TO_VARY = 4
# Probabilities that never reach this stand for nothing that an application would act on.
_FAINT_SCORE = 0.05
# A part is nearly always zero if it has fewer values that are not, by count and by share.
_MIN_NONZERO = 10
_MIN_NONZERO_SHARE = 0.05
# A part has collapsed if it has no more distinct values than this, where the float model has twice as many.
_FEW_LEVELS = 6
LEVELS_KEPT = 2 * _FEW_LEVELS
# A part that is closer than this to the float model's needs no more values, however few it has.
_COLLAPSED_RATIO = 1e-2

ROW = np.dtype(
    [
        ("sums", np.float64, len(ErrorSums._fields)),
        # These describe the reference's values.
        ("total", np.float64),
        ("nonzero", np.int64),
        ("not_finite", bool),
        ("nan", bool),
        ("lowest", np.float64),
        ("highest", np.float64),
    ]
)


@dataclass(frozen=True, eq=False)
class Errors:
    """What one model did on some samples. Each sample keeps its row, since a few often make most of the error."""

    parts: OutputParts
    table: Array
    """[sample, part], of ROW."""
    tallies: Array
    """[sample, gauge, 2]: the loss and its weight, for the gauges of all answers in order."""
    seen: Sequence[tuple[frozenset[float], frozenset[float]]]
    """For each part: some distinct values of the reference and of the other model. A slice keeps all samples'."""
    without_offsets: bool = False
    """See `against_variation`."""

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, samples: slice | Array) -> "Errors":
        return replace(self, table=self.table[samples], tallies=self.tallies[samples])

    def against_variation(self) -> "Errors":
        """The same errors, but the signal of a part that is mostly an offset is its variation around its mean.

        Outputs from 1010 to 1013 that all become 1012 have an SQNR of 60 dB, and here of 0 dB. Other parts keep their
        figures, so this can stand in for the plain errors anywhere.
        """
        return replace(self, without_offsets=True)

    @cached_property
    def _measured(self) -> ErrorSums:
        """Each field is [sample, part], as it was measured."""
        return ErrorSums(*np.moveaxis(self.table["sums"], -1, 0))

    @cached_property
    def measured_total(self) -> ErrorSums:
        """Each field is [part], and each signal is the part's own power."""
        return ErrorSums(*self.table["sums"].sum(axis=0).T)

    @cached_property
    def by_sample(self) -> ErrorSums:
        """Each field is [sample, part]. The signal is what the part's noise is judged against."""
        signal = self._measured.signal.copy()
        for part in np.flatnonzero(self.faint):
            siblings = self.parts.of_output[self.parts.keys[part]]
            signal[:, part] = self._measured.signal[:, siblings].sum(axis=1)
        if self.without_offsets:
            signal = np.where(self.mostly_offset, self._variation, signal)
        return self._measured._replace(signal=signal)

    @cached_property
    def total(self) -> ErrorSums:
        """Each field is [part]."""
        return ErrorSums(*(field.sum(axis=0) for field in self.by_sample))

    def of(self, key: Key) -> ErrorSums:
        """Of a whole output."""
        sums = ErrorSums(*(field[self.parts.of_output[key]] for field in self.measured_total))
        # One faulty call shows in several parts, so those counts do not add up.
        whole = (sums.signal.sum(), sums.noise.sum(), sums.values.sum(), sums.not_finite.max(), sums.other_shape.max())
        return ErrorSums(*map(float, whole))

    @cached_property
    def by_sqnr(self) -> Losses:
        """With a column for each part."""
        sums = self.by_sample
        # A reference that is always zero is judged by the mean squared error.
        weights = np.where(self.total.signal > 0, sums.signal, sums.values)
        broken = (sums.not_finite > 0) | ((sums.other_shape > 0) & (self.total.values == 0))
        columns = [Column(SIGNAL, SQNR, self.parts.title(part)) for part in range(len(self.parts))]
        return Losses(columns, sums.noise, weights, broken, self.parts.judged)

    @cached_property
    def by_task(self) -> Losses:
        """The task's measures, and the SQNR of the plain signals against their variation. NaN counts in any part."""
        signals = self.against_variation().by_sqnr
        answers = self.parts.answers
        columns = [Column(answer.task, gauge, answer.output) for answer in answers for gauge in answer.gauges]
        losses, weights = np.moveaxis(self.tallies, -1, 0)
        counted = self.parts.signals | (signals.counted & signals.broken.any(axis=0)) | self._unanswered
        return Losses(
            [*signals.columns, *columns],
            np.hstack([signals.losses, losses]),
            np.hstack([signals.weights, weights]),
            np.hstack([signals.broken, np.zeros(losses.shape, bool)]),
            np.concatenate([counted, np.ones(len(columns), bool)]),
        )

    @property
    def _unanswered(self) -> Array:
        """The parts whose answer these samples never gave, as photos with no object do. The SQNR then stands in."""
        found = np.zeros(len(self.parts), bool)
        first = 0
        for answer in self.parts.answers:
            found[sorted(answer.parts)] = not self.tallies[:, first, 1].any()
            first += len(answer.gauges)
        return found & self.parts.judged

    @property
    def ratios(self) -> Array:
        """Noise over signal for each part; 0 for those that are not judged."""
        return self.by_sqnr.ratios

    @property
    def sqnr_db(self) -> float:
        """Of the worst part."""
        return self.by_sqnr.db

    def low_db(self, parts: Sequence[int]) -> float | None:
        """The low end of the interval for the SQNR of some parts together. None if the samples are too few."""
        sums = ErrorSums(*(field[:, parts].sum(axis=1, keepdims=True) for field in self._measured))
        weights = sums.signal if sums.signal.any() else sums.values
        broken = (sums.not_finite > 0) | ((sums.other_shape > 0) & (not sums.values.any()))
        return Losses([Column(SIGNAL, SQNR, "")], sums.noise, weights, broken, np.ones(1, bool)).low_db

    @property
    def float_not_finite(self) -> Array:
        """[sample, part]: whether the reference gave any NaN or infinity. Such values are not compared."""
        return self.table["not_finite"]

    @property
    def float_nan(self) -> Array:
        """The same for NaN alone. An infinity may be meant, as in masked logits."""
        return self.table["nan"]

    @cached_property
    def lowest(self) -> Array:
        """The reference's lowest value in each part."""
        return self.table["lowest"].min(axis=0, initial=np.inf)

    @cached_property
    def highest(self) -> Array:
        return self.table["highest"].max(axis=0, initial=-np.inf)

    @cached_property
    def faint(self) -> Array:
        """Which parts are nearly always zero. Alone they would always look ruined, so their output's signal serves."""
        probabilities = np.array([part.probabilities for part in self.parts], bool)
        is_part = np.array([part.axis is not None for part in self.parts], bool)
        nonzero = self.table["nonzero"].sum(axis=0)
        rare = nonzero < np.minimum(_MIN_NONZERO, _MIN_NONZERO_SHARE * self.measured_total.values)
        return is_part & np.where(probabilities, self.highest < _FAINT_SCORE, rare)

    @cached_property
    def _variation(self) -> Array:
        """[sample, part]: the sum of squares around the part's mean over all samples."""
        totals = self.table["total"]
        mean = totals.sum(axis=0) / np.maximum(self.measured_total.values, 1)
        return np.maximum(self._measured.signal - 2 * mean * totals + mean**2 * self._measured.values, 0)

    @cached_property
    def _varies(self) -> Array:
        return self._variation.sum(axis=0) > _CONSTANT * self.measured_total.signal

    def variation_db(self, parts: Sequence[int]) -> float | None:
        """The SQNR of some parts together, with their variation as the signal. None if they are constant."""
        sums = ErrorSums(*(field[parts].sum() for field in self.measured_total))
        variation = self._variation[:, parts].sum()
        return sums._replace(signal=variation).sqnr_db if self._varies[parts].any() else None

    @cached_property
    def mostly_offset(self) -> Array:
        """Which parts carry their meaning in a small variation around a large mean."""
        small = self._variation.sum(axis=0) < _MOSTLY_OFFSET * self.measured_total.signal
        # A score that stays near 1 is just certain, and how it wavers there means nothing.
        beyond_scores = (self.lowest < -1) | (self.highest > 1)
        enough = (self._measured.values > 0).sum(axis=0) >= _MIN_TO_VARY
        return small & self._varies & beyond_scores & enough & self.parts.judged

    @cached_property
    def levels(self) -> Array:
        """[part, model]: how many distinct values the reference and the other model gave, up to a dozen."""
        return np.array([[min(len(values), LEVELS_KEPT) for values in both] for both in self.seen]).reshape(-1, 2)

    @cached_property
    def has_few_levels(self) -> Array:
        """Which parts have only a few distinct values left, and suffer from it."""
        before, after = self.levels.T
        is_few = (after > 0) & (after <= _FEW_LEVELS) & (2 * after <= before)
        return is_few & (self.against_variation().ratios > _COLLAPSED_RATIO)

    @property
    def collapsed(self) -> Array:
        """Those of them that are plain signals. A confident classifier may well give only zeros and ones."""
        return self.has_few_levels & self.parts.signals
