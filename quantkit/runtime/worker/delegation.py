"""Which ops of the first subgraph a delegate has left to the builtin kernels."""

from __future__ import annotations

from typing import Any, NamedTuple


class _Node(NamedTuple):
    kind: str
    inputs: set[int]
    outputs: list[int]


def outside_delegate(interpreter: Any) -> list[int] | None:
    """Their positions, or None if this runtime does not tell. Call it once tensors are allocated."""
    try:
        core = interpreter._interpreter
        nodes = [
            _Node(core.NodeName(number), set(core.NodeInputs(number).tolist()), core.NodeOutputs(number).tolist())
            for number in range(core.NumNodes())
        ]
    except AttributeError:
        return None
    # The replaced ops stay listed. Each DELEGATE follows them, and names only the tensors at its border.
    ops = [node for node in nodes if node.kind != "DELEGATE"]
    delegates = nodes[len(ops) :]
    producer = {tensor: position for position, op in enumerate(ops) for tensor in op.outputs}
    delegated: set[int] = set()

    def mark_upstream(tensors: list[int], border: set[int]) -> None:
        """Mark the ops that compute these tensors, back as far as the border."""
        while tensors:
            tensor = tensors.pop()
            if tensor in producer and tensor not in border and producer[tensor] not in delegated:
                delegated.add(producer[tensor])
                tensors += ops[producer[tensor]].inputs

    all_borders: set[int] = set()
    for delegate in delegates:
        mark_upstream(list(delegate.outputs), delegate.inputs)
        all_borders |= delegate.inputs
    # An assignment has no output to be found by, but a delegate takes all accesses of a variable or none.
    reads = [ops[position] for position in delegated if ops[position].kind == "READ_VARIABLE"]
    handles = {tensor for read in reads for tensor in read.inputs}
    for position, op in enumerate(ops):
        if op.kind == "ASSIGN_VARIABLE" and op.inputs & handles:
            delegated.add(position)
            mark_upstream(list(op.inputs), all_borders)
    return [position for position in range(len(ops)) if position not in delegated]
