"""Segmentation masks from PNG files, lined up with a model's output."""

from pathlib import Path

import numpy as np

from quantkit.data.records import Unreadable
from quantkit.errors import QuantkitError
from quantkit.kernels import Array
from quantkit.runtime.annotations import Photo

OUTSIDE = -1
"""The class of the cells that a letterbox padded."""


def mask_on_grid(photo: Photo, height: int, width: int) -> Array:
    """The labelled class at the centre of each cell of a grid that covers the model's input."""
    assert photo.mask is not None
    classes = _read_mask(photo.mask)
    rows = _nearest(photo, axis=1, cells=height, pixels=classes.shape[0])
    columns = _nearest(photo, axis=0, cells=width, pixels=classes.shape[1])
    grid = classes[np.ix_(rows, columns)].astype(np.int32)
    grid[rows == OUTSIDE, :] = OUTSIDE
    grid[:, columns == OUTSIDE] = OUTSIDE
    return grid


def _nearest(photo: Photo, axis: int, cells: int, pixels: int) -> Array:
    """The mask's pixel under each cell along x (axis 0) or y (axis 1). The mask need not have the photo's size."""
    placement = photo.placement
    in_input = (np.arange(cells) + 0.5) * placement.input_size[axis] / cells
    in_photo = (in_input - placement.offset[axis]) / placement.scale[axis]
    in_mask = np.floor(in_photo * pixels / placement.photo_size[axis]).astype(np.intp)
    return np.where((in_mask >= 0) & (in_mask < pixels), in_mask, OUTSIDE)


def _read_mask(path: Path) -> Array:
    """The class of each pixel: its grey value, or its index in the palette."""
    from quantkit.data.photos import opened  # Every command loads the metrics, and few need Pillow.

    try:
        with opened(path) as image:
            # A two-colour file reads as booleans, whose bytes are 0 and 255.
            values = np.asarray(image) != 0 if image.mode == "1" else np.asarray(image)
    except Unreadable as error:
        raise QuantkitError(f"Cannot read the mask {path}: {error}. Replace or remove it.") from error
    if values.ndim == 2:
        return values
    colours = values[..., :3] if values.shape[-1] > 2 else values[..., :1]
    if (colours != colours[..., :1]).any():
        raise QuantkitError(
            f"The mask {path} is in colour, which does not say the class of a pixel. Save it as a grey or palette "
            "PNG whose values are class numbers."
        )
    return colours[..., 0]
