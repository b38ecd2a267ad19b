"""Gives a photo the size of an input, and says where in that input it then lies."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from quantkit.kernels import Array
from quantkit.runtime.annotations import Placement

_Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class PhotoResizer:
    """One of the usual ways to fit a photo to an input. A width or height of None keeps the photo's own."""

    width: int | None
    height: int | None
    mode: str
    """stretch, crop or letterbox."""
    pad_value: int
    antialias: bool

    def placement(self, photo_size: tuple[int, int]) -> Placement:
        """Where a photo of this size will lie. Crops and letterboxes are centred."""
        photo_width, photo_height = photo_size
        width = self.width or photo_width
        height = self.height or photo_height
        scale = (width / photo_width, height / photo_height)
        offset = (0.0, 0.0)
        if self.mode == "crop":
            factor = max(scale)
            scale = (factor, factor)
            offset = ((width - photo_width * factor) / 2, (height - photo_height * factor) / 2)
        elif self.mode == "letterbox":
            # The photo covers whole pixels, so its two scales differ slightly.
            inner_width = min(width, max(1, round(photo_width / photo_height * height)))
            inner_height = min(height, max(1, round(photo_height / photo_width * width)))
            scale = (inner_width / photo_width, inner_height / photo_height)
            offset = (round((width - inner_width) / 2), round((height - inner_height) / 2))
        return Placement(photo_size, (width, height), scale, offset)

    def apply(self, image: Image.Image, placement: Placement) -> Array:
        """The input's pixels, as [height, width, channels] of uint8."""
        width, height = placement.input_size
        if self.mode == "crop":
            corners = placement.to_photo(np.array([0, 0, width, height]))
            left, top, right, bottom = np.clip(corners, 0, image.size * 2).tolist()
            return self._resampled(image, (left, top, right, bottom), (width, height))
        whole = (0, 0, image.width, image.height)
        if self.mode == "stretch":
            return self._resampled(image, whole, (width, height))
        left, top, right, bottom = np.rint(placement.to_input(np.array(whole))).astype(int).tolist()
        canvas = np.full((height, width, len(image.getbands())), self.pad_value, np.uint8)
        canvas[top:bottom, left:right] = self._resampled(image, whole, (right - left, bottom - top))
        return canvas

    def _resampled(self, image: Image.Image, box: _Box, size: tuple[int, int]) -> Array:
        """The part of the image inside `box`, scaled bilinearly to `size`."""
        if self.antialias:
            return np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.BILINEAR, box)))
        left, top, right, bottom = box
        pixels = np.atleast_3d(np.asarray(image))
        rows = _interpolated(pixels, top, bottom, size[1])
        columns = _interpolated(rows.swapaxes(0, 1), left, right, size[0])
        return np.rint(columns.swapaxes(0, 1)).astype(np.uint8)


def _interpolated(lines: Array, start: float, end: float, count: int) -> Array:
    """`count` even steps along the first axis, each blended from the two lines nearest to its centre.

    This is the bilinear resize of TensorFlow 2 and OpenCV. Pillow's widens its filter to cover every line instead.
    """
    centres = start + (np.arange(count) + 0.5) * (end - start) / count
    positions = np.clip(centres - 0.5, 0, len(lines) - 1)
    before = positions.astype(np.intp)
    after = np.minimum(before + 1, len(lines) - 1)
    weight = (positions - before).astype(np.float32)[:, None, None]
    return lines[before] * (1 - weight) + lines[after] * weight
