"""How many of the float model's detections the quantized model has too. It needs no labels."""

from typing import NamedTuple

import numpy as np

from quantkit.evaluation.detection.detections import Detections
from quantkit.evaluation.detection.detector import Detector
from quantkit.evaluation.detection.lists import CONFIDENT, NO_PARTNER, SAME_OBJECT
from quantkit.evaluation.evaluator import Compared
from quantkit.kernels import Array
from quantkit.kernels.boxes import partners
from quantkit.results.comparison import DetectionAgreement

# A partner may be this much less confident, so that a score that slips just under the mark is not a lost object.
_MIN_PARTNER = CONFIDENT / 2


class Seen(NamedTuple):
    """One model's detections in one photo: the confident ones, and the partners of the other model's."""

    detections: Detections
    alone: Array
    """Which of them the other model lacks."""


def _partners(own: Detections, other: Detections) -> Array:
    """For each confident detection, the other model's row. They come first, since the scores fall."""
    confident = own.where(own.scores >= CONFIDENT)
    likeness = confident.overlaps(other) * (confident.classes[:, None] == other.classes)
    return partners(likeness, SAME_OBJECT)


def _seen(own: Detections, own_partners: Array, other_partners: Array) -> Seen:
    rows = np.union1d(np.arange(len(own_partners)), other_partners[other_partners != NO_PARTNER])
    return Seen(own.where(rows), np.isin(rows, np.flatnonzero(own_partners == NO_PARTNER)))


class Agreement:
    """Counts the confident detections of both models, and those that the other lacks."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self.latest: list[tuple[Seen, Seen]] = []
        """For each photo of the latest call: the float model's, then the quantized model's."""
        self._expected = 0
        self._lost = 0
        self._gained = 0

    def add(self, compared: Compared) -> None:
        for call in compared.by_call():
            self._add_call(call)

    def _add_call(self, compared: Compared) -> None:
        self.latest = []
        if compared.sample.entry != self.detector.entry:
            return
        expected = self.detector.decode(compared.sample, compared.expected, _MIN_PARTNER)
        actual = self.detector.decode(compared.sample, compared.actual, _MIN_PARTNER)
        for wanted, got in zip(expected, actual, strict=False):
            forward = _partners(wanted, got)
            backward = _partners(got, wanted)
            self._expected += len(forward)
            self._lost += int((forward == NO_PARTNER).sum())
            self._gained += int((backward == NO_PARTNER).sum())
            self.latest.append((_seen(wanted, forward, backward), _seen(got, backward, forward)))

    def result(self) -> DetectionAgreement:
        return DetectionAgreement(
            layout=self.detector.layout,
            float_detections=self._expected,
            matched=100 * (1 - self._lost / self._expected) if self._expected else None,
            lost=self._lost,
            gained=self._gained,
        )
