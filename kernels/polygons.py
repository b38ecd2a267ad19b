"""Oriented boxes. Each is its four corners in order round it, as rows of x and y."""

import numpy as np

from quantkit.kernels import Array
from quantkit.kernels.boxes import overlaps

_SIGNS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
_TINY = 1e-18


def turned(boxes: Array, angles: Array) -> Array:
    """From rows of x0, y0, x1, y1, each turned about its centre. A positive angle, in radians, turns x towards y."""
    boxes = boxes.astype(np.float64)
    centres = (boxes[:, None, :2] + boxes[:, None, 2:]) / 2
    x, y = np.moveaxis(_SIGNS * (boxes[:, None, 2:] - centres), 2, 0)
    cos, sin = np.cos(angles)[:, None], np.sin(angles)[:, None]
    return centres + np.stack([x * cos - y * sin, x * sin + y * cos], axis=2)


def upright(corners: Array) -> Array:
    """The axis-aligned box around each."""
    return np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)


def oriented_overlaps(first: Array, second: Array) -> Array:
    """The exact IoU of every pair, as [first, second]. Those of `first` must be convex."""
    found = np.zeros((len(first), len(second)))
    rows, columns = np.nonzero(overlaps(upright(first), upright(second)) > 0)
    found[rows, columns] = paired_oriented_overlaps(first[rows], second[columns])
    return found


def paired_oriented_overlaps(first: Array, second: Array) -> Array:
    """The IoU of each with the one in the same row, by Sutherland and Hodgman's clipping (1974)."""
    first, second = (np.nan_to_num(one, posinf=0, neginf=0).astype(np.float64) for one in (first, second))
    first = np.where(_signed_areas(first)[:, None, None] < 0, first[:, ::-1], first)
    shared = second
    for corner in range(first.shape[1]):
        shared = _clipped(shared, first[:, corner - 1, None], first[:, corner, None])
    one, other, both = (np.abs(_signed_areas(polygons)) for polygons in (first, second, shared))
    both = np.minimum(both, np.minimum(one, other))  # A box with no area has no edges to clip by.
    return both / np.maximum(one + other - both, _TINY)


def _signed_areas(polygons: Array) -> Array:
    following = np.roll(polygons, -1, axis=1)
    return (polygons[..., 0] * following[..., 1] - polygons[..., 1] * following[..., 0]).sum(axis=1) / 2


def _clipped(polygons: Array, start: Array, end: Array) -> Array:
    """What lies to the left of each line.

    Points outside move onto the line, where they add no area. So all polygons keep the same number of points.
    """
    normals = (end - start)[..., ::-1] * [-1, 1]
    normals = normals / np.maximum(np.linalg.norm(normals, axis=2, keepdims=True), _TINY)
    depths = ((polygons - start) * normals).sum(axis=2, keepdims=True)
    moved = polygons - np.minimum(depths, 0) * normals
    next_depths = np.roll(depths, -1, axis=1)
    crosses = depths * next_depths < 0
    shares = depths / np.where(crosses, depths - next_depths, 1)
    crossings = np.where(crosses, polygons + shares * (np.roll(polygons, -1, axis=1) - polygons), moved)
    return np.stack([moved, crossings], axis=2).reshape(len(polygons), 2 * polygons.shape[1], 2)
