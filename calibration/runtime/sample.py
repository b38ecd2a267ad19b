"""Checked inputs, as the workers take them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from quantkit.kernels import Array


class Call(NamedTuple):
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
    in_stream: bool = False
    """Whether the state carries from sample to sample."""
    continues: bool = False
    """Whether it starts from the state that the previous sample left."""

    @property
    def entry(self) -> int:
        """The entry point of the last call, whose outputs the label is for."""
        return self.calls[-1].entry

    def arrays(self) -> Iterator[Array]:
        """Every input of every call."""
        return (value for call in self.calls for value in call.inputs)

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.arrays())

    @property
    def message(self) -> dict[str, Any]:
        return {"calls": [tuple(call) for call in self.calls], "continues": self.continues}
