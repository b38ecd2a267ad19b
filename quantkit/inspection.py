"""Describes a model file without running it."""

from quantkit.graph.codes import PACKED_BITS
from quantkit.graph.importer import import_model
from quantkit.graph.interface import entries_of
from quantkit.graph.model import Edges, Op
from quantkit.graph.source import Source
from quantkit.ops.layers import layer_of
from quantkit.plan.plan import Choice, WeightFormat
from quantkit.plan.planner import Planner
from quantkit.plan.requests import runs_on_xnnpack
from quantkit.recipe import Recipe
from quantkit.results import Inspection, describe_ops, describe_ports
from quantkit.simplify import simplify
from quantkit.simplify.delegation import rewrite_for_xnnpack


def inspect_source(source: Source, recipe: Recipe) -> Inspection:
    model = import_model(source)
    edges, simplified = Edges(*model.subgraphs), simplify(model)
    if runs_on_xnnpack(recipe):
        rewrite_for_xnnpack(simplified)
    planned = Planner(simplified, {}).preview(recipe)
    floats = {
        key: choice for key, choice in planned.items() if choice.reason and not choice.precision.startswith("int")
    }
    return Inspection(
        size_bytes=len(source.content),
        **describe_ports(entries_of(model)),
        ops=describe_ops(model, {op.key: _as_it_is(op, edges) for op in model.ops()}),
        would_stay_float=describe_ops(simplified, floats),
        metadata=tuple(name for name, _ in model.metadata),
        attachments=tuple(name for name, _ in model.attachments),
    )


def _as_it_is(op: Op, edges: Edges) -> Choice:
    tensors = (*op.outputs, *op.operands)
    main = next((t for t in tensors if t.is_float or t.quantization), tensors[0] if tensors else None)
    precision = "float" if main and main.is_float else main.dtype if main else "none"
    layer = layer_of(op, edges)
    if layer is None or layer.weights.is_float:
        return Choice(precision)
    if layer.weights.dtype == "float16":
        return Choice("float16")
    if precision == "float":
        precision = "dynamic" if layer.weights in op.inputs else "weight-only"
    return Choice(precision, WeightFormat(PACKED_BITS.get(layer.weights.dtype, 8)))
