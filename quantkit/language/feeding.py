"""What a language model's runtime puts into each input of a signature, apart from the state."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from quantkit.kernels import Array
from quantkit.runtime.program import LINKED, Port


class Feed(Enum):
    TOKENS = auto()
    POSITIONS = auto()
    START = auto()
    """The position of the call's first token."""
    VALID = auto()
    """Which tokens are no padding."""
    SPAN = auto()
    """For the GPU's composites: where the call's tokens start, and twice where they end."""
    LINKED = auto()
    """An earlier call's output, which is the same for every token or is state."""


_BY_NAME = {"time_step": Feed.START, "valid_mask": Feed.VALID, "param_tensor": Feed.SPAN}


@dataclass(frozen=True)
class Mask:
    """Says which places of a cache each token attends to. Position p is at the place p modulo `places`."""

    places: int
    window: int
    """How far back a token sees, itself included."""
    appends: bool
    """Whether it describes the cache before the call, and has further columns for the call's own tokens."""

    def allowed(self, positions: Array) -> Array:
        rows = positions[:, None]
        latest = positions[0] - 1 if self.appends else rows
        held = latest - (latest - np.arange(self.places)) % self.places
        if self.appends:
            held = np.concatenate([held, positions])
        return (held >= 0) & (held <= rows) & (rows - held < self.window)


class Chunk(NamedTuple):
    """The tokens of one call."""

    tokens: Array
    """With any padding."""
    start: int
    length: int
    """Without it."""


def feeds_of(ports: tuple[Port, ...], cache_lengths: Collection[int], sliding_window: int) -> list[Feed | Mask] | None:
    """For a signature's inputs other than its state. None if they are not a decoder's."""
    integers = [port for port in ports if port.dtype in ("int32", "int64") and port.name not in _BY_NAME]
    if len(integers) != 2:
        return None
    # Names tell the two apart. Failing that, the tokens have a batch axis and the positions have none.
    tokens, positions = sorted(integers, key=lambda port: ("pos" in port.name.lower(), -len(port.shape)))
    length = math.prod(tokens.shape)
    if tokens.shape[-1:] != (length,) or math.prod(positions.shape) != length:
        return None
    known = _BY_NAME | {tokens.name: Feed.TOKENS, positions.name: Feed.POSITIONS}
    found = [known.get(port.name) or _mask(port, length, cache_lengths, sliding_window) for port in ports]
    return None if None in found else [feed for feed in found if feed]


def is_mask(port: Port) -> bool:
    is_additive = port.dtype.startswith("float") or bool(port.scale)
    return (port.dtype == "bool" or is_additive) and "mask" in port.name.lower() and port.name not in _BY_NAME


def _mask(port: Port, length: int, cache_lengths: Collection[int], sliding_window: int) -> Mask | None:
    if not is_mask(port) or math.prod(port.shape[:-1]) != length:
        return None
    width = port.shape[-1]
    appends = width not in cache_lengths and width - length in cache_lengths
    places = width - length * appends
    return Mask(places, (sliding_window if "local" in port.name.lower() else 0) or places, appends)


def value_of(feed: Feed | Mask, port: Port, chunk: Chunk) -> Array:
    if feed is Feed.LINKED:
        return LINKED
    offsets = np.arange(len(chunk.tokens))
    if isinstance(feed, Mask):
        allowed = feed.allowed(chunk.start + offsets).reshape(port.shape)
        dtype = "float32" if port.scale else port.dtype
        # A large finite number hides a token as well as -inf does, and gives no NaN where a model multiplies it by 0.
        is_additive = dtype.startswith("float")
        return (np.where(allowed, 0, 0.7 * np.finfo(dtype).min) if is_additive else allowed).astype(dtype)
    end = chunk.start + chunk.length
    values = {
        Feed.TOKENS: chunk.tokens,
        # A model that takes no tokens knows the padding by its positions, which stop rising.
        Feed.POSITIONS: np.where(offsets < chunk.length, chunk.start + offsets, 0),
        Feed.START: np.array([chunk.start]),
        Feed.VALID: offsets < chunk.length,
        Feed.SPAN: np.array([chunk.start, end, end, *[0] * (math.prod(port.shape) - 3)]),
    }
    return values[feed].astype(port.dtype).reshape(port.shape)
