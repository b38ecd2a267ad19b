"""Objects from YOLO text files, which have a line for each: its class, then fractions of the photo's size."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quantkit.data.ultralytics import Export, keypoint_shape
from quantkit.data.yolo_points import KEYPOINTS, OUTLINES, keypoints_in, kind_of_points
from quantkit.errors import QuantkitError
from quantkit.files import lines_of
from quantkit.kernels import Array
from quantkit.runtime.annotations import Categories, Objects, stacked_keypoints

# Tools let boxes overhang the photo a little. A number past this is in pixels.
_MAX_FRACTION = 1.5
# A shorter line is a box, perhaps with a score after it.
_MIN_WITH_POINTS = 6
# Outlines are told from poses by this many long lines. More would only slow the start.
_MAX_LINES_INSPECTED = 100
# OKS goes by an object's area, which these files lack. xtcocotools and Ultralytics take this share of its box.
_FILLED_BY_A_POSE = 0.53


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
    keypoint_shape: tuple[int, int] | None
    """Ultralytics' `kpt_shape`, if it is known."""
    sigmas: tuple[float, ...]

    def objects(self, path: Path | None, photo_size: tuple[int, int], image_id: int) -> Objects:
        """The objects of one photo. A photo with no file has none."""
        lines = list(_lines(path)) if path else []
        boxes = np.reshape([self._corners(line) for line in lines], (-1, 4)) * np.tile(photo_size, 2)
        is_pose = self.points == KEYPOINTS
        poses = [keypoints_in(line.values, self.keypoint_shape) for line in lines] if is_pose else []
        outlines = [self._outline(line) for line in lines] if self.points == OUTLINES else []
        return Objects(
            boxes,
            category_ids=np.array([line.class_index for line in lines], np.int64),
            areas=(boxes[:, 2:] - boxes[:, :2]).prod(axis=1) * (_FILLED_BY_A_POSE if is_pose else 1),
            crowd=np.zeros(len(boxes), bool),
            image_id=image_id,
            categories=self.categories,
            keypoints=stacked_keypoints(poses) * [*photo_size, 1] if is_pose else None,
            sigmas=self.sigmas,
            outlines=tuple(None if points is None else [points * photo_size] for points in outlines),
        )

    def _outline(self, line: _Line) -> Array | None:
        if self.points != OUTLINES or len(line.values) < _MIN_WITH_POINTS:
            return None
        return line.values[: len(line.values) // 2 * 2].reshape(-1, 2)

    def _corners(self, line: _Line) -> Array:
        """A box (x0, y0, x1, y1) from an outline's points, or from a centre and size with perhaps more after them."""
        outline = self._outline(line)
        pairs = line.values[:4].reshape(2, 2) if outline is None else outline
        if not (np.abs(pairs) <= _MAX_FRACTION).all():
            raise _not_a_label(line.path, line.number, "its numbers are not fractions of the photo's size")
        if outline is not None:
            return np.concatenate([pairs.min(axis=0), pairs.max(axis=0)])
        centre, size = pairs
        if (size < 0).any():
            raise _not_a_label(line.path, line.number, "its width or height is negative")
        return np.concatenate([centre - size / 2, centre + size / 2])


def yolo_reader(
    paths: Sequence[Path], categories: Categories, asked: str | None, settings: Mapping[str, Any], export: Export
) -> YoloReader:
    """`asked` is what the user says that long lines hold. `settings` are a data.yaml's, and `export` the model's."""
    shape = keypoint_shape(settings.get("kpt_shape")) or export.keypoint_shape
    points = asked or _kind_in(paths, shape, str(settings.get("task") or export.task))
    return YoloReader(categories, points, shape, _sigmas(settings.get("kpt_oks_sigmas") or []))


def _sigmas(setting: Any) -> tuple[float, ...]:
    with suppress(TypeError, ValueError):
        if isinstance(setting, list) and all(0 < float(sigma) < math.inf for sigma in setting):
            return tuple(map(float, setting))
    raise QuantkitError("`kpt_oks_sigmas` is not a list of numbers above zero. Give one for each key point.")


def _kind_in(paths: Sequence[Path], shape: tuple[int, int] | None, task: str) -> str | None:
    long_lines = (line for path in paths for line in _lines(path) if len(line.values) >= _MIN_WITH_POINTS)
    some = list(itertools.islice(long_lines, _MAX_LINES_INSPECTED))
    if not some:
        return None
    if (points := kind_of_points([line.values for line in some], shape, task)) is None:
        raise QuantkitError(
            f"Line {some[0].number} of {some[0].path} has {len(some[0].values)} numbers after the class, and such "
            "lines fit an outline as well as a box with key points. Say which they are: --yolo-points outlines, or "
            "--yolo-points keypoints."
        )
    return points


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
