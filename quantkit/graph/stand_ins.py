"""Stand-ins for the ops that TFLite Micro runs and LiteRT does not.

Candidates are fitted and measured on LiteRT, whatever is installed, so that the result is the same everywhere.
"""

from dataclasses import replace

from quantkit.graph.build import Builder
from quantkit.graph.constants import real_values
from quantkit.graph.model import FLOAT, Model, Op, Tensor


def with_stand_ins(model: Model) -> Model | None:
    """A copy that LiteRT runs, or None if it runs the model as it is."""
    if not any(map(_is_int16_lstm, model.ops())):
        return None
    twin = model.copy()
    for subgraph in twin.subgraphs:
        subgraph.ops = [part for op in subgraph.ops for part in (_float_lstm(op) if _is_int16_lstm(op) else [op])]
    return twin


def _is_int16_lstm(op: Op) -> bool:
    return op.kind == "UNIDIRECTIONAL_SEQUENCE_LSTM" and bool(op.outputs) and op.output.dtype == "int16"


def _float_lstm(op: Op) -> list[Op]:
    """The float kernel on the rounded weights. Their 8 bits cause far more error than the 16 of the activations."""
    build = Builder(f"{op.key}/stand-in")
    data = _as_float(op.input(0), f"{op.key}/input")
    result = _as_float(op.output, "result")
    build.op("DEQUANTIZE", [op.input(0)], [data]).version = 3
    others = [tensor and _as_float(tensor, FLOAT) for tensor in op.inputs[1:]]
    build.ops.append(replace(op, inputs=[data, *others], outputs=[result], intermediates=[], version=1))
    build.op("QUANTIZE", [result], op.outputs).version = 2
    return build.ops


def _as_float(tensor: Tensor, suffix: str) -> Tensor:
    values = None if tensor.data is None else real_values(tensor)
    return tensor.derive(suffix, dtype=FLOAT, data=values, quantization=None)
