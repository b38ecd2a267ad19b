"""The range to quantize for each tensor: what was seen, less what no consumer can tell apart."""

import math
from collections.abc import Mapping
from functools import reduce

import numpy as np

from quantkit.calibration.ranges import choose_range
from quantkit.calibration.statistics import Observed
from quantkit.graph.model import Op, Tensor
from quantkit.kernels.affine import Range
from quantkit.ops.recurrent import inner_key
from quantkit.ops.table import SOFTMAX_PEAK, TABLE, moves_values
from quantkit.passes.trained import trained_range
from quantkit.plan.nodes import Network, Node
from quantkit.plan.requests import Request
from quantkit.plan.sentinels import saturate_bounds, saturate_sentinels, softmax_margin
from quantkit.targets.xnnpack import gate_floors

_EVERYTHING = Range(-math.inf, math.inf)
# A clipped value does more harm than its squared error says, since large values tend to be the ones that matter.
_CLIP_COST = 4.0


def given_range(op: Op) -> Range | None:
    """The range that training, or an earlier quantizer, fixed at this op."""
    if op.kind == "FAKE_QUANT":
        return trained_range(op)
    affine = op.output.affine if op.kind == "QUANTIZE" else op.input(0).affine if op.kind == "DEQUANTIZE" else None
    return affine.range if affine else None


def exact_ranges(network: Network, observed: Mapping[str, Observed]) -> dict[str, Range]:
    """Extremes by key, of constants too, with gaps filled from what the graph itself says."""
    ranges = {key: seen.range for key, seen in observed.items()}
    for tensor in network.outputs:
        if tensor.is_float and tensor.data is not None and tensor.key not in ranges:
            ranges[tensor.key] = Range(float(tensor.data.min(initial=0)), float(tensor.data.max(initial=0)))
    for node in network.nodes:
        for tensor in (read.tensor for read in node.reads if read.tensor.data is not None):
            values = tensor.values if tensor.size else np.zeros(1)
            ranges[tensor.key] = Range(float(values.min()), float(values.max()))
    if observed:
        _fill_moved_values(network, ranges)
    else:
        _infer(network, ranges)
    saturate_bounds(network, ranges)
    saturate_sentinels(network, ranges)
    return ranges


def _fill_moved_values(network: Network, ranges: dict[str, Range]) -> None:
    """Saved statistics lack the tensors that only this run's passes made. Those hold the values of their neighbours."""
    movers = [node for node in network.nodes if moves_values(node.op.kind) and node.activations]
    for node in movers:
        sources = [ranges.get(read.tensor.key) for read in node.reads]
        if all(sources):
            for tensor in node.writes:
                ranges.setdefault(tensor.key, reduce(Range.union, filter(None, sources)))
    for node in movers:
        if node.op.kind == "RESHAPE" and node.op.output.key in ranges:
            ranges.setdefault(node.op.input(0).key, ranges[node.op.output.key])


def _infer(network: Network, ranges: dict[str, Range]) -> None:
    for node in network.nodes:
        if given := given_range(node.op):
            ranges |= {tensor.key: given for tensor in node.activations if tensor.key not in ranges}
            ranges |= {tensor.key: given for tensor in node.writes}
    for node in network.nodes:
        known = [ranges.get(read.tensor.key) for read in node.reads]
        fixed = TABLE[node.op.kind].fixed.get("int8") if node.op.kind in TABLE else None
        if fixed or (node.tied and known and all(known)):
            result = fixed.range if fixed else Range(min(r.low for r in known if r), max(r.high for r in known if r))
            ranges |= {tensor.key: result for tensor in node.writes if tensor.key not in ranges}
    for node in reversed(network.nodes):
        if node.tied and len(node.writes) == 1 and (later := ranges.get(node.writes[0].key)):
            ranges |= {tensor.key: later for tensor in node.activations if tensor.key not in ranges}


def chosen_ranges(
    network: Network,
    observed: Mapping[str, Observed],
    exact: Mapping[str, Range],
    dtypes: Mapping[Node, str],
    requests: Mapping[Op, Request],
    method: str,
) -> dict[str, Range]:
    ranges = dict(exact)
    visible: dict[Tensor, Range] = {}
    tensors = [tensor for subgraph in network.entries for tensor in subgraph.inputs if tensor.is_float]
    for tensor in reversed([*tensors, *network.writer]):
        readers, writer = network.readers[tensor], network.writer.get(tensor)
        seen = [_visible_to(reader, dtypes.get(reader), visible, observed) for reader in readers]
        everything = tensor in network.outputs or not seen
        visible[tensor] = _EVERYTHING if everything else Range(min(r.low for r in seen), max(r.high for r in seen))
        if (floors := gate_floors(tensor, network.edges)) is not None:
            visible[tensor] = Range(float(floors.min()), math.inf)
        types = {dtypes.get(node) for node in (writer, *readers) if node}
        if tensor.key not in ranges or types == {None}:
            continue
        own_method = (writer and requests[writer.op].ranges) or method
        if tensor.key in observed and own_method != "minmax":
            steps = 255 if "int8" in types else 65535
            seen_range = ranges[tensor.key].within(visible[tensor])
            ranges[tensor.key] = choose_range(
                Observed(seen_range, observed[tensor.key].histogram), own_method, steps, _CLIP_COST
            )
        ranges[tensor.key] = ranges[tensor.key].within(visible[tensor])
    return ranges


def _visible_to(
    reader: Node, dtype: str | None, visible: Mapping[Tensor, Range], observed: Mapping[str, Observed]
) -> Range:
    op = reader.op
    if given := given_range(op):
        return given
    if dtype is None:
        return _EVERYTHING
    if op.kind == "SOFTMAX" and (peak := observed.get(inner_key(op.output.key, SOFTMAX_PEAK))):
        # Far enough below every row's largest value, a score gets no weight.
        return Range(peak.range.low - softmax_margin(op, dtype), math.inf)
    if moves_values(op.kind) and reader.writes:
        later = [visible.get(tensor, _EVERYTHING) for tensor in reader.writes]
        return Range(min(r.low for r in later), max(r.high for r in later))
    return TABLE[op.kind].visible.get(dtype, _EVERYTHING)
