"""What is known about a photo: where it lies in the model's input, and the objects or the mask that label it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from quantkit.kernels import Array


@dataclass(frozen=True)
class Placement:
    """Where a photo lies in the model's input: input pixels = photo pixels * scale + offset. Pairs are (x, y)."""

    photo_size: tuple[int, int]
    input_size: tuple[int, int]
    scale: tuple[float, float]
    offset: tuple[float, float]
    """Positive where a letterbox pads, and negative where a crop cuts."""

    def to_input(self, boxes: Array) -> Array:
        """Corners (x0, y0, x1, y1) in the photo's pixels, moved to the input's."""
        return boxes * np.tile(self.scale, 2) + np.tile(self.offset, 2)

    def to_photo(self, points: Array) -> Array:
        """Corners (x0, y0, x1, y1) or points (x, y) in the input's pixels, moved to the photo's."""
        pairs = points.shape[-1] // 2
        return (points - np.tile(self.offset, pairs)) / np.tile(self.scale, pairs)


Outline = list[Array] | dict[str, Any]
"""An object's polygons, each as rows of x and y in the photo's pixels. Or COCO's run lengths over the whole photo."""


class Categories(Protocol):
    """The kinds of object in a set of labels."""

    @property
    def names(self) -> dict[int, str]:
        """By category id. Empty if the labels only number them."""

    def numberings(self, count: int | None) -> list[Array]:
        """Each way to give a model's classes their category ids, or -1. `count` is None if the model hides it."""


@dataclass(frozen=True, eq=False)
class Objects:
    """The labelled objects in one photo, as COCO describes them. Each array has a row for each object."""

    boxes: Array
    """Corners (x0, y0, x1, y1) in the photo's pixels."""
    category_ids: Array
    areas: Array
    crowd: Array
    """Whether the box holds a crowd, in which a detection is neither right nor wrong."""
    image_id: int | str
    categories: Categories
    keypoints: Array | None = None
    """For poses: [object, point, 3] with x and y in the photo's pixels, and a visibility that is 0 if unlabelled."""
    sigmas: tuple[float, ...] = ()
    """For poses: how far people differ in placing each point, if the labels say."""
    outlines: tuple[Outline | None, ...] = ()
    """For masks and oriented boxes. It may be empty, or have None for an object that has only a box."""


def stacked_keypoints(poses: Sequence[Array]) -> Array:
    """As `Objects` holds them. An object with fewer points than the others is filled up with unlabelled ones."""
    keypoints = np.zeros((len(poses), max(map(len, poses), default=0), 3))
    for row, points in enumerate(poses):
        keypoints[row, : len(points)] = points
    return keypoints


@dataclass(frozen=True)
class Photo:
    """The file behind one row of an input, with its labels."""

    path: Path
    placement: Placement
    objects: Objects | None = None
    """None if the labels do not cover this photo, which is not the same as a photo with no objects."""
    mask: Path | None = None
    """A PNG file with the class of each pixel, which is read only when it is scored."""

    @property
    def labelled(self) -> bool:
        """Whether the labels cover this photo."""
        return self.objects is not None or self.mask is not None
