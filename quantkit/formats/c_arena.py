"""Estimates the arena that TFLite Micro needs for a model, for when Micro is not there to measure it."""

from collections import Counter

import numpy as np

from quantkit.formats.exporter import ALIGNMENT
from quantkit.graph.codes import NUMPY_TYPES
from quantkit.graph.model import Model, Subgraph, Tensor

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
        total += sum(_bytes(tensor) for tensor in tensors if tensor.is_variable)
        for op in subgraph.ops:
            if op.kind == "ASSIGN_VARIABLE":
                total += _bytes(op.input(1))
            elif op.kind.endswith(("CONV", "CONV_2D", "FULLY_CONNECTED")) and op.output.shape:
                total += _BYTES_PER_CHANNEL * op.output.shape[-1]
    return total


def _bytes(tensor: Tensor) -> int:
    item_size = np.dtype(tensor.dtype).itemsize if tensor.dtype in NUMPY_TYPES else 1
    return -(-tensor.size * item_size // ALIGNMENT) * ALIGNMENT


def _peak_bytes(subgraph: Subgraph) -> int:
    reads_left = Counter([*(tensor for op in subgraph.ops for tensor in op.operands), *subgraph.outputs])
    alive = set(subgraph.inputs)
    peak = sum(map(_bytes, alive))
    for op in subgraph.ops:
        alive.update(op.outputs)
        scratch = 8 * op.output.size if op.kind in _ACCUMULATING else 0
        # Packed weights are unpacked for each call.
        scratch += sum(tensor.size for tensor in op.operands if tensor.dtype == "int4")
        peak = max(peak, scratch + sum(map(_bytes, alive)))
        reads_left.subtract(op.operands)
        alive = {tensor for tensor in alive if reads_left[tensor]}
    return peak
