"""The stages of `inspect`, and the descriptions of ops and ports that `quantize` gives too."""

from dataclasses import replace
from typing import Any

from quantkit.formats.importer import import_model
from quantkit.formats.source import Source
from quantkit.graph.codes import PACKED_BITS
from quantkit.graph.interface import entries_of
from quantkit.graph.model import Edges, Model, Op
from quantkit.ops.layers import WeightFormat, layer_of
from quantkit.passes.canonical import may_need_probes
from quantkit.passes.constant_folding import needs_arithmetic
from quantkit.passes.shapes import lacks_shapes
from quantkit.pipeline.footprint import LiveRam, footprint_of, op_costs
from quantkit.plan.plan import Choice
from quantkit.plan.planner import Planner
from quantkit.preparation import load_model, prepare
from quantkit.recipe import INTEGER_SCHEMES, Recipe
from quantkit.results.model import Inspection, OpInfo, PortInfo
from quantkit.runtime.program import Entry, Port
from quantkit.runtime.runner import Runner
from quantkit.spelling import spelled
from quantkit.targets.catalog import target_of


def inspect(source: Source, recipe: Recipe) -> Inspection:
    """The file as it is, and what would stay float under the recipe."""
    model = import_model(source)
    # Workers take longer to start than most inspections take, so only a model that needs them gets them.
    if lacks_shapes(model) or any(needs_arithmetic(graph) or may_need_probes(graph) for graph in model.subgraphs):
        with Runner(jobs=1) as runner:
            model = load_model(source, runner)
            simplified = prepare(model, recipe, runner)
    else:
        simplified = prepare(model, recipe)
    planned = Planner(simplified, {}).preview(recipe)
    floats = {
        key: choice for key, choice in planned.items() if choice.cause and choice.precision not in INTEGER_SCHEMES
    }
    edges = Edges(*model.subgraphs)
    runtime = target_of(recipe).runtime
    live = {op.key: count for op, count in LiveRam(model, runtime).by_op().items()}
    ops = describe_ops(model, {op.key: _as_it_is(op, edges) for op in model.ops()})
    return Inspection(
        size_bytes=len(source.content),
        **describe_ports(entries_of(model)),
        ops=tuple(replace(op, live_bytes=live[op.at]) for op in ops),
        footprint=footprint_of(model, runtime),
        would_stay_float=describe_ops(simplified, floats),
        metadata=tuple(name for name, _ in model.metadata),
        attachments=tuple(name for name, _ in model.attachments),
    )


def _as_it_is(op: Op, edges: Edges) -> Choice:
    """How the op runs in the file, in the words of a plan."""
    precision = _main_type(op)
    layer = layer_of(op, edges)
    if layer is None or layer.weights.is_float:
        return Choice(precision)
    if layer.weights.dtype == "float16":
        return Choice("float16")
    if precision == "float":
        precision = "dynamic" if layer.weights in op.inputs else "weight-only"
    return Choice(precision, WeightFormat(PACKED_BITS.get(layer.weights.dtype, 8)))


def _main_type(op: Op) -> str:
    """That of its real values, if it has any: ids and shapes say nothing of its precision."""
    tensors = (*op.outputs, *op.operands)
    if not tensors:
        return "none"
    main = next((tensor for tensor in tensors if tensor.is_float or tensor.quantization), tensors[0])
    return "float" if main.is_float else main.dtype


def describe_ports(entries: tuple[Entry, ...]) -> dict[str, Any]:
    """The `inputs` and `outputs` fields of a result."""

    def info(entry: Entry, port: Port) -> PortInfo:
        parameters = (port.scale, port.zero_point) if port.scale else (None, None)
        return PortInfo(port.name, entry.signature, port.dtype, port.shape_signature, *parameters)

    return {
        "inputs": tuple(info(entry, port) for entry in entries for port in entry.inputs),
        "outputs": tuple(info(entry, port) for entry in entries for port in entry.outputs),
    }


def describe_ops(model: Model, choices: dict[str, Choice], names: dict[str, str] | None = None) -> tuple[OpInfo, ...]:
    """The ops that have a choice. `names` holds those of the float model, by key, where a cast has taken one over."""
    costs = op_costs(model)
    found = []
    for op in model.ops():
        if choice := choices.get(op.key):
            affine = op.outputs[0].affine if op.outputs else None
            parameters = (affine.scale, affine.zero_point) if affine else (None, None)
            name = (names or {}).get(op.key, op.name)
            how = (choice.precision, _bits(choice), spelled(choice.message))
            found.append(OpInfo(op.key, op.type, name, *how, *parameters, **costs[op]))
    return tuple(found)


def _bits(choice: Choice) -> int | None:
    if choice.weights:
        return choice.weights.bits
    return 16 if choice.precision == "float16" else None
