"""Follows the samples through both models, and keeps what each matched tensor held."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.diagnosis.channels import ChannelMap, recover
from quantkit.diagnosis.pair import Pair
from quantkit.diagnosis.readings import SampledRows, paired, read
from quantkit.diagnosis.shadows import add_shadows
from quantkit.graph.model import Tensor
from quantkit.kernels import Array
from quantkit.kernels.affine import EVERYTHING, Affine, Range
from quantkit.kernels.measures import error_sums
from quantkit.ops.table import TABLE
from quantkit.plan.nodes import Network, Node
from quantkit.plan.visibility import softmax_margin, visible_ranges
from quantkit.runtime.program import Sample
from quantkit.runtime.runner import Runner

# The values kept of each model, which bounds the memory, and the least and most for one tensor and sample.
_VALUES_IN_ALL = 12_000_000
_VALUES_PER_SAMPLE = (256, 16_384)


@dataclass(frozen=True)
class Trace:
    """Values and extremes are the float model's, in the quantized tensor's units."""

    values: Array
    """Rows of channels, limited to what the next ops can tell apart. NaN stands for any that is not finite."""
    extremes: Range
    grid: Affine | None
    channels: ChannelMap | None
    sqnr_db: float
    own_sqnr_db: float | None

    @property
    def finite(self) -> Array:
        return self.values[np.isfinite(self.values)]

    def beyond(self) -> Array:
        """How far outside the grid each finite value lies."""
        assert self.grid is not None
        low, high = self.grid.range
        excess = np.maximum(low - self.finite, self.finite - high)
        return np.where(excess > self.grid.scale, excess, 0).astype(np.float64)


def trace(runner: Runner, pair: Pair, samples: Sequence[Sample]) -> dict[Tensor, Trace]:
    """Leaves shadow ops in the pair's quantized model."""
    twins = {t: twin for t, twin in pair.matches.tensors.items() if t.is_float and (twin.is_float or twin.affine)}
    if not twins:
        return {}
    width = int(np.clip(_VALUES_IN_ALL // (len(samples) * len(twins)), *_VALUES_PER_SAMPLE))
    ours = read(runner, pair.model, pair.entries, {tensor: tensor for tensor in twins}, samples, width)
    theirs = read(runner, pair.quantized, pair.quantized_entries, twins, samples, width)
    maps = {
        tensor: found
        for tensor in pair.equalizable() & twins.keys()
        if (found := recover(*paired(ours[tensor], theirs[tensor]), twins[tensor].affine))
    }
    views = {t: shadow for t, shadow in add_shadows(pair.matches, maps).items() if t in twins}
    shadows = read(runner, pair.quantized, pair.quantized_entries, views, samples, width) if views else {}

    dtypes = _reader_types(pair)
    visible = visible_ranges(pair.network, dtypes, {})
    traces = {}
    for tensor, twin in twins.items():
        readings = (ours[tensor], theirs[tensor], shadows.get(tensor))
        depth = _softmax_depth(pair.network, tensor, dtypes)
        if traced := _trace_of(twin.affine, maps.get(tensor), visible.get(tensor, EVERYTHING), depth, *readings):
            is_input = tensor in pair.network.inputs  # An input inherits no error.
            traces[tensor] = replace(traced, own_sqnr_db=traced.sqnr_db) if is_input else traced
    return traces


def _trace_of(
    grid: Affine | None,
    channels: ChannelMap | None,
    visible: Range,
    depth: float,
    ours: SampledRows,
    theirs: SampledRows,
    shadow: SampledRows | None,
) -> Trace | None:
    """None if the float model never gave the tensor a finite value."""
    expected, actual = paired(ours, theirs)
    if not np.isfinite(expected).any():
        return None
    cumulative = _sqnr(expected, actual, channels, visible, depth)
    own = _sqnr(*paired(shadow, theirs), channels, visible, depth) if shadow else None

    values = np.clip(expected, *visible)
    if depth and grid:
        values = np.maximum(values, np.minimum(_floors(values, depth), grid.range.low))
        visible = Range(float(np.nanmin(values)), visible.high)
    values = np.where(np.isfinite(values), channels.forward(values) if channels else values, np.nan)

    # The rows are only some of the values, so the extremes of all of them are added.
    extremes = Range(float(np.nanmin(values)), float(np.nanmax(values)))
    of_all = theirs.extremes if channels else ours.extremes.within(visible)
    if math.isfinite(of_all.span):
        extremes = extremes.union(of_all)
    return Trace(values, extremes, grid, channels, cumulative, own)


def _sqnr(expected: Array, actual: Array, channels: ChannelMap | None, visible: Range, depth: float) -> float:
    """In the float model's units, and counting only what the next ops can tell apart."""
    actual = channels.backward(actual) if channels else actual
    expected, actual = (np.clip(values, *visible).astype(np.float64) for values in (expected, actual))
    if depth:
        expected, actual = (np.maximum(values, _floors(expected, depth)) for values in (expected, actual))
    return error_sums(expected, actual).sqnr_db


def _reader_types(pair: Pair) -> dict[Node, str]:
    """A reader that stays float counts as int8: an error that even 8 bits would hide from it is no fault."""
    nodes = (node for node in pair.network.nodes if node.op.kind in TABLE)
    return {node: "int16" if pair.precision(node.op) == "int16" else "int8" for node in nodes}


def _softmax_depth(network: Network, tensor: Tensor, dtypes: Mapping[Node, str]) -> float:
    """How far below its row's largest a score still counts; 0 unless only a softmax reads them."""
    readers = network.readers[tensor]
    if tensor in network.outputs or [node.op.kind for node in readers] != ["SOFTMAX"]:
        return 0.0
    return softmax_margin(readers[0].op, dtypes[readers[0]])


def _floors(rows: Array, depth: float) -> Array:
    """For each row of scores, the value below which a softmax gives no weight."""
    return np.fmax.reduce(rows, axis=1, keepdims=True) - depth
