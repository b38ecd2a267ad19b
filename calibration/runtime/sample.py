"""A sample: checked inputs as the workers take them, with what is known about the right answer."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from quantkit.kernels import Array


@dataclass(frozen=True)
class Placement:
    """Where a photo lies in the model's input: input pixels = photo pixels * scale + offset. Pairs are (x, y)."""

    photo_size: tuple[int, int]
    input_size: tuple[int, int]
    scale: tuple[float, float]
    offset: tuple[float, float]
    """Positive where a letterbox pads, and negative where a crop cuts."""

    def to_input(self, boxes: Array) -> Array:
        """Corners (x0, y0, x1, y1) in the photo's pixels, moved to the input's."""
        return boxes * np.tile(self.scale, 2) + np.tile(self.offset, 2)

    def to_photo(self, boxes: Array) -> Array:
        """Corners (x0, y0, x1, y1) in the input's pixels, moved to the photo's."""
        return (boxes - np.tile(self.offset, 2)) / np.tile(self.scale, 2)


class Categories(Protocol):
    """The kinds of object in a set of labels."""

    @property
    def names(self) -> dict[int, str]:
        """By category id. Empty if the labels only number them."""

    def ids_of_classes(self, count: int | None) -> Array:
        """The category id of each of a model's `count` classes, or -1. Pass None if the model does not show it."""


@dataclass(frozen=True, eq=False)
class Objects:
    """The labelled objects in one photo, as COCO describes them. Each array has a row for each object."""

    boxes: Array
    """Corners (x0, y0, x1, y1) in the photo's pixels."""
    category_ids: Array
    areas: Array
    crowd: Array
    """Whether the box holds a crowd, in which a detection is neither right nor wrong."""
    image_id: int | str
    categories: Categories


@dataclass(frozen=True)
class Photo:
    """The file behind one row of an input, with its labels."""

    path: Path
    placement: Placement
    objects: Objects | None = None
    """None if the labels do not cover this photo, which is not the same as a photo with no objects."""
    mask: Path | None = None
    """A PNG file with the class of each pixel, which is read only when it is scored."""

    @property
    def labelled(self) -> bool:
        """Whether the labels cover this photo."""
        return self.objects is not None or self.mask is not None


class Call(NamedTuple):
    """One run of the model."""

    entry: int
    """The entry point that is called, by its position in `Program.entries`."""
    inputs: tuple[Array, ...]
    """One array for each of that entry point's inputs, in the model's order."""


@dataclass(frozen=True)
class Sample:
    """A series of calls, which share the model's state.

    A photo is one call. A stream, a model whose state is fed back, and a prefill followed by decoding are several.
    """

    calls: tuple[Call, ...]
    label: Array | None = None
    """Flat: the class of each row of the last call's batch, or the values that an output should have."""
    name: str = ""
    """Where it came from, for messages and reports."""
    in_stream: bool = False
    """Whether the state carries from sample to sample."""
    continues: bool = False
    """Whether it starts from the state that the previous sample left."""
    photos: tuple[Photo, ...] = ()
    """One for each row of the last call's batch, if the sample was read from photo files."""

    @property
    def entry(self) -> int:
        """The entry point of the last call, whose outputs the label is for."""
        return self.calls[-1].entry

    @property
    def entries(self) -> frozenset[int]:
        """Every entry point that it calls."""
        return frozenset(call.entry for call in self.calls)

    @property
    def labelled(self) -> bool:
        """Whether it has a label of any kind: a class, values, boxes or a mask."""
        return self.label is not None or any(photo.labelled for photo in self.photos)

    def arrays(self) -> Iterator[Array]:
        """Every input of every call."""
        return (value for call in self.calls for value in call.inputs)

    @property
    def nbytes(self) -> int:
        """The size of all its inputs."""
        return sum(value.nbytes for value in self.arrays())

    @property
    def message(self) -> dict[str, Any]:
        """What a worker is sent. Labels stay in the main process."""
        return {"calls": [tuple(call) for call in self.calls], "continues": self.continues}
