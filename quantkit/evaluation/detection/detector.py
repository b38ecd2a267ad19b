"""How a detector's outputs are laid out, and how they are decoded into objects."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.errors import QuantkitError, listed
from quantkit.evaluation.detection import splits
from quantkit.evaluation.detection.detections import Detections
from quantkit.evaluation.detection.extras import KeyPoints, Prototypes
from quantkit.evaluation.detection.grids import Grid, photo_size
from quantkit.evaluation.detection.lists import DetectionList
from quantkit.kernels import Array
from quantkit.kernels.boxes import corners_of
from quantkit.kernels.polygons import turned, upright
from quantkit.runtime.program import Entry, Sample
from quantkit.runtime.runner import Outputs

KINDS = ("yolov5", "yolov8", "rows", "postprocess")
ORIENTED = "xywhr"
ORDERS = ("xyxy", "yxyx", "xywh", ORIENTED)
UNITS = ("pixels", "normalized")
NO_PHOTO = (1, 1)
"""Stands for the input's size where no input is a photo."""
# As in YOLOv5's own validation. COCO counts 100 detections for each photo.
_SUPPRESSING_OVERLAP = 0.6
_MAX_DETECTIONS = 100
# Oriented boxes are mostly for aerial photos, which hold far more objects.
_MAX_ORIENTED = 300
# Only the best candidates go to suppression, which bounds its time. The rest score too low to move mAP much.
_MAX_CANDIDATES = 3000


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
    has_sizes: bool = True
    """False for a grid whose boxes still need decoding."""
    prototypes: Prototypes | None = None
    key_points: KeyPoints | None = None

    @property
    def is_oriented(self) -> bool:
        """Whether each box has an angle, which is the first column after its scores."""
        return self.order == ORIENTED

    @property
    def most(self) -> int:
        """How many detections of a photo count."""
        return _MAX_ORIENTED if self.is_oriented else _MAX_DETECTIONS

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
        return photo_size(self.ports, sample.calls[-1].inputs) or NO_PHOTO

    def decode(self, sample: Sample, outputs: Outputs, least_score: float) -> list[Detections]:
        """For each photo of the last call's batch."""
        decoded = [self.placed(found, self.input_size(sample)) for found in self.candidates(outputs[-1], least_score)]
        if isinstance(self.form, Grid):
            return [found.suppressed(_SUPPRESSING_OVERLAP, self.most) for found in decoded]
        return decoded

    def placed(self, found: Detections, input_size: tuple[int, int]) -> Detections:
        """From coordinates as the model gives them to the input's pixels."""
        boxes = found.boxes
        if self.order in ("xywh", ORIENTED):
            boxes = corners_of(boxes)
        elif self.order == "yxyx":
            boxes = boxes[:, [1, 0, 3, 2]]
        if self.normalized:
            boxes = boxes * np.tile(input_size, 2)
        if self.is_oriented:
            corners = turned(boxes, np.nan_to_num(found.rest[:, 0], posinf=0, neginf=0))
            return found._replace(boxes=upright(corners), corners=corners)
        points = self.key_points.placed(found.rest, input_size) if self.key_points else None
        return found._replace(boxes=boxes, points=points)

    def tables(self, outputs: Sequence[Array]) -> Array:
        """A grid as [photo, row, column]."""
        assert isinstance(self.form, Grid)
        return self.form.decoded(np.moveaxis(splits.joined(outputs, self.groups[0]), self.form.axis, 2))

    def candidates(self, outputs: Sequence[Array], least_score: float) -> list[Detections]:
        """For each photo, before suppression and with the boxes as the model gave them."""
        if isinstance(self.form, Grid):
            return [_from_grid(self.form, table, least_score) for table in self.tables(outputs)]
        joined = self.form.batched([splits.joined(outputs, group) for group in self.groups])
        batch = len(joined[self.form.boxes.output])
        return [_from_list(self.form, self.form.rows(joined, item), least_score) for item in range(batch)]


def _from_grid(grid: Grid, table: Array, least_score: float) -> Detections:
    """Each class of each row is a candidate of its own, as in YOLO's validation."""
    if grid.has_objectness:
        table = table[table[:, 4] > least_score]
    scores = grid.scores(table)
    rows, classes = np.nonzero(scores > least_score)
    has_box = np.asarray(np.isfinite(table[:, :4]).all(axis=1))
    best = _best(scores[rows, classes], has_box[rows])
    rows, classes = rows[best], classes[best]
    return Detections(table[rows, :4], scores[rows, classes], classes, table[rows, grid.first_extra :])


def _from_list(form: DetectionList, rows: dict[int, Array], least_score: float) -> Detections:
    found = Detections(*form.read(rows), form.rest(rows))
    return found.where(_best(found.scores, (found.scores > least_score) & np.isfinite(found.boxes).all(axis=1)))


def _best(scores: Array, is_usable: Array) -> Array:
    """Positions in order of falling score."""
    usable = np.flatnonzero(is_usable & np.isfinite(scores))
    return usable[np.argsort(-scores[usable], kind="stable")[:_MAX_CANDIDATES]]
