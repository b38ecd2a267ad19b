"""The rule for nodes that cannot run in the integer type that was asked for."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from quantkit.graph import codes
from quantkit.graph.functions import FUNCTION, results_on_grid
from quantkit.graph.model import Op
from quantkit.kernels.affine import Range, covering
from quantkit.ops import recurrent
from quantkit.ops.layers import stored_format
from quantkit.ops.table import CASTS, COMPARISONS, TABLE, WRONG_IN_INTEGERS
from quantkit.plan.decisions import Decision, Situation
from quantkit.plan.nodes import Network, Node
from quantkit.plan.reasons import Cause, Reason, because
from quantkit.targets.target import Target

# Scales are float32, and kernels multiply two of them, so a range beyond this is as good as infinite.
MAX_RANGE = 1e30
# If one step of its input can move a function by this share of its range, the result has only three bits.
_MAX_TABLE_STEP = 1 / 8
_WHOLE_TYPES = ("bool", "int8", "uint8", "int16", "int32", "int64")


def missing_kernels(situation: Situation) -> Iterator[Decision]:
    """Such a node is float. Where integers are insisted on, it takes the other integer type if that one runs."""
    for node, asked in situation.dtypes.items():
        if node.op.kind in CASTS or not (cause := obstacle(node, asked, situation)):
            continue
        other = "int8" if asked == "int16" else "int16"
        other_runs = situation.insists and not obstacle(node, other, situation)
        yield Decision([node], other if other_runs else "float", cause)


def obstacle(node: Node, dtype: str, situation: Situation) -> Cause | None:
    """The first thing that keeps the node from running in this type."""
    op = node.op
    if op.kind not in TABLE:
        return because(why_not_in_table(op.kind))
    if refusal := situation.target.op_refusal(op, dtype):
        return because(Reason.TARGET_REFUSES_OP, refusal=refusal)
    reason = _graph_obstacle(node, situation.network)
    if reason is None and situation.ranges is not None:
        reason = _range_obstacle(node, situation.ranges)
    reason = reason or _stored_weights_obstacle(node, dtype, situation.target)
    return because(reason, precision=dtype) if reason else None


def _graph_obstacle(node: Node, network: Network) -> Reason | None:
    op = node.op
    spec = TABLE[op.kind]
    if op.kind == "CAST" and not (op.output.is_float and op.input(0).dtype in _WHOLE_TYPES):
        return Reason.CAST_FROM_FLOAT
    if op.kind in COMPARISONS and op in network.loop_conditions:
        return Reason.LOOP_CONDITION
    if op.kind in COMPARISONS and not node.activations:
        return Reason.CONSTANT_INPUT
    if spec.weights and not node.layer and not spec.tied:
        return Reason.COMPUTED_WEIGHTS
    if spec.least_output_scale and len(node.reads) < spec.float_inputs:
        return Reason.MIXED_INPUTS
    if node.multiplies and not node.activations:
        return Reason.CONSTANT_INPUT
    if any(read.tensor.is_variable for read in node.reads):
        return Reason.FOREIGN_STATE
    if op.kind == "SUM" and op.input(0) in network.may_be_empty:
        return Reason.EMPTY_SUM
    return _recurrent_obstacle(op) if op.kind in recurrent.FUSED else None


def why_not_in_table(kind: str) -> Reason:
    if kind in WRONG_IN_INTEGERS:
        return Reason.WRONG_KERNEL
    return Reason.CUSTOM_OP if kind == "CUSTOM" else Reason.NO_KERNEL


def _recurrent_obstacle(op: Op) -> Reason | None:
    if not recurrent.has_float_constants(op):
        return Reason.RECURRENT_WEIGHTS
    if op.kind == recurrent.SVDF:
        return None if op.activation == codes.RELU else Reason.SVDF_ACTIVATION
    if op.activation != codes.TANH or op.options.get("diagonalRecurrentTensors"):
        return Reason.LSTM_CELL_KIND
    cells = op.input(recurrent.CELL_STATE).shape[-1]
    outputs = op.input(recurrent.OUTPUT_STATE).shape[-1]
    if cells != outputs and any(map(op.optional, recurrent.PEEPHOLES)):
        return Reason.LSTM_PEEPHOLES
    return None


def _range_obstacle(node: Node, ranges: Mapping[str, Range]) -> Reason | None:
    op = node.op
    keys = [read.tensor.key for read in node.reads] + [tensor.key for tensor in node.writes]
    if op.kind in recurrent.FUSED:
        keys.append(recurrent.inner_key(op.output.key, "cell" if op.kind == recurrent.LSTM else "state"))
    if not all(key in ranges for key in keys):
        return Reason.NEVER_RAN
    if not all(math.isfinite(end) and abs(end) < MAX_RANGE for key in keys for end in ranges[key]):
        return Reason.INFINITE_VALUES
    if op.kind == "DIV":
        divisor = ranges[op.input(1).key]
        if divisor.low < 0 < divisor.high:
            return Reason.DIVISOR_CROSSES_ZERO
        if op.input(1).data is not None:  # The passes made a MUL of every other division by a constant.
            return Reason.DIVISION_BY_ZERO
    if op.kind == FUNCTION and _outruns_a_table(op, ranges[op.input(0).key]):
        return Reason.COARSE_TABLE
    if op.kind == recurrent.LSTM and ranges[recurrent.inner_key(op.output.key, "cell")].peak > recurrent.MAX_CELL:
        return Reason.LSTM_CELL_SIZE
    return None


def _outruns_a_table(function: Op, inputs: Range) -> bool:
    results = results_on_grid(function, covering(inputs, "int8"))
    return bool(np.abs(np.diff(results)).max() > _MAX_TABLE_STEP * np.ptp(results))


def _stored_weights_obstacle(node: Node, dtype: str, target: Target) -> Reason | None:
    """Weights that came quantized keep their form, so the kernel must take that."""
    layer = node.layer
    if layer is None or layer.weights.is_float:
        return None
    stored = stored_format(layer.weights)
    is_taken = not layer.is_lookup and stored and not target.weights_refusal(layer, dtype, stored)
    return None if is_taken else Reason.STORED_FORM
