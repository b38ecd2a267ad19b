"""What can be asked about a tensor: its range, its histogram, its channels' moments or its values.

An observer adds probes to the model, and makes its result from their totals.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from quantkit.calibration.statistics import Channels
from quantkit.graph.build import Builder
from quantkit.graph.model import Tensor
from quantkit.kernels import Array
from quantkit.kernels.affine import Range
from quantkit.kernels.histogram import Histogram
from quantkit.runtime.program import Reduction

# The multiples of a large prime, modulo any tensor's size, spread evenly over its channels and positions.
PRIME_STRIDE = 104_729
# Values that a histogram takes from each run. More would sharpen its tails, at the price of calibration time.
_HISTOGRAM_VALUES = 8192
# A loop logs the values of many runs in each call, so it takes fewer from each.
_HISTOGRAM_VALUES_IN_A_LOOP = 256
# A tensor that is declared this small may be empty at run time, as a list of detections can be.
_MAY_BE_EMPTY_BELOW = 4096


@dataclass(frozen=True, eq=False)
class Probe:
    """A scalar or a vector of fixed length, computed each time that the observed tensor is, and how to reduce it.

    The total of max, min and mean is a vector. That of histogram is a Histogram. That of values is a dict from each
    sample's number to what `thin` made of that sample's values.
    """

    reduction: Reduction
    tensor: Tensor
    thin: Callable[[int, Array], Any] = lambda sample, values: values.copy()
    """Takes a sample's number, and its values with a row for each time that the probe ran."""


class Observer(Protocol):
    """It must be hashable, since equal requests are answered once."""

    def probes(self, build: Builder, tensor: Tensor, nested: bool) -> list[Probe]:
        """Add the ops that watch a float tensor. `nested` says that it lies in a loop or a branch."""

    def result(self, *totals: Any) -> Any:
        """The answer, from the total of each probe in turn. None means that there is none."""


class Request(NamedTuple):
    tensor: str
    """Its key."""
    observer: Observer


def _flattened(build: Builder, tensor: Tensor) -> Tensor:
    return build("RESHAPE", tensor, [-1], shape=[tensor.size])


@dataclass(frozen=True)
class MinMax:
    """Gives the exact Range."""

    def probes(self, build: Builder, tensor: Tensor, nested: bool) -> list[Probe]:
        # The declared rank is not to be trusted for a scalar, nor inside a loop.
        if nested or not tensor.shape:
            tensor = _flattened(build, tensor)
        axes = list(range(len(tensor.shape)))
        return [Probe("min", build("REDUCE_MIN", tensor, axes)), Probe("max", build("REDUCE_MAX", tensor, axes))]

    def result(self, *totals: Array) -> Range | None:
        # Adding zero turns -0.0 into 0.0, which would otherwise depend on the order of the samples.
        low, high = (total.item() + 0.0 for total in totals)
        return Range(low, high) if low <= high else None


@dataclass(frozen=True)
class SampledHistogram:
    """Gives a Histogram of the values at some fixed positions."""

    def probes(self, build: Builder, tensor: Tensor, nested: bool) -> list[Probe]:
        count = _HISTOGRAM_VALUES_IN_A_LOOP if nested else _HISTOGRAM_VALUES
        if -1 not in (tensor.shape_signature or ())[1:]:
            count = max(min(tensor.size, count), 1)
        return [Probe("histogram", _some_values(build, tensor, count, nested))]

    def result(self, *totals: Histogram) -> Histogram:
        return totals[0]


@dataclass(frozen=True)
class Values:
    """Gives, by sample number, what `thin` makes of all the tensor's values. It must have its declared size."""

    thin: Callable[[int, Array], Any]
    """Takes a sample's number, and the flattened tensor with a row for each time that it was computed."""

    def probes(self, build: Builder, tensor: Tensor, nested: bool) -> list[Probe]:
        return [Probe("values", _some_values(build, tensor, tensor.size, nested), self.thin)]

    def result(self, *totals: dict[int, Any]) -> dict[int, Any]:
        return totals[0]


def _some_values(build: Builder, tensor: Tensor, count: int, nested: bool) -> Tensor:
    """Values at fixed positions. When the count is the tensor's size, they are the whole tensor in order."""
    flat = _flattened(build, tensor)
    positions = np.arange(count, dtype=np.int64) * (1 if count == tensor.size else PRIME_STRIDE)
    if not nested and tensor.is_static and tensor.shape and tensor.size:
        if count == tensor.size:
            return flat
        return build("GATHER", flat, np.sort(positions % tensor.size).astype(np.int32), shape=[count])

    size = build("SHAPE", flat, shape=[1], dtype="int32", outType=2)
    if tensor.size < _MAY_BE_EMPTY_BELOW:
        # Nothing can be gathered from an empty tensor, so it gets one NaN, which is ignored later.
        flat = build("CONCATENATION", flat, [np.nan])
        size = build("MAXIMUM", size, 1, dtype="int32")
    places = build("FLOOR_MOD", (positions % 2**31).astype(np.int32), size, shape=[count], dtype="int32")
    return build("GATHER", flat, places, shape=[count])


@dataclass(frozen=True)
class ChannelMoments:
    """Gives the Channels on the last axis. It costs little more than MinMax."""

    def probes(self, build: Builder, tensor: Tensor, nested: bool) -> list[Probe]:
        axes = list(range(len(tensor.shape) - 1))

        def over_positions(kind: str, operand: Tensor) -> Tensor:
            return build(kind, operand, axes, shape=tensor.shape[-1:])

        square = build("MUL", tensor, tensor, shape=tensor.shape)
        return [
            Probe("min", over_positions("REDUCE_MIN", tensor)),
            Probe("max", over_positions("REDUCE_MAX", tensor)),
            Probe("mean", over_positions("MEAN", tensor)),
            Probe("mean", over_positions("MEAN", square)),
        ]

    def result(self, *totals: Array) -> Channels:
        low, high, mean, mean_square = np.array(totals, np.float64)
        with np.errstate(invalid="ignore"):
            return Channels(low, high, mean, np.maximum(mean_square - mean**2, 0))
