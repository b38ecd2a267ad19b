"""How many of the float model's detections the quantized model has too. It needs no labels."""

from typing import NamedTuple

from quantkit.evaluation.detection.detector import Detections, Detector
from quantkit.evaluation.detection.lists import CONFIDENT, NO_PARTNER, SAME_OBJECT
from quantkit.evaluation.evaluator import Compared
from quantkit.kernels import Array
from quantkit.kernels.boxes import overlaps, partners
from quantkit.results.comparison import DetectionAgreement

# A partner may be this much less confident, so that a score that slips just under the mark is not a lost object.
_LEAST_PARTNER = CONFIDENT / 2


class Seen(NamedTuple):
    """One model's confident detections in one photo."""

    detections: Detections
    alone: Array
    """Which of them the other model lacks."""


def _seen(own: Detections, other: Detections) -> Seen:
    confident = own.where(own.scores >= CONFIDENT)
    likeness = overlaps(confident.boxes, other.boxes) * (confident.classes[:, None] == other.classes)
    return Seen(confident, partners(likeness, SAME_OBJECT) == NO_PARTNER)


class Agreement:
    """Counts the confident detections of both models, and those that the other lacks."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self.latest: list[tuple[Seen, Seen]] = []
        """For each photo of the latest sample: the float model's, then the quantized model's."""
        self._expected = 0
        self._lost = 0
        self._gained = 0

    def add(self, compared: Compared) -> None:
        self.latest = []
        if compared.sample.entry != self.detector.entry:
            return
        expected = self.detector.decode(compared.sample, compared.expected, _LEAST_PARTNER)
        actual = self.detector.decode(compared.sample, compared.actual, _LEAST_PARTNER)
        self.latest = [(_seen(wanted, got), _seen(got, wanted)) for wanted, got in zip(expected, actual, strict=False)]
        for before, after in self.latest:
            self._expected += len(before.alone)
            self._lost += int(before.alone.sum())
            self._gained += int(after.alone.sum())

    def result(self) -> DetectionAgreement:
        return DetectionAgreement(
            layout=self.detector.layout,
            float_detections=self._expected,
            matched=100 * (1 - self._lost / self._expected) if self._expected else None,
            lost=self._lost,
            gained=self._gained,
        )
