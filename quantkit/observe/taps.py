"""Adds outputs that report the extremes, and some values, of chosen tensors.

A subgraph that an application calls reports directly. A loop body or a branch runs any number of times, so it
reports through resource variables, which its entry point clears before each call and reads after it.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from quantkit.calibration.runtime.program import Program, Tap
from quantkit.calibration.runtime.runner import Runner
from quantkit.formats.programs import export_program
from quantkit.graph.build import Builder
from quantkit.graph.interface import Feedback, state_of
from quantkit.graph.model import Model, Subgraph, Tensor, reachable
from quantkit.ops.table import calls_inline

# Its multiples, modulo any tensor's size, spread evenly over channels and positions.
_PRIME_STRIDE = 104_729
_LOGGED_RUNS = 256
_MAY_BE_EMPTY_BELOW = 4096

Width = Callable[[Tensor, bool], int]
"""How many values to take from a tensor on each run, given whether it is inside a loop or a branch."""


@dataclass(frozen=True)
class _Report:
    keys: tuple[str, ...]
    widths: tuple[int, ...]
    extremes: Tensor
    values: Tensor | None


def tapped_program(
    model: Model,
    keys: Collection[str],
    width: Width | None,
    runner: Runner,
    title: str,
    feedback: Feedback | None = None,
) -> Program:
    """A program whose entries list their taps. Quantized tensors are reported as real values."""
    state, model = state_of(model), model.copy()
    entries = model.entry_subgraphs()
    reports = {
        subgraph: report
        for subgraph in reachable(entries, calls_inline)
        if (report := _report(subgraph, keys, width, subgraph not in entries))
    }
    nested = {subgraph: report for subgraph, report in reports.items() if subgraph not in entries}
    for subgraph, report in nested.items():
        _accumulate(subgraph, report)
    taps = []
    for entry in entries:
        found = [
            _read_back(entry, inner, nested[inner]) for inner in reachable([entry], calls_inline) if inner in nested
        ]
        found += [reports[entry]] if entry in reports else []
        taps.append(tuple(_publish(model, entry, report) for report in found))
    program = export_program(model, runner, title, feedback)
    tapped = tuple(replace(entry, taps=entry_taps) for entry, entry_taps in zip(program.entries, taps, strict=True))
    # XNNPACK gives wrong values for a variable that grows.
    return replace(program, entries=tapped, state=state, xnnpack=not nested)


def _report(subgraph: Subgraph, keys: Collection[str], width: Width | None, nested: bool) -> _Report | None:
    ops, build = subgraph.ops, Builder(f"{subgraph.key}/tap")
    tapped: list[Tensor] = []
    highs, lows, values, widths = [], [], [], []

    def tap(tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.key not in keys:
                continue
            real = tensor if tensor.is_float else build("DEQUANTIZE", tensor, shape=tensor.shape)
            ranked = bool(tensor.shape) and not nested
            flat = None if ranked and width is None else build("RESHAPE", real, [-1], shape=[tensor.size])
            whole, axes = (real, list(range(len(tensor.shape)))) if ranked else (flat, [0])
            highs.append(build("REDUCE_MAX", whole, axes))
            lows.append(build("REDUCE_MIN", whole, axes))
            tapped.append(tensor)
            if flat and width:
                widths.append(width(tensor, nested))
                values.append(_some_values(build, tensor, flat, widths[-1], exact_shape=not nested))

    # Each tensor is reduced right after it is made, while it is in the cache and before its memory is reused.
    tap(subgraph.inputs)
    for op in ops:
        build.ops.append(op)
        tap(op.outputs)
    if not tapped:
        return None
    count = len(tapped)
    high, low = (build("PACK", *ends, shape=[count], valuesCount=count) for ends in (highs, lows))
    extremes = build("CONCATENATION", high, build("NEG", low, shape=[count]), shape=[2 * count])
    row = build("CONCATENATION", *values, shape=[sum(widths)]) if values else None
    subgraph.ops = build.ops
    return _Report(tuple(tensor.key for tensor in tapped), tuple(widths), extremes, row)


def _some_values(build: Builder, tensor: Tensor, flat: Tensor, count: int, exact_shape: bool) -> Tensor:
    """Values at fixed positions. When the count is the tensor's size, they are the whole tensor in order."""
    positions = np.arange(count, dtype=np.int64) * (1 if count == tensor.size else _PRIME_STRIDE)
    if exact_shape and tensor.is_static and tensor.shape and tensor.size:
        return build("GATHER", flat, np.sort(positions % tensor.size).astype(np.int32), shape=[count])
    size = build("SHAPE", flat, shape=[1], dtype="int32", outType=2)
    if tensor.size < _MAY_BE_EMPTY_BELOW:  # Nothing can be gathered from an empty tensor; NaN is ignored later.
        flat, size = build("CONCATENATION", flat, [np.nan]), build("MAXIMUM", size, 1, dtype="int32")
    places = build("FLOOR_MOD", (positions % 2**31).astype(np.int32), size, shape=[count], dtype="int32")
    return build("GATHER", flat, places, shape=[count])


def _handle(build: Builder, subgraph: Subgraph, name: str) -> Tensor:
    return build("VAR_HANDLE", dtype="resource", container=b"quantkit", sharedName=f"{subgraph.key}/{name}".encode())


def _accumulate(subgraph: Subgraph, report: _Report) -> None:
    build = Builder(f"{subgraph.key}/accumulate", subgraph.ops)
    handle = _handle(build, subgraph, "extremes")
    so_far = build("READ_VARIABLE", handle, shape=report.extremes.shape)
    build.op("ASSIGN_VARIABLE", [handle, build("MAXIMUM", so_far, report.extremes)], [])
    if report.values:
        handle = _handle(build, subgraph, "values")
        log = build("CONCATENATION", report.values, build("READ_VARIABLE", handle))
        # A long loop keeps its latest runs, since each run copies the log.
        latest = build("STRIDED_SLICE", log, [0], [_LOGGED_RUNS * sum(report.widths)], [1])
        build.op("ASSIGN_VARIABLE", [handle, latest], [])


def _read_back(entry: Subgraph, inner: Subgraph, report: _Report) -> _Report:
    before, after = Builder(f"{entry.key}/clear/{inner.key}"), Builder(f"{entry.key}/read/{inner.key}")

    def cleared_then_read(name: str, initial: object, shape: tuple[int, ...]) -> Tensor:
        handle = _handle(before, inner, name)
        before.op("ASSIGN_VARIABLE", [handle, initial], [])
        return after("READ_VARIABLE", handle, shape=shape)

    shape = report.extremes.shape
    extremes = cleared_then_read("extremes", np.full(shape, -np.inf, np.float32), shape)
    # The log ends in one row of NaN, since a variable cannot start empty.
    values = report.values and cleared_then_read("values", np.full(sum(report.widths), np.nan, np.float32), ())
    entry.ops = [*before.ops, *entry.ops, *after.ops]
    return replace(report, extremes=extremes, values=values)


def add_output(model: Model, entry: Subgraph, tensor: Tensor) -> int:
    entry.outputs.append(tensor)
    for signature in model.signatures:
        if signature.subgraph is entry:
            signature.outputs[tensor.name] = len(entry.outputs) - 1
    return len(entry.outputs) - 1


def _publish(model: Model, entry: Subgraph, report: _Report) -> Tap:
    extremes = add_output(model, entry, report.extremes)
    return Tap(report.keys, extremes, add_output(model, entry, report.values) if report.values else None, report.widths)
