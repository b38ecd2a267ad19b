"""Keeps the builtin kernels from overwriting a tensor that another op still has to read.

Outside XNNPACK, LiteRT and tflite-runtime let a view share its input's memory, and let a few ops write their result
over an input. Before they allow that, they count the readers of the input and of the tensor that first owned the
memory, but not of the tensors between the two. So here the MUL destroys `shared`:

    owner -> ADD -> shared -> RESHAPE -> MUL
                           -> MEAN

Putting the MEAN first is no cure. It may need the MUL's result, and a delegate changes the order of the ops that it
leaves. So the MUL gets a copy to write over.
"""

from quantkit.graph.build import Builder
from quantkit.graph.codes import SHAPE_READERS
from quantkit.graph.model import Edges, Model, Op, Tensor
from quantkit.graph.rewriting import Rewrite, apply_rules, rule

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

# A slice of more axes needs a later version of the op.
_MAX_SLICED_RANK = 4


@rule(*OVERWRITERS)
def copy_before_overwriting(op: Op, build: Rewrite) -> None:
    if positions := _hazards(op, build.edges):
        inputs = list(op.inputs)
        for position in positions:
            inputs[position] = _copy(op.input(position), f"{op.key}/copy{position}", build)
        build.changed(inputs=inputs)


def safe_in_place(model: Model) -> Model:
    """The model itself, or else a twin that has the copies. Most models need none."""
    edges = Edges(*model.subgraphs)
    if not any(_hazards(op, edges) for op in model.ops() if op.outputs):
        return model
    twin = model.copy()
    apply_rules(twin, [copy_before_overwriting])
    return twin


def _hazards(op: Op, edges: Edges) -> list[int]:
    """The input positions at which the runtime may write over values that have another reader."""
    if op.output in edges.outputs:  # An output always has memory of its own.
        return []
    return [position for position in _overwritable(op, edges) if _is_miscounted(op.input(position), edges)]


def _overwritable(op: Op, edges: Edges) -> list[int]:
    inputs = {position: tensor for position in OVERWRITERS.get(op.kind, ()) if (tensor := op.optional(position))}
    return [
        position
        for position, tensor in inputs.items()
        if tensor in edges.producer and _is_read_once(tensor, edges) and tensor.size == op.output.size
    ]


def _is_read_once(tensor: Tensor, edges: Edges) -> bool:
    """As the runtime counts: once for each operand, and once for being an output."""
    reader = edges.only_consumer(tensor)
    return reader is not None and reader.operands.count(tensor) == 1


def _is_miscounted(tensor: Tensor, edges: Edges) -> bool:
    """Whether its memory is that of a tensor with other readers, and before that of one with none."""
    has_other_reader = False
    writer = edges.producer.get(tensor)
    while writer and writer.kind in VIEWS and writer.input(0) in edges.producer:
        tensor = writer.input(0)
        # Any tensor may be the first owner, since a delegate may take the op that writes it.
        if has_other_reader and _is_read_once(tensor, edges):
            return True
        others = (op for op in edges.consumers[tensor] if op is not writer and op.kind not in SHAPE_READERS)
        has_other_reader |= tensor in edges.outputs or any(others)
        writer = edges.producer[tensor]
    return has_other_reader and writer is not None and bool(_overwritable(writer, edges))


def _copy(tensor: Tensor, key: str, rewrite: Rewrite) -> Tensor:
    """A slice of everything, which delegates and NPU compilers take too, or failing that the larger of two equals."""
    build = Builder(key, rewrite.ops)
    result = tensor.derive(f"{key}/values", name=f"{tensor.name}/copy")
    if 0 < len(tensor.shape) <= _MAX_SLICED_RANK:
        build.slice(tensor, result)
    else:
        build.op("MAXIMUM", [tensor, tensor], [result])
    return result
