"""Which of a tensor's values its readers can tell apart. Clipping the others changes no result."""

import math
from collections.abc import Mapping

import numpy as np

from quantkit.analysis.gates import gate_floors
from quantkit.calibration.statistics import Observed
from quantkit.graph.model import Op, Tensor
from quantkit.kernels import Array
from quantkit.kernels.affine import EVERYTHING, Range, hull
from quantkit.ops.recurrent import inner_key
from quantkit.ops.table import SOFTMAX_PEAK, TABLE, moves_values
from quantkit.passes.trained import cast_affine, trained_range
from quantkit.plan.nodes import Network, Node

# The length assumed for rows whose length may change. The margin grows only with its logarithm.
_LONG_ROW = 4096
# A softmax with a smaller beta gives all scores the same weight, and one of zero would divide by zero here.
_MIN_BETA = 1e-6


def visible_ranges(
    network: Network, dtypes: Mapping[Node, str], observed: Mapping[str, Observed]
) -> dict[Tensor, Range]:
    """For each activation, the range beyond which no reader's output changes. It works back from the outputs.

    `dtypes` are the integer types that the readers run in. A reader without one tells all values apart.
    """
    visible: dict[Tensor, Range] = {}
    for tensor in reversed(network.activations):
        readers = network.readers[tensor]
        if (floors := gate_floors(tensor, network.edges)) is not None:
            visible[tensor] = Range(_lowest_open(floors, observed.get(tensor.key)), math.inf)
        elif tensor in network.outputs or not readers:
            visible[tensor] = EVERYTHING
        else:
            visible[tensor] = hull(_visible_to(reader, dtypes.get(reader), visible, observed) for reader in readers)
    return visible


def _lowest_open(floors: Array, seen: Observed | None) -> float:
    """The lowest value at which a gate is still open. A channel that never nears its floor needs no room for it."""
    if seen is None or seen.channels is None or not seen.channels.is_finite:
        return float(floors.min())
    lows = np.minimum(seen.channels.low, (seen.held_channels or seen.channels).low)
    return float(np.maximum(floors, lows).min())


def _visible_to(
    reader: Node, dtype: str | None, visible: Mapping[Tensor, Range], observed: Mapping[str, Observed]
) -> Range:
    op = reader.op
    if given := given_range(op):
        return given
    if dtype is None:
        return EVERYTHING
    if op.kind == "SOFTMAX" and (peak := observed.get(inner_key(op.output.key, SOFTMAX_PEAK))):
        # Far enough below every row's largest value, a score gets no weight.
        return Range(peak.range.low - softmax_margin(op, dtype), math.inf)
    # TOPK_V2 moves values too, but its indices depend on the order of all of them.
    if moves_values(op.kind) and reader.writes and op.kind != "TOPK_V2":
        return hull(visible.get(tensor, EVERYTHING) for tensor in reader.writes)
    return TABLE[op.kind].visible.get(dtype, EVERYTHING)


def given_range(op: Op) -> Range | None:
    """The range that training, or an earlier quantizer, fixed at this op."""
    if op.kind == "FAKE_QUANT":
        return trained_range(op)
    affine = cast_affine(op)
    return affine.range if affine else None


def softmax_margin(softmax: Op, dtype: str) -> float:
    """How far below a row's largest score all the others together weigh under half a step."""
    last_axis = softmax.input(0).dimensions[-1:] or (1,)
    length = _LONG_ROW if last_axis == (-1,) else max(last_axis[0], 1)
    half_steps = 2 / TABLE["SOFTMAX"].fixed[dtype].scale
    return math.log(length * half_steps) / max(softmax.options.get("beta", 1.0), _MIN_BETA)
