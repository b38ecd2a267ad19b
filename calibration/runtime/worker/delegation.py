"""Which ops of the first subgraph a delegate has left to the builtin kernels."""

from __future__ import annotations

from typing import Any


def outside_delegate(interpreter: Any) -> list[int] | None:
    """Their positions, or None if this runtime does not tell. Call it once tensors are allocated."""
    try:
        core = interpreter._interpreter
        nodes = [
            (core.NodeName(number), set(core.NodeInputs(number).tolist()), core.NodeOutputs(number).tolist())
            for number in range(core.NumNodes())
        ]
    except AttributeError:
        return None
    # The replaced ops stay listed. Each DELEGATE follows them, and names only the tensors at its border.
    ops = [node for node in nodes if node[0] != "DELEGATE"]
    writer = {tensor: position for position, (_, _, outputs) in enumerate(ops) for tensor in outputs}
    taken: set[int] = set()

    def take(tensors: list[int], border: set[int]) -> None:
        while tensors:
            tensor = tensors.pop()
            if tensor in writer and tensor not in border and writer[tensor] not in taken:
                taken.add(writer[tensor])
                tensors += ops[writer[tensor]][1]

    borders: set[int] = set()
    for _, inputs, outputs in nodes[len(ops) :]:
        take(list(outputs), inputs)
        borders |= inputs
    # An assignment has no output to be found by. A delegate takes all accesses of a variable or none.
    handles = {tensor for position in taken if ops[position][0] == "READ_VARIABLE" for tensor in ops[position][1]}
    for position, (kind, inputs, _) in enumerate(ops):
        if kind == "ASSIGN_VARIABLE" and inputs & handles:
            taken.add(position)
            take(list(inputs), borders)
    return [position for position in range(len(ops)) if position not in taken]
