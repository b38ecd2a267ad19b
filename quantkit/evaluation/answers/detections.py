"""Detections, raw or finished, with any masks or key points. Rows that neither model trusts count for nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.evaluation.answers.key_points import DISTANCE, shifts
from quantkit.evaluation.answers.outputs import FloatOutputs
from quantkit.evaluation.answers.segmentation import MASK_IOU
from quantkit.evaluation.detection.detector import BoxLayout, Detector, find_detector
from quantkit.evaluation.detection.grids import Grid
from quantkit.evaluation.detection.matches import Matches, confident_matches
from quantkit.evaluation.measures import Answer, Calls, Gauge, Tally, percent, percent_kept
from quantkit.kernels import Array
from quantkit.kernels.boxes import paired_overlaps

SCORES = Gauge(name="scores", title="Error of confident scores", damaged=0.12, power=2, shown=percent, unit="%")
BOX_IOU = Gauge(name="box_iou", title="IoU of confident boxes", damaged=0.08, power=2, shown=percent_kept, unit="%")
# If the float model finds something in fewer of the calls than this, too little would be measured.
_MIN_SHARE_WITH_OBJECTS = 0.25
# A mask is drawn for this many of a photo's best rows.
_MAX_MASKS = 32
# Where the boxes still need decoding, many of the numbers in the place of their sizes are negative.
_MIN_SHARE_WITH_SIZES = 0.99


@dataclass(frozen=True)
class _Reading:
    """What is measured of a detector."""

    detector: Detector
    photo: tuple[int, int]
    has_boxes: bool
    prototypes: int | None = None
    """The output with the maps that a row's last columns weigh to make its mask."""
    point_width: int = 0
    """How many of those columns belong to each key point."""

    @property
    def gauges(self) -> list[Gauge]:
        further = [MASK_IOU] if self.prototypes is not None else [DISTANCE] if self.point_width else []
        return [SCORES, *[BOX_IOU] * self.has_boxes, *further]

    def tally(self, expected: Calls, actual: Calls) -> Tally:
        sums = np.zeros((len(self.gauges), 2))
        for first, second in zip(expected, actual, strict=True):
            for item, matches in enumerate(confident_matches(self.detector, first, second)):
                sums += list(self._of_photo(matches, first, second, item))
        return [(loss, weight) for loss, weight in np.nan_to_num(sums).tolist()]

    def _of_photo(
        self, matches: Matches, first: Sequence[Array], second: Sequence[Array], item: int
    ) -> Iterator[tuple[float, float]]:
        yield float(np.abs(matches.scores[0] - matches.scores[1]).sum()), len(matches.scores[0])
        boxes = matches.boxes[0]
        if self.has_boxes:
            yield float((1 - paired_overlaps(*matches.boxes)).sum()), len(boxes)
        if self.prototypes is not None:
            shares = boxes / (1 if self.detector.normalized else np.tile(self.photo, 2))
            yield _mask_loss(shares, matches.rest, (first[self.prototypes][item], second[self.prototypes][item]))
        elif self.point_width:
            count = matches.rest[0].shape[1] // self.point_width
            wanted, got = (rest.reshape(len(rest), count, self.point_width)[..., :2] for rest in matches.rest)
            yield shifts(wanted, got, (boxes[:, 2:] - boxes[:, :2]).max(axis=1, initial=1e-9))


def _mask_loss(boxes: Array, weights: Sequence[Array], prototypes: Sequence[Array]) -> tuple[float, float]:
    """One less the IoU of the two masks inside the float model's box, for each row. Boxes are from 0 to 1."""
    count = weights[0].shape[1]
    if prototypes[0].shape != prototypes[1].shape:
        return 0.0, 0
    maps = [value if value.shape[-1] == count else np.moveaxis(value, 0, -1) for value in prototypes]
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
    found = [matches for call in outputs.calls for matches in confident_matches(detector, call, call)]
    with_objects = [matches for matches in found if len(matches.boxes[0])]
    if len(with_objects) < (1 if outputs.is_told else _MIN_SHARE_WITH_OBJECTS * len(found)) or not with_objects:
        return
    places = [place for group in detector.groups for place in group]
    reading = _Reading(detector, outputs.photo or (1, 1), _has_boxes(detector, outputs.calls[0]))
    if isinstance(detector.form, Grid):
        reading = _with_further_columns(reading, outputs, np.concatenate([one.rest[0] for one in with_objects]))
    else:
        places = [place for at in detector.form.outputs for place in detector.groups[at]]
    places += [] if reading.prototypes is None else [reading.prototypes]

    def is_judged(holds: str) -> bool:
        if holds == "boxes":
            return reading.has_boxes
        return bool(holds) or reading.prototypes is not None or bool(reading.point_width)

    judged = [part for part in outputs.parts_of(*places) if is_judged(parts[part].holds)]
    answer = outputs.take("detections", places, reading.gauges, reading.tally, judged)
    yield replace(answer, output=answer.output.removesuffix(outputs.entry.outputs[places[0]].name) + detector.output)


def _has_boxes(detector: Detector, call: Sequence[Array]) -> bool:
    if not isinstance(detector.form, Grid):
        return True
    return bool((detector.tables(call)[..., 2:4] > 0).mean() >= _MIN_SHARE_WITH_SIZES)


def _with_further_columns(reading: _Reading, outputs: FloatOutputs, rest: Array) -> _Reading:
    """`rest` has the columns after the class scores, for the confident rows."""
    count = rest.shape[1]
    if not count or not reading.has_boxes:
        return reading
    for place in outputs.free():
        shape = outputs.calls[0][place].shape
        if len(shape) == 4 and count in (shape[1], shape[3]):
            return replace(reading, prototypes=place)
    has_confidences = count % 3 == 0 and rest[:, 2::3].min() >= 0 and rest[:, 2::3].max() <= 1
    is_pose = has_confidences or outputs.parts.layouts[outputs.number].declared.has_key_points
    width = 3 if has_confidences else 2
    return replace(reading, point_width=width) if is_pose and count % width == 0 else reading
