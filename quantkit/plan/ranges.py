"""The range to quantize for each tensor: what was seen, less what no consumer can tell apart."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from quantkit.calibration.headroom import with_headroom
from quantkit.calibration.ranges import choose_range
from quantkit.calibration.statistics import Observed
from quantkit.graph.codes import ACTIVATION_LIMITS
from quantkit.graph.model import Op, Tensor
from quantkit.kernels.affine import EVERYTHING, Range, combined, hull, step_count
from quantkit.ops.layers import layer_of
from quantkit.ops.table import CLAMPS, TABLE, moves_values
from quantkit.plan.logits import logits_of_scores, ranked_tensors, scores_without_positives, with_room_for_certainty
from quantkit.plan.nodes import Network, Node
from quantkit.plan.requests import OpRequest
from quantkit.plan.sentinels import saturate_bounds, saturate_sentinels
from quantkit.plan.visibility import given_range, visible_ranges

# A clipped value does more harm than its squared error says, since large values tend to be the ones that matter.
_CLIP_COST = 4.0
_CERTAIN = 0.95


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
            # A part may have taken the statistics of the whole.
            ranges |= {tensor.key: ranges[tensor.key].within(bounds) for tensor in node.writes if tensor.part_of}
    for node in network.nodes:
        if node.op.kind == "RESHAPE" and node.op.output.key in ranges:
            _fill(ranges, node.activations, ranges[node.op.output.key])


def _bounds(op: Op, sources: list[Range]) -> Range | None:
    """Interval arithmetic, for the ops that passes make."""
    if moves_values(op.kind) or any(kind == "AVERAGE_POOL_2D" for kind, _, _ in op.identities):
        return hull(sources)
    if op.kind == "LOGISTIC":
        return Range(0.0, 1.0)
    if op.kind in CLAMPS:
        return sources[0].within(TABLE[op.kind].visible["int8"])
    if op.kind == "ABS":
        return Range(0.0, sources[0].peak)
    if op.kind == "DEPTHWISE_CONV_2D" and (layer := layer_of(op)) and layer.width == 1:
        ends = np.multiply.outer(sources[0], layer.weights.values.reshape(-1)) + (
            layer.bias.values if layer.bias else 0
        )
        return Range(float(ends.min()), float(ends.max())).within(Range(*ACTIVATION_LIMITS[op.activation]))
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
    is_asked_for: bool,
) -> dict[str, Range]:
    """The exact ranges, cut to what their readers can tell apart and then clipped by the method.

    Unless the user asked for that method, a small tensor gets headroom instead.
    """
    shared_sizes = {tensor: max(other.size for other in group) for group in network.scale_groups for tensor in group}
    ranges = dict(exact)
    ranked = ranked_tensors(network)
    scored = logits_of_scores(network, dtypes)
    faint = scores_without_positives(network, exact)
    # Clipping one value on the way to a variance would misjudge a whole row.
    whole = {tensor for node in network.variance_nodes for tensor in (*node.activations, *node.writes)}
    for tensor, visible in visible_ranges(network, dtypes, observed).items():
        writer = network.writer.get(tensor)
        types = {dtypes.get(node) for node in (writer, *network.readers[tensor]) if node}
        if tensor.key not in ranges or (types == {None} and tensor not in faint):
            continue
        values = ranges[tensor.key].within(visible)
        by_rule = writer and requests[writer.op].ranges
        own_method = by_rule or method
        steps = step_count("int8" if "int8" in types else "int16")
        if tensor.key in observed and own_method != "minmax" and tensor not in whole:
            seen = Observed(values, observed[tensor.key].histogram)
            clipped = choose_range(seen, own_method, steps, _CLIP_COST).within(visible)
            values = Range(clipped.low, values.high) if tensor in ranked else clipped
        # An int16 scale has room of its own.
        is_open = "int8" in types and not (is_asked_for or by_rule)
        if is_open and tensor.key in observed and observed[tensor.key].range == exact[tensor.key]:
            values = _with_room(network, tensor, values, observed, steps, shared_sizes[tensor]).within(visible)
        if is_open and tensor in scored and tensor.key in observed:
            values = with_room_for_certainty(values, scored[tensor]).within(visible)
        if tensor in faint and not (is_asked_for or by_rule):
            values = values.union(Range(0.0, 1.0))
        ranges[tensor.key] = values
    return ranges


def _with_room(
    network: Network, tensor: Tensor, values: Range, observed: Mapping[str, Observed], steps: int, size: int
) -> Range:
    """`size` is that of the largest tensor that shares its scale. An end that needs no room stays as it was chosen."""
    seen = observed[tensor.key]
    low_values = high_values = float(size)
    readers = network.readers[tensor]
    if readers and all(reader.op.kind == "SOFTMAX" for reader in readers) and tensor not in network.outputs:
        # Only a row's best scores matter, and those not even then if they already give certainty.
        result = observed.get(readers[0].op.output.key)
        is_ever_certain = result is None or result.range.high > _CERTAIN
        low_values = math.inf
        high_values = math.inf if is_ever_certain else size / max(tensor.shape[-1:] or (1,))
    room = with_headroom(seen, steps, low_values, high_values)
    writer = network.writer.get(tensor)
    room = room.within(Range(*ACTIVATION_LIMITS.get(writer.op.activation, EVERYTHING))) if writer else room
    return Range(
        room.low if room.low < seen.range.low else values.low,
        room.high if room.high > seen.range.high else values.high,
    )
