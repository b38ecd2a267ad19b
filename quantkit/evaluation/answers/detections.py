"""Detections, raw or finished, with any masks or key points. Rows that neither model trusts count for nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.evaluation.answers.key_points import DISTANCE, shifts
from quantkit.evaluation.answers.outputs import FloatOutputs
from quantkit.evaluation.answers.segmentation import MASK_IOU
from quantkit.evaluation.detection.detector import NO_PHOTO, BoxLayout, Detector
from quantkit.evaluation.detection.finding import find_detector
from quantkit.evaluation.detection.grids import Grid
from quantkit.evaluation.detection.matches import Matches, confident_matches
from quantkit.evaluation.measures import Answer, Calls, Gauge, Tally, percent, percent_kept
from quantkit.kernels import Array

SCORES = Gauge(name="scores", title="Error of confident scores", damaged=0.12, power=2, shown=percent, unit="%")
BOX_IOU = Gauge(name="box_iou", title="IoU of confident boxes", damaged=0.08, power=2, shown=percent_kept, unit="%")
# If the float model finds something in fewer of the calls than this, too little would be measured.
_MIN_SHARE_WITH_OBJECTS = 0.25
# A mask is drawn for this many of a photo's best rows.
_MAX_MASKS = 32


@dataclass(frozen=True)
class _Reading:
    """What is measured of a detector."""

    detector: Detector
    photo: tuple[int, int]

    @property
    def gauges(self) -> list[Gauge]:
        further = [MASK_IOU] if self.detector.prototypes else [DISTANCE] if self.detector.key_points else []
        return [SCORES, *[BOX_IOU] * self.detector.has_sizes, *further]

    def tally(self, expected: Calls, actual: Calls) -> Tally:
        sums = np.zeros((len(self.gauges), 2))
        for first, second in zip(expected, actual, strict=True):
            for item, matches in enumerate(confident_matches(self.detector, first, second, self.photo)):
                sums += list(self._of_photo(matches, first, second, item))
        return [(loss, weight) for loss, weight in np.nan_to_num(sums).tolist()]

    def _of_photo(
        self, matches: Matches, first: Sequence[Array], second: Sequence[Array], item: int
    ) -> Iterator[tuple[float, float]]:
        yield float(np.abs(matches.scores[0] - matches.scores[1]).sum()), len(matches.scores[0])
        wanted, got = matches.objects
        if self.detector.has_sizes:
            yield float((1 - wanted.paired_overlaps(got)).sum()), len(wanted.boxes)
        if prototypes := self.detector.prototypes:
            maps = (prototypes.maps(first, item), prototypes.maps(second, item))
            yield _mask_loss(wanted.boxes / np.tile(self.photo, 2), (wanted.rest, got.rest), maps)
        elif wanted.points is not None and got.points is not None:
            sizes = (wanted.boxes[:, 2:] - wanted.boxes[:, :2]).max(axis=1, initial=1e-9)
            yield shifts(wanted.points[..., :2], got.points[..., :2], sizes)


def _mask_loss(boxes: Array, weights: Sequence[Array], maps: Sequence[Array]) -> tuple[float, float]:
    """One less the IoU of the two masks inside the float model's box, for each row. Boxes are from 0 to 1."""
    if maps[0].shape != maps[1].shape:
        return 0.0, 0
    height, width = maps[0].shape[:2]
    corners = np.rint(boxes[:_MAX_MASKS].clip(0, 1) * [width, height, width, height]).astype(np.intp)
    loss = 0.0
    for row, (left, top, right, bottom) in enumerate(corners):
        wanted, got = (
            np.einsum("hwc,c->hw", one[top:bottom, left:right], rows[row]) > 0
            for one, rows in zip(maps, weights, strict=True)
        )
        loss += int((wanted != got).sum()) / max(int((wanted | got).sum()), 1)
    return loss, len(corners)


def find_detections(outputs: FloatOutputs) -> Iterator[Answer]:
    parts = outputs.parts
    known = [(layout.detections, layout.declared) for layout in parts.layouts]
    own = [(sample, answers) for sample, answers in outputs.survey if sample.entry == outputs.number]
    detector = find_detector(parts.entries, known, own, BoxLayout() if outputs.is_told else None, is_required=False)
    if detector is None:
        return
    reading = _Reading(detector, outputs.photo or NO_PHOTO)
    found = [matches for call in outputs.calls for matches in confident_matches(detector, call, call, reading.photo)]
    with_objects = sum(len(matches.objects[0].boxes) > 0 for matches in found)
    if with_objects < (1 if outputs.is_told else _MIN_SHARE_WITH_OBJECTS * len(found)) or not with_objects:
        return
    groups = range(len(detector.groups)) if isinstance(detector.form, Grid) else detector.form.outputs
    places = [place for at in groups for place in detector.groups[at]]
    places += [detector.prototypes.output] if detector.prototypes else []

    def is_judged(holds: str) -> bool:
        if holds == "boxes":
            return detector.has_sizes
        return bool(holds or detector.prototypes or detector.key_points or detector.is_oriented)

    judged = [part for part in outputs.parts_of(*places) if is_judged(parts[part].holds)]
    answer = outputs.take("detections", places, reading.gauges, reading.tally, judged)
    yield replace(answer, output=answer.output.removesuffix(outputs.entry.outputs[places[0]].name) + detector.output)
