"""Which outputs are segmentation masks, and the class of each of their pixels."""

from dataclasses import dataclass

import numpy as np

from quantkit.evaluation.output_parts import is_numeric
from quantkit.kernels import Array

# A mask may be smaller than the photo, but its proportions are within this factor of the photo's.
_MAX_DISTORTION = 2.0
# A lone score is a probability if all that were seen lie from 0 to 1, and a logit otherwise.
PROBABILITY = 0.5
LOGIT = 0.0


@dataclass(frozen=True)
class MaskForm:
    """How an output holds a mask."""

    class_axis: int | None
    """None if each pixel has one value."""
    classes: int | None
    """None if the values are class indices, which do not show how many there are."""
    is_score: bool
    """Whether each pixel has one score, for the foreground."""

    def pixels(self, value: Array, threshold: float) -> Array:
        """The class of each pixel, with the batch first and no other axis of length 1."""
        if self.class_axis is not None:
            value = value.argmax(self.class_axis)
        elif self.is_score:
            value = value > threshold
        batch = len(value) if value.ndim > 2 else 1
        sides = [size for size in value.shape[value.ndim > 2 :] if size > 1]
        return value.astype(np.int64).reshape(batch, *sides)


def mask_form(value: Array, photo: tuple[int, int] | None) -> MaskForm | None:
    """None if the output cannot be a mask. `photo` is the input's width and height, if it is a photo."""
    axes = [axis for axis in range(1, value.ndim) if value.shape[axis] > 1]
    if len(axes) < 2 or not is_numeric(value) or not value.size:
        return None
    is_real = value.dtype.kind == "f"
    class_axis = _class_axis(value.shape, axes) if is_real and len(axes) > 2 else None
    height, width = [value.shape[axis] for axis in axes if axis != class_axis][-2:]
    if photo and not 1 / _MAX_DISTORTION <= (width / height) / (photo[0] / photo[1]) <= _MAX_DISTORTION:
        return None
    if class_axis is not None:
        return MaskForm(class_axis, value.shape[class_axis], is_score=False)
    return MaskForm(None, 2 if value.dtype.kind in "fb" else None, is_score=is_real)


def _class_axis(shape: tuple[int, ...], axes: list[int]) -> int:
    """The first or the last: the one that is not a side of a square, or else the shorter."""
    first, middle, last = shape[axes[0]], shape[axes[1]], shape[axes[-1]]
    if first != last and middle in (first, last):
        return axes[-1] if middle == first else axes[0]
    return axes[0] if first < last else axes[-1]


def threshold_of(scores: Array) -> float:
    """Above which a lone score says yes."""
    return LOGIT if ((scores < 0) | (scores > 1)).any() else PROBABILITY
