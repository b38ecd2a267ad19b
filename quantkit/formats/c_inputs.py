"""The inputs of a self-test, which a hash makes from a seed: here with numpy, and on the device in C.

Their ranges come from the file alone, so they tell nothing about the samples that the model itself does not.
"""

import math
from dataclasses import dataclass

import numpy as np

from quantkit.kernels import Array
from quantkit.runtime.program import Port

MAX_LEVELS = 1 << 16
"""The most values that one input may take. The product in the hash's last step then fits 32 bits."""
# Odd constants from the golden ratio and MurmurHash3's last step, which spread a counter over all bits.
_SPREAD, _MIX = 0x9E3779B1, 0x85EBCA6B
_LEVEL = f"""\
static inline int32_t {{name}}_self_test_level(uint32_t counter, uint32_t levels) {{{{
  counter *= {_SPREAD:#x}u;
  counter = (counter ^ (counter >> 15)) * {_MIX:#x}u;
  counter = (counter ^ (counter >> 13)) * {_SPREAD:#x}u;
  return (int32_t)(((counter >> 16) * levels) >> 16);
}}}}
"""
_FILL = """\
  for (i = 0; input == {position} && i != {size}u; ++i) {{
    const uint32_t place = {place};
    const int32_t level = {name}_self_test_level(place + {seed}u + (uint32_t)call * {size}u, {levels}u) + ({low});
    (({c_type}*)data)[i] = ({c_type})level{scaling};
  }}
"""


@dataclass(frozen=True)
class Pattern:
    """Random levels from `low` to `high` for one input, in square patches with a level for each channel."""

    port: Port
    low: int
    high: int
    step: float = 1.0
    """What a level is worth in a float input. It is a power of two, so that every processor gives the same floats."""
    patch: int = 1
    """How many places along each of the two axes before the channels share a level."""
    seed: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.port.shape)

    @property
    def strides(self) -> tuple[int, int]:
        """How many elements a pixel and a row have. A sequence or a vector is one row."""
        sizes = [size for size in self.port.shape if size > 1]
        channels = sizes.pop() if len(sizes) > 1 else 1
        return channels, channels * (sizes[-1] if sizes else 1)

    def levels(self, call: int) -> Array:
        channels, row = self.strides
        at = np.arange(self.size)
        corner = at // (row * self.patch) * row + at % row // (channels * self.patch) * channels + at % channels
        counter = (corner + self.seed + call * self.size).astype(np.uint32)
        counter *= np.uint32(_SPREAD)
        counter = (counter ^ (counter >> 15)) * np.uint32(_MIX)
        counter = (counter ^ (counter >> 13)) * np.uint32(_SPREAD)
        return self.low + ((counter >> 16).astype(np.int64) * (self.high - self.low + 1) >> 16)

    def stored(self, levels: Array) -> Array:
        return (levels * self.step).astype(self.port.dtype).reshape(self.port.shape)


def level_function(name: str) -> str:
    return _LEVEL.format(name=name)


def fill_statement(name: str, position: int, pattern: Pattern) -> str:
    """C that writes to `data` what `Pattern.stored` gives for `call`."""
    channels, row = pattern.strides
    corner = f"i / {row * pattern.patch}u * {row}u + i % {row}u / {channels * pattern.patch}u * {channels}u"
    return _FILL.format(
        name=name,
        position=position,
        c_type=f"{name}_input_{position}_t",
        size=pattern.size,
        place="i" if pattern.patch == 1 else f"{corner} + i % {channels}u",
        seed=pattern.seed,
        levels=pattern.high - pattern.low + 1,
        low=pattern.low,
        scaling=f" * {pattern.step:.8e}f" if pattern.port.dtype == "float32" else "",
    )
