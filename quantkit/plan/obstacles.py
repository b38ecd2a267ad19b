"""Why a node cannot run in an integer type."""

import math
from collections.abc import Mapping

from quantkit.graph import codes
from quantkit.graph.model import Op
from quantkit.kernels.affine import Range
from quantkit.ops import recurrent
from quantkit.ops.table import CASTS, FLOAT_REASONS, TABLE
from quantkit.plan.nodes import Node

NEVER_RAN = "it never ran on the samples, so its range is unknown"
_LARGEST_RANGE = 1e30


def obstacle(node: Node, dtype: str, runtime: str, ranges: Mapping[str, Range] | None) -> str:
    """Empty if there is none. Without ranges, only the graph is judged."""
    op = node.op
    if op.kind not in TABLE:
        return FLOAT_REASONS.get(
            op.kind, "it casts a type that no integer op takes" if op.kind in CASTS else "it has no integer kernel"
        )
    spec = TABLE[op.kind]
    if runtime not in spec.support(dtype).runtimes:
        return f"{runtime} has no correct {dtype} kernel for it"
    if spec.weights and not node.layer and not spec.tied:
        return "its weights or its bias are not constants"
    if spec.least_output_scale and len(node.reads) < (2 if op.kind in ("MUL", "BATCH_MATMUL") else 1):
        return "its inputs are not all float, though its output is declared so"
    if node.layer and not node.layer.is_lookup and not node.activations:
        return "its input is a constant"
    if any(read.tensor.is_variable for read in node.reads):
        return "it reads the state of another op"
    if op.kind in recurrent.FUSED and (reason := _recurrent_obstacle(op, runtime)):
        return reason
    return "" if ranges is None else _range_obstacle(node, ranges)


def _range_obstacle(node: Node, ranges: Mapping[str, Range]) -> str:
    op = node.op
    keys = [tensor.key for tensor in (*(read.tensor for read in node.reads), *node.writes)]
    if op.kind in recurrent.FUSED:
        keys.append(recurrent.inner_key(op.output.key, "cell" if op.kind == recurrent.LSTM else "state"))
    if not all(key in ranges for key in keys):
        return NEVER_RAN
    if not all(math.isfinite(end) and abs(end) < _LARGEST_RANGE for key in keys for end in ranges[key]):
        return "it reads or writes values that are infinite, or nearly so"
    if op.kind == "DIV" and (divisor := ranges[op.input(1).key]).low < 0 < divisor.high:
        return "its divisor crosses zero, which is an error in the integer kernel"
    if op.kind == "DIV" and op.input(1).data is not None:
        return "it divides by zero"
    if op.kind == recurrent.LSTM and ranges[keys[-1]].peak > 2 ** (15 + recurrent.CELL_EXPONENTS[1]):
        return "its cell exceeds 64, the most that the integer kernel holds"
    return ""


def _recurrent_obstacle(op: Op, runtime: str) -> str:
    if not recurrent.has_float_constants(op):
        return "its weights are not float constants"
    if op.kind == recurrent.SVDF:
        return "" if op.activation == codes.RELU else "the integer kernel supports only RELU"
    if op.activation != codes.TANH or op.options.get("diagonalRecurrentTensors"):
        return "the integer kernel supports only TANH cells with full recurrent weights"
    cells, outputs = (op.input(slot).shape[-1] for slot in (recurrent.CELL_STATE, recurrent.OUTPUT_STATE))
    if cells != outputs and any(map(op.optional, recurrent.PEEPHOLES)):
        return "the integer kernel gives wrong numbers for peepholes together with a projection"
    extras = (*recurrent.PEEPHOLES, recurrent.PROJECTION, *recurrent.LAYER_NORMS)
    if runtime == "micro" and (any(map(op.optional, extras)) or not op.optional(recurrent.INPUT_WEIGHTS[0])):
        return "micro runs no LSTM with peepholes, a projection, a layer norm or coupled gates"
    return ""
