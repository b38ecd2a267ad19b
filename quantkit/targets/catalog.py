"""The devices that a model can be written for."""

from collections.abc import Mapping
from dataclasses import dataclass

from quantkit.ops.releases import Release

_MICRO_OPS = """
    ABS ADD ADD_N ARG_MAX ARG_MIN ASSIGN_VARIABLE AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND BROADCAST_ARGS
    BROADCAST_TO CALL_ONCE CAST CEIL CONCATENATION CONV_2D COS CUMSUM DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE DIV
    DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP EQUAL EXP EXPAND_DIMS FILL FLOOR FLOOR_DIV FLOOR_MOD FULLY_CONNECTED
    GATHER GATHER_ND GREATER GREATER_EQUAL HARD_SWISH IF L2_NORMALIZATION L2_POOL_2D LEAKY_RELU LESS LESS_EQUAL LOG
    LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL NEG
    NOT_EQUAL PACK PAD PADV2 PRELU QUANTIZE READ_VARIABLE REDUCE_ALL REDUCE_MAX REDUCE_MIN RELU RELU6 RESHAPE
    RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT SELECT_V2 SHAPE SIN SLICE SOFTMAX SPACE_TO_BATCH_ND
    SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM SVDF TANH TRANSPOSE
    TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK VAR_HANDLE WHILE ZEROS_LIKE
"""
MICRO_OPS = frozenset(_MICRO_OPS.split())
_NPU_INT16_OPS = """
    ABS ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D EXPAND_DIMS FULLY_CONNECTED LEAKY_RELU LOGISTIC
    MAXIMUM MAX_POOL_2D MEAN MINIMUM MUL PACK PAD PADV2 RELU RELU6 RESHAPE RESIZE_NEAREST_NEIGHBOR RSQRT SLICE SOFTMAX
    SPLIT SPLIT_V SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM TANH TRANSPOSE TRANSPOSE_CONV UNPACK
"""
_NPU_INT8_OPS = f"""
    {_NPU_INT16_OPS} ARG_MAX BATCH_MATMUL ELU HARD_SWISH MIRROR_PAD PRELU REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR
    UNIDIRECTIONAL_SEQUENCE_LSTM
"""


@dataclass(frozen=True)
class Target:
    runtime: str
    """Whose column of the op table applies, and which runtime verifies the result."""
    prefers_integers: bool = False
    """Whether inputs and outputs default to integers, and every op that can be integer is."""
    xnnpack: bool = False
    """Whether integer ops that XNNPACK does not take are slow there."""
    release: Release | None = None
    """If it is an old release: it lacks every op version that came later."""
    ops: frozenset[str] | None = None
    """If it has only some builtin ops, which the application registers one by one."""
    one_signature: bool = False
    weight_bits: tuple[int, ...] = (8, 4, 2)
    """The widths that its tools accept, whatever the kernels could run."""
    uncompilable: tuple[tuple[str, str], ...] = ()
    """The ops and types that its compiler fails on."""
    npu_ops: Mapping[str, frozenset[str]] | None = None
    """By type, the ops that Vela places on the NPU if their shapes allow."""


TARGETS = {
    "litert": Target("litert", xnnpack=True),
    "tflite-runtime": Target("tflite-runtime", release=(2, 14, 0)),
    "micro": Target("micro", prefers_integers=True, ops=MICRO_OPS, one_signature=True),
    "ethos-u": Target(
        "micro",
        prefers_integers=True,
        ops=MICRO_OPS,
        one_signature=True,
        weight_bits=(8,),
        uncompilable=(("PRELU", "int16"),),
        npu_ops={"int8": frozenset(_NPU_INT8_OPS.split()), "int16": frozenset(_NPU_INT16_OPS.split())},
    ),
}
