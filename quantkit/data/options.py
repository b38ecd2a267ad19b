"""A source of samples, with how to prepare and label them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Literal

import numpy as np

from quantkit.data.feature_settings import FeatureSettings
from quantkit.errors import QuantkitError, listed
from quantkit.files import PathLike

RESIZE_MODES = ("stretch", "crop", "letterbox")
DECIMAL_MARKS = (".", ",")
YOLO_MISSING = ("empty", "unlabelled")
YOLO_POINTS = ("outlines", "keypoints")
MAX_SAMPLE_RATE = 768_000
"""In Hz. It is the highest that audio equipment uses, so a larger number is a mistake."""
PRESETS: dict[str, tuple[tuple[float, ...], tuple[float, ...]]] = {
    "0..1": ((0,), (255,)),
    "-1..1": ((127.5,), (127.5,)),
    "0..255": ((0,), (1,)),
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "caffe": ((123.68, 116.779, 103.939), (1,)),
    "clip": ((122.77094, 116.74601, 104.09374), (68.500533, 66.632158, 70.323163)),
}
"""Mean and standard deviation on the 0-255 scale, for red, green and blue."""

_CHOICES = {
    "normalize": tuple(PRESETS),
    "resize": RESIZE_MODES,
    "decimal": DECIMAL_MARKS,
    "yolo_missing": YOLO_MISSING,
    "yolo_points": YOLO_POINTS,
}
_NORMALIZATION = ("mean", "std", "normalize")
_COLUMN_CHOICE = ("columns", "drop_columns")


@dataclass(frozen=True, eq=False)
class Samples:
    """Anything that `data` takes, with how to prepare and label it.

    It may also be a value in a dict by signature or input. What it leaves unset comes from the Samples around it.
    """

    source: Any
    _: KW_ONLY
    labels: Any = None
    """A CSV of file and label, a .npy file, or a sequence with one label for each sample.

    A label is a class, values, or the text that the model should write.
    For photos it may also be a COCO JSON file, a folder of YOLO text files or a folder of PNG masks.
    """
    class_names: PathLike | Sequence[str] | Mapping[int, str] | None = None
    """The classes in the order of the model's output, or a file that lists them, such as Ultralytics' data.yaml."""
    label_column: str | int | None = None
    """The column of a table that holds the labels: its name, or its number from 1 (-1 is the last)."""
    columns: Sequence[str | int] | None = None
    """The columns of a table that the model takes, in its order, each by name or number."""
    drop_columns: Sequence[str | int] | None = None
    """Columns of a table to leave out, such as a timestamp."""
    header: bool | None = None
    """Whether a table's first row is a header even though it is made of numbers."""
    decimal: Literal[".", ","] | None = None
    """A table's decimal mark, for when its numbers do not show it."""
    mean: float | Sequence[float] | None = None
    """Subtracted from the values, which for photos run from 0 to 255. One number, or one for each channel."""
    std: float | Sequence[float] | None = None
    """What the values are then divided by."""
    normalize: str | None = None
    """A usual mean and std for photos, by name: 0..1, -1..1, 0..255, imagenet, caffe or clip."""
    resize: Literal["stretch", "crop", "letterbox"] | None = None
    """How a photo gets the input's size. The default is what the model's metadata implies, or else to stretch."""
    pad_value: int | None = None
    """The grey, from 0 to 255, that a letterbox pads with. The default is black, or 114 for YOLO's."""
    antialias: bool | None = None
    """Whether photos are smoothed as they shrink, as in Pillow (the default), or not, as in TensorFlow and OpenCV."""
    bgr: bool | None = None
    """Whether the model takes blue first."""
    sample_rate: int | None = None
    """The rate in Hz that the model's audio has."""
    features: str | None = None
    """What recordings are turned into: whisper, standardized, or log-mel or mfcc with settings."""
    yolo_missing: Literal["empty", "unlabelled"] | None = None
    """Whether a photo without a YOLO file has no objects, or is left out of the score. A few count as empty."""
    yolo_points: Literal["outlines", "keypoints"] | None = None
    """What the long lines of YOLO files hold, for when their numbers do not show it."""

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise QuantkitError(f"{name} must be one of {listed(choices)}, not {getattr(self, name)!r}.")
        if self.normalize and (self.mean is not None or self.std is not None):
            raise QuantkitError("normalize is a name for a mean and std. Give either it or them.")
        for name in ("columns", "drop_columns"):
            value = getattr(self, name)
            if value is not None:
                object.__setattr__(self, name, (value,) if isinstance(value, str | int) else tuple(value))
        if self.columns is not None and self.drop_columns is not None:
            raise QuantkitError("Give either the columns to read or those to drop, not both.")
        _check_numbers("mean", self.mean, "finite numbers", above=-math.inf)
        _check_numbers("std", self.std, "numbers above zero", above=0)
        if self.pad_value is not None and self.pad_value not in range(256):
            raise QuantkitError(f"pad_value must be a whole number from 0 to 255, not {self.pad_value!r}.")
        if self.features is not None:
            FeatureSettings.parse(self.features)
        if self.sample_rate is not None and not 1 <= self.sample_rate <= MAX_SAMPLE_RATE:
            raise QuantkitError(f"The sample rate must be in Hz, such as 16000, not {self.sample_rate}.")

    @property
    def normalizes(self) -> bool:
        """Whether a mean, a std or a preset was given."""
        return any(getattr(self, name) is not None for name in _NORMALIZATION)

    @property
    def named_columns(self) -> tuple[str | int | None, ...]:
        """Every column of a table that an option refers to."""
        return (self.label_column, *(self.columns or ()), *(self.drop_columns or ()))

    def for_labels(self) -> "Samples":
        """The options that apply to a table of labels. The others are about the table of samples."""
        return Samples(self.labels, label_column=self.label_column, decimal=self.decimal)

    def around(self, inner: Any) -> "Samples":
        """A part of the source, with these options wherever it has none of its own."""
        if not isinstance(inner, Samples):
            return replace(self, source=inner)
        own = {field.name: value for field in fields(inner) if (value := getattr(inner, field.name)) is not None}
        if inner.normalizes:
            own |= {name: getattr(inner, name) for name in _NORMALIZATION}
        if own.keys() & _COLUMN_CHOICE:
            own |= {name: getattr(inner, name) for name in _COLUMN_CHOICE}
        return replace(self, **own).around(inner.source)


@dataclass(frozen=True)
class Arguments:
    """Sources written as [SIGNATURE/][INPUT=]PATH, which only the model's names can split."""

    texts: tuple[str, ...]


def _check_numbers(name: str, value: Any, wanted: str, above: float) -> None:
    """Refuse anything but one finite number or a flat list of them, all greater than `above`."""
    if value is None:
        return
    try:
        numbers = np.asarray(value, np.float32)
    except (TypeError, ValueError):
        numbers = np.empty(0, np.float32)
    if not numbers.size or numbers.ndim > 1 or not ((numbers > above) & np.isfinite(numbers)).all():
        raise QuantkitError(f"{name} is {value!r}. Give {wanted}: one, or one for each channel.")
