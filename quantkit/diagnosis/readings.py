"""Reads the same rows of channels from the tensors of two models, also inside loops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.calibration.collect import collect
from quantkit.calibration.observers import PRIME_STRIDE, MinMax, Probe, Request
from quantkit.graph.build import Builder
from quantkit.graph.model import Model, Tensor
from quantkit.kernels import Array
from quantkit.kernels.affine import Range
from quantkit.runtime.program import Entry, Sample
from quantkit.runtime.runner import Runner

# A longer last axis holds positions or classes rather than channels, and one row of it would be too much to keep.
_MAX_CHANNELS = 16_384
# A loop's body may run thousands of times for one sample, so each run keeps few values.
_VALUES_PER_RUN_OF_A_LOOP = 256
# A dynamic axis is declared as 1, which says nothing of how many rows there are.
_ROWS_IF_UNKNOWN = 16


@dataclass(frozen=True)
class SampledRows:
    by_sample: dict[int, Array]
    """By the number of each sample that reached the tensor: rows with one column per channel."""
    extremes: Range
    """Of all values, not only those rows."""


@dataclass(frozen=True)
class _SomeRows:
    """An observer that takes about `values` values from each sample, in whole rows of channels."""

    like: Tensor
    """The float model's tensor. Its shape decides which rows are taken, so both models give the same ones."""
    values: int

    @property
    def channels(self) -> int:
        last = (self.like.shape_signature or self.like.shape or (1,))[-1]
        return last if 0 < last <= _MAX_CHANNELS else 1

    def probes(self, build: Builder, tensor: Tensor, nested: bool) -> list[Probe]:
        channels = self.channels
        table = build("RESHAPE", tensor, [-1, channels], shape=[self.like.size // channels, channels])
        static = self.like.is_static and self.like.size > 0 and not nested
        table.shape_signature = None if static else (-1, channels)
        values = min(self.values, _VALUES_PER_RUN_OF_A_LOOP) if nested else self.values
        rows = _gather_rows(build, table, max(values // channels, 1), static)
        return [Probe("values", build("RESHAPE", rows, [-1], shape=[rows.size]), self._thin)]

    def _thin(self, sample: int, runs: Array) -> Array:
        stride = max(runs.size // self.values, 1)
        return runs[::stride].reshape(-1, self.channels).copy()

    def result(self, *totals: Any) -> dict[int, Array]:
        return totals[0]


def _gather_rows(build: Builder, table: Tensor, count: int, static: bool) -> Tensor:
    length, channels = table.shape
    count = min(count, length if static or length > 1 else _ROWS_IF_UNKNOWN)
    places = (np.arange(count) * PRIME_STRIDE % 2**31).astype(np.int32)
    if static:
        return build("GATHER", table, np.sort(places % length), shape=[count, channels])
    shape = build("SHAPE", table, shape=[2], dtype="int32", outType=2)
    rows = build("MAXIMUM", build("GATHER", shape, 0, dtype="int32"), 1, dtype="int32")
    # Nothing can be gathered from an empty tensor, so it gets one row of NaN, which is ignored later.
    padded = build("CONCATENATION", table, np.full((1, channels), np.nan, np.float32), shape=[length + 1, channels])
    chosen = build("FLOOR_MOD", places, rows, shape=places.shape, dtype="int32")
    return build("GATHER", padded, chosen, shape=[count, channels])


def read(
    runner: Runner,
    model: Model,
    entries: Sequence[Entry],
    tensors: Mapping[Tensor, Tensor],
    samples: Sequence[Sample],
    values: int,
) -> dict[Tensor, SampledRows]:
    """`tensors` maps the float model's tensors to the ones to read in `model`, and the result has the same keys."""
    rows = {like: Request(tensor.key, _SomeRows(like, values)) for like, tensor in tensors.items()}
    extremes = {like: Request(tensor.key, MinMax()) for like, tensor in tensors.items()}
    collected = collect(model, [*rows.values(), *extremes.values()], samples, runner, entries, title="Reading layers")
    nothing = Range(np.inf, -np.inf)
    return {
        like: SampledRows(collected.get(rows[like], {}), collected.get(extremes[like], nothing)) for like in tensors
    }


def paired(first: SampledRows, second: SampledRows) -> tuple[Array, Array]:
    """The rows of the samples on which a loop or branch ran equally often in both models."""
    alike = [
        number
        for number, rows in first.by_sample.items()
        if number in second.by_sample and second.by_sample[number].shape == rows.shape
    ]
    if not alike:
        return np.empty((0, 1), np.float32), np.empty((0, 1), np.float32)
    ours = np.concatenate([first.by_sample[number] for number in alike])
    theirs = np.concatenate([second.by_sample[number] for number in alike])
    ran = ~np.isnan(ours).all(axis=1)
    return ours[ran], theirs[ran]
