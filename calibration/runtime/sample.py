"""Checked inputs, as the workers take them."""

from dataclasses import dataclass
from typing import Any

from quantkit.kernels import Array


@dataclass(frozen=True)
class Sample:
    """Checked inputs for one entry point."""

    entry: int
    calls: tuple[tuple[Array, ...], ...]
    """For each call, one array per input in the model's order."""
    label: Array | None = None
    """Flat: the class of each row of the last call's batch, or the values that an output should have."""
    name: str = ""
    in_stream: bool = False
    """Whether the state carries from sample to sample."""
    continues: bool = False
    """Whether it starts from the state that the previous sample left."""

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for call in self.calls for value in call)

    @property
    def message(self) -> dict[str, Any]:
        return {"entry": self.entry, "calls": self.calls, "continues": self.continues}
