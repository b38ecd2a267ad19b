"""Moves the constants that a conditional or a loop is passed into the subgraphs that use them.

Converters pass the weights of a branch as operands. Inside the branch they are then inputs, which no integer kernel
takes as weights. Every call site must already have subgraphs of its own.
"""

from quantkit.graph.model import Op, Subgraph, Tensor


def sink_constants(subgraph: Subgraph) -> None:
    for op in subgraph.ops:
        if op.kind == "IF":
            _sink_into_branches(op)
        elif op.kind == "WHILE":
            _sink_into_loop(op, subgraph)


def _sink_into_branches(op: Op) -> None:
    branches = list(op.subgraphs.values())
    operands = op.operands[1:]  # The first is the condition.
    for slot in reversed(range(len(operands))):
        is_returned = any(branch.inputs[slot] in branch.outputs for branch in branches)
        if _is_constant(operands[slot]) and not is_returned:
            for branch in branches:
                _become(branch.inputs.pop(slot), operands[slot])
            del op.inputs[slot + 1]


def _sink_into_loop(op: Op, caller: Subgraph) -> None:
    """A slot is constant if it starts so and the body hands it on unchanged."""
    condition = op.subgraphs["condSubgraphIndex"]
    body = op.subgraphs["bodySubgraphIndex"]
    for slot, operand in reversed(list(enumerate(op.operands))):
        inner = body.inputs[slot]
        if not _is_constant(operand) or body.outputs[slot] is not inner or len(op.inputs) == 1:
            continue
        # An output must be written by an op, or be an input.
        if body.outputs.count(inner) > 1 or condition.inputs[slot] in condition.outputs:
            continue
        if op.outputs[slot] in caller.outputs:
            continue
        for tensors in (condition.inputs, body.inputs, op.outputs):
            _become(tensors.pop(slot), operand)
        del body.outputs[slot], op.inputs[slot]


def _is_constant(tensor: Tensor) -> bool:
    return tensor.data is not None and not tensor.is_variable


def _become(tensor: Tensor, constant: Tensor) -> None:
    """The exporter stores equal data once, so the file does not grow."""
    tensor.data = constant.data
    tensor.shape = constant.shape
    tensor.shape_signature = None
    tensor.quantization = constant.quantization
