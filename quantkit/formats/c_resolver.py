"""The C++ calls that register a model's ops with TFLite Micro's resolver."""

from collections.abc import Sequence

from quantkit.graph.codes import OP_CODES

# Every other builtin's method is its name in title case.
_IRREGULAR_METHODS = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    "TFLite_Detection_PostProcess": "DetectionPostprocess",
    "CIRCULAR_BUFFER": "CircularBuffer",
    "TFLM_DECODE": "Decode",
    "ethos-u": "EthosU",
}
# How printable bytes are written in a string literal. Two bare question marks could start a trigraph.
_SPELLINGS = {byte: "\\" + chr(byte) if chr(byte) in '"\\?' else chr(byte) for byte in range(0x20, 0x7F)}


def c_string(text: str) -> str:
    """A literal that holds any text as UTF-8. Octal escapes end after three digits, where hexadecimal ones run on."""
    spelled = [_SPELLINGS.get(byte) or f"\\{byte:03o}" for byte in text.encode(errors="surrogateescape")]
    return f'"{"".join(spelled)}"'


def resolver_call(op_type: str) -> str | None:
    """The call that adds the op; None for a custom op, whose kernel the application must supply."""
    if op_type in _IRREGULAR_METHODS:
        return f"resolver.Add{_IRREGULAR_METHODS[op_type]}()"
    if op_type in OP_CODES:
        return f"resolver.Add{op_type.title().replace('_', '')}()"
    return None


def resolver_lines(op_types: Sequence[str]) -> list[str]:
    """Statements that declare a resolver and fill it, for the user to paste."""
    lines = [f"tflite::MicroMutableOpResolver<{len(op_types)}> resolver;"]
    for op_type in op_types:
        call = resolver_call(op_type) or f"resolver.AddCustom({c_string(op_type)}, your_registration)"
        lines.append(f"{call};")
    return lines
