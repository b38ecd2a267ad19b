"""What an evaluation showed of a model's outputs: any damage, and any reason why the figures prove nothing."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.evaluation.classes import ClassScores
from quantkit.evaluation.closeness import measure_of
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evaluator import Compared
from quantkit.evaluation.measures import DAMAGED_DB
from quantkit.evaluation.output_parts import Key
from quantkit.evaluation.scoring import TaskScores
from quantkit.kernels import Array
from quantkit.kernels.intervals import share_bounds
from quantkit.kernels.measures import decibels
from quantkit.results.comparison import DetectionAgreement, OutputError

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

    def far_columns(self, mark_db: float = DAMAGED_DB) -> Iterator[tuple[int, str]]:
        """Each of the task's measures that shows damage, and each plain signal with too low an SQNR."""
        errors = self.errors
        for column in errors.by_task.surely_under(mark_db):
            if column >= len(errors.parts):
                yield column, measure_of(errors.by_task, column).clause
            elif errors.parts.real[column] and decibels(errors.ratios[column]) < mark_db:
                yield column, measure_of(errors.by_sqnr, column).clause

    def flattened_parts(self, mark_db: float = DAMAGED_DB) -> Iterator[tuple[int, str]]:
        """Each plain signal whose SQNR looks sound, though little is left of how it varies."""
        errors = self.errors
        varying = errors.against_variation().ratios
        lost = errors.by_task.surely_under(mark_db)
        for part, ratio in enumerate(errors.ratios):
            variation_db = decibels(varying[part])
            if decibels(ratio) < mark_db or not (part in lost or errors.collapsed[part]):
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
        parts = self.errors.parts
        measured = {parts.name(key) for key in parts.of_output if parts.answer_of(key)}
        for output in (output for output in self.outputs if not output.holds and output.name not in measured):
            if output.identical is not None and output.identical < _MIN_AGREEMENT:
                yield f"only {output.identical:.0f}% of {output.name} is the same"
        classifier = self.scores.classifier
        if classifier and classifier[1].are_surely_classes and parts.task_of(classifier[0]) != "classes":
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
        yield from (finding for _, finding in self.far_columns(mark_db))
        yield from (f"little variation is left of {subject}" for _, subject in self.flattened_parts(mark_db))
        yield from (f"it disagrees with the float model: {finding}" for finding in self.changed_answers())


def other_classes(classes: ClassScores, least: float) -> Iterator[str]:
    agreement = 100 * classes.counts.agreed / classes.counts.rows
    if _is_low(agreement, classes.counts.rows, least):
        yield f"they agree on only {agreement:.0f}% of top-1 classes"


def _is_low(percent: float, count: int, least: float) -> bool:
    """Whether it is under `least`, and the top of Wilson's 95% interval is under a sound model's agreement."""
    _, top = share_bounds(percent, count)
    return percent < least and top < _SOUND_AGREEMENT + least - _MIN_AGREEMENT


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
