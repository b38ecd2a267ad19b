"""Estimates the arena that TFLite Micro needs for a model, for when Micro is not there to measure it."""

from quantkit.graph.memory import needed_bytes, ram_bytes
from quantkit.graph.model import Model

# The sizes of the interpreter's records. They err on the large side, since a model does not load in too small an arena.
_FIXED_BYTES = 2048
_BYTES_PER_OP = 320
_BYTES_PER_TENSOR = 64
# A layer keeps a multiplier and a shift for each output channel, and unpacks two zero points while it is prepared.
_BYTES_PER_CHANNEL = 16
# Micro's greedy planner leaves gaps, and vendors' kernels take scratch buffers.
_PACKING_MARGIN = 1.5


def estimate_arena(model: Model) -> int:
    """The bytes of the activations that are alive at one time, with a margin, and of the interpreter's records."""
    total = _FIXED_BYTES
    for subgraph in model.subgraphs:
        tensors = subgraph.tensors()
        total += int(_PACKING_MARGIN * max(needed_bytes(subgraph), default=0))
        total += _BYTES_PER_OP * len(subgraph.ops) + _BYTES_PER_TENSOR * len(tensors)
        total += sum(ram_bytes(tensor) for tensor in tensors if tensor.is_variable)
        for op in subgraph.ops:
            if op.kind == "ASSIGN_VARIABLE":
                total += ram_bytes(op.input(1))
            elif op.kind.endswith(("CONV", "CONV_2D", "FULLY_CONNECTED")) and op.output.shape:
                total += _BYTES_PER_CHANNEL * op.output.shape[-1]
    return total
