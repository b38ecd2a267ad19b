"""Turns float16, sparse and reshaped weights into plain constants."""

import numpy as np

from quantkit.graph import codes
from quantkit.graph.constants import real_values, stored_values
from quantkit.graph.model import Edges, Op, Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.ops.table import TABLE
from quantkit.passes.settings import Settings
from quantkit.passes.trained import trained_grid


def fold_constants(subgraph: Subgraph, settings: Settings) -> None:
    edges, kept = Edges(subgraph), []
    for op in subgraph.ops:
        for tensor in op.operands:
            if "sparsity" in tensor.other_fields and tensor.data is not None:
                tensor.data = stored_values(tensor)
                tensor.other_fields = {name: v for name, v in tensor.other_fields.items() if name != "sparsity"}
        constant = op.operands and all(tensor.data is not None for tensor in op.operands)
        foldable = constant and len(op.outputs) == 1 and op.output not in edges.outputs
        if foldable and (values := _result(op, edges, settings.integers)) is not None:
            op.output.data, op.output.shape, op.output.shape_signature = values, values.shape, None
        else:
            kept.append(op)
    subgraph.ops = kept


def _result(op: Op, edges: Edges, integers: bool) -> Array | None:
    source = op.input(0)
    if op.kind == "DEQUANTIZE" and op.output.is_float:
        keep = source.dtype != "float16" and (not integers or _usable_as_stored(source, op.output, edges))
        return None if keep else real_values(source)
    if source.dtype not in codes.NUMPY_TYPES:
        return None
    if op.kind == "DENSIFY":
        op.output.quantization = op.output.quantization or source.quantization
        return source.values
    if not source.is_float:
        return None
    if op.kind in ("RESHAPE", "SQUEEZE", "EXPAND_DIMS") and op.output.size == source.size:
        return source.values.reshape(op.output.shape)
    if op.kind == "TRANSPOSE":
        return np.ascontiguousarray(source.values.transpose(op.input(1).values.tolist()))
    if op.kind == "FAKE_QUANT":
        grid = trained_grid(op)
        return grid.dequantize(grid.quantize(np.clip(source.values, op.options["min"], op.options["max"])))
    if op.kind == "QUANTIZE" and op.output.dtype in ("int8", "uint8", "int16") and op.output.quantization:
        table, limits = op.output.quantization, np.iinfo(op.output.dtype)
        along = [-1 if axis == table.axis else 1 for axis in range(source.values.ndim)]
        steps = np.rint(source.values / table.scales.reshape(along)) + table.zero_points.reshape(along)
        return np.asarray(np.clip(np.nan_to_num(steps), limits.min, limits.max)).astype(op.output.dtype)
    return None


def _usable_as_stored(stored: Tensor, expanded: Tensor, edges: Edges) -> bool:
    """Whether integer kernels can take these very integers, which training or another tool chose."""
    table = stored.quantization
    if table is None or table.details is not None:
        return False
    for op in edges.consumers[expanded]:
        spec = TABLE[op.kind].weights if op.kind in TABLE else None
        if spec is None or spec.bias is None or op.optional(spec.position) is not expanded:
            return False
        if table.zero_points.any() or (len(table.scales) > 1 and table.axis != spec.axis):
            return False
    return stored.dtype in ("int8", *codes.PACKED_BITS)
