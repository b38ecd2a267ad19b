"""Where a model's bytes, arithmetic and RAM go."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class TensorInfo:
    """A tensor that takes RAM."""

    name: str
    """Empty if the file has none for it."""
    dtype: str
    """As numpy names it."""
    shape: tuple[int, ...]
    """As the file stores it."""
    size_bytes: int
    """Rounded up to a multiple of 16, as Micro aligns it."""
    role: str
    """What it is to the op at the peak: input, output, waiting if it is kept for later, or its kernel's scratch."""


@dataclass(frozen=True)
class Peak:
    """The op at which the most activations are alive. If several tie, it is the first."""

    at: str
    """Its address."""
    type: str
    """The builtin's name, or a custom op's code."""
    name: str
    """That of its first output."""
    live_bytes: int
    """The sum of its tensors."""
    tensors: tuple[TensorInfo, ...]
    """Those that are alive while it runs, the largest first."""


@dataclass(frozen=True)
class SignatureCost:
    """What one call of a signature takes."""

    signature: str | None
    """None in a file that has no signatures."""
    multiply_adds: int
    """With the subgraphs that it calls: one turn of a loop, and the dearer branch of an IF."""
    live_bytes: int
    """At its own peak."""


class LiveAt(NamedTuple):
    type: str
    name: str
    live_bytes: int


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """A model's totals. They are worked out from its graph, for the shapes that the file stores."""

    weight_bytes: int
    """All constants as they are stored. One that several ops share counts once."""
    multiply_adds: int
    """Of one call of the signature that has the most."""
    peak: Peak | None
    """The highest of any signature. None if there are no ops."""
    state_bytes: int
    """Variables and the state of recurrent ops. They take RAM all the time, beside the activations."""
    signatures: tuple[SignatureCost, ...]
    """The figures of each."""
    caveats: tuple[str, ...]
    """What these figures leave out for this model, as sentences."""
    _along: tuple[LiveAt, ...] = field(repr=False, compare=False)
    """Each op of the signature that has the peak, in running order."""
