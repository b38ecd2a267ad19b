"""Finds the other input sizes at which a model runs, and the axes of its tensors that change with them.

Applications resize inputs that the file stores as fixed, most often the batch or an image's sides. The file does not
say where that works, so the runtime is asked. A rewrite may then rely only on the sizes that never changed.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from quantkit.errors import RuntimeFailure
from quantkit.graph.model import Model, Subgraph, Tensor, reachable
from quantkit.ops.layers import layer_of
from quantkit.ops.table import calls_inline
from quantkit.runtime.program import Entry, Program
from quantkit.runtime.runner import Runner

_log = logging.getLogger(__name__)

Shape = tuple[int, ...]
_Axes = frozenset[tuple[int, int]]
"""Axes that are resized together, each as an input's position and an axis of that input."""

# Doubling keeps a size divisible by whatever the model's strides need. Halving serves a model that stores its longest.
_FACTORS = (2.0, 0.5)
# A dynamic axis is stored as 1, which is too short for most windows. This survives five halvings of an image.
DYNAMIC_SIZE = 64
# A decoder has dozens of caches. Beyond this many inputs, axes are tried only in groups.
_MAX_INPUTS_TRIED_ALONE = 4


@dataclass(frozen=True)
class Resizing:
    """Input shapes at which one entry point of the float model runs, with the shapes that it then gives."""

    entry: int
    inputs: tuple[Shape, ...]
    outputs: Mapping[str, Shape]
    """By the output's name."""


def find_free_axes(model: Model, program: Program, runner: Runner) -> tuple[Resizing, ...]:
    """Set `free_axes`, in place, on a model as it was imported from the program's file. Returns the sizes that ran."""
    found = []
    for number, entry in enumerate(program.entries):
        subgraphs = reachable([model.subgraphs[entry.subgraph]], calls_inline)
        freed: set[tuple[int, int]] = set()
        numbers = [model.subgraphs.index(subgraph) for subgraph in subgraphs]
        for axes, factor in itertools.product(_axes_to_try(entry), _FACTORS):
            inputs = _scaled(entry, axes, factor)
            if axes <= freed or not all(inputs[position][axis] for position, axis in axes):
                continue
            try:
                outputs, tables = shapes_at(program, runner, number, inputs, numbers)
            except RuntimeFailure:
                continue
            shapes = dict(_by_tensor(subgraphs, tables))
            if _keeps_channels(subgraphs, shapes):
                _mark_changes(shapes)
                freed |= axes
                found.append(Resizing(number, inputs, outputs))
    _log.info("The float model also runs at %d other input size(s) that were tried.", len(found))
    return tuple(found)


def with_outputs_of(program: Program, runner: Runner, resizings: Sequence[Resizing]) -> tuple[Resizing, ...]:
    """The same sizes for a part of the model, which has other outputs."""
    return tuple(replace(one, outputs=shapes_at(program, runner, one.entry, one.inputs)[0]) for one in resizings)


def shapes_at(
    program: Program, runner: Runner, entry: int, inputs: Sequence[Shape], subgraphs: Sequence[int] = ()
) -> tuple[dict[str, Shape], list[dict[int, Shape]]]:
    """The shapes of the outputs by name, and of those subgraphs' tensors by index. Raises RuntimeFailure."""
    # A delegate would keep the shapes of the tensors inside it to itself.
    builtin = replace(program, xnnpack=False)
    answer = runner.ask("resized", [builtin], {"entry": entry, "inputs": inputs, "subgraphs": subgraphs})
    names = (port.name for port in program.entries[entry].outputs)
    outputs = dict(zip(names, map(tuple, answer["outputs"]), strict=True))
    return outputs, [{index: tuple(shape) for index, shape in rows} for rows in answer["tensors"]]


def _axes_to_try(entry: Entry) -> list[_Axes]:
    """Each axis alone, and then with the axes that may have to match it, such as all the batches."""
    groups: dict[object, set[tuple[int, int]]] = defaultdict(set)
    for position, port in enumerate(entry.inputs):
        for axis, size in enumerate(port.shape):
            if len(entry.inputs) <= _MAX_INPUTS_TRIED_ALONE:
                groups["alone", position, axis].add((position, axis))
            groups["same axis", axis, size].add((position, axis))
            if size > 1:
                groups["same size", size].add((position, axis))
    return sorted(dict.fromkeys(map(frozenset, groups.values())), key=len)


def _scaled(entry: Entry, axes: _Axes, factor: float) -> tuple[Shape, ...]:
    def size(position: int, axis: int) -> int:
        port = entry.inputs[position]
        is_placeholder = axis > 0 and (port.shape[axis], port.shape_signature[axis]) == (1, -1)
        usual = DYNAMIC_SIZE if is_placeholder else port.shape[axis]
        return int(usual * factor) if (position, axis) in axes else usual

    return tuple(
        tuple(size(position, axis) for axis in range(len(port.shape))) for position, port in enumerate(entry.inputs)
    )


def _by_tensor(subgraphs: list[Subgraph], tables: list[dict[int, Shape]]) -> Iterator[tuple[Tensor, Shape]]:
    for subgraph, table in zip(subgraphs, tables, strict=True):
        for tensor in subgraph.tensors():
            assert tensor.index is not None
            yield tensor, table.get(tensor.index, tensor.shape)


def _keeps_channels(subgraphs: list[Subgraph], shapes: Mapping[Tensor, Shape]) -> bool:
    """Given twice the channels, a dense layer sees two rows and a convolution two groups. That is another model."""
    layers = (layer_of(op) for subgraph in subgraphs for op in subgraph.ops)
    inputs = (layer.data for layer in layers if layer and not layer.is_lookup)
    return all(data.dimensions[-1:] in ((-1,), shapes[data][-1:]) for data in inputs)


def _mark_changes(shapes: Mapping[Tensor, Shape]) -> None:
    for tensor, shape in shapes.items():
        if len(shape) == len(tensor.shape):
            tensor.free_axes |= {axis for axis, size in enumerate(shape) if size != tensor.shape[axis]}
