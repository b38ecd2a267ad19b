"""The raw output of a YOLO head, which has a row for each cell of its feature maps, or for each anchor of each cell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from quantkit.data.class_lists import own_class_names
from quantkit.data.ultralytics import DETECTOR_TASKS, export_of
from quantkit.kernels import Array
from quantkit.runtime.program import Entry, Program

# The strides of the feature maps in the usual, large, tiny and fine variants.
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (16, 32), (4, 8, 16, 32))
_ANCHORS_PER_CELL = 3
_COCO_WIDTH_WITH_OBJECTNESS = 85
_HIGH_SCORE = 0.25
# The median centre is halfway across the photo. This share of the way leaves room for a few stray boxes.
_MIN_MIDDLE = 0.15
# A relative box lies within a few cells of its own, and no photo is e to this power times a cell's size.
_MAX_RELATIVE = 10.0
_MIN_SHARE_OUTSIDE = 0.02
LARGEST_NORMALIZED = 2.0
"""Normalized boxes can stick out of the photo, but most of their coordinates are under this."""


@dataclass(frozen=True)
class Grid:
    """Each row is a box's centre and size, then an objectness in YOLOv5, then a score for each class."""

    axis: int
    """Along which those columns lie: 1 or 2."""
    has_objectness: bool
    classes: int
    """Any columns after the class scores are something else, such as key points."""
    cells: Array | None = field(default=None, compare=False, repr=False)
    """If the boxes are relative to their cells, as YOLOX's are: each row's column, line and stride."""

    def decoded(self, table: Array) -> Array:
        """[..., row, column] with the boxes in pixels. A relative box is an offset and the logarithm of a size."""
        if self.cells is None or table.shape[-2] != len(self.cells):
            return table
        sizes = np.exp(np.minimum(table[..., 2:4], _MAX_RELATIVE))
        boxes = np.concatenate([table[..., :2] + self.cells[:, :2], sizes], axis=-1) * self.cells[:, 2:]
        return np.concatenate([boxes, table[..., 4:]], axis=-1)

    @property
    def first_class(self) -> int:
        return 5 if self.has_objectness else 4

    @property
    def first_extra(self) -> int:
        return self.first_class + self.classes

    def scores(self, table: Array) -> Array:
        """From [row, column] to the score of each class in each row."""
        scores = table[:, self.first_class : self.first_extra]
        return scores * table[:, 4:5] if self.has_objectness else scores


@dataclass(frozen=True)
class Declared:
    """What a model's metadata says about its head."""

    classes: int = 0
    """How many class names it lists."""
    task: str = ""
    """In Ultralytics' words. It writes one from YOLOv8 on, and those heads have no objectness."""
    keypoint_shape: tuple[int, int] | None = None
    lists_detections: bool = False

    @classmethod
    def of(cls, program: Program, entry: Entry) -> "Declared":
        export = export_of(program)
        lists_detections = export.lists_detections and not program.is_cut
        return cls(len(own_class_names(program, entry)), export.task, export.keypoint_shape, lists_detections)

    @property
    def is_detector(self) -> bool:
        return self.task in DETECTOR_TASKS

    def has_objectness(self, width: int) -> bool | None:
        """For a head with so many columns. None if the metadata does not tell."""
        if self.task:
            return False
        return {4: False, 5: True}.get(width - self.classes) if self.classes else None


def photo_size(entry: Entry, inputs: Sequence[Array] = ()) -> tuple[int, int] | None:
    """The width and height of the first input that is a photo. A call's inputs settle the sizes that may change."""
    for shape in [value.shape for value in inputs] or [port.shape for port in entry.inputs]:
        if len(shape) == 4 and shape[3] in (1, 3, 4):
            return shape[2], shape[1]
        if len(shape) == 4 and shape[1] in (1, 3, 4):
            return shape[3], shape[2]
    return None


def find_grid(values: Sequence[Array], size: tuple[int, int] | None, declared: Declared) -> Grid | None:
    """Recognize an output that has as many rows as a photo of this size has cells or anchors."""
    if size is None or values[0].ndim != 3:
        return None
    cell_counts = [sum(math.ceil(size[0] / step) * math.ceil(size[1] / step) for step in steps) for steps in _STRIDES]
    for axis in (2, 1):
        rows = values[0].shape[3 - axis]
        if rows in cell_counts:
            cells = _cells(size, _STRIDES[cell_counts.index(rows)])
            if not declared.task and (relative := _relative_grid(values, axis, cells)):
                return relative
            # A row for each cell means no objectness, except in YOLOv6 and YOLOX, which mostly have COCO's classes.
            return guess_grid(values, declared, axis, values[0].shape[axis] == _COCO_WIDTH_WITH_OBJECTNESS)
        if rows / _ANCHORS_PER_CELL in cell_counts:
            return as_grid(values, True, axis)
    return None


def _cells(size: tuple[int, int], strides: Sequence[int]) -> Array:
    """The finest map comes first, and each goes line by line."""
    maps = (
        (column, line, stride)
        for stride in strides
        for line in range(math.ceil(size[1] / stride))
        for column in range(math.ceil(size[0] / stride))
    )
    return np.array(list(maps), np.float32)


def _relative_grid(values: Sequence[Array], axis: int, cells: Array) -> Grid | None:
    """Centres lie around the middle of their cells and often outside them, which normalized ones never do."""
    if values[0].dtype.kind != "f" or any(value.shape[1:] != values[0].shape[1:] for value in values):
        return None
    rows = np.concatenate([np.moveaxis(value, axis, 2).reshape(-1, value.shape[axis]) for value in values])
    offsets, scores = rows[:, :2], rows[:, 4:]
    if scores.shape[1] < 2 or not (scores.min() >= 0 and scores.max() <= 1 and np.abs(rows).max() < _MAX_RELATIVE):
        return None
    is_relative = 0 < np.median(offsets) < 1 and (offsets < 0).mean() > _MIN_SHARE_OUTSIDE
    return Grid(axis, True, scores.shape[1] - 1, cells) if is_relative else None


def guess_grid(
    values: Sequence[Array], declared: Declared, axis: int | None = None, objectness_is_likely: bool = True
) -> Grid | None:
    """For an output whose rows leave open whether it has an objectness. The metadata tells, or else the values."""
    grid = as_grid(values, has_objectness=False, axis=axis)
    if grid is None or grid.classes == 1:
        return grid
    width = values[0].shape[grid.axis]
    has_objectness = declared.has_objectness(width)
    if has_objectness is None:
        rows = np.concatenate([np.moveaxis(value, grid.axis, 2).reshape(-1, width) for value in values])
        scores = rows[:, 4 : 4 + grid.classes]
        is_constant_one = bool((scores[:, 0] == 1).all())  # YOLOv6 writes that in the objectness's place.
        has_objectness = is_constant_one or (objectness_is_likely and _starts_with_objectness(scores))
    classes = grid.classes - has_objectness
    # Key points and angles after the classes may lie from 0 to 1 as well.
    if declared.task and declared.classes:
        classes = min(classes, declared.classes)
    return replace(grid, has_objectness=has_objectness, classes=classes)


def _starts_with_objectness(scores: Array) -> bool:
    """An objectness is high together with a class, and two classes seldom are."""
    likely = scores[:, 0] >= _HIGH_SCORE
    rest = scores[:, 1:]
    # Nothing trains class scores towards zero where the objectness is low, so they are high there too.
    high = rest[likely].max(axis=1) >= _HIGH_SCORE if likely.any() else rest.sum(axis=1) >= _HIGH_SCORE
    return bool(high.mean() > 0.5)


def as_grid(values: Sequence[Array], has_objectness: bool, axis: int | None = None) -> Grid | None:
    """Take an output as a grid if its values allow that. Without an axis, the shorter is tried first."""
    if values[0].ndim != 3 or values[0].dtype.kind != "f":
        return None
    if axis is None:
        shorter = 1 if values[0].shape[1] < values[0].shape[2] else 2
        return as_grid(values, has_objectness, shorter) or as_grid(values, has_objectness, 3 - shorter)
    if any(value.ndim != 3 or value.shape[axis] != values[0].shape[axis] or not value.size for value in values):
        return None
    lowest = np.min([value.min(axis=(0, 3 - axis)) for value in values], axis=0)
    highest = np.max([value.max(axis=(0, 3 - axis)) for value in values], axis=0)
    is_score = (lowest[4:] >= 0) & (highest[4:] <= 1)
    classes = int(np.cumprod(is_score).sum()) - has_objectness
    if classes < 1 or not _are_boxes(np.concatenate([np.moveaxis(value, axis, 2)[..., :4] for value in values], None)):
        return None
    return Grid(axis, has_objectness, classes)


def _are_boxes(values: Array) -> bool:
    """Centres are spread over the photo, where four more scores would be near zero in most rows."""
    boxes = values.reshape(-1, 4)
    centres = boxes[(boxes[:, 2:] > 0).all(axis=1), :2]
    return bool(len(centres) and (np.median(centres, axis=0) > _MIN_MIDDLE * centres.max(axis=0)).all())
