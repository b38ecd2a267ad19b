"""What the columns after a detection's box and scores hold: the weights of a mask, key points or an angle."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.evaluation.detection.grids import LARGEST_NORMALIZED, Declared
from quantkit.kernels import Array
from quantkit.runtime.program import Entry

VISIBLE = 0.5
"""Applications commonly show the key points from this confidence on."""


@dataclass(frozen=True)
class Prototypes:
    """Maps that cover the input. A detection's mask is where their weighted sum is positive, inside its box."""

    output: int
    channels_first: bool

    def maps(self, outputs: Sequence[Array], item: int) -> Array:
        """Of one photo of the batch, as [height, width, map]."""
        maps = outputs[self.output][item]
        return np.moveaxis(maps, 0, -1) if self.channels_first else maps


@dataclass(frozen=True)
class KeyPoints:
    count: int
    width: int
    """2 for x and y, or 3 with a confidence."""
    normalized: bool

    def placed(self, rest: Array, input_size: tuple[int, int]) -> Array:
        """As [object, point, 3] in the input's pixels."""
        points = np.ones((len(rest), self.count, 3))
        points[..., : self.width] = rest.reshape(len(rest), self.count, self.width)
        return points * [*input_size, 1] if self.normalized else points


def find_prototypes(entry: Entry, outputs: Sequence[Array], columns: int) -> Prototypes | None:
    """An output with a map for each of so many columns."""
    takes_channels_first = any(len(port.shape) == 4 and port.shape[3] > 4 for port in entry.inputs)
    for place in entry.answers:
        shape = outputs[place].shape
        if len(shape) == 4 and outputs[place].dtype.kind == "f" and columns in (shape[1], shape[3]):
            return Prototypes(place, takes_channels_first if shape[1] == shape[3] else shape[1] == columns)
    return None


def find_key_points(rest: Array, declared: Declared, boxes_are_normalized: bool) -> KeyPoints | None:
    """`rest` is of the best detections. Without metadata, only confidences show that the columns are points."""
    columns = rest.shape[1]
    has_confidences = columns % 3 == 0 and bool(((rest[:, 2::3] >= 0) & (rest[:, 2::3] <= 1)).all())
    if declared.keypoint_shape and math.prod(declared.keypoint_shape) == columns:
        width = declared.keypoint_shape[1]
    elif has_confidences and declared.task in ("", "pose"):
        width = 3
    elif declared.task == "pose" and columns % 2 == 0:
        width = 2
    else:
        return None
    # Some exports give their boxes from 0 to 1, but their points in pixels.
    places = np.abs(rest.reshape(-1, width)[:, :2])
    is_small = not places.size or np.percentile(places, 75) <= LARGEST_NORMALIZED
    return KeyPoints(columns // width, width, boxes_are_normalized and bool(is_small))


def is_angle(rest: Array) -> bool:
    """Without metadata, a lone column is taken for one if it lies within a half turn and is no probability."""
    if rest.shape[1] != 1:
        return False
    is_whole = (rest == np.rint(rest)).all()
    return bool(not is_whole and (np.abs(rest) <= math.pi).all() and ((rest < 0) | (rest > 1)).any())


def instance_mask(maps: Array, weights: Array, box: Array, extent: Array, size: tuple[int, int]) -> Array:
    """One detection's mask on a canvas of this width and height.

    `box` and `extent` are corners in the canvas's pixels: of the detection, and of the input, which the maps cover.
    """
    from PIL import Image

    mask = np.zeros(size[::-1], np.uint8, order="F")  # The order in which COCO counts its run lengths.
    inside = np.concatenate([np.maximum(box[:2], extent[:2]), np.minimum(box[2:], extent[2:])])
    left, top, right, bottom = np.rint(inside.clip(0, size * 2)).astype(int).tolist()
    if right > left and bottom > top:
        logits = Image.fromarray(np.nan_to_num(maps @ weights).astype(np.float32))
        shares = (np.array([[left, top], [right, bottom]]) - extent[:2]) / (extent[2:] - extent[:2])
        x0, y0, x1, y1 = (shares.clip(0, 1) * logits.size).ravel().tolist()
        window = logits.resize((right - left, bottom - top), Image.Resampling.BILINEAR, (x0, y0, x1, y1))
        mask[top:bottom, left:right] = np.asarray(window) > 0
    return mask
