"""What an evaluation showed of a model's outputs: any damage, and any reason why the figures prove nothing."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.evaluation.classes import ClassScores
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evaluator import Compared
from quantkit.evaluation.output_parts import Key
from quantkit.evaluation.scoring import TaskScores
from quantkit.kernels import Array
from quantkit.kernels.measures import Z_95, decibels
from quantkit.results.comparison import DetectionAgreement, OutputError

# Here the error is a sixth of the signal. Classifiers above it seldom lose more than a point or two.
FAR_BELOW_DB = 15.0
# In percent. Sound models agree on 90 or more, and the samples must also be enough to rule that out.
_MIN_AGREEMENT = 80.0
_SOUND_AGREEMENT = 90.0


@dataclass(frozen=True)
class Observations:
    errors: Errors
    outputs: tuple[OutputError, ...]
    scores: TaskScores
    detections: DetectionAgreement | None
    constant: str
    """Which model gave the same outputs on every call, as a clause. Empty if both varied."""

    def far_parts(self, mark_db: float = FAR_BELOW_DB) -> Iterator[tuple[int, str]]:
        """Each part of real values with too low an SQNR."""
        parts = self.errors.parts
        for part, ratio in enumerate(self.errors.ratios):
            if decibels(ratio) < mark_db and parts.real[part]:
                yield part, f"{parts.title(part)} is at {decibels(ratio):.1f} dB"

    def flattened_parts(self, mark_db: float = FAR_BELOW_DB) -> Iterator[tuple[int, str]]:
        """Each part whose SQNR looks sound, though little is left of how it varies."""
        errors = self.errors
        varying = errors.against_variation().ratios
        for part, ratio in enumerate(errors.ratios):
            variation_db = decibels(varying[part])
            if decibels(ratio) < mark_db or not (variation_db < mark_db or errors.collapsed[part]):
                continue
            subject = (
                f"{errors.parts.title(part)}, which runs from {errors.lowest[part]:.6g} to "
                f"{errors.highest[part]:.6g} and is at {variation_db:.1f} dB"
            )
            if errors.mostly_offset[part]:
                subject += " against its variation"
            if errors.collapsed[part]:
                subject += f", with {errors.levels[part, 1]} distinct value(s)"
            yield part, subject

    def changed_answers(self) -> Iterator[str]:
        """Classes, indices and detections that differ too often, whatever the SQNR."""
        for output in self.outputs:
            if output.identical is not None and output.identical < _MIN_AGREEMENT and not output.holds:
                yield f"only {output.identical:.0f}% of {output.name} is the same"
        if (classifier := self.scores.classifier) and classifier[1].are_surely_classes:
            yield from other_classes(classifier[1], _MIN_AGREEMENT)
        if (detections := self.detections) and detections.matched is not None:
            count = detections.float_detections
            if _is_low(detections.matched, count, _MIN_AGREEMENT):
                yield f"only {detections.matched:.0f}% of the float model's {count} detections are found"
            if _is_low(100 * count / (count + detections.gained), count + detections.gained, _MIN_AGREEMENT):
                yield f"{detections.gained} detections are new, beside the float model's {count}"

    @property
    def nothing_detected(self) -> str:
        """As a clause. Empty if the float model found something, or is no detector."""
        is_blind = self.detections and not self.detections.float_detections
        return f"the float model detects nothing in these {len(self.errors)} sample(s)" if is_blind else ""

    def damage(self, mark_db: float) -> Iterator[str]:
        """Each finding as a clause."""
        yield from (finding for _, finding in self.far_parts(mark_db))
        yield from (f"little variation is left of {subject}" for _, subject in self.flattened_parts(mark_db))
        yield from (f"it disagrees with the float model: {finding}" for finding in self.changed_answers())


def other_classes(classes: ClassScores, least: float) -> Iterator[str]:
    agreement = 100 * classes.counts.agreed / classes.counts.rows
    if _is_low(agreement, classes.counts.rows, least):
        yield f"they agree on only {agreement:.0f}% of top-1 classes"


def _is_low(percent: float, count: int, least: float) -> bool:
    """Whether it is under `least`, and the top of Wilson's 95% interval is under a sound model's agreement."""
    share = percent / 100
    spread = Z_95 * math.sqrt(share * (1 - share) / count + Z_95**2 / (4 * count**2))
    top = (share + Z_95**2 / (2 * count) + spread) / (1 + Z_95**2 / count)
    return percent < least and 100 * top < _SOUND_AGREEMENT + least - _MIN_AGREEMENT


class Variety:
    """Whether each model's outputs ever change from one call to another."""

    def __init__(self) -> None:
        self._first: dict[Key, Sequence[Array]] = {}
        self._calls: Counter[Key] = Counter()
        self._constant = {"float": True, "quantized": True}

    def add(self, compared: Compared) -> None:
        for key, *values in compared.pairs:
            self._calls[key] += 1
            for model, first, value in zip(self._constant, self._first.setdefault(key, values), values, strict=True):
                self._constant[model] = self._constant[model] and np.array_equal(first, value)

    def finding(self) -> str:
        calls = max(self._calls.values(), default=0)
        model = next((model for model, is_constant in self._constant.items() if is_constant), None)
        return f"the {model} model gives the same outputs on all {calls} calls" if model and calls > 1 else ""
