"""Objects from YOLO text files, which have a line for each: its class, then fractions of the photo's size."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quantkit.data.yolo_points import KEYPOINTS, OUTLINES, keypoints_in, kind_of_points
from quantkit.errors import QuantkitError
from quantkit.files import lines_of
from quantkit.kernels import Array
from quantkit.runtime.annotations import Categories, Objects

# Tools let boxes overhang the photo a little. A number past this is in pixels.
_MAX_FRACTION = 1.5
# A shorter line is a box, perhaps with a score after it.
_MIN_WITH_POINTS = 6
# Outlines are told from poses by this many long lines. More would only slow the start.
_MAX_LINES_INSPECTED = 100


class _Line(NamedTuple):
    path: Path
    number: int
    class_index: int
    values: Array
    """The numbers after the class."""


@dataclass(frozen=True)
class YoloReader:
    """Reads the files of one folder."""

    categories: Categories
    points: str | None
    """What the long lines hold: OUTLINES or KEYPOINTS. None if there are none."""
    keypoint_shape: Any
    """Ultralytics' `kpt_shape`, if it is known."""

    def objects(self, path: Path | None, photo_size: tuple[int, int], image_id: int) -> Objects:
        """The objects of one photo. A photo with no file has none."""
        lines = list(_lines(path)) if path else []
        boxes = np.reshape([self._corners(line) for line in lines], (-1, 4)) * np.tile(photo_size, 2)
        return Objects(
            boxes,
            category_ids=np.array([line.class_index for line in lines], np.int64),
            areas=(boxes[:, 2:] - boxes[:, :2]).prod(axis=1),
            crowd=np.zeros(len(boxes), bool),
            image_id=image_id,
            categories=self.categories,
            keypoints=self._keypoints(lines) * [*photo_size, 1] if self.points == KEYPOINTS else None,
        )

    def _corners(self, line: _Line) -> Array:
        """A box (x0, y0, x1, y1) from an outline's points, or from a centre and size with perhaps more after them."""
        is_outline = self.points == OUTLINES and len(line.values) >= _MIN_WITH_POINTS
        pairs = line.values[: len(line.values) // 2 * 2 if is_outline else 4].reshape(-1, 2)
        if not (np.abs(pairs) <= _MAX_FRACTION).all():
            raise _not_a_label(line.path, line.number, "its numbers are not fractions of the photo's size")
        if is_outline:
            return np.concatenate([pairs.min(axis=0), pairs.max(axis=0)])
        centre, size = pairs
        if (size < 0).any():
            raise _not_a_label(line.path, line.number, "its width or height is negative")
        return np.concatenate([centre - size / 2, centre + size / 2])

    def _keypoints(self, lines: Sequence[_Line]) -> Array:
        """An object with fewer points than the others is filled up with unlabelled ones."""
        found = [keypoints_in(line.values, self.keypoint_shape) for line in lines]
        keypoints = np.zeros((len(found), max(map(len, found), default=0), 3))
        for row, points in enumerate(found):
            keypoints[row, : len(points)] = points
        return keypoints


def yolo_reader(
    paths: Sequence[Path], categories: Categories, asked: str | None, settings: Mapping[str, Any]
) -> YoloReader:
    """`asked` is what the user says that long lines hold. `settings` are Ultralytics', of the data or the model."""
    shape = settings.get("kpt_shape")
    if asked:
        return YoloReader(categories, asked, shape)
    long_lines = (line for path in paths for line in _lines(path) if len(line.values) >= _MIN_WITH_POINTS)
    some = list(itertools.islice(long_lines, _MAX_LINES_INSPECTED))
    if not some:
        return YoloReader(categories, None, shape)
    if (points := kind_of_points([line.values for line in some], shape, settings.get("task"))) is None:
        raise QuantkitError(
            f"Line {some[0].number} of {some[0].path} has {len(some[0].values)} numbers after the class, and such "
            "lines fit an outline as well as a box with key points. Say which they are: --yolo-points outlines, or "
            "--yolo-points keypoints."
        )
    return YoloReader(categories, points, shape)


def _lines(path: Path) -> Iterator[_Line]:
    for number, text in enumerate(lines_of(path, errors="replace"), 1):
        if words := text.partition("#")[0].split():
            try:
                line = _Line(path, number, _class_index(words[0]), np.array(words[1:], float))
            except ValueError as error:
                raise _not_a_label(path, number, error) from error
            if len(line.values) < 4:
                raise _not_a_label(path, number, f"it has only {len(line.values)} number(s) after the class")
            yield line


def _class_index(word: str) -> int:
    value = float(word)  # numpy.savetxt writes 3 as 3.000000000000000000e+00.
    if not value.is_integer() or not 0 <= value < 2**31:
        raise ValueError(f"{word} is not a class number")
    return int(value)


def _not_a_label(path: Path, number: int, cause: object) -> QuantkitError:
    return QuantkitError(
        f"Line {number} of {path} is not a YOLO label: {cause}. Write the class's number, then the centre's x and y, "
        "the width and the height, each from 0 to 1."
    )
