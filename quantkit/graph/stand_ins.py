"""Stand-ins for the ops that TFLite Micro or LiteRT-LM runs and LiteRT does not.

Candidates are fitted and measured on LiteRT, whatever is installed, so that the result is the same everywhere.
"""

from quantkit.graph.constants import real_values
from quantkit.graph.model import FLOAT, UNSTAMPED, Model, Op, Tensor
from quantkit.graph.rewriting import Rewrite, apply_rules, rule

_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_DELTA_RULE = "gated_delta_update"


def with_stand_ins(model: Model) -> Model | None:
    """A copy that LiteRT runs, or None if it runs the model as it is."""
    if not needs_stand_ins(model):
        return None
    twin = model.copy()
    apply_rules(twin, [float_lstm, delta_rule])
    return twin


def needs_stand_ins(model: Model) -> bool:
    return any(_is_int16_lstm(op) or op.type == _DELTA_RULE for op in model.ops())


def lacks_stand_in(op: Op) -> bool:
    """Whether it is a custom op that LiteRT may well be unable to run."""
    return op.kind == "CUSTOM" and op.type != _DELTA_RULE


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


@rule(_DELTA_RULE)
def delta_rule(op: Op, build: Rewrite) -> None:
    """Qwen 3.5's linear attention (Yang et al., 2024). For each token and head, with S a matrix of keys by values:

    S = exp(g) S;   S += k' beta (v - k S);   result = q S
    """
    *sequences, state = op.operands
    _, heads, count, width = sequences[2].shape
    _, key_heads, _, key_width = sequences[0].shape
    # Several heads of values share one of queries and keys.
    by_head = (key_heads, heads // key_heads)
    matrix, row = (*by_head, key_width, width), (*by_head, 1, width)
    shapes = [(key_heads, 1, key_width, 1)] * 2 + [row] + [(*by_head, 1, 1)] * 2

    def shaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        return build("RESHAPE", tensor, shape, shape=shape)

    def of_token(tensor: Tensor, token: int) -> Tensor:
        size = (*tensor.shape[:2], 1, *tensor.shape[3:])
        return build("SLICE", tensor, [0, 0, token, 0][: len(size)], size, shape=size)

    def read(column: Tensor, held: Tensor) -> Tensor:
        return build("SUM", build("MUL", held, column, shape=matrix), [2], shape=row, keepDims=True)

    state = shaped(state, matrix)
    results = []
    for token in range(count):
        query, key, value, beta, gate = map(shaped, (of_token(tensor, token) for tensor in sequences), shapes)
        state = build("MUL", state, build("EXP", gate, shape=gate.shape), shape=matrix)
        change = build("MUL", build("SUB", value, read(key, state), shape=row), beta, shape=row)
        state = build("ADD", state, build("MUL", key, change, shape=matrix), shape=matrix)
        results.append(read(query, state))
    joined = build("CONCATENATION", *results, shape=(*by_head, count, width), axis=2)
    for result, output in zip((joined, state), op.outputs, strict=True):
        build.op("RESHAPE", [result, output.shape], [output])
