"""Reads the same rows of channels from tensors of two models, also inside loops."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.calibration.runtime.program import Entry
from quantkit.calibration.runtime.runner import Runner
from quantkit.calibration.runtime.sample import Sample
from quantkit.graph.build import Builder
from quantkit.graph.model import Model, Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.kernels.affine import Range
from quantkit.observe.taps import tapped_program

_PRIME_STRIDE = 104_729
_MOST_CHANNELS = 16_384
_VALUES_PER_RUN_OF_A_LOOP = 256


@dataclass(frozen=True)
class Reading:
    by_sample: list[Array]
    """For each sample, rows with one column per channel."""
    extremes: Range
    """Of all values, not only those rows."""


@dataclass(frozen=True)
class View:
    """A tensor to read. `like` is the float model's, whose shape decides which rows are taken."""

    tensor: Tensor
    like: Tensor


def channels_of(tensor: Tensor) -> int:
    last = (tensor.shape_signature or tensor.shape)[-1] if tensor.shape else 1
    return last if 0 < last <= _MOST_CHANNELS else 1


def real(build: Builder, tensor: Tensor) -> Tensor:
    return build("DEQUANTIZE", tensor, shape=tensor.shape) if tensor.affine else tensor


def read(
    runner: Runner,
    model: Model,
    entries: Sequence[Entry],
    views: Mapping[str, View],
    samples: Sequence[Sample],
    width: int,
) -> dict[str, Reading]:
    """`entries` say how to call the model. Each sample gives about `width` values of each view."""
    model = model.copy()
    by_tensor = defaultdict(list)
    for name, view in views.items():
        by_tensor[view.tensor.key].append((name, view.like))
    called = model.entry_subgraphs()
    for subgraph in model.subgraphs:
        nested = subgraph not in called
        _add_rows(subgraph, by_tensor, min(width, _VALUES_PER_RUN_OF_A_LOOP) if nested else width, nested)
    keys = {f"{part}/{name}" for name in views for part in ("rows", "whole")}
    program = tapped_program(
        model, keys, lambda tensor, _: tensor.size if tensor.key.startswith("rows/") else 1, runner, "a tapped model"
    )
    tapped = {entry.subgraph: entry for entry in program.entries}
    ordered = tuple(replace(tapped[e.subgraph], feedback=e.feedback, input_sources=e.input_sources) for e in entries)

    rows = {name: [np.empty((0, channels_of(view.like)), np.float32)] * len(samples) for name, view in views.items()}
    extremes = dict.fromkeys(views, Range(np.inf, -np.inf))
    for number, (sample, (calls,)) in enumerate(runner.predict([replace(program, entries=ordered)], samples)):
        for tap in ordered[sample.entry].taps:
            assert tap.values is not None
            table = np.concatenate([call[tap.values].reshape(-1, sum(tap.widths)) for call in calls])
            highs, lows = np.fmax.reduce([call[tap.extremes] for call in calls]).reshape(2, -1).tolist()
            columns = np.split(table, np.cumsum(tap.widths)[:-1], axis=1)
            for key, values, high, low in zip(tap.keys, columns, highs, lows, strict=True):
                part, name = key.split("/", 1)
                if part == "whole":
                    extremes[name] = extremes[name].union(Range(-low, high))
                else:
                    rows[name][number] = (
                        values[:: max(values.size // width, 1)].reshape(-1, rows[name][0].shape[1]).copy()
                    )
    return {name: Reading(rows[name], extremes[name]) for name in views}


def _add_rows(subgraph: Subgraph, wanted: Mapping[str, list[tuple[str, Tensor]]], width: int, nested: bool) -> None:
    build = Builder(f"{subgraph.key}/reading")

    def follow(tensors: list[Tensor]) -> None:
        for tensor in tensors:
            for name, like in wanted.get(tensor.key, ()):
                channels = channels_of(like)
                whole = build("RESHAPE", real(build, tensor), [-1, channels], shape=[like.size // channels, channels])
                whole.key, static = f"whole/{name}", like.is_static and like.size > 0 and not nested
                whole.shape_signature = None if static else (-1, channels)
                _some_rows(build, whole, max(width // channels, 1), static).key = f"rows/{name}"

    follow(subgraph.inputs)
    for op in subgraph.ops:
        build.ops.append(op)
        follow(op.outputs)
    subgraph.ops = build.ops


def _some_rows(build: Builder, table: Tensor, count: int, static: bool) -> Tensor:
    length, channels = table.shape
    count = min(count, length) if static or length > 1 else min(count, 16)
    places = (np.arange(max(count, 1)) * _PRIME_STRIDE % 2**31).astype(np.int32)
    if static:
        return build("GATHER", table, np.sort(places % length), shape=[count, channels])
    shape = build("SHAPE", table, shape=[2], dtype="int32", outType=2)
    rows = build("MAXIMUM", build("GATHER", shape, 0, dtype="int32"), 1, dtype="int32")
    # Nothing can be gathered from an empty tensor; NaN is ignored later.
    padded = build("CONCATENATION", table, np.full((1, channels), np.nan, np.float32), shape=[length + 1, channels])
    chosen = build("FLOOR_MOD", places, rows, shape=places.shape, dtype="int32")
    return build("GATHER", padded, chosen, shape=[len(places), channels])


def paired(first: Reading, second: Reading) -> tuple[Array, Array]:
    """The rows of the samples on which a loop or branch ran equally often in both models."""
    pairs = [(a, b) for a, b in zip(first.by_sample, second.by_sample, strict=True) if a.shape == b.shape]
    ours, theirs = (np.concatenate([first.by_sample[0][:0], *(pair[side] for pair in pairs)]) for side in (0, 1))
    ran = ~np.isnan(ours).all(axis=1)
    return ours[ran], theirs[ran]
