"""One row for each op that can run in integers. An op with no row stays float.

Letters name runtimes: L is LiteRT, O is tflite-runtime 2.14 and M is TFLite Micro. The tests run every claim.
"""

from collections.abc import Callable, Sequence
from math import inf

from quantkit.graph.functions import FUNCTION
from quantkit.graph.model import Op
from quantkit.kernels.affine import Affine, Range
from quantkit.ops.spec import Form, OpSpec, Support, WeightSpec, on

_NONE = Support()
_PROBABILITY = {"int8": Affine("int8", 1 / 256, -128), "int16": Affine("int16", 1 / 32768, 0)}
_UNIT = {"int8": Affine("int8", 1 / 128, 0), "int16": Affine("int16", 1 / 32768, 0)}
# XNNPACK refuses a requantization multiplier of 256 or more.
MAX_MULTIPLIER = 255.0
# The limits for kernels that rescale a single input, and for HARD_SWISH. A lower limit is safer from overflow, but
# gives a coarser scale to an output whose range is far narrower than its input's.
_MAX_RESCALE = 127
_MAX_HARD_SWISH_RESCALE = 100
# It keeps the softmax kernels' multiplier from vanishing when all logits are nearly zero.
_MIN_LOGIT_SCALE = 1e-6


def _ratio_below(limit: float) -> Callable[[Sequence[float], str], float]:
    """The least output scale of a kernel that multiplies by input scale / output scale, up to this limit."""
    return lambda scales, _: max(scales) / limit


def _product_ratio(scales: Sequence[float], dtype: str) -> float:
    """The same for a product of two inputs."""
    return scales[0] * scales[1] / MAX_MULTIPLIER


def _squared_ratio(scales: Sequence[float], dtype: str) -> float:
    """The same for SQUARED_DIFFERENCE, whose int8 kernel aborts at a ratio of 2**12."""
    return max(scales) ** 2 / (2**11 if dtype == "int8" else 2)


def _visible(low: float, high: float) -> dict[str, Range]:
    return dict.fromkeys(("int8", "int16"), Range(low, high))


def _moves(int8: Support, int16: Support, xnnpack: bool = False) -> OpSpec:
    return OpSpec(int8, int16, tied=True, moves=True, xnnpack=xnnpack)


def _both(letters: str, version: int) -> Form:
    """With a scale per channel, or with one for all."""
    return Form(on(letters, version), on(letters, version))


def _weighted(weights: WeightSpec) -> OpSpec:
    return OpSpec(weights.forms["int8", 8].tensor, weights.forms["int16", 8].tensor, weights=weights)


_RESCALED = _ratio_below(_MAX_RESCALE)

# Some forms have no version of their own and run wrongly on tflite-runtime. They get the first that it refuses.
_CONV = {
    ("int8", 8): _both("LOM", 3),
    ("int16", 8): _both("LOM", 4),
    ("int8", 4): _both("LOM", 7),
    ("int16", 4): _both("L", 8),
    ("float32", 8): Form(on("LO", 5), on("LO", 2)),
    ("float32", 4): Form(on("L", 8)),
}
_DEPTHWISE = {
    ("int8", 8): _both("LOM", 3),
    ("int16", 8): _both("LOM", 5),
    ("int8", 4): _both("LOM", 7),
    ("float32", 8): _both("LO", 6),
}
_DENSE = {
    ("int8", 8): _both("LOM", 4),
    ("int16", 8): _both("LOM", 7),
    ("int8", 4): Form(on("L", 10), on("LOM", 10)),
    ("int16", 4): _both("L", 13),
    ("int8", 2): _both("L", 14),
    ("int16", 2): _both("L", 14),
    ("float32", 8): Form(on("L", 12), on("LO", 9)),
    ("float32", 4): Form(on("L", 12), on("LO", 10), on("L", 12)),
    ("float32", 2): _both("L", 14),
}
_TRANSPOSE_CONV = {("int8", 8): _both("LOM", 3), ("int16", 8): _both("LOM", 3), ("float32", 8): _both("L", 3)}
_LOOKUP = {
    ("float32", 8): Form(on("L", 4), on("LOM", 3)),
    ("float32", 4): Form(on("L", 4), on("L", 4), on("L", 4)),
    ("float32", 2): _both("L", 5),
}

# Constants behind a DEQUANTIZE, by their bits.
DEQUANTIZED = {8: Form(on("LO", 5), on("LOM", 2)), 4: _both("L", 6), 2: _both("L", 7)}
FLOAT16 = on("LO", 3)
CAST_FROM_INT8 = 3
"""The version of CAST that takes int8."""
DYNAMIC_LSTM = on("LO", 3)
# Where a composite may stay a composite.
COMPOSITES = on("L")
# Casts that not every runtime has; the others go through float.
DIRECT_CASTS = {("int8", "int16"): on("LM", 2)}
# Where int16 FULLY_CONNECTED with a scale per channel is right even if its output has more than two axes.
DEEP_INT16_DENSE = on("LM", 11)
# Where that layer is right with an int32 bias too.
INT32_ACCUMULATOR = on("L", 11)
# Where a dynamic layer is right even if a row of packed weights ends inside a byte.
SPLIT_BYTES = on("L")
# The least outputs and inputs of a FULLY_CONNECTED whose weights have blocks.
MIN_BLOCKWISE_SHAPE = (4, 32)
# Where SPACE_TO_BATCH_ND pads with whatever was in memory, so a PAD must do it instead.
PADS_WRONGLY = on("M")

# The families of ops. They say what an op computes, so a member need not have a row below.
RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
SLICES = ("SLICE", "STRIDED_SLICE")
SPLITS = ("SPLIT", "SPLIT_V", "UNPACK")
JOINS = ("CONCATENATION", "PACK")
PADS = ("PAD", "PADV2", "MIRROR_PAD")
SELECTS = ("SELECT", "SELECT_V2")
ROW_LOOKUPS = ("EMBEDDING_LOOKUP", "GATHER")
CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
POOLS = ("MAX_POOL_2D", "AVERAGE_POOL_2D")
RESIZES = ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
SUMS = ("MEAN", "SUM")
REDUCTIONS = (*SUMS, "REDUCE_MAX", "REDUCE_MIN")
ARITHMETIC = ("ADD", "SUB", "MUL", "DIV")
EXTREMES = ("MAXIMUM", "MINIMUM")
COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
CLAMPS = ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")
CASTS = ("QUANTIZE", "DEQUANTIZE")
ELEMENTWISE = (
    *(*ARITHMETIC, *EXTREMES, *CLAMPS, *COMPARISONS, *SELECTS),
    *("ABS", "CAST", "CEIL", "COS", "ELU", "EXP", "FLOOR", "FLOOR_DIV", "FLOOR_MOD", "GELU", "HARD_SWISH"),
    *("LEAKY_RELU", "LOG", "LOGICAL_AND", "LOGICAL_NOT", "LOGICAL_OR", "LOGISTIC", "NEG", "POW", "PRELU", "ROUND"),
    *("RSQRT", "SIGN", "SIN", "SQRT", "SQUARE", "SQUARED_DIFFERENCE", "TANH"),
)
CONTROL_FLOW = ("WHILE", "IF")
VARIABLE_ACCESS = ("READ_VARIABLE", "ASSIGN_VARIABLE")

TABLE: dict[str, OpSpec] = {
    "CONV_2D": _weighted(WeightSpec(0, 1, 2, 0, _CONV, needs_bias=True)),
    "DEPTHWISE_CONV_2D": _weighted(WeightSpec(0, 1, 2, 3, _DEPTHWISE, needs_bias=True, repeats_scale=True)),
    "FULLY_CONNECTED": _weighted(WeightSpec(0, 1, 2, 0, _DENSE)),
    "TRANSPOSE_CONV": _weighted(WeightSpec(2, 1, 3, 0, _TRANSPOSE_CONV)),
    "EMBEDDING_LOOKUP": OpSpec(
        on("LOM", 3), tied=True, moves=True, weights=WeightSpec(0, 1, None, 0, _LOOKUP), xnnpack=False
    ),
    "BATCH_MATMUL": OpSpec(on("LOM", 2), on("LM", 3), least_output_scale=_product_ratio, float_inputs=2, xnnpack=False),
    # LiteRT lacks its int16 form, so it is measured through graph/stand_ins.py.
    "UNIDIRECTIONAL_SEQUENCE_LSTM": OpSpec(on("LOM"), on("M", 5), xnnpack=False),
    "SVDF": OpSpec(on("LOM", 3), xnnpack=False),
    # Free output scale.
    "ADD": OpSpec(on("LOM", 2), on("LOM", 3), least_output_scale=_ratio_below(MAX_MULTIPLIER)),
    "SUB": OpSpec(on("LOM", 2), on("LOM", 5), least_output_scale=_ratio_below(MAX_MULTIPLIER)),
    "MUL": OpSpec(on("LOM", 2), on("LOM", 4), least_output_scale=_product_ratio, float_inputs=2),
    "DIV": OpSpec(on("LM"), xnnpack=False),
    # Only Micro has its int16 kernel, so that form is written as SUB and MUL.
    "SQUARED_DIFFERENCE": OpSpec(
        on("LOM", 2), on("LOM", 4), least_output_scale=_squared_ratio, written_as={"int16": "MUL"}, xnnpack=False
    ),
    "MEAN": OpSpec(on("LOM", 2), on("LOM", 3), least_output_scale=_RESCALED),
    "SUM": OpSpec(on("LOM", 2), on("LM"), least_output_scale=_RESCALED),
    "REDUCE_PROD": OpSpec(on("LO", 2), on("LO", 2), xnnpack=False),
    "EXP": OpSpec(on("LO", 2), on("LO", 2), xnnpack=False),
    "ABS": OpSpec(on("LOM", 2), on("LOM", 3), least_output_scale=_RESCALED, xnnpack=False),
    "RELU": OpSpec(on("LOM", 2), on("LOM", 3), least_output_scale=_RESCALED, visible=_visible(0, inf), xnnpack=False),
    "RELU6": OpSpec(
        on("LOM", 2),
        on("LOM", 3),
        least_output_scale=_RESCALED,
        visible=_visible(0, 6),
        tied_on=on("M").runtimes,
        xnnpack=False,
    ),
    "RELU_N1_TO_1": OpSpec(on("LO"), least_output_scale=_RESCALED, visible=_visible(-1, 1), xnnpack=False),
    "RELU_0_TO_1": OpSpec(on("LO"), least_output_scale=_RESCALED, visible=_visible(0, 1), xnnpack=False),
    "LEAKY_RELU": OpSpec(on("LOM"), on("LOM", 2), least_output_scale=_RESCALED),
    "PRELU": OpSpec(
        on("LOM"), on("LM"), least_output_scale=lambda s, _: s[0] / _MAX_RESCALE, int8_inputs=(1,), xnnpack=False
    ),
    "HARD_SWISH": OpSpec(
        on("LOM"), least_output_scale=_ratio_below(_MAX_HARD_SWISH_RESCALE), visible=_visible(-3, inf), xnnpack=False
    ),
    "ELU": OpSpec(on("LOM"), visible=_visible(-7, inf)),
    "GELU": OpSpec(on("LO", 2), on("L"), visible={"int8": Range(-4, inf), "int16": Range(-6, inf)}, xnnpack=False),
    "RSQRT": OpSpec(on("LOM", 2), on("LM", 3), xnnpack=False),
    "SQRT": OpSpec(on("L", 2), on("L", 2), xnnpack=False),
    "LOG": OpSpec(on("L", 2), on("L", 2), xnnpack=False),
    # An activation that came in pieces. Its int8 form is a table of 256 results.
    FUNCTION: OpSpec(on("LOM", 2), written_as={"int8": "GATHER"}, casts_stored=True, xnnpack=False),
    "ARG_MAX": OpSpec(on("LOM", 2), xnnpack=False),
    "ARG_MIN": OpSpec(on("LOM", 2), xnnpack=False),
    # Fixed output scale. Beyond its visible range, LOGISTIC or TANH is within half a step of its limit.
    "LOGISTIC": OpSpec(
        on("LOM", 2), on("LOM", 3), fixed=_PROBABILITY, visible={"int8": Range(-6.4, 6.4), "int16": Range(-11.2, 11.2)}
    ),
    "TANH": OpSpec(on("LOM", 2), on("LOM", 3), fixed=_UNIT, visible={"int8": Range(-3.2, 3.2), "int16": Range(-6, 6)}),
    "SOFTMAX": OpSpec(
        on("LOM", 2), on("LOM", 3), fixed=_PROBABILITY, least_input_scale=_MIN_LOGIT_SCALE, xnnpack=False
    ),
    "LOG_SOFTMAX": OpSpec(
        on("LOM", 2), fixed={"int8": Affine("int8", 1 / 16, 127)}, least_input_scale=_MIN_LOGIT_SCALE, xnnpack=False
    ),
    "L2_NORMALIZATION": OpSpec(on("LOM", 2), fixed={"int8": _UNIT["int8"]}, xnnpack=False),
    # One scale for inputs and outputs.
    "AVERAGE_POOL_2D": OpSpec(on("LOM", 2), on("LOM", 3), tied=True, xnnpack=False),
    "RESIZE_BILINEAR": OpSpec(on("LOM", 2), on("LO", 4), tied=True),
    "MAX_POOL_2D": _moves(on("LOM", 2), on("LOM", 3), xnnpack=True),
    "REDUCE_MAX": _moves(on("LOM", 2), on("LO", 3), xnnpack=True),
    "REDUCE_MIN": _moves(on("LOM", 2), on("LO", 3), xnnpack=True),
    "MAXIMUM": _moves(on("LOM", 2), on("LOM", 4)),
    "MINIMUM": _moves(on("LOM", 2), on("LOM", 4)),
    "RESHAPE": _moves(on("LOM"), on("LOM"), xnnpack=True),
    "SQUEEZE": _moves(on("LOM"), on("LOM")),
    "EXPAND_DIMS": _moves(on("LOM"), on("LOM")),
    "TRANSPOSE": _moves(on("LOM", 2), on("LOM", 5), xnnpack=True),
    "CONCATENATION": _moves(on("LOM", 2), on("LOM", 3), xnnpack=True),
    "PACK": _moves(on("LOM", 2), on("LOM", 3)),
    "UNPACK": _moves(on("LOM", 2), on("LOM", 4)),
    "SPLIT": _moves(on("LOM", 2), on("LOM", 4), xnnpack=True),
    "SPLIT_V": _moves(on("LOM", 2), on("LOM")),
    "SLICE": _moves(on("LOM", 2), on("LOM", 4), xnnpack=True),
    "STRIDED_SLICE": _moves(on("LOM", 2), on("LOM"), xnnpack=True),
    "DYNAMIC_UPDATE_SLICE": _moves(on("LOM"), on("LM", 4)),
    "GATHER": _moves(on("LOM", 2), on("LO", 4)),
    "GATHER_ND": _moves(on("LOM"), on("LO", 3)),
    "SELECT": _moves(on("LO", 2), on("LO")),
    "SELECT_V2": _moves(on("LOM"), on("LOM")),
    "PAD": _moves(on("LOM", 2), on("LOM", 3), xnnpack=True),
    "PADV2": _moves(on("LOM", 2), on("LOM", 3)),
    "MIRROR_PAD": _moves(on("LOM", 2), on("LO", 3)),
    "TILE": _moves(on("LO", 3), on("L")),
    "BROADCAST_TO": _moves(on("LOM", 3), on("LOM", 3)),
    "REVERSE_V2": _moves(on("LOM", 3), on("LOM")),
    "RESIZE_NEAREST_NEIGHBOR": _moves(on("LOM", 2), on("LOM", 4)),
    "SPACE_TO_DEPTH": _moves(on("LOM", 2), _NONE, xnnpack=True),
    "DEPTH_TO_SPACE": _moves(on("LOM", 2), _NONE, xnnpack=True),
    "SPACE_TO_BATCH_ND": _moves(on("LOM", 2), on("LO", 4)),
    "BATCH_TO_SPACE_ND": _moves(on("LOM", 2), on("LO", 4)),
    "TOPK_V2": _moves(on("LO", 2), on("LO", 3)),
    # Their quantized kernels are wrong or abort at some scales, so the stored integers are compared as int32.
    **dict.fromkeys(COMPARISONS, OpSpec(on("LOM"), on("LOM"), tied=True, casts_stored=True, xnnpack=False)),
    # Only from whole numbers: they become int32 with a scale of 1, which a QUANTIZE rescales.
    "CAST": OpSpec(on("LOM"), on("LOM"), xnnpack=False),
    # These copy bytes. The planner ties each slot and each variable across subgraphs.
    "WHILE": OpSpec(on("LOM"), on("LOM"), xnnpack=False),
    "IF": OpSpec(on("LOM"), on("LOM"), xnnpack=False),
    "READ_VARIABLE": OpSpec(on("LOM"), on("LOM")),
    "ASSIGN_VARIABLE": OpSpec(on("LOM"), on("LOM")),
    # Only one that its target computes whole. Its decomposition stays float, between casts.
    "STABLEHLO_COMPOSITE": OpSpec(on("L"), on("L"), xnnpack=False),
    # It gives its range to its input and output, and disappears.
    "FAKE_QUANT": OpSpec(on("LOM"), on("LOM"), tied=True),
}

# XNNPACK takes these only in float. A model of two int8 convolutions with one of these between them takes over twice
# as long with the builtin int8 kernel as with the float one and two casts. benchmarks/ops.py measures it.
FASTER_IN_FLOAT = (
    *CLAMPS,
    *("ABS", "AVERAGE_POOL_2D", "BATCH_MATMUL", "DIV", "HARD_SWISH", "L2_NORMALIZATION", "PRELU", "RSQRT"),
    *("SQUARED_DIFFERENCE", FUNCTION),
)

# The name under which statistics hold the largest score of each row that a SOFTMAX reads.
SOFTMAX_PEAK = "peak"

# Ops that have weights but are no layers to the planner, with the axis of their weights' output channels. Where they
# compute in float, their weights are still stored narrow.
WEIGHT_AXES = {
    "CONV_3D": 4,
    "CONV_3D_TRANSPOSE": 3,
    "DEPTHWISE_CONV_2D": 3,
    **dict.fromkeys(("CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL", "EMBEDDING_LOOKUP_SPARSE"), 0),
    **dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM", "SVDF"), 0),
    **dict.fromkeys(("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN"), 0),
}
# They have integer kernels, which give wrong numbers on some runtimes.
WRONG_IN_INTEGERS = ("SIGN", "CUMSUM", "ZEROS_LIKE")


def weight_spec(op: Op) -> WeightSpec | None:
    """Where it keeps its weights, if it is a kind of layer."""
    return TABLE[op.kind].weights if op.kind in TABLE else None


def moves_values(kind: str) -> bool:
    """Whether each of the op's output values is a copy of an input value."""
    return kind in TABLE and TABLE[kind].moves


def calls_inline(op: Op) -> bool:
    """Whether the subgraphs that it calls are calibrated and quantized along with their caller."""
    return op.kind in CONTROL_FLOW or op.kind == "CALL_ONCE"
