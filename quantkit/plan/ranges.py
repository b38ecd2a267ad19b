"""The range to quantize for each tensor: what was seen, less what no consumer can tell apart."""

from collections.abc import Iterable, Mapping

import numpy as np

from quantkit.calibration.ranges import choose_range
from quantkit.calibration.statistics import Observed
from quantkit.graph.codes import ACTIVATION_LIMITS
from quantkit.graph.model import Op, Tensor
from quantkit.graph.traversal import closure
from quantkit.kernels.affine import EVERYTHING, Range, combined, hull, step_count
from quantkit.ops.table import TABLE, moves_values
from quantkit.plan.nodes import Network, Node
from quantkit.plan.requests import OpRequest
from quantkit.plan.sentinels import saturate_bounds, saturate_sentinels
from quantkit.plan.visibility import given_range, visible_ranges

# A clipped value does more harm than its squared error says, since large values tend to be the ones that matter.
_CLIP_COST = 4.0
_RANKING_OPS = ("SOFTMAX", "LOG_SOFTMAX", "ARG_MAX", "TOPK_V2")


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
        _fill_new_tensors(network, ranges)
    else:
        _infer(network, ranges)
    saturate_bounds(network, ranges)
    saturate_sentinels(network, ranges)
    return ranges


def _fill_new_tensors(network: Network, ranges: dict[str, Range]) -> None:
    """Saved statistics lack the tensors that only this run's passes made. Their neighbours' ranges bound them."""
    for node in network.nodes:
        sources = [ranges[read.tensor.key] for read in node.reads if read.tensor.key in ranges]
        if node.activations and len(sources) == len(node.reads) and (bounds := _bounds(node.op, sources)):
            _fill(ranges, node.writes, bounds)
    for node in network.nodes:
        if node.op.kind == "RESHAPE" and node.op.output.key in ranges:
            _fill(ranges, node.activations, ranges[node.op.output.key])


def _bounds(op: Op, sources: list[Range]) -> Range | None:
    """Interval arithmetic, for the ops that passes make."""
    if moves_values(op.kind) or any(kind == "AVERAGE_POOL_2D" for kind, _, _ in op.identities):
        return hull(sources)
    if op.kind == "LOGISTIC":
        return Range(0.0, 1.0)
    if op.kind not in ("ADD", "MUL") or len(sources) != 2:
        return None
    limits = Range(*ACTIVATION_LIMITS.get(op.activation, EVERYTHING))
    return combined(np.add if op.kind == "ADD" else np.multiply, *sources).within(limits)


def _infer(network: Network, ranges: dict[str, Range]) -> None:
    """Without samples: the ranges that training gave or a kernel fixes, spread through the ops that keep a scale."""
    for node in network.nodes:
        if given := given_range(node.op):
            _fill(ranges, node.activations, given)
            ranges |= {tensor.key: given for tensor in node.writes}
    for node in network.nodes:
        sources = [ranges.get(read.tensor.key) for read in node.reads]
        if node.op.kind in TABLE and (fixed := TABLE[node.op.kind].fixed.get("int8")):
            _fill(ranges, node.writes, fixed.range)
        elif node.tied and sources and all(sources):
            _fill(ranges, node.writes, hull(filter(None, sources)))
    for node in reversed(network.nodes):
        if node.tied and len(node.writes) == 1 and (later := ranges.get(node.writes[0].key)):
            _fill(ranges, node.activations, later)


def _fill(ranges: dict[str, Range], tensors: Iterable[Tensor], values: Range) -> None:
    """Give the range to those of the tensors that have none."""
    for tensor in tensors:
        ranges.setdefault(tensor.key, values)


def chosen_ranges(
    network: Network,
    observed: Mapping[str, Observed],
    exact: Mapping[str, Range],
    dtypes: Mapping[Node, str],
    requests: Mapping[Op, OpRequest],
    method: str,
) -> dict[str, Range]:
    """The exact ranges, cut to what their readers can tell apart and then clipped by the method."""
    ranges = dict(exact)
    ranked = _ranked_tensors(network)
    # Clipping one value on the way to a variance would misjudge a whole row.
    whole = {tensor for node in network.variance_nodes for tensor in (*node.activations, *node.writes)}
    for tensor, visible in visible_ranges(network, dtypes, observed).items():
        writer = network.writer.get(tensor)
        types = {dtypes.get(node) for node in (writer, *network.readers[tensor]) if node}
        if tensor.key not in ranges or types == {None}:
            continue
        values = ranges[tensor.key].within(visible)
        own_method = (writer and requests[writer.op].ranges) or method
        if tensor.key in observed and own_method != "minmax" and tensor not in whole:
            steps = step_count("int8" if "int8" in types else "int16")
            seen = Observed(values, observed[tensor.key].histogram)
            clipped = choose_range(seen, own_method, steps, _CLIP_COST).within(visible)
            values = Range(clipped.low, values.high) if tensor in ranked else clipped
        ranges[tensor.key] = values
    return ranges


def _ranked_tensors(network: Network) -> set[Tensor]:
    """The tensors whose largest values decide an op's result. Those are rare, and the last that should be clipped."""
    rankers = [node for node in network.nodes if node.op.kind in _RANKING_OPS]
    nodes = closure(rankers, lambda node: (other for other in network.before(node) if moves_values(other.op.kind)))
    return {tensor for node in nodes for tensor in node.activations}
