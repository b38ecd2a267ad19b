"""What the runtimes assume of a quantized graph and do not check. It reads the graph alone, never the plan."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from quantkit.graph.model import Model, Op, Tensor, reachable
from quantkit.graph.structure import check_structure
from quantkit.kernels.symmetric import BIAS_LIMIT
from quantkit.ops.layers import Layer, layer_of
from quantkit.ops.table import CONTROL_FLOW, MAX_MULTIPLIER, TABLE, VARIABLE_ACCESS, calls_inline
from quantkit.plan.nodes import slots_of, variable_names


def breaches(model: Model, checked: Iterable[str]) -> Iterator[str]:
    """The faults of the ops with these keys; the rest came quantized, and are not ours to judge."""
    check_structure(model)
    keys = set(checked)
    subgraphs = reachable(model.entry_subgraphs(), calls_inline)
    names = variable_names(subgraphs)
    variables: dict[object, list[Tensor]] = defaultdict(list)
    for op in (op for subgraph in subgraphs for op in subgraph.ops if op.key in keys):
        if op.kind in VARIABLE_ACCESS:
            variables[names.get(op.input(0))] += [*op.operands[1:], *op.outputs]
        yield from (f"{op.type} {op.name} {fault}" for fault in _faults(op))
    for name, accesses in variables.items():
        if not _alike(accesses):
            yield f"the accesses of variable {name} differ in type or scale"


def _alike(tensors: Iterable[Tensor]) -> bool:
    return len({(tensor.dtype, tensor.affine) for tensor in tensors}) <= 1


def _faults(op: Op) -> Iterator[str]:
    for tensor in (*op.operands, *op.outputs):
        if (table := tensor.quantization) and not (np.isfinite(table.scales).all() and (table.scales > 0).all()):
            yield f"has a scale on {tensor.name} that is not a positive number"
        if tensor.dtype == "int16" and table and table.zero_points.any():
            yield f"has a zero point on the int16 tensor {tensor.name}"
    if op.kind in CONTROL_FLOW:
        if not all(_alike([*(read.tensor for read in slot.reads), *slot.writes]) for slot in slots_of(op)):
            yield "changes a type or scale across its boundary"
        return
    spec = TABLE.get(op.kind)
    result = op.outputs[0].affine if op.outputs else None
    if spec is None or result is None:
        return
    if any(tensor.is_float for tensor in op.operands):
        yield "mixes float inputs with an integer output"
    input_scales = [tensor.affine.scale for tensor in op.operands if tensor.affine]
    if spec.tied and not _alike(t for t in (*op.operands, *op.outputs) if t.quantization):
        yield "needs one scale for its inputs and outputs"
    if spec.fixed and spec.fixed.get(result.dtype) != result:
        yield "needs a fixed output scale"
    # The file holds scales as float32, so a scale that was set at the limit may lie just under it.
    if spec.least_output_scale and result.scale < 0.99 * spec.least_output_scale(input_scales, result.dtype):
        yield "has an output scale too fine for its inputs"
    if (layer := layer_of(op)) and not layer.is_lookup:
        yield from _layer_faults(layer, result.scale)


def _layer_faults(layer: Layer, output_scale: float) -> Iterator[str]:
    data = layer.data.affine
    table = layer.weights.quantization
    bias = layer.bias
    if not (data and table and bias and bias.quantization and data.dtype == layer.op.output.dtype):
        yield "lacks a scale or a bias, or changes its activation type"
        return
    products = table.scales.astype(np.float64) * data.scale
    is_by_channel = table.axis == layer.spec.axis and len(table.scales) == layer.channels
    if table.zero_points.any() or not (len(table.scales) == 1 or is_by_channel):
        yield "has weights that are not symmetric, or not scaled by output channel"
    elif not np.allclose(bias.quantization.scales, products, rtol=1e-5, atol=0):
        yield "has a bias whose scale is not the product of the input's and the weights'"
    if np.abs(bias.values).max() >= BIAS_LIMIT:
        yield "has a bias that would overflow the accumulator"
    if products.max() / output_scale >= MAX_MULTIPLIER + 1:
        yield "has a multiplier that XNNPACK refuses"
