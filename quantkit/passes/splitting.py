"""Makes each part of a joined output an output of its own, so that each can have its own scale."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from fractions import Fraction

from quantkit.analysis.parts import Parts, Segment, Tracer, is_reshape, output_parts
from quantkit.graph.build import Builder
from quantkit.graph.interface import entries_of, position_of
from quantkit.graph.model import Model, Op, Subgraph, Tensor
from quantkit.ops.table import JOINS, RESHAPES, SLICES

# The ops that can lie between the parts and their joined output, and so are left with no reader.
_JOINING = (*JOINS, *RESHAPES, *SLICES, "TRANSPOSE", "GATHER", "MUL")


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
        whole = {position_of(name, entry.outputs) for name in fed_back}
        joined = {position: parts for position, parts in output_parts(subgraph).items() if position not in whole}
        if not joined:
            continue
        pieces = {position: _cut(subgraph, position, parts) for position, parts in joined.items()}
        tensor_names = {tensor.name for tensor in subgraph.outputs}
        for position, tensors in pieces.items():
            new_names = _part_names(subgraph.outputs[position].name, len(tensors), tensor_names)
            for piece, name in zip(tensors, new_names, strict=True):
                piece.name = name
        _replace_outputs(model, subgraph, pieces)
        (split,) = (other for other in entries_of(model) if other.subgraph == entry.subgraph)
        before = subgraph.ops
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
    """Add the ops that compute each part of an output without joining it to the others."""
    output = subgraph.outputs[position]
    tracer = Tracer(subgraph)
    length = output.shape[parts.axis]
    pieces = []
    for number, (start, stop) in enumerate(parts.bounds):
        cutter = _Cutter(tracer, Builder(f"{output.key}/output{position}/part{number}", subgraph.ops))
        pieces.append(cutter.output(output, parts.axis, Fraction(start, length), Fraction(stop, length)))
    return pieces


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


class _Cutter:
    """Repeats the ops that join an output, for one part's values alone."""

    def __init__(self, tracer: Tracer, build: Builder) -> None:
        self._tracer = tracer
        self._build = build
        self._made: set[Tensor] = set()

    def output(self, tensor: Tensor, axis: int, start: Fraction, stop: Fraction) -> Tensor:
        """A tensor of the part's own, which can be named without renaming one of the source file's."""
        piece = self._piece(tensor, axis, start, stop)
        return piece if piece in self._made else self._reshaped(piece, self._shrunk(tensor, axis, stop - start))

    def _piece(self, tensor: Tensor, axis: int | None, start: Fraction, stop: Fraction) -> Tensor:
        """A stretch of the tensor along one axis."""
        if axis is None or stop - start == 1:
            return tensor
        result = self._shrunk(tensor, axis, stop - start)
        if not self._can_follow(tensor, axis, {start, stop}):
            return self._sliced(tensor, axis, start, result)
        op = self._tracer.producer[tensor]
        if op.kind == "MUL":
            return self._repeated(op, [self._factor(item, op, axis, start, stop) for item in op.operands], result)
        sources = [
            source for source in self._tracer.sources(tensor, axis) if source.start < stop and start < source.stop
        ]
        inputs = [self._piece_of(source, start, stop) for source in sources]
        if op.kind == "CONCATENATION" and len(inputs) == 1:
            return inputs[0]
        if (op.kind == "PACK" and len(inputs) == 1 and result.dimensions.count(-1) < 2) or is_reshape(op):
            return self._reshaped(inputs[0], result)
        return self._repeated(op, inputs, result)

    def _can_follow(self, tensor: Tensor, axis: int, ends: set[Fraction]) -> bool:
        """Whether the stretch can be made from stretches of the inputs of the tensor's op."""
        if ends <= {0, 1, *self._tracer.seams(tensor, axis)}:
            return True
        sources = self._tracer.sources(tensor, axis)
        if len(sources) == 1 and sources[0].axis is not None:  # A reshape may have merged several axes into this one.
            length = sources[0].tensor.shape[sources[0].axis]
            return all((end * length).denominator == 1 for end in ends)
        return bool(sources)

    def _piece_of(self, source: Segment, start: Fraction, stop: Fraction) -> Tensor:
        span = source.stop - source.start
        own_start = (max(start, source.start) - source.start) / span
        own_stop = (min(stop, source.stop) - source.start) / span
        return self._piece(source.tensor, source.axis, own_start, own_stop)

    def _factor(self, operand: Tensor, product: Op, axis: int, start: Fraction, stop: Fraction) -> Tensor:
        """The stretch of either operand of a MUL by a constant."""
        if operand.data is None:
            return self._piece(operand, axis, start, stop)
        factors = operand.data.reshape(-1)[int(start * operand.size) : int(stop * operand.size)]
        axes_inside = len(product.output.shape) - axis - 1
        return self._build.constant(factors.reshape(-1, *[1] * axes_inside))

    def _sliced(self, tensor: Tensor, axis: int, start: Fraction, result: Tensor) -> Tensor:
        """A stretch of a tensor that one op computes whole."""
        self._build.slice(tensor, result, axis, int(start * tensor.shape[axis]))
        self._made.add(result)
        return result

    def _shrunk(self, tensor: Tensor, axis: int, share: Fraction) -> Tensor:
        """A new tensor like this one, with only a share of one axis."""

        def shorter(sizes: tuple[int, ...]) -> tuple[int, ...]:
            return (*sizes[:axis], int(sizes[axis] * share), *sizes[axis + 1 :])

        result = self._build.tensor(shorter(tensor.shape))
        result.name = f"{tensor.name}/part"
        result.shape_signature = tensor.shape_signature and shorter(tensor.shape_signature)
        result.free_axes = tensor.free_axes
        return result

    def _reshaped(self, source: Tensor, result: Tensor) -> Tensor:
        if result.dimensions.count(-1) > 1:  # Only a part that needs no change of shape has several unknown sizes.
            self._build.op("CONCATENATION", [source], [result])
        else:
            self._build.op("RESHAPE", [source, list(result.dimensions)], [result])
        self._made.add(result)
        return result

    def _repeated(self, op: Op, inputs: list[Tensor], result: Tensor) -> Tensor:
        settings = [] if op.kind in (*JOINS, "MUL") else op.inputs[1:]
        options = op.options | ({"valuesCount": len(inputs)} if op.kind == "PACK" else {})
        twin = replace(op, key=f"{result.key}/op", inputs=[*inputs, *settings], outputs=[result], options=options)
        twin.formerly = op.identities
        self._build.ops.append(twin)
        self._made.add(result)
        return result
