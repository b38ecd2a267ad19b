"""Photos, decoded and prepared for an input."""

import logging
import os
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from quantkit.data.normalization import Normalization, chosen_normalization, takes_reals
from quantkit.data.photo_resizer import PhotoResizer
from quantkit.data.reading import Reading
from quantkit.data.records import Record, Unreadable
from quantkit.errors import Kind, QuantkitError
from quantkit.kernels import Array
from quantkit.runtime.annotations import Photo
from quantkit.runtime.program import Port

# Above the largest camera photos in common use. Decoding takes up to half a gigabyte at this size, on each thread.
MAX_PIXELS = 120_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, ZeroDivisionError, struct.error)
# A photo's end marker is looked for in so many of its last bytes, since some programs append data after it.
_TAIL_BYTES = 4096
_TOO_LARGE = f"it has more than {MAX_PIXELS // 10**6} million pixels"
_WARNING_FILTERS = threading.Lock()  # They are global, and photos are decoded on several threads.

_log = logging.getLogger(__name__)


def _open_quietly(path: Path) -> Image.Image:
    """Reads the header without Pillow's warnings, which speak of attacks. We check the size and report it ourselves."""
    with _WARNING_FILTERS, warnings.catch_warnings(action="ignore"):
        return Image.open(path, formats=_FORMATS)


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """A decoded picture. Raises Unreadable if it is damaged or too large."""
    try:
        with _open_quietly(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Unreadable(_TOO_LARGE)
            image.load()
            with suppress(*_DAMAGE):  # Broken EXIF data does not spoil the pixels.
                ImageOps.exif_transpose(image, in_place=True)
            yield image
    except Image.DecompressionBombError as error:
        raise Unreadable(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise Unreadable("it is not a JPEG, PNG, BMP or WebP photo") from error
    except _DAMAGE as error:
        raise Unreadable(getattr(error, "strerror", None) or str(error)) from error


@dataclass(frozen=True)
class Photos:
    """How to prepare photos for one input."""

    resizer: PhotoResizer
    channels: int
    channels_first: bool
    blue_first: bool
    normalization: Normalization | None

    def read(self, path: Path) -> Record:
        """The photo as the input takes it, with where it lies in that input."""
        with opened(path) as image:
            placement = self.resizer.placement(image.size)
            pixels = self.resizer.apply(_in_mode(image, _MODES[self.channels]), placement)
        return Record(self._as_input(pixels), photo=Photo(path, placement))

    def _as_input(self, pixels: Array) -> Array:
        """Resized pixels in the input's order of channels and axes, normalized."""
        if self.blue_first and self.channels > 1:
            pixels = pixels[..., [2, 1, 0, 3][: self.channels]]
        if self.normalization:
            pixels = self.normalization.of_channels_last(pixels)
        if self.channels == 1:
            return pixels[..., 0]
        return pixels.transpose(2, 0, 1) if self.channels_first else pixels

    def suspect(self, path: Path) -> bool:
        """False if the file starts and ends as its format should, which is far quicker to see than decoding it."""
        try:
            with path.open("rb") as file:
                head = file.read(12)
                size = file.seek(0, os.SEEK_END)
                file.seek(max(0, size - min(_TAIL_BYTES, size // 4)))
                tail = file.read()
        except OSError:
            return True
        return not (
            (head.startswith(b"\xff\xd8") and b"\xff\xd9" in tail)
            or (head.startswith(b"\x89PNG") and b"IEND" in tail)
            or (head.startswith(b"BM") and int.from_bytes(head[2:6], "little") == size)
            or (head.endswith(b"WEBP") and int.from_bytes(head[4:8], "little") == size - 8)
        )


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    """The image as 8-bit grey, RGB or RGBA."""
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if "transparency" in image.info:
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


def photos_for(reading: Reading) -> Photos:
    """How to prepare photos for the input, by the model's shape and the user's options."""
    options = reading.options
    height, width, channels, channels_first = _geometry(reading.port)
    blue_first = options.normalize == "caffe" if options.bgr is None else options.bgr
    normalization = _normalization(reading, blue_first)
    if options.pad_value is not None and options.resize != "letterbox":
        reading.warn(Kind.SETTINGS, "--pad-value had no effect, since only --resize letterbox pads photos.")
    resizer = PhotoResizer(
        width,
        height,
        mode=options.resize or "stretch",
        pad_value=int(options.pad_value or 0),
        antialias=options.antialias is None or options.antialias,
    )
    _log.info("Photos are prepared with %s and %s.", resizer, normalization or "no normalization")
    return Photos(resizer, channels, channels_first, blue_first, normalization)


def _geometry(port: Port) -> tuple[int | None, int | None, int, bool]:
    """Height, width, channels, and whether the channels come first."""
    sizes = port.intended_shape
    match sizes[1:] if len(sizes) == 4 else sizes:
        case [height, width, (1 | 3 | 4) as channels]:
            return height, width, channels, False
        case [(1 | 3 | 4) as channels, height, width]:
            return height, width, channels, True
        case [_, height, width] if len(sizes) == 3:
            return height, width, 1, True
    raise QuantkitError(
        f"The input {port.name} takes {list(port.shape_signature)}, which is not the shape of a photo. Give "
        "arrays, or prepare the photos in a function: --data file.py:function."
    )


def _normalization(reading: Reading, blue_first: bool) -> Normalization | None:
    """The user's, or else the one in the model's metadata. It is never guessed."""
    port = reading.port
    chosen = chosen_normalization(reading.options, blue_first)
    if not takes_reals(port):
        if chosen:
            text = f"The input {port.name} takes {port.dtype} pixels as they are, so they were not normalized."
            reading.warn(Kind.SETTINGS, text)
        return None
    if chosen and (advice := chosen.advice_for_pixels()):
        reading.warn(Kind.SAMPLES, advice)
    if chosen or port.dtype == "uint8":
        return chosen
    own = Normalization.of(reading.hints.mean or 0, reading.hints.std or 0)
    if np.isfinite(own.mean).all() and (own.std > 0).all():
        # Metadata for grey photos sometimes repeats its value three times.
        mean, std = (values[:1] if len(set(values)) == 1 else values for values in (own.mean, own.std))
        return Normalization.of(mean, std)
    raise QuantkitError(
        "The model does not say how its photos are normalized, and a wrong guess would spoil the result. "
        "Choose what its training used:",
        "  --normalize 0..1      pixels / 255",
        "  --normalize -1..1     pixels / 127.5 - 1 (MobileNet, Inception)",
        "  --normalize imagenet  ImageNet's mean and std (most PyTorch models)",
        "  --normalize 0..255    pixels as they are (models that rescale inside)",
        "  --normalize caffe     BGR minus ImageNet's mean (VGG, Keras's ResNet50)",
        "  --normalize clip      CLIP's mean and std",
        "  --mean M --std S      (pixels - M) / S on the 0-255 scale: one number, or three with commas",
        'In Python: Samples(folder, normalize="0..1").',
    )
