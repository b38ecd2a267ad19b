"""Statistics of each channel on a tensor's last axis."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from quantkit.calibration.data.store import Subset
from quantkit.calibration.runtime.runner import Runner
from quantkit.formats.programs import export_program
from quantkit.graph.build import Builder
from quantkit.graph.interface import Feedback
from quantkit.graph.model import Model, Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.observe.taps import add_output
from quantkit.progress import progress_bar


@dataclass(frozen=True)
class Channels:
    low: Array
    high: Array
    mean: Array
    variance: Array


def observe_channels(
    model: Model, keys: Collection[str], runner: Runner, samples: Subset, feedback: Feedback
) -> dict[str, Channels]:
    """Of tensors in the subgraphs that an application calls."""
    model = model.copy()
    tapped = [_tap(model, subgraph, keys) for subgraph in model.entry_subgraphs()]
    program = export_program(model, runner, "the float model", feedback)
    totals: dict[int, tuple[Array, Array, int]] = {}
    with progress_bar("Measuring channels", len(samples), runner.progress) as advance:
        for sample, (calls,) in runner.predict([program], samples):
            for outputs in calls if tapped[sample.entry] else ():
                rows = outputs[-1].astype(np.float64)
                extremes, sums, count = totals.get(sample.entry, (rows[:2], np.zeros_like(rows[2:]), 0))
                totals[sample.entry] = np.maximum(extremes, rows[:2]), sums + rows[2:], count + 1
            advance(1)
    found = {}
    for entry, (extremes, sums, count) in totals.items():
        ends = np.cumsum([tensor.shape[-1] for tensor in tapped[entry]])[:-1]
        columns = np.split(np.concatenate([extremes, sums / count]), ends, axis=1)
        for tensor, (high, negated_low, mean, square) in zip(tapped[entry], columns, strict=True):
            if np.isfinite([high, negated_low, square]).all():
                found[tensor.key] = Channels(-negated_low, high, mean, np.maximum(square - mean**2, 0))
    return found


def _tap(model: Model, subgraph: Subgraph, keys: Collection[str]) -> list[Tensor]:
    """Adds one output with four rows: maxima, negated minima, means and mean squares."""
    build, tapped = Builder(f"{subgraph.key}/channels"), []
    rows: list[list[Tensor]] = [[], [], [], []]

    def tap(tensors: Iterable[Tensor]) -> None:
        for tensor in (tensor for tensor in tensors if tensor.key in keys):
            axes, shape = list(range(len(tensor.shape) - 1)), tensor.shape[-1:]
            square = build("MUL", tensor, tensor, shape=tensor.shape)
            reductions = (("REDUCE_MAX", tensor), ("REDUCE_MIN", tensor), ("MEAN", tensor), ("MEAN", square))
            for row, (kind, operand) in zip(rows, reductions, strict=True):
                row.append(build(kind, operand, axes, shape=shape))
            tapped.append(tensor)

    tap(subgraph.inputs)
    for op in subgraph.ops:
        build.ops.append(op)
        tap(op.outputs)
    if tapped:
        shape = [sum(tensor.shape[-1] for tensor in tapped)]
        high, low, mean, square = (build("CONCATENATION", *row, shape=shape) for row in rows)
        table = build("PACK", high, build("NEG", low, shape=shape), mean, square, shape=[4, *shape], valuesCount=4)
        subgraph.ops = build.ops
        add_output(model, subgraph, table)
    return tapped
