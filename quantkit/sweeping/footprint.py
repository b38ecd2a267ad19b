"""The RAM and the time that a finished file takes on its target, from its graph alone."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from quantkit.graph.codes import PACKED_BITS
from quantkit.graph.memory import item_bytes, live_bytes, ram_bytes
from quantkit.graph.model import Model, Op, Subgraph, Tensor
from quantkit.ops.layers import layer_of
from quantkit.plan.work import op_work
from quantkit.targets.target import Target


def tensor_bytes(model: Model, size_bytes: int, target: Target) -> int:
    """The activations at their peak. Where the file is not run from flash, the weights as kernels hold them too."""
    if not target.expands_weights_once:
        return max(max(live_bytes(graph), default=0) for graph in model.subgraphs)
    parts = [_split(graph) for graph in model.subgraphs]
    # Signatures share their weights, so the one that expands the most stands for all.
    growth = max(part.growth for part in parts)
    return size_bytes + growth + max(max(live_bytes(part.computing), default=0) for part in parts)


def estimated_time(model: Model, target: Target) -> float:
    """In multiply-adds of int8 on the target's quickest unit, at the prices that the search goes by."""
    parts = [_split(graph) for graph in model.subgraphs]
    ops = [op for part in parts for op in part.computing.ops]
    ops += [] if target.expands_weights_once else [op for part in parts for op in part.expanding]
    return max(sum(op_work(op) * target.time_of(op, _precision(op)) for op in ops), 1.0)


class _Parts(NamedTuple):
    expanding: list[Op]
    """The ops that make weights out of what the file stores."""
    computing: Subgraph
    """The others, with those weights as constants."""

    @property
    def growth(self) -> int:
        """The bytes that the weights gain. The stored ones are not read again, and leave the memory."""
        made = {tensor for op in self.expanding for tensor in op.outputs}
        read = {tensor for op in self.expanding for tensor in op.operands}
        return sum(map(ram_bytes, made - read)) - sum(map(_stored_bytes, read - made))


def _split(graph: Subgraph) -> _Parts:
    expanded: dict[Tensor | None, Tensor] = {}
    expanding, computing = [], []
    for op in graph.ops:
        if op.operands and all(tensor.data is not None or tensor in expanded for tensor in op.operands):
            expanding.append(op)
            expanded |= {tensor: replace(tensor, data=np.broadcast_to(0, tensor.shape)) for tensor in op.outputs}
        else:
            computing.append(replace(op, inputs=[expanded.get(tensor, tensor) for tensor in op.inputs]))
    outputs = [tensor for tensor in graph.outputs if tensor not in expanded]
    return _Parts(expanding, replace(graph, ops=computing, outputs=outputs))


def _stored_bytes(weights: Tensor) -> int:
    return weights.size * PACKED_BITS.get(weights.dtype, 8 * item_bytes(weights)) // 8


def _precision(op: Op) -> str:
    if not any(tensor.is_float for tensor in op.outputs):
        return "int16" if any(tensor.dtype == "int16" for tensor in op.outputs) else "int8"
    layer = layer_of(op)
    return "dynamic" if layer and not layer.weights.is_float else "float"
