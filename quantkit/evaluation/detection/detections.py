"""The objects that a model found in one photo."""

from typing import NamedTuple

from quantkit.kernels import Array
from quantkit.kernels.boxes import overlaps, paired_overlaps, suppress
from quantkit.kernels.polygons import oriented_overlaps, paired_oriented_overlaps


class Detections(NamedTuple):
    """In order of falling score. Once they are placed, all coordinates are in the pixels of the model's input."""

    boxes: Array
    """Rows of x0, y0, x1, y1. For an oriented box, this is the upright one around it."""
    scores: Array
    classes: Array
    rest: Array
    """The columns after those, as the model gave them: the weights of a mask, key points or an angle."""
    corners: Array | None = None
    """Of oriented boxes, as [object, corner, 2]."""
    points: Array | None = None
    """Of poses, as [object, point, 3] with x, y and a confidence."""

    def where(self, chosen: Array) -> "Detections":
        corners, points = (None if values is None else values[chosen] for values in (self.corners, self.points))
        return Detections(
            self.boxes[chosen], self.scores[chosen], self.classes[chosen], self.rest[chosen], corners, points
        )

    def overlaps(self, other: "Detections") -> Array:
        """The IoU of every pair of boxes."""
        if self.corners is None or other.corners is None:
            return overlaps(self.boxes, other.boxes)
        return oriented_overlaps(self.corners, other.corners)

    def paired_overlaps(self, other: "Detections") -> Array:
        """The IoU of each box with the one in the same row."""
        if self.corners is None or other.corners is None:
            return paired_overlaps(self.boxes, other.boxes)
        return paired_oriented_overlaps(self.corners, other.corners)

    def suppressed(self, least_overlap: float, most: int) -> "Detections":
        """What non-maximum suppression leaves."""
        if self.corners is None:
            return self.where(suppress(self.boxes, self.classes, least_overlap, most))
        return self.where(suppress(self.corners, self.classes, least_overlap, most, oriented_overlaps))
