"""Tells what the long lines of YOLO files hold: the points of an outline, or a box and then key points.

Both are a class and a series of fractions, and nothing marks which. All files of one folder are of one kind.
"""

from collections.abc import Sequence

import numpy as np

from quantkit.kernels import Array

OUTLINES = "outlines"
KEYPOINTS = "keypoints"
_VISIBILITIES = (0, 1, 2)
# People place a key point a little outside its box. This is how far, as a share of the box's size.
_MARGIN = 0.15
# One reading must fit this much larger a share of the lines than the other. A closer call is left to the user.
_MIN_LEAD = 0.15


def kind_of_points(lines: Sequence[Array], shape: tuple[int, int] | None, task: str) -> str | None:
    """OUTLINES or KEYPOINTS, or None if both readings fit. `lines` are without their class.

    `shape` and `task` are Ultralytics' `kpt_shape` and `task`, where they are known.
    """
    lengths = set(map(len, lines))
    if shape and lengths == {4 + shape[0] * shape[1]}:
        return KEYPOINTS
    if all(map(_has_visibilities, lines)) and any(2 in line[6::3] or _fits_a_pose(line, 3) for line in lines):
        return KEYPOINTS
    if len(lengths) > 1:  # Every pose has the same number of points.
        return OUTLINES
    if lengths.pop() % 2:
        return KEYPOINTS
    if task in ("segment", "obb"):
        return OUTLINES
    lead = np.mean([_fits_a_pose(line, 2) for line in lines]) - np.mean([_fits_an_outline(line) for line in lines])
    if abs(lead) >= _MIN_LEAD:
        return KEYPOINTS if lead > 0 else OUTLINES
    return KEYPOINTS if task == "pose" else None


def keypoints_in(line: Array, shape: tuple[int, int] | None) -> Array:
    """Rows of x, y and visibility, from the numbers after a box. A point of two numbers counts as visible."""
    after = line[4:]
    if shape and len(after) == shape[0] * shape[1]:
        width = shape[1]
    else:
        width = 3 if _has_visibilities(line) or (len(after) % 2 and len(after) % 3 == 0) else 2
    points = after[: len(after) // width * width].reshape(-1, width)  # A detector's score may follow them.
    return points if width == 3 else np.column_stack([points, 2 * _is_placed(points)])


def _has_visibilities(line: Array) -> bool:
    return len(line) > 4 and (len(line) - 4) % 3 == 0 and bool(np.isin(line[6::3], _VISIBILITIES).all())


def _is_placed(points: Array) -> Array:
    """A key point that nobody labelled is written as zeros, or as negative numbers."""
    return points[:, :2].max(axis=1) > 0


def _fits_a_pose(line: Array, width: int) -> bool:
    """Whether its first four numbers are a box within the photo, and the other points lie in that box."""
    centre, size = line[:4].reshape(2, 2)
    points = line[4:].reshape(-1, width)
    points = points[_is_placed(points), :2]
    in_photo = (np.abs(centre - 0.5) + size * (0.5 - _MARGIN) <= 0.5).all()
    return bool(in_photo and (np.abs(points - centre) <= size * (0.5 + _MARGIN)).all())


def _fits_an_outline(line: Array) -> bool:
    """Whether its points make a polygon whose edges do not cross, and the second lies near the others.

    A box's width and height, taken as that second point, lie anywhere.
    """
    points = line.reshape(-1, 2)
    others = np.delete(points, 1, axis=0)
    if np.linalg.norm(points[1] - others, axis=1).min() > 2 * np.linalg.norm(np.ptp(others, axis=0)):
        return False
    edges = np.roll(points, -1, axis=0) - points
    offsets = points[None] - points[:, None]
    # By edge and point: on which side of the edge's line the point lies.
    sides = edges[:, None, 0] * offsets[..., 1] - edges[:, None, 1] * offsets[..., 0]
    straddles = sides * np.roll(sides, -1, axis=1) < 0
    return not (straddles & straddles.T).any()
