"""The ops that TFLite Micro has, and the types and operands that it takes them with. The tests run these claims."""

from quantkit.analysis.axes import depends_on_values
from quantkit.graph.codes import SHAPE_READERS
from quantkit.graph.lookup_tables import DECODE
from quantkit.graph.model import Edges, Op, Tensor
from quantkit.ops.table import CASTS, COMPARISONS, CONTROL_FLOW, VARIABLE_ACCESS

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
# The custom ops that come with Micro, by how their names start.
CUSTOM_OPS = ("TFLite_Detection_PostProcess", "CIRCULAR_BUFFER", "Signal", DECODE)
# Micro has no releases, and board packages carry whatever copy they took. One from early 2023 lacks these.
RECENT_OPS = ("BATCH_MATMUL", "DYNAMIC_UPDATE_SLICE", "EMBEDDING_LOOKUP", "REDUCE_ALL", "REDUCE_MIN", "REVERSE_V2")

_FOR_EVERY_TYPE = "BROADCAST_TO RESHAPE REVERSE_V2 SQUEEZE"
# For values that are neither float nor quantized, Micro has far fewer kernels than LiteRT.
_PLAIN_KERNELS = {
    "int32": f"""{_FOR_EVERY_TYPE} {" ".join(COMPARISONS)} ADD BROADCAST_ARGS CAST CONCATENATION DIV
        DYNAMIC_UPDATE_SLICE FILL MAXIMUM MINIMUM MUL PACK PAD PADV2 SLICE SPLIT SPLIT_V SQUARED_DIFFERENCE
        STRIDED_SLICE SUB UNPACK ZEROS_LIKE""",
    "int64": f"{_FOR_EVERY_TYPE} {' '.join(COMPARISONS)} BROADCAST_ARGS CONCATENATION MAXIMUM MINIMUM PACK ZEROS_LIKE",
    "bool": f"""{_FOR_EVERY_TYPE} CAST CONCATENATION EQUAL LOGICAL_AND LOGICAL_NOT LOGICAL_OR NOT_EQUAL REDUCE_ALL
        SLICE STRIDED_SLICE""",
    "uint8": _FOR_EVERY_TYPE,
}
PLAIN_KERNELS = {dtype: frozenset(kinds.split()) for dtype, kinds in _PLAIN_KERNELS.items()}
# These copy or convert whatever they are given.
_UNTYPED = (*CASTS, *CONTROL_FLOW, *SHAPE_READERS, *VARIABLE_ACCESS, "CUSTOM")
# The operands that Micro reads as it loads a model, before anything is computed.
READ_AT_LOAD = {
    "BROADCAST_TO": (1,),
    "EXPAND_DIMS": (1,),
    "FILL": (0,),
    "PAD": (1,),
    "PADV2": (1,),
    "RESIZE_BILINEAR": (1,),
    "RESIZE_NEAREST_NEIGHBOR": (1,),
    "STRIDED_SLICE": (1, 2, 3),
}
# The operands that may be computed, as long as they give the size that the file stores.
_SIZES = {"RESHAPE": 1, "SLICE": 2}


def loading_limits(op: Op, edges: Edges) -> str:
    """Why Micro cannot run an op that it has, whether or not its real values are quantized."""
    for tensor in _typed(op):
        if not tensor.quantization and op.kind not in PLAIN_KERNELS.get(tensor.dtype, MICRO_OPS):
            return f"the runtime has no {tensor.dtype} kernel for it"
    for position in READ_AT_LOAD.get(op.kind, ()):
        if (operand := op.optional(position)) and operand.data is None:
            return f"the runtime needs its input {position} to be a constant"
    if (size := op.optional(_SIZES.get(op.kind))) and not op.output.is_static and depends_on_values(size, edges):
        return "the size of its result changes from call to call, and the runtime fixes every size as it loads"
    return ""


def _typed(op: Op) -> list[Tensor]:
    """The tensors by whose types its kernel is chosen. Indices count only if they are not the usual int32."""
    if op.kind in _UNTYPED or not op.outputs:
        return []
    if op.kind == "CAST":
        return [op.input(0), op.output]
    values = op.input(0) if op.kind in (*COMPARISONS, "ARG_MAX", "ARG_MIN") else op.output
    indices = op.operands[1:] if op.kind in ("GATHER", "GATHER_ND") else op.outputs
    return [values, *(tensor for tensor in indices if tensor.dtype == "int64")]
