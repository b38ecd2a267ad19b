"""A sample's input as a small picture, with or without a mask on it. Each is a data URL, so the page loads nothing."""

import base64
import colorsys
import io

import numpy as np
from PIL import Image

from quantkit.kernels import Array

# Steps of the golden ratio round the colour wheel keep any few classes far apart.
_HUE_STEP = 0.618034
_MASK_OPACITY = 0.6
_CHANGED = (230, 30, 30)
_GREY = 200


def thumbnail(values: Array) -> str:
    """Without loss, since a spectrogram or a tiny image is shown enlarged."""
    return _data_url(_stretched(values), "png")


def backdrop(values: Array) -> str:
    """A photo to draw boxes on."""
    return _data_url(_stretched(values), "jpeg")


def masked(values: Array | None, mask: Array) -> str:
    """The photo in grey, with a colour for each class but the background."""
    classes, places = np.unique(mask, return_inverse=True)
    palette = np.array([_colour(number) for number in classes.tolist()])
    return _tinted(values, mask != 0, palette[places.reshape(mask.shape)], _MASK_OPACITY)


def point_colour(number: int) -> str:
    """For CSS. A key point has the same colour in both models' pictures."""
    return "#{:02x}{:02x}{:02x}".format(*map(round, _colour(number)))


def _colour(number: int) -> tuple[float, float, float]:
    return colorsys.hsv_to_rgb((0.5 + number * _HUE_STEP) % 1, 0.85, 255)


def mask_changes(values: Array | None, first: Array, second: Array) -> str:
    """The photo in grey, and red wherever the two masks differ."""
    return _tinted(values, first != second, np.array(_CHANGED), opacity=1)


def _tinted(values: Array | None, where: Array, colours: Array, opacity: float) -> str:
    grey = np.full(where.shape, _GREY)
    if values is not None:
        grey = np.asarray(Image.fromarray(_stretched(values)).convert("L").resize(where.shape[::-1]))
    pixels = grey[..., None] + opacity * where[..., None] * (colours - grey[..., None].astype(np.float64))
    return _data_url(pixels.astype(np.uint8), "jpeg")


def _stretched(values: Array) -> Array:
    """From black to white, which undoes most normalizations."""
    finite = values[np.isfinite(values)].astype(np.float64)
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    pixels = (np.clip(values, low, high) - low) * (255 / ((high - low) or 1))
    return np.nan_to_num(pixels).astype(np.uint8)


def _data_url(pixels: Array, form: str) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, form, quality=85)
    return f"data:image/{form};base64,{base64.b64encode(file.getvalue()).decode()}"
