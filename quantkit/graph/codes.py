"""The schema's numbers and their names."""

from typing import Any

from ai_edge_litert import schema_py_generated as schema

IDENTIFIER = b"TFL3"
SCHEMA_VERSION = 3


def _names(enumeration: Any) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


OP_NAMES = _names(schema.BuiltinOperator)
OP_CODES = {name: code for code, name in OP_NAMES.items()}
TYPE_NAMES = {code: name.lower() for code, name in _names(schema.TensorType).items()}
TYPE_CODES = {name: code for code, name in TYPE_NAMES.items()}
OPTION_TABLES = _names(schema.BuiltinOptions)
OPTION_TABLES_2 = _names(schema.BuiltinOptions2)

NUMPY_TYPES = frozenset(
    {"bool", "complex64", "complex128", "float16", "float32", "float64"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)
PACKED_BITS = {"int4": 4, "int2": 2}

# ActivationFunctionType and Padding.
NO_ACTIVATION, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)
SAME, VALID = range(2)

ACTIVATION_LIMITS = {
    NO_ACTIVATION: (float("-inf"), float("inf")),
    RELU: (0.0, float("inf")),
    RELU_N1_TO_1: (-1.0, 1.0),
    RELU6: (0.0, 6.0),
}
"""The fused activations that only clamp, with the values that each lets pass."""

# They look at a tensor's shape alone, so any type and any values will do.
SHAPE_READERS = ("SHAPE", "RANK")
