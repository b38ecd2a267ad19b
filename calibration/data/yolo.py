"""Boxes from YOLO text files, which have a line for each object: its class, then fractions of the photo's size."""

from pathlib import Path

import numpy as np

from quantkit.calibration.annotations import Categories, Objects
from quantkit.calibration.data.text import lines_of
from quantkit.errors import QuantkitError
from quantkit.kernels import Array

# Tools let boxes overhang the photo a little. A number past this is in pixels.
_LARGEST_FRACTION = 1.5
_FEWEST_OUTLINE_NUMBERS = 6


def read_objects(path: Path | None, photo_size: tuple[int, int], image_id: int, categories: Categories) -> Objects:
    """The objects of one photo. A photo with no file has none."""
    classes: list[int] = []
    corners: list[Array] = []
    for number, line in enumerate(lines_of(path) if path else (), 1):
        words = line.partition("#")[0].split()
        if not words:
            continue
        try:
            classes.append(_class_index(words[0]))
            corners.append(_corners(np.array(words[1:], float)))
        except ValueError as error:
            raise QuantkitError(
                f"Line {number} of {path} is not a YOLO label: {error}. Write the class's number, then the centre's "
                "x and y, the width and the height, each from 0 to 1."
            ) from error
    boxes = np.reshape(corners, (-1, 4)) * np.tile(photo_size, 2)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    return Objects(boxes, np.array(classes, np.int64), areas, np.zeros(len(boxes), bool), image_id, categories)


def _class_index(word: str) -> int:
    value = float(word)  # numpy.savetxt writes 3 as 3.000000000000000000e+00.
    if not value.is_integer() or not 0 <= value < 2**31:
        raise ValueError(f"{word} is not a class number")
    return int(value)


def _corners(numbers: Array) -> Array:
    """A box (x0, y0, x1, y1) from an outline's points, or from a centre and size with perhaps more after them."""
    if len(numbers) < 4:
        raise ValueError(f"it has only {len(numbers)} number(s) after the class")
    is_outline = len(numbers) >= _FEWEST_OUTLINE_NUMBERS and len(numbers) % 2 == 0
    fractions = numbers if is_outline else numbers[:4]
    if not (np.abs(fractions) <= _LARGEST_FRACTION).all():
        raise ValueError("its numbers are not fractions of the photo's size")
    if is_outline:
        points = fractions.reshape(-1, 2)
        return np.concatenate([points.min(axis=0), points.max(axis=0)])
    centre, size = fractions.reshape(2, 2)
    if (size < 0).any():
        raise ValueError("its width or height is negative")
    return np.concatenate([centre - size / 2, centre + size / 2])
