"""Makes each part of a joined output an output of its own, so that each can have its own scale."""

from collections.abc import Collection
from dataclasses import dataclass

from quantkit.analysis.axes import hides_changing_sizes
from quantkit.analysis.parts import Parts, output_parts
from quantkit.graph.build import Builder
from quantkit.graph.interface import entries_of
from quantkit.graph.links import position_of
from quantkit.graph.model import Edges, Model, Subgraph, Tensor
from quantkit.graph.rewriting import apply_rules
from quantkit.ops.table import ELEMENTWISE, JOINS, RESHAPES, SLICES
from quantkit.passes.cutting import Cutter, piece_of
from quantkit.passes.joins import slice_of_join

# The ops that can lie between the parts and their joined output, and so are left with no reader.
_JOINING = (*JOINS, *RESHAPES, *SLICES, "TRANSPOSE", "GATHER", *ELEMENTWISE)


@dataclass(frozen=True)
class SplitOutput:
    """An output of the float model that became several. `numpy.concatenate(parts, axis)` gives it back."""

    name: str
    """The float model's name for it."""
    signature: str | None
    """None in a file that has no signatures."""
    parts: tuple[str, ...]
    """The names of the new outputs, in order."""
    axis: int
    """The one to join them along."""


def split_outputs(model: Model, fed_back: Collection[str] = ()) -> tuple[SplitOutput, ...]:
    """Split in place. The parts take the joined output's place; all other ops and tensors keep their keys.

    The outputs named in `fed_back` stay whole, since an input takes each of them.
    """
    done = []
    for entry in entries_of(model):
        subgraph = model.subgraphs[entry.subgraph]
        before = subgraph.ops
        # An end-to-end head joins its parts and cuts them apart again, which hides those inside a slice.
        if not hides_changing_sizes(subgraph):
            apply_rules(subgraph, [slice_of_join], repeat=True)
        whole = {position for position, _ in entry.gives} | {position_of(name, entry.outputs) for name in fed_back}
        joined = {position: parts for position, parts in output_parts(subgraph).items() if position not in whole}
        pieces = {position: _cut(subgraph, position, parts) for position, parts in joined.items()}
        tensor_names = {tensor.name for tensor in subgraph.outputs}
        for position, tensors in pieces.items():
            new_names = _part_names(subgraph.outputs[position].name, len(tensors), tensor_names)
            for piece, name in zip(tensors, new_names, strict=True):
                piece.name = name
        _replace_outputs(model, subgraph, pieces)
        (split,) = (other for other in entries_of(model) if other.subgraph == entry.subgraph)
        subgraph.prune(lambda op: op.kind in _JOINING)
        model.note_removed(before)
        for position, parts in joined.items():
            names = tuple(split.outputs[subgraph.outputs.index(piece)].name for piece in pieces[position])
            done.append(SplitOutput(entry.outputs[position].name, entry.signature, names, parts.axis))
    return tuple(done)


def _part_names(name: str, count: int, taken: set[str]) -> list[str]:
    """Names that are not taken, and from now on are. Runtimes list outputs by name, so these sort in order."""
    names = [f"{name}_part{number:0{len(str(count - 1))}}" for number in range(count)]
    if not taken.isdisjoint(names):
        return _part_names(f"{name}_", count, taken)
    taken.update(names)
    return names


def _cut(subgraph: Subgraph, position: int, parts: Parts) -> list[Tensor]:
    """Add the ops that compute each part of an output without joining it to the others.

    Interleaved parts that hold the same thing are computed together, and cut apart last.
    """
    output = subgraph.outputs[position]
    edges = Edges(subgraph)
    taken = {tensor.key for tensor in subgraph.tensors()}
    build = Builder(f"{output.key}/output{position}", subgraph.ops, taken)
    cutter = Cutter(edges, build)
    pieces: dict[int, Tensor] = {}
    for numbers in parts.kinds:
        together = cutter.tensor(piece_of(output, parts.axis, parts.places(numbers)))
        start = 0
        for number in numbers:
            stretch = piece_of(together, parts.axis, range(start, start + parts.sizes[number]))
            start += parts.sizes[number]
            piece = cutter.sliced(stretch) if len(numbers) > 1 else together
            # It needs a tensor of its own, which can be named without renaming one of the source file's.
            is_own = piece.key not in taken and piece.data is None and piece not in pieces.values()
            pieces[number] = piece if is_own else cutter.reshaped(piece, build.like(piece))
    return [pieces[number] for number in range(len(parts.sizes))]


def _replace_outputs(model: Model, subgraph: Subgraph, pieces: dict[int, list[Tensor]]) -> None:
    outputs: list[Tensor] = []
    starts = []
    for position, tensor in enumerate(subgraph.outputs):
        starts.append(len(outputs))
        outputs += pieces.get(position, [tensor])
    subgraph.outputs = outputs
    for signature in model.signatures:
        if signature.subgraph is not subgraph:
            continue
        named: dict[str, int] = {}
        taken = set(signature.outputs)
        for name, position in signature.outputs.items():
            names = _part_names(name, len(pieces[position]), taken) if position in pieces else [name]
            named |= {new: starts[position] + number for number, new in enumerate(names)}
        signature.outputs = named
