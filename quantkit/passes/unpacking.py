"""Turns float16, sparse, quantized and reshaped weights into plain constants.

This is a matter of storage, not of arithmetic, so it needs no runtime, and copies no weight that it need not.
"""

import numpy as np

from quantkit.graph import codes
from quantkit.graph.constants import real_values, stored_values
from quantkit.graph.model import Edges, Op, Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.ops.table import RESHAPES, weight_spec
from quantkit.passes.settings import PassSettings
from quantkit.passes.trained import trained_grid


def unpack_constants(subgraph: Subgraph, settings: PassSettings) -> None:
    edges = Edges(subgraph)
    kept = []
    for op in subgraph.ops:
        for tensor in op.operands:
            _densify(tensor)
        reads_constants = op.operands and all(tensor.data is not None for tensor in op.operands)
        can_go = reads_constants and len(op.outputs) == 1 and op.output not in edges.outputs
        if can_go and (values := _result(op, edges, settings.integers)) is not None:
            op.output.make_constant(values)
        else:
            kept.append(op)
    subgraph.ops = kept


def _densify(tensor: Tensor) -> None:
    if "sparsity" in tensor.other_fields and tensor.data is not None:
        tensor.data = stored_values(tensor)
        tensor.other_fields = {name: value for name, value in tensor.other_fields.items() if name != "sparsity"}


def _result(op: Op, edges: Edges, integers: bool) -> Array | None:
    """The op's output, or None if the op stays."""
    source = op.input(0)
    if op.kind == "DEQUANTIZE" and op.output.is_float:
        stays = source.dtype != "float16" and (not integers or _usable_as_stored(source, op.output, edges))
        return None if stays else real_values(source)
    if source.dtype not in codes.NUMPY_TYPES:
        return None
    if op.kind == "DENSIFY":
        op.output.quantization = op.output.quantization or source.quantization
        return source.values
    if not source.is_float:
        return None
    if op.kind in RESHAPES and op.output.size == source.size:
        return source.values.reshape(op.output.shape)
    if op.kind == "TRANSPOSE":
        return np.ascontiguousarray(source.values.transpose(op.input(1).values.tolist()))
    if op.kind == "FAKE_QUANT":
        grid = trained_grid(op)
        return grid.dequantize(grid.quantize(np.clip(source.values, op.options["min"], op.options["max"])))
    if op.kind == "QUANTIZE" and op.output.dtype in ("int8", "uint8", "int16"):
        return _quantized(source.values, op.output)
    return None


def _quantized(values: Array, result: Tensor) -> Array | None:
    table = result.quantization
    if table is None:
        return None
    along = table.broadcast_shape(values.ndim)
    steps = np.rint(values / table.scales.reshape(along)) + table.zero_points.reshape(along)
    limits = np.iinfo(result.dtype)
    return np.asarray(np.clip(np.nan_to_num(steps), limits.min, limits.max)).astype(result.dtype)


def _usable_as_stored(stored: Tensor, expanded: Tensor, edges: Edges) -> bool:
    """Whether integer kernels can take these very integers, which training or another tool chose."""
    table = stored.quantization
    if table is None or table.details is not None:
        return False
    for op in edges.consumers[expanded]:
        spec = weight_spec(op)
        if spec is None or spec.bias is None or op.optional(spec.position) is not expanded:
            return False
        if table.zero_points.any() or (len(table.scales) > 1 and table.axis != spec.axis):
            return False
    return stored.dtype in ("int8", *codes.PACKED_BITS)
