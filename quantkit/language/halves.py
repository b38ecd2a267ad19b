"""Brings a decoder that was exported to compute in float16 back to float32, in which it can be fitted and quantized."""

from collections.abc import Collection, Hashable
from contextlib import closing

from quantkit.graph.build import new_op
from quantkit.graph.codes import TYPE_CODES
from quantkit.graph.constants import storage_key
from quantkit.graph.model import FLOAT, Model, Op, Subgraph, Tensor
from quantkit.graph.pages import Spill
from quantkit.graph.rewriting import Rewrite, apply_rules, rule
from quantkit.kernels import Array

_HALF = "float16"


def computes_in_halves(model: Model) -> bool:
    return any(tensor.dtype == _HALF for op in model.ops() for tensor in op.outputs)


def widened(source: Model, retyped: Collection[str]) -> Model:
    """A copy whose ports keep their types, but for the buffers of the `retyped` kinds, which become float32."""
    model = source.copy()
    freed = {port for buffer, port in model.buffer_ports() if buffer.kind in retyped}
    entries = model.entry_subgraphs()
    values: dict[Hashable, Array] = {}
    with closing(Spill()) as spill:
        for subgraph in model.subgraphs:
            ports = (*subgraph.inputs, *subgraph.outputs) if subgraph in entries else ()
            kept = {port for port in ports if port.dtype == _HALF and port not in freed}
            _widen(subgraph, kept, values, spill)
    apply_rules(model, [_idle_cast])
    return model


def _widen(subgraph: Subgraph, kept: set[Tensor], values: dict[Hashable, Array], spill: Spill) -> None:
    wide = {port: port.derive(FLOAT, dtype=FLOAT) for port in kept}
    # Weights behind a DEQUANTIZE, and the scales of blocks, are only stored as float16.
    operands = (tensor for op in subgraph.ops if op.kind != "DEQUANTIZE" for tensor in (*op.operands, *op.outputs))
    for tensor in (t for t in dict.fromkeys([*subgraph.inputs, *operands]) if t.dtype == _HALF and t not in kept):
        tensor.dtype = FLOAT
        if tensor.data is not None:
            key = storage_key(tensor)
            if key not in values:
                tensor.data = tensor.data.astype(FLOAT)
                spill.take(tensor)
                values[key] = tensor.values
            tensor.data = values[key]
    ops = [_cast(port, wide[port]) for port in subgraph.inputs if port in kept]
    for op in subgraph.ops:
        if op.kind == "DYNAMIC_UPDATE_SLICE" and {op.input(0), op.output} <= kept:
            # Only the new entry is converted, and not the whole cache there and back.
            entry = op.input(1).derive(f"{op.key}/{_HALF}", dtype=_HALF)
            ops += [_cast(wide.get(op.input(1), op.input(1)), entry), op, _cast(op.output, wide[op.output])]
            op.inputs[1] = entry
            continue
        written = [port for port in op.outputs if port in kept]
        op.inputs = [tensor and wide.get(tensor, tensor) for tensor in op.inputs]
        op.outputs = [wide.get(tensor, tensor) for tensor in op.outputs]
        if op.kind == "CAST":
            op.options = _types(op.input(0), op.output) if op.options_table else {}
        ops += [op, *(_cast(wide[port], port) for port in written)]
    subgraph.ops = ops
    subgraph.prune(lambda op: op.kind == "CAST")


def _types(source: Tensor, result: Tensor) -> dict[str, int]:
    return {"inDataType": TYPE_CODES[source.dtype], "outDataType": TYPE_CODES[result.dtype]}


def _cast(source: Tensor, result: Tensor) -> Op:
    return new_op(f"{result.key}/cast", "CAST", [source], [result], **_types(source, result))


@rule("CAST", when=lambda op: op.input(0).dtype == op.output.dtype)
def _idle_cast(op: Op, build: Rewrite) -> None:
    build.pass_through(op.input(0))
