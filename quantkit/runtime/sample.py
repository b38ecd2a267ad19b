"""A sample: checked inputs as the workers take them, with what is known about the right answer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from quantkit.kernels import Array
from quantkit.runtime.annotations import Photo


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
    """Flat: the class of each row of the last call's batch, or the values that an output should have.

    NaN stands for a part that is missing. If all of it is, the label is None.
    """
    name: str = ""
    """Where it came from, for messages and reports."""
    in_stream: bool = False
    """Whether the state carries from sample to sample."""
    continues: bool = False
    """Whether it starts from the state that the previous sample left."""
    photos: tuple[Photo, ...] = ()
    """One for each row of the last call's batch, if the sample was read from photo files."""
    missing_labels: tuple[bool, ...] = ()
    """For each row of that batch, whether it lacks its part of `label`."""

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
