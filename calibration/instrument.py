"""Adds the observers' probes to a model, and outputs that report them.

The probes of one subgraph that reduce alike are joined into one vector. A subgraph that the application calls gives
that vector as an output. A loop body or a branch runs any number of times, so it gathers the vector in a resource
variable, which the entry point clears before each call and reads after it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantkit.calibration.observers import Probe, Request
from quantkit.graph.build import Builder
from quantkit.graph.model import Model, Subgraph, Tensor, reachable
from quantkit.ops.table import calls_inline
from quantkit.runtime.program import ProbeOutput, Reduction

# A loop logs only its latest runs, since each run copies the log, so a longer one would slow every run.
_MAX_LOGGED_RUNS = 256
# For the reductions that a loop can keep up to date itself: the op, and the value to start from.
_RUNNING = {"max": ("MAXIMUM", -np.inf), "min": ("MINIMUM", np.inf)}


@dataclass
class Instrumented:
    model: Model
    probes: list[Probe] = field(default_factory=list)
    numbers: dict[Request, range] = field(default_factory=dict)
    """Where each request's probes are in that list."""
    reports: dict[int, tuple[ProbeOutput, ...]] = field(default_factory=dict)
    """By the position of each entry point's subgraph."""
    uses_variables: bool = False


@dataclass(frozen=True)
class _Joined:
    """The probes of one subgraph that share a reduction."""

    reduction: Reduction
    numbers: tuple[int, ...]
    widths: tuple[int, ...]
    vector: Tensor


class _ProbeBuilder(Builder):
    """Most probes reduce over the same few axes. Sharing those constants spares a third of the tensors to write."""

    def __init__(self, prefix: str) -> None:
        super().__init__(prefix)
        self._constants: dict[tuple[object, ...], Tensor] = {}

    def constant(self, value: Any) -> Tensor:
        made = super().constant(value)
        return self._constants.setdefault((made.dtype, made.shape, made.values.tobytes()), made)


def instrument(model: Model, requests: Iterable[Request]) -> Instrumented:
    """Works on a copy of the model."""
    result = Instrumented(model.copy())
    by_tensor: dict[str, list[Request]] = defaultdict(list)
    for request in dict.fromkeys(requests):
        by_tensor[request.tensor].append(request)

    entries = result.model.entry_subgraphs()
    joined = {}
    for subgraph in reachable(entries, calls_inline):
        nested = subgraph not in entries
        joined[subgraph] = _add_probes(subgraph, by_tensor, nested, result)
        for group in joined[subgraph] if nested else ():
            _accumulate(subgraph, group)
            result.uses_variables = True

    for entry in entries:
        inner = [subgraph for subgraph in reachable([entry], calls_inline) if subgraph not in entries]
        outputs = [(group, group.vector) for group in joined[entry]]
        outputs += [(group, _read_back(entry, subgraph, group)) for subgraph in inner for group in joined[subgraph]]
        for _, tensor in outputs:
            _add_output(result.model, entry, tensor)
        reports = tuple(ProbeOutput(group.reduction, group.numbers, group.widths) for group, _ in outputs)
        result.reports[result.model.subgraphs.index(entry)] = reports
    return result


def _add_probes(
    subgraph: Subgraph, requests: Mapping[str, list[Request]], nested: bool, result: Instrumented
) -> list[_Joined]:
    build = _ProbeBuilder(f"{subgraph.key}/probes")
    first = len(result.probes)

    def watch(tensors: list[Tensor]) -> None:
        for tensor in (tensor for tensor in dict.fromkeys(tensors) if tensor.key in requests):
            real = real_valued(build, tensor)
            for request in requests[tensor.key]:
                start = len(result.probes)
                result.probes += request.observer.probes(build, real, nested)
                result.numbers[request] = range(start, len(result.probes))

    # Each tensor is reduced right after it is made, while it is in the cache and before its memory is reused.
    watch(subgraph.inputs)
    for op in subgraph.ops:
        build.ops.append(op)
        watch(op.outputs)
    subgraph.ops = build.ops

    by_reduction: dict[Reduction, dict[int, Tensor]] = defaultdict(dict)
    for number, probe in enumerate(result.probes[first:], first):
        by_reduction[probe.reduction][number] = probe.tensor
    return [_join(build, reduction, tensors) for reduction, tensors in by_reduction.items()]


def real_valued(build: Builder, tensor: Tensor) -> Tensor:
    """The tensor itself if it is float, and otherwise a dequantized copy."""
    if not tensor.affine:
        return tensor
    real = build("DEQUANTIZE", tensor, shape=tensor.shape)
    real.shape_signature = tensor.shape_signature
    return real


def _join(build: Builder, reduction: Reduction, tensors: Mapping[int, Tensor]) -> _Joined:
    """One PACK takes all the scalars, which is cheaper than making each a vector."""
    scalars = {number: tensor for number, tensor in tensors.items() if not tensor.shape}
    vectors = {number: tensor for number, tensor in tensors.items() if tensor.shape}
    parts = list(vectors.values())
    if scalars:
        parts.append(build("PACK", *scalars.values(), shape=[len(scalars)], valuesCount=len(scalars)))
    ordered = vectors | scalars
    widths = tuple(tensor.size for tensor in ordered.values())
    return _Joined(reduction, tuple(ordered), widths, build("CONCATENATION", *parts, shape=[sum(widths)]))


def _handle(build: Builder, subgraph: Subgraph, group: _Joined) -> Tensor:
    name = f"{subgraph.key}/{group.reduction}"
    return build("VAR_HANDLE", dtype="resource", container=b"quantkit", sharedName=name.encode())


def _accumulate(subgraph: Subgraph, group: _Joined) -> None:
    """Fold each run's vector into the subgraph's variable: a running extreme, or a log with the latest run first."""
    build = Builder(f"{subgraph.key}/accumulate/{group.reduction}", subgraph.ops)
    handle = _handle(build, subgraph, group)
    if group.reduction in _RUNNING:
        so_far = build("READ_VARIABLE", handle, shape=group.vector.shape)
        updated = build(_RUNNING[group.reduction][0], so_far, group.vector)
    else:
        log = build("CONCATENATION", group.vector, build("READ_VARIABLE", handle))
        updated = build("STRIDED_SLICE", log, [0], [_MAX_LOGGED_RUNS * group.vector.size], [1])
    build.op("ASSIGN_VARIABLE", [handle, updated], [])


def _read_back(entry: Subgraph, inner: Subgraph, group: _Joined) -> Tensor:
    """Make the entry point clear a nested subgraph's variable first, and read it last."""
    before = Builder(f"{entry.key}/clear/{inner.key}/{group.reduction}")
    after = Builder(f"{entry.key}/read/{inner.key}/{group.reduction}")
    is_running = group.reduction in _RUNNING
    # A variable cannot start empty, so a log starts with a row of NaN, which the worker drops.
    initial = _RUNNING[group.reduction][1] if is_running else np.nan
    handle = _handle(before, inner, group)
    before.op("ASSIGN_VARIABLE", [handle, np.full(group.vector.shape, initial, np.float32)], [])
    gathered = after("READ_VARIABLE", handle, shape=group.vector.shape if is_running else ())
    entry.ops = [*before.ops, *entry.ops, *after.ops]
    return gathered


def _add_output(model: Model, entry: Subgraph, tensor: Tensor) -> None:
    for signature in model.signatures:
        if signature.subgraph is entry:
            signature.outputs[tensor.name] = len(entry.outputs)
    entry.outputs.append(tensor)
