"""Keeps the builtin kernels from overwriting a tensor that another op still has to read.

Outside XNNPACK, LiteRT and tflite-runtime let a view share its input's memory, and let a few ops write their result
over an input. Before they allow that, they count the readers of the input and of the tensor that first owned the
memory, but not of the tensors between the two. So here the MUL destroys `shared`:

    owner -> ADD -> shared -> RESHAPE -> MUL
                           -> MEAN

Putting the MEAN first is no cure. It may need the MUL's result, and a delegate changes the order of the ops that it
leaves. So the MUL gets a copy to write over.
"""

from collections import Counter
from collections.abc import Iterator

from quantkit.graph.build import Builder
from quantkit.graph.codes import SHAPE_READERS
from quantkit.graph.model import Edges, Model, Op, Subgraph, Tensor

# The tests try every op of the op table for both roles, on both runtimes.
VIEWS = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "BITCAST")
OVERWRITERS = {
    "ADD": (0, 1),
    "SUB": (0, 1),
    "MUL": (0, 1),
    "DIV": (0, 1),
    "SOFTMAX": (0,),
    "DYNAMIC_UPDATE_SLICE": (0,),
}
"""The inputs that each may write over."""

_VERSIONS = {("STRIDED_SLICE", "int8"): 2, ("MAXIMUM", "int8"): 2, ("MAXIMUM", "int16"): 4}
_MAX_SLICED_RANK = 4


def copy_before_overwriting(model: Model) -> None:
    """Add the copies, in place. Most models need none."""
    for subgraph in model.subgraphs:
        copies: dict[Op, list[Op]] = {}
        for op, position in list(_hazards(subgraph)):
            copy = _copy(op.input(position), f"{op.key}/copy{position}")
            op.inputs[position] = copy.output
            copies.setdefault(op, []).append(copy)
        subgraph.replace_ops({op: [*before, op] for op, before in copies.items()})


def safe_in_place(model: Model) -> Model:
    """The model itself, or else a twin that has the copies."""
    if not any(any(_hazards(subgraph)) for subgraph in model.subgraphs):
        return model
    twin = model.copy()
    copy_before_overwriting(twin)
    return twin


def _hazards(subgraph: Subgraph) -> Iterator[tuple[Op, int]]:
    """Each op and input position at which the runtime may write over values that have another reader."""
    edges = Edges(subgraph)
    # As the runtime counts: once for each operand, and once for being an input or an output.
    uses = Counter([*subgraph.inputs, *subgraph.outputs, *(tensor for op in subgraph.ops for tensor in op.operands)])
    shape_uses = Counter(op.input(0) for op in subgraph.ops if op.kind in SHAPE_READERS)

    def overwritable(op: Op) -> list[int]:
        inputs = {place: tensor for place in OVERWRITERS.get(op.kind, ()) if (tensor := op.optional(place))}
        return [
            place
            for place, tensor in inputs.items()
            if tensor in edges.producer and uses[tensor] == 1 and tensor.size == op.output.size
        ]

    def is_miscounted(tensor: Tensor) -> bool:
        """Whether its memory is that of a tensor with other readers, and before that of one with none."""
        has_other_reader = False
        writer = edges.producer.get(tensor)
        while writer and writer.kind in VIEWS and writer.input(0) in edges.producer:
            tensor = writer.input(0)
            # Any tensor may be the first owner, since a delegate may take the op that writes it.
            if has_other_reader and uses[tensor] == 1:
                return True
            has_other_reader |= uses[tensor] - shape_uses[tensor] > 1
            writer = edges.producer[tensor]
        return has_other_reader and writer is not None and bool(overwritable(writer))

    for op in subgraph.ops:
        if op.outputs and op.output not in edges.outputs:  # An output always has memory of its own.
            yield from ((op, place) for place in overwritable(op) if is_miscounted(op.input(place)))


def _copy(tensor: Tensor, key: str) -> Op:
    """A slice of everything, which delegates and NPU compilers take too, or failing that the larger of two equals."""
    build = Builder(key)
    result = tensor.derive(f"{key}/values", name=f"{tensor.name}/copy")
    if 0 < len(tensor.shape) <= _MAX_SLICED_RANK:
        op = build.slice(tensor, result)
    else:
        op = build.op("MAXIMUM", [tensor, tensor], [result])
    op.version = _VERSIONS.get((op.kind, tensor.dtype), 1)
    return op
