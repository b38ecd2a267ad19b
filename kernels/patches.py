"""The input values that a convolution multiplies for chosen output positions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.kernels import Array


@dataclass(frozen=True)
class Window:
    """Each pair is height, then width."""

    size: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    same_padding: bool = True
    transposed: bool = False

    def sources(self, axis: int, places: Array, input_size: int, output_size: int) -> tuple[Array, Array]:
        """For each output place and kernel tap on one axis: the input place, and whether there is one."""
        stride = self.stride[axis]
        taps = np.arange(self.size[axis]) * self.dilation[axis]
        # A transposed convolution is the same window with the input and the output changing places.
        strided, dense = (input_size, output_size) if self.transposed else (output_size, input_size)
        before = max((strided - 1) * stride + int(taps[-1]) + 1 - dense, 0) // 2 if self.same_padding else 0
        if self.transposed:
            found, remainder = np.divmod(places[:, None] + before - taps, stride)
            exists = remainder == 0
        else:
            found = places[:, None] * stride - before + taps
            exists = np.ones(found.shape, bool)
        return found, exists & (found >= 0) & (found < input_size)


def patch_pixels(
    window: Window, input_shape: tuple[int, ...], output_shape: tuple[int, ...], positions: Array
) -> Array:
    """[position, tap] pixel numbers in an NHWC input, or -1 for padding. Positions number the output's pixels."""
    batch, row, column = np.unravel_index(positions, output_shape[:3])
    rows, row_exists = window.sources(0, row, input_shape[1], output_shape[1])
    columns, column_exists = window.sources(1, column, input_shape[2], output_shape[2])
    pixels = (batch[:, None, None] * input_shape[1] + rows[:, :, None]) * input_shape[2] + columns[:, None, :]
    return np.where(row_exists[:, :, None] & column_exists[:, None, :], pixels, -1).reshape(len(positions), -1)


def patches(images: Iterable[Array], pixels: Sequence[Array], channels: int, padding: float = 0) -> Array:
    """[position, tap, channel] values, with each image's positions after those of the one before."""
    found = None
    start = 0
    for image, own in zip(images, pixels, strict=True):
        if found is None:
            found = np.empty((sum(map(len, pixels)), own.shape[1], channels), image.dtype)
        # In its default mode, `take` would fill a copy of the destination.
        part = image.reshape(-1, channels).take(own, axis=0, out=found[start : start + len(own)], mode="clip")
        part[own < 0] = padding
        start += len(own)
    assert found is not None
    return found
