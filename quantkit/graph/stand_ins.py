"""Stand-ins for the ops that TFLite Micro runs and LiteRT does not.

Candidates are fitted and measured on LiteRT, whatever is installed, so that the result is the same everywhere.
"""

from quantkit.graph.constants import real_values
from quantkit.graph.model import FLOAT, UNSTAMPED, Model, Op, Tensor
from quantkit.graph.rewriting import Rewrite, apply_rules, rule

_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"


def with_stand_ins(model: Model) -> Model | None:
    """A copy that LiteRT runs, or None if it runs the model as it is."""
    if not any(map(_is_int16_lstm, model.ops())):
        return None
    twin = model.copy()
    apply_rules(twin, [float_lstm])
    return twin


def _is_int16_lstm(op: Op) -> bool:
    return op.kind == _LSTM and bool(op.outputs) and op.output.dtype == "int16"


@rule(_LSTM, when=_is_int16_lstm)
def float_lstm(op: Op, build: Rewrite) -> None:
    """The float kernel on the rounded weights. Their 8 bits cause far more error than the 16 of the activations."""
    data = _as_float(op.input(0), f"{op.key}/input")
    result = _as_float(op.output, "result")
    build.op("DEQUANTIZE", [op.input(0)], [data])
    others = [tensor and _as_float(tensor, FLOAT) for tensor in op.inputs[1:]]
    build.changed(inputs=[data, *others], outputs=[result], intermediates=[], version=UNSTAMPED)
    build.op("QUANTIZE", [result], op.outputs)


def _as_float(tensor: Tensor, suffix: str) -> Tensor:
    values = None if tensor.data is None else real_values(tensor)
    return tensor.derive(suffix, dtype=FLOAT, data=values, quantization=None)
