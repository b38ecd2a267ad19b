"""Which computed tensors are alive while each op runs, and the RAM that they take."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantkit.graph.codes import NUMPY_TYPES
from quantkit.graph.model import Op, Subgraph, Tensor

# Micro starts every tensor at a multiple of this many bytes.
ARENA_ALIGNMENT = 16
# These sum into a buffer as large as their output.
_ACCUMULATING = ("TRANSPOSE_CONV", "MEAN", "SUM")

Scratch = Callable[[Op], int]
"""The bytes that an op takes only while it runs, beside its inputs and outputs."""


@dataclass(frozen=True)
class Lifetime:
    """A tensor is alive from the op that writes it to the last one that reads it, both included."""

    tensor: Tensor
    first: int
    last: int


def aligned(count: int) -> int:
    return -(-count // ARENA_ALIGNMENT) * ARENA_ALIGNMENT


def item_bytes(tensor: Tensor) -> int:
    return np.dtype(tensor.dtype).itemsize if tensor.dtype in NUMPY_TYPES else 1


def ram_bytes(tensor: Tensor) -> int:
    return aligned(tensor.size * item_bytes(tensor))


def is_activation(tensor: Tensor) -> bool:
    """Constants stay in the file, and state is kept between calls, so neither shares memory with other tensors."""
    return tensor.data is None and not tensor.is_variable


def lifetimes(subgraph: Subgraph) -> list[Lifetime]:
    """Of its activations, by the positions of its ops. Inputs are there from the start, and outputs to the end."""
    first = dict.fromkeys(subgraph.inputs, 0)
    last = dict(first)
    for position, op in enumerate(subgraph.ops):
        for tensor in (*op.operands, *op.outputs):
            first.setdefault(tensor, position)
            last[tensor] = position
    last |= dict.fromkeys(subgraph.outputs, max(len(subgraph.ops) - 1, 0))
    return [Lifetime(tensor, first[tensor], last[tensor]) for tensor in first if is_activation(tensor)]


def live_bytes(subgraph: Subgraph) -> list[int]:
    """For each op, the bytes of the activations that are alive while it runs. It leaves out called subgraphs' own."""
    changes = np.zeros(len(subgraph.ops) + 2, np.int64)
    for life in lifetimes(subgraph):
        changes[life.first] += ram_bytes(life.tensor)
        changes[life.last + 1] -= ram_bytes(life.tensor)
    return np.cumsum(changes)[: len(subgraph.ops)].tolist()


def alive_at(subgraph: Subgraph, position: int) -> list[Tensor]:
    """The activations that are alive while the op at this position runs, the largest first."""
    alive = [life.tensor for life in lifetimes(subgraph) if life.first <= position <= life.last]
    return sorted(alive, key=ram_bytes, reverse=True)


def scratch_bytes(op: Op) -> int:
    """What Micro's reference kernel asks for. Packed weights are unpacked for each call."""
    unpacked = sum(aligned(tensor.size) for tensor in op.operands if tensor.dtype == "int4")
    if op.kind not in _ACCUMULATING or op.output.is_float:
        return unpacked
    is_wide = (op.kind, op.output.dtype) == ("TRANSPOSE_CONV", "int16")
    return unpacked + aligned((8 if is_wide else 4) * op.output.size)


def needed_bytes(subgraph: Subgraph, scratch: Scratch = scratch_bytes) -> list[int]:
    """For each op, its scratch and the activations that are alive. No arena is smaller than the largest of these."""
    return [live + scratch(op) for op, live in zip(subgraph.ops, live_bytes(subgraph), strict=True)]
