"""Estimates the arena that TFLite Micro needs for a model, for when Micro is not there to measure it."""

from quantkit.graph.memory import live_bytes, ram_bytes
from quantkit.graph.model import Model, Op, Subgraph

# The sizes of the interpreter's records. They err on the large side, since a model does not load in too small an arena.
_FIXED_BYTES = 2048
_BYTES_PER_OP = 320
_BYTES_PER_TENSOR = 64
# A layer keeps a multiplier and a shift for each output channel, and unpacks two zero points while it is prepared.
_BYTES_PER_CHANNEL = 16
# Micro's greedy planner leaves gaps, and some kernels take scratch buffers.
_PACKING_MARGIN = 1.5
# These sum into a scratch buffer as large as their output, of up to 64 bits an element.
_ACCUMULATING = ("TRANSPOSE_CONV", "MEAN", "SUM")


def estimate_arena(model: Model) -> int:
    """The bytes of the activations that are alive at one time, with a margin, and of the interpreter's records."""
    total = _FIXED_BYTES
    for subgraph in model.subgraphs:
        tensors = subgraph.tensors()
        total += int(_PACKING_MARGIN * _peak_bytes(subgraph))
        total += _BYTES_PER_OP * len(subgraph.ops) + _BYTES_PER_TENSOR * len(tensors)
        total += sum(ram_bytes(tensor) for tensor in tensors if tensor.is_variable)
        for op in subgraph.ops:
            if op.kind == "ASSIGN_VARIABLE":
                total += ram_bytes(op.input(1))
            elif op.kind.endswith(("CONV", "CONV_2D", "FULLY_CONNECTED")) and op.output.shape:
                total += _BYTES_PER_CHANNEL * op.output.shape[-1]
    return total


def _peak_bytes(subgraph: Subgraph) -> int:
    needs = (live + _scratch_bytes(op) for op, live in zip(subgraph.ops, live_bytes(subgraph), strict=True))
    return max(needs, default=sum(map(ram_bytes, subgraph.inputs)))


def _scratch_bytes(op: Op) -> int:
    sums = 8 * op.output.size if op.kind in _ACCUMULATING else 0
    # Packed weights are unpacked for each call.
    return sums + sum(tensor.size for tensor in op.operands if tensor.dtype == "int4")
