"""(values - mean) / std, in float32."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.data.options import PRESETS, Samples
from quantkit.errors import QuantkitError
from quantkit.kernels import Array
from quantkit.runtime.program import Port

# A dark photo still has a pixel this bright, while values that were scaled or standardized stay far below it.
_MIN_PIXEL_PEAK = 32


@dataclass(frozen=True)
class Normalization:
    """A mean and a std, each one number or one for each channel."""

    mean: Array
    std: Array

    @classmethod
    def of(cls, mean: Any, std: Any) -> "Normalization":
        """From numbers or sequences of them."""
        return cls(np.array(mean, np.float32, ndmin=1), np.array(std, np.float32, ndmin=1))

    def fits(self, channels: int) -> bool:
        """Whether it can be applied to this many channels."""
        return {len(self.mean), len(self.std)} <= {1, channels}

    def advice_for_pixels(self) -> str | None:
        """A warning if this was written for pixels from 0 to 1, as torchvision writes it, rather than 0 to 255."""
        if not ((self.std < 1).all() and (np.abs(self.mean) <= 1).all()):
            return None
        mean = ",".join(f"{255 * value:.6g}" for value in self.mean.tolist())
        std = ",".join(f"{255 * value:.6g}" for value in self.std.tolist())
        peak = float((255 - self.mean.min()) / self.std.min())
        return (
            f"The mean and std look like those for pixels from 0 to 1, but they were applied to pixels from 0 to 255, "
            f"so the model got values up to {peak:.0f}. For what torchvision's Normalize does, give "
            f"--mean {mean} --std {std}."
        )

    def of_channels_last(self, values: Array) -> Array:
        """The normalized values, whose last axis is the channels."""
        if not self.fits(channels := values.shape[-1] if values.ndim else 1):
            raise QuantkitError(
                f"The mean has {len(self.mean)} value(s) and the std {len(self.std)}, but the input has "
                f"{channels} channel(s). Give one value, or one for each channel."
            )
        with np.errstate(over="ignore"):
            return ((values.astype(np.float32) - self.mean) / self.std).reshape(values.shape)

    def of_input(self, values: Array) -> Array:
        """The channels are the last axis or, if only that fits, the one after the batch."""
        if values.ndim > 2 and not self.fits(values.shape[-1]) and self.fits(values.shape[1]):
            return np.moveaxis(self.of_channels_last(np.moveaxis(values, 1, -1)), -1, 1)
        return self.of_channels_last(values)


def chosen_normalization(options: Samples, blue_first: bool = False) -> Normalization | None:
    """What the user asked for. A preset follows the order of the channels; numbers are taken as they come."""
    if options.normalize:
        mean, std = PRESETS[options.normalize]
        return Normalization.of(mean[::-1], std[::-1]) if blue_first else Normalization.of(mean, std)
    if options.normalizes:
        return Normalization.of(0 if options.mean is None else options.mean, 1 if options.std is None else options.std)
    return None


def takes_reals(port: Port) -> bool:
    """Whether an input stands for real numbers, as floats or as quantized integers."""
    return port.dtype.startswith("float") or bool(port.scale)


def looks_like_pixels(values: Array) -> bool:
    """Whether values lie from 0 to 255, and reach too high to have been meant to lie from 0 to 1."""
    return bool(values.min() >= 0 and _MIN_PIXEL_PEAK <= values.max() <= 255)
