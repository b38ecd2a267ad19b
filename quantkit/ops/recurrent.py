"""The input slots of the fused recurrent ops. Gates go in the order input, forget, cell, output."""

from quantkit.graph.model import Op

LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
INPUT_WEIGHTS = (1, 2, 3, 4)
RECURRENT_WEIGHTS = (5, 6, 7, 8)
PEEPHOLES = (9, 10, None, 11)
GATE_BIASES = (12, 13, 14, 15)
PROJECTION, PROJECTION_BIAS, OUTPUT_STATE, CELL_STATE = 16, 17, 18, 19
LAYER_NORMS = (20, 21, 22, 23)
# The integer kernel holds the cell in int16, at a power-of-two scale between these.
CELL_EXPONENTS = (-15, -9)
MAX_CELL = 2 ** (15 + CELL_EXPONENTS[1])

SVDF = "SVDF"
FEATURE_WEIGHTS, TIME_WEIGHTS, SVDF_BIAS, SVDF_STATE = 1, 2, 3, 4

FUSED = (LSTM, SVDF)


def inner_key(output_key: str, value: str) -> str:
    """The statistics key of a value that the op keeps to itself: cell, hidden, gate0 to gate3, or state."""
    return f"{output_key}/{value}"


def has_float_constants(op: Op) -> bool:
    """Whether all its weights and biases are."""
    return all(tensor.data is not None and tensor.is_float for tensor in op.operands[1:] if not tensor.is_variable)
