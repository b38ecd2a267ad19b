"""The oldest runtime release that has every op version of a model."""

from quantkit.graph.model import Model

METADATA_NAME = "min_runtime_version"
Release = tuple[int, ...]
_FIRST_RELEASE = (1, 5, 0)
# The converter pads the release to this many bytes.
_PADDED_LENGTH = 16

# Ops with a single version, by the release that brought them.
_UNCHANGED_SINCE = {
    "1.5": "EMBEDDING_LOOKUP_SPARSE HASHTABLE_LOOKUP L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LSH_PROJECTION "
    "RELU_N1_TO_1 RESHAPE SKIP_GRAM",
    "1.8": "PRELU",
    "1.9": "FLOOR NEG SIN",
    "1.10": "EXPAND_DIMS POW SHAPE",
    "1.11": "LOGICAL_AND LOGICAL_NOT LOGICAL_OR ONE_HOT REDUCE_ANY",
    "1.12": "SQUARE ZEROS_LIKE",
    "1.14": "ADD_N CEIL COS ELU MATRIX_DIAG MATRIX_SET_DIAG RANK REVERSE_SEQUENCE ROUND UNIQUE",
    "1.15": "HARD_SWISH IF WHILE",
    "2.1": "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND",
    "2.2": "DENSIFY SEGMENT_SUM",
    "2.4": "CUMSUM",
    "2.5": "CALL_ONCE COMPLEX_ABS CONV_3D HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE IMAG REAL RFFT2D",
    "2.6": "ASSIGN_VARIABLE BROADCAST_ARGS CONV_3D_TRANSPOSE READ_VARIABLE REDUCE_ALL VAR_HANDLE",
    "2.8": "BUCKETIZE MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM",
    "2.10": "ATAN2 RELU_0_TO_1 UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM",
    "2.11": "UNSORTED_SEGMENT_MIN",
    "2.13": "BITCAST BITWISE_XOR RIGHT_SHIFT",
    "2.15": "DILATE REDUCE_WINDOW STABLEHLO_RNG_BIT_GENERATOR STABLEHLO_SCATTER",
    "2.16": "STABLEHLO_ADD STABLEHLO_GATHER STABLEHLO_MAXIMUM STABLEHLO_MINIMUM STABLEHLO_MULTIPLY STABLEHLO_PAD "
    "STABLEHLO_REDUCE_WINDOW",
    "2.17": "STABLEHLO_AND STABLEHLO_CASE STABLEHLO_CBRT STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT",
}
# The release that introduced version 1, 2, ... of each op, in the TensorFlow numbering that LiteRT keeps for this.
FIRST_RELEASES: dict[str, str] = {
    **{kind: release for release, kinds in _UNCHANGED_SINCE.items() for kind in kinds.split()},
    "ABS": "1.13 2.4 2.5 2.6 2.12",
    "ADD": "1.5 1.14 2.4 2.6 2.13",
    "ARG_MAX": "1.9 1.14 2.9",
    "ARG_MIN": "1.9 1.14 2.9",
    "AVERAGE_POOL_2D": "1.5 1.14 2.3",
    "BATCH_MATMUL": "2.3 2.3 2.4 2.5",
    "BATCH_TO_SPACE_ND": "1.6 1.14 2.3 2.12",
    "BIDIRECTIONAL_SEQUENCE_LSTM": "1.14 1.14 1.14",
    "BIDIRECTIONAL_SEQUENCE_RNN": "1.14 1.14 2.3",
    "BROADCAST_TO": "2.5 2.5 2.5",
    "CAST": "1.5 2.7 2.8 2.9 2.12 2.15 2.17 2.21",
    "CONCATENATION": "1.5 1.14 2.3 2.14 2.21",
    "CONV_2D": "1.5 1.14 1.14 2.3 2.4 2.9 2.11 2.15",
    "DEPTHWISE_CONV_2D": "1.5 1.12 1.14 2.2 2.3 2.3 2.11",
    "DEPTH_TO_SPACE": "2.1 2.5",
    "DEQUANTIZE": "1.13.1 1.14 1.15 2.2 2.7 2.18 2.21 2.22",
    "DIV": "1.6 2.3",
    "DYNAMIC_UPDATE_SLICE": "2.9 2.17 2.19 2.20 2.21",
    "EMBEDDING_LOOKUP": "1.13 1.14 1.14 2.18 2.21",
    "EQUAL": "1.14 1.14 2.3 2.13 2.21",
    "EXP": "1.7 2.12",
    "FAKE_QUANT": "1.5 1.10",
    "FILL": "1.13 2.3 2.5 2.12",
    "FLOOR_DIV": "1.14 1.14 2.13",
    "FLOOR_MOD": "1.13 2.13",
    "FULLY_CONNECTED": "1.5 1.10 1.14 1.14 2.0 2.1 2.3 2.3 2.3 2.11 2.15 2.17 2.18 2.21",
    "GATHER": "1.6 1.14 1.15 2.4 2.5 2.13 2.15",
    "GATHER_ND": "1.14 2.3 2.5 2.13 2.16",
    "GELU": "2.9 2.9",
    "GREATER": "1.14 1.14",
    "GREATER_EQUAL": "1.14 1.14 2.13",
    "L2_NORMALIZATION": "1.5 1.14",
    "LEAKY_RELU": "1.13.1 2.3",
    "LESS": "1.14 1.14 2.13",
    "LESS_EQUAL": "1.14 1.14",
    "LOG": "1.14 2.15",
    "LOGISTIC": "1.14 1.14 2.3",
    "LOG_SOFTMAX": "1.14 1.14",
    "LSTM": "1.7 1.10 1.14 2.3",
    "MAXIMUM": "1.14 1.14 2.3 2.3",
    "MAX_POOL_2D": "1.5 1.14 2.3",
    "MEAN": "1.6 1.14 2.4",
    "MINIMUM": "1.14 1.14 2.3 2.3",
    "MIRROR_PAD": "1.13.1 2.3 2.12",
    "MUL": "1.5 1.14 1.15 2.3 2.6 2.11 2.13",
    "NOT_EQUAL": "1.14 1.14 2.3 2.21",
    "PACK": "1.11 1.14 2.3 2.13",
    "PAD": "1.5 1.14 2.4 2.6 2.20",
    "PADV2": "1.9 1.14 2.4 2.6 2.20",
    "QUANTIZE": "1.14 1.15 2.7 2.21 2.21 2.21",
    "RANGE": "1.13 2.14",
    "REDUCE_MAX": "1.11 1.14 2.5",
    "REDUCE_MIN": "1.11 1.14 2.5",
    "REDUCE_PROD": "1.11 2.6",
    "RELU": "1.5 2.1 2.5",
    "RELU6": "1.5 1.14 2.5",
    "RESIZE_BILINEAR": "1.7 1.14 2.2 2.5",
    "RESIZE_NEAREST_NEIGHBOR": "1.13.1 1.14 2.3 2.4",
    "REVERSE_V2": "1.14 2.2 2.5",
    "RNN": "1.5 1.14 2.3",
    "RSQRT": "1.10 2.5 2.15",
    "SELECT": "1.14 1.14 2.12 2.12",
    "SELECT_V2": "2.2 2.12",
    "SIGN": "2.11 2.12",
    "SLICE": "1.14 1.14 1.14 2.4 2.5 2.14 2.21",
    "SOFTMAX": "1.5 1.14 2.3",
    "SPACE_TO_BATCH_ND": "1.6 1.14 2.3 2.12",
    "SPACE_TO_DEPTH": "1.5 1.14",
    "SPARSE_TO_DENSE": "1.9 1.14 1.15",
    "SPLIT": "1.5 1.14 1.14 2.3",
    "SPLIT_V": "1.13.1 2.3",
    "SQRT": "1.10 2.21",
    "SQUARED_DIFFERENCE": "1.13.1 2.5",
    "SQUEEZE": "1.6 2.5",
    "STRIDED_SLICE": "1.6 1.14 2.1 2.2 2.5 2.6 2.14 2.14",
    "SUB": "1.6 1.14 2.3 2.4 2.4",
    "SUM": "1.10 1.15",
    "SVDF": "1.5 1.14 2.2 2.3",
    "TANH": "1.14 1.14 2.3",
    "TILE": "1.10.1 2.2 2.8",
    "TOPK_V2": "1.7 1.14 2.13",
    "TRANSPOSE": "1.6 1.14 1.15 2.3 2.4 2.12 2.14.4",
    "TRANSPOSE_CONV": "1.9 2.2 2.3 2.13 2.15",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "1.13.1 1.14 2.3 2.12",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "1.14 1.14 2.3",
    "UNPACK": "1.11 1.14 2.2 2.3 2.22",
    "WHERE": "1.14 2.8",
}


def parse_release(release: str) -> Release:
    """Always three numbers, so that 2.14 and 2.14.0 are equal."""
    numbers = [int(part) for part in release.split(".") if part.isdecimal()]
    return (*numbers, 0, 0, 0)[:3]


def highest_version(kind: str, release: Release) -> int:
    """The last version of the op that this release has; 0 if it lacks the op."""
    return sum(parse_release(first) <= release for first in FIRST_RELEASES.get(kind, "").split())


def stamp_min_runtime_version(model: Model) -> None:
    """Write that release into the model's metadata, in place of any that the source file named."""
    stamped = [
        parse_release(value.rstrip(b"\0").decode("ascii", "replace"))
        for name, value in model.metadata
        if name == METADATA_NAME
    ]
    needed = []
    for kind, version in {(op.kind, op.version) for op in model.ops() if op.kind != "CUSTOM"}:
        releases = FIRST_RELEASES.get(kind, "").split()
        needed += [parse_release(release) for release in releases[:version]]
        if version > len(releases):  # An op that this table does not know: the file's own claim is the best there is.
            needed += stamped
    value = ".".join(map(str, max(needed, default=_FIRST_RELEASE))).encode().ljust(_PADDED_LENGTH, b"\0")
    model.metadata = [(METADATA_NAME, value), *(entry for entry in model.metadata if entry[0] != METADATA_NAME)]
