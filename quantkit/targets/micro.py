"""TFLite Micro, on a microcontroller's CPU."""

from quantkit.graph.model import Model, Op
from quantkit.ops import recurrent
from quantkit.targets.deployment import Deployment, Findings, Trial
from quantkit.targets.target import Target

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


def _op_limits(op: Op, dtype: str) -> str:
    if op.kind != recurrent.LSTM:
        return ""
    extras = (*recurrent.PEEPHOLES, recurrent.PROJECTION, *recurrent.LAYER_NORMS)
    has_coupled_gates = op.optional(recurrent.INPUT_WEIGHTS[0]) is None
    if has_coupled_gates or any(map(op.optional, extras)):
        return "micro runs no LSTM with peepholes, a projection, a layer norm or coupled gates"
    return ""


def op_types(model: Model) -> tuple[str, ...]:
    """The ops that an application must register to run the model."""
    return tuple(sorted({op.type for op in model.ops()}))


def _examine(trial: Trial) -> Findings:
    arena_bytes = trial.facts_from("micro").get("arena_bytes")
    return Findings(Deployment(ops_to_register=op_types(trial.graph), arena_bytes=arena_bytes))


TARGET = Target(
    name="micro",
    runtime="micro",
    op_limits=_op_limits,
    prefers_integers=True,
    expands_weights_once=False,
    ops=MICRO_OPS,
    one_signature=True,
    examine=_examine,
)
