"""What is known about a photo: where it lies in the model's input, and the objects or the mask that label it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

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

    def to_photo(self, boxes: Array) -> Array:
        """Corners (x0, y0, x1, y1) in the input's pixels, moved to the photo's."""
        return (boxes - np.tile(self.offset, 2)) / np.tile(self.scale, 2)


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
