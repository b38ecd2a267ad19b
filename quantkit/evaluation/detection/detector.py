"""Recognizes how a detector's outputs are laid out, and decodes them into boxes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from quantkit.errors import QuantkitError, listed
from quantkit.evaluation.detection import splits
from quantkit.evaluation.detection.grids import Declared, Grid, as_grid, find_grid, guess_grid, photo_size
from quantkit.evaluation.detection.lists import CONFIDENT, DetectionList, find_list
from quantkit.kernels import Array
from quantkit.kernels.boxes import corners_of, suppress
from quantkit.runtime.program import Entry, Sample
from quantkit.runtime.runner import Outputs

_log = logging.getLogger(__name__)

KINDS = ("yolov5", "yolov8", "rows", "postprocess")
ORDERS = ("xyxy", "yxyx", "xywh")
UNITS = ("pixels", "normalized")
# As in YOLOv5's own validation. COCO counts 100 detections for each photo.
_SUPPRESSING_OVERLAP = 0.6
_MAX_DETECTIONS = 100
# Only the best candidates go to suppression, which bounds its time. The rest score too low to move mAP much.
_MAX_CANDIDATES = 3000
# Normalized boxes can stick out of the photo, but most of their coordinates are under this.
_LARGEST_NORMALIZED = 2.0
# A photo with no confident box still shows the boxes' form in this many of its best.
_MIN_BOXES = 10
# If the last two numbers are under the first two in more boxes than this, they are sizes and not a second corner.
_MAX_INVERTED = 0.1


@dataclass(frozen=True)
class BoxLayout:
    """What `--box-layout` says. Whatever it leaves out is recognized."""

    kind: str | None = None
    order: str | None = None
    unit: str | None = None

    @classmethod
    def parse(cls, text: str | None) -> "BoxLayout | None":
        """From words with commas between them, such as yolov8,pixels."""
        if text is None:
            return None
        words = [word.strip().lower() for word in str(text).split(",")]
        chosen = [[word for word in words if word in choices] for choices in (KINDS, ORDERS, UNITS)]
        if sum(map(len, chosen)) < len(words) or any(len(found) > 1 for found in chosen):
            raise QuantkitError(
                f"--box-layout takes at most one of {listed(KINDS)}; one of {listed(ORDERS)}; and one of "
                f"{listed(UNITS)}, with commas between them. {text!r} is not of that form."
            )
        return cls(*(found[0] if found else None for found in chosen))


class Detections(NamedTuple):
    """The objects found in one photo, in order of falling score."""

    boxes: Array
    """Rows of x0, y0, x1, y1, in the pixels of the model's input."""
    scores: Array
    classes: Array

    def where(self, chosen: Array) -> "Detections":
        return Detections(self.boxes[chosen], self.scores[chosen], self.classes[chosen])


@dataclass(frozen=True)
class Detector:
    """How to read one entry point's outputs."""

    entry: int
    ports: Entry
    groups: tuple[tuple[int, ...], ...]
    """The outputs that are read. A group of several is an output that --split-outputs made into parts."""
    form: Grid | DetectionList
    """Of those groups. A grid is in the first."""
    order: str = "xyxy"
    normalized: bool = False

    @property
    def layout(self) -> str:
        """In the words of `--box-layout`."""
        if isinstance(self.form, Grid):
            kind = "yolov5" if self.form.has_objectness else "yolov8"
        else:
            kind = "rows" if self.form.boxes.output == self.form.scores.output else "postprocess"
        return f"{kind},{self.order},{'normalized' if self.normalized else 'pixels'}"

    @property
    def output(self) -> str:
        """The name of the output that has the boxes."""
        group = self.groups[0 if isinstance(self.form, Grid) else self.form.boxes.output]
        name = self.ports.outputs[group[0]].name
        return name.rpartition("_part")[0] if len(group) > 1 else name

    @property
    def classes(self) -> int | None:
        """How many there are, if the outputs or the op that makes them show that."""
        return self.form.classes if isinstance(self.form, Grid) else self.form.class_count

    def input_size(self, sample: Sample) -> tuple[int, int]:
        """The width and height. If no input is a photo, boxes stay in the model's own units."""
        return photo_size(self.ports, sample.calls[-1].inputs) or (1, 1)

    def decode(self, sample: Sample, outputs: Outputs, least_score: float) -> list[Detections]:
        """For each photo of the last call's batch."""
        decoded = []
        for found in self.candidates(outputs[-1], least_score):
            boxes = self.corners(found.boxes)
            if self.normalized:
                boxes = boxes * np.tile(self.input_size(sample), 2)
            found = found._replace(boxes=boxes)
            if isinstance(self.form, Grid):
                found = found.where(suppress(boxes, found.classes, _SUPPRESSING_OVERLAP, _MAX_DETECTIONS))
            decoded.append(found)
        return decoded

    def corners(self, boxes: Array) -> Array:
        """From boxes as the model gives them to x0, y0, x1, y1, in its own units."""
        if self.order == "xywh":
            return corners_of(boxes)
        return boxes[:, [1, 0, 3, 2]] if self.order == "yxyx" else boxes

    def tables(self, outputs: Sequence[Array]) -> Array:
        """A grid as [photo, row, column]."""
        assert isinstance(self.form, Grid)
        return np.moveaxis(splits.joined(outputs, self.groups[0]), self.form.axis, 2)

    def candidates(self, outputs: Sequence[Array], least_score: float) -> list[Detections]:
        """For each photo, before suppression and with the boxes as the model gave them."""
        if isinstance(self.form, Grid):
            photos = [_from_grid(self.form, table, least_score) for table in self.tables(outputs)]
        else:
            joined = self.form.batched(_joined(outputs, self.groups))
            batch = len(joined[self.form.boxes.output])
            photos = [Detections(*self.form.read(self.form.rows(joined, item))) for item in range(batch)]
        return [_best(found, least_score) for found in photos]


def _from_grid(grid: Grid, table: Array, least_score: float) -> Detections:
    """Each class of each row is a candidate of its own, as in YOLO's validation."""
    if grid.has_objectness:
        table = table[table[:, 4] > least_score]
    scores = grid.scores(table)
    rows, classes = np.nonzero(scores > least_score)
    return Detections(table[rows, :4], scores[rows, classes], classes)


def _best(found: Detections, least_score: float) -> Detections:
    usable = found.where(
        (found.scores > least_score) & np.isfinite(found.scores) & np.isfinite(found.boxes).all(axis=1)
    )
    return usable.where(np.argsort(-usable.scores, kind="stable")[:_MAX_CANDIDATES])


def _joined(outputs: Sequence[Array], groups: Sequence[Sequence[int]]) -> list[Array]:
    return [splits.joined(outputs, group) for group in groups]


def find_detector(
    entries: Sequence[Entry],
    known: Sequence[tuple[DetectionList | None, Declared]],
    survey: Sequence[tuple[Sample, Outputs]],
    asked: BoxLayout | None,
    is_required: bool = True,
) -> Detector | None:
    """`known` has each entry point's list of detections, if it was found to have one, and what its metadata says.

    With `asked`, the user has said that this is a detector, so weaker evidence is enough. To find none is then an
    error, if one `is_required`.
    """
    for number, entry in enumerate(entries):
        own = [(sample, outputs[-1]) for sample, outputs in survey if sample.entry == number]
        if not own:
            continue
        calls = [outputs for _, outputs in own]
        size = photo_size(entry, own[0][0].calls[-1].inputs)
        if found := _find_form(number, entry, *known[number], calls, size, asked):
            found = _with_box_form(found, calls, asked or BoxLayout())
            _log.info("The detector's outputs are read as %s", found.layout)
            return found
    if asked is None or not is_required:
        return None
    shapes = listed(str(list(port.shape)) for entry in entries for port in entry.outputs)
    wanted = f"fit --box-layout {asked.kind}" if asked.kind else "are a detector's that quantkit can decode"
    raise QuantkitError(
        f"No outputs of this model {wanted}, so mAP makes no sense for it. Their shapes are {shapes}. The layouts are "
        f"{listed(KINDS)}, each with scores from 0 to 1. For any other, give your own function as `metric` in Python."
    )


def _find_form(
    number: int,
    entry: Entry,
    known: DetectionList | None,
    declared: Declared,
    calls: Sequence[Sequence[Array]],
    size: tuple[int, int] | None,
    asked: BoxLayout | None,
) -> Detector | None:
    kind = asked.kind if asked else None
    groups = splits.output_groups(entry)
    joined = [_joined(outputs, groups) for outputs in calls]
    if kind not in ("yolov5", "yolov8"):
        if known:
            return Detector(number, entry, tuple((place,) for place in range(len(entry.outputs))), known)
        may_be_hidden = kind is not None or len(groups) < len(entry.outputs)
        if may_be_hidden and (found := find_list(None, joined, is_certain=kind is not None)):
            return Detector(number, entry, groups, found)
        if kind:
            return None
    for place, group in enumerate(groups):
        values = [outputs[place] for outputs in joined]
        grid = find_grid(values, size, declared)
        if kind and (grid is None or grid.has_objectness != (kind == "yolov5")):
            grid = as_grid(values, has_objectness=kind == "yolov5", axis=grid.axis if grid else None)
        elif asked and not grid:
            grid = guess_grid(values, declared)
        if grid:
            return Detector(number, entry, (group,), grid)
    return None


def _with_box_form(detector: Detector, calls: Sequence[Sequence[Array]], asked: BoxLayout) -> Detector:
    """Settle the order and the unit of the coordinates, from the best boxes of some calls."""
    photos = [found for outputs in calls for found in detector.candidates(outputs, least_score=0)]
    boxes = np.concatenate([found.boxes[: max((found.scores >= CONFIDENT).sum(), _MIN_BOXES)] for found in photos])
    if isinstance(detector.form, Grid) or (
        len(boxes) and (boxes[:, 2:] < boxes[:, :2]).any(axis=1).mean() > _MAX_INVERTED
    ):
        order = "xywh"
    else:
        order = "yxyx" if detector.form.y_first else "xyxy"
    normalized = not len(boxes) or np.percentile(np.abs(boxes), 75) <= _LARGEST_NORMALIZED
    unit = asked.unit or ("normalized" if normalized else "pixels")
    return replace(detector, order=asked.order or order, normalized=unit == "normalized")
