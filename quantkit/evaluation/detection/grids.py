"""The raw output of a YOLO head, which has a row for each cell of its feature maps, or for each anchor of each cell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.calibration.runtime.program import Entry
from quantkit.kernels import Array

# The strides of the feature maps in the usual, large, tiny and fine variants.
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (16, 32), (4, 8, 16, 32))
_ANCHORS_PER_CELL = 3


@dataclass(frozen=True)
class Grid:
    """Each row is a box's centre and size, then an objectness in YOLOv5, then a score for each class."""

    axis: int
    """Along which those columns lie: 1 or 2."""
    has_objectness: bool
    classes: int
    """Any columns after the class scores are something else, such as key points."""

    @property
    def first_class(self) -> int:
        return 5 if self.has_objectness else 4


def photo_size(entry: Entry, inputs: Sequence[Array] = ()) -> tuple[int, int] | None:
    """The width and height of the first input that is a photo. A call's inputs settle the sizes that may change."""
    for shape in [value.shape for value in inputs] or [port.shape for port in entry.inputs]:
        if len(shape) == 4 and shape[3] in (1, 3, 4):
            return shape[2], shape[1]
        if len(shape) == 4 and shape[1] in (1, 3, 4):
            return shape[3], shape[2]
    return None


def find_grid(values: Sequence[Array], size: tuple[int, int] | None) -> Grid | None:
    """Recognize an output that has as many rows as a photo of this size has cells or anchors."""
    if size is None or values[0].ndim != 3:
        return None
    cell_counts = [sum(math.ceil(size[0] / step) * math.ceil(size[1] / step) for step in steps) for steps in _STRIDES]
    for axis in (2, 1):
        rows = values[0].shape[3 - axis]
        has_objectness = rows not in cell_counts
        if rows in cell_counts or rows / _ANCHORS_PER_CELL in cell_counts:
            return as_grid(values, has_objectness, axis)
    return None


def as_grid(values: Sequence[Array], has_objectness: bool, axis: int | None = None) -> Grid | None:
    """Take an output as a grid if its values allow that. Unless it is given, the shorter axis has the columns."""
    if values[0].ndim != 3 or values[0].dtype.kind != "f":
        return None
    axis = axis or (1 if values[0].shape[1] < values[0].shape[2] else 2)
    if any(value.ndim != 3 or value.shape[axis] != values[0].shape[axis] or not value.size for value in values):
        return None
    lowest = np.min([value.min(axis=(0, 3 - axis)) for value in values], axis=0)
    highest = np.max([value.max(axis=(0, 3 - axis)) for value in values], axis=0)
    is_score = (lowest[4:] >= 0) & (highest[4:] <= 1)
    classes = int(np.cumprod(is_score).sum()) - has_objectness
    if classes < 1 or (highest[2:4] <= 0).any():
        return None
    return Grid(axis, has_objectness, classes)
