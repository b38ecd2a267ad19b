"""Learns what a norm computes by running it, whatever ops a converter wrote it in.

The runtime runs the ops around a norm on random rows. They are a layer norm or an RMS norm if

    y = gain * (x - mean(x)) / sqrt(var(x) + epsilon) + offset

explains the result, with or without the mean, for some gain and offset of each channel.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quantkit.analysis.norms import NORM_MATH, Norm, activations, find_norms
from quantkit.analysis.regions import closed_regions, computed_from, run_region
from quantkit.graph.channelwise import can_be_rows
from quantkit.graph.model import Edges, Op, Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.kernels.measures import error_sums
from quantkit.ops.table import RESHAPES
from quantkit.runtime.runner import Runner

# A fit of two numbers for each channel that explains so many rows is no accident.
_PROBED_ROWS = 16
# Rounding in float32 leaves about 120 dB, and another function far less than this.
_EXPLAINED_DB = 80.0
# The probed rows range in size from the root of epsilon, or of this if there is none, to that of loud activations.
_MIN_VARIANCE = 1e-12
_MAX_ROW_SIZE = 10


@dataclass(frozen=True, eq=False)
class ProbedNorm:
    ops: list[Op]
    """In running order. The last writes the result, and nothing else reads what the others write."""
    data: Tensor
    variance: Tensor
    """The input of the root, which has epsilon added."""
    epsilon: float
    centres: bool
    gain: Array
    offset: Array

    @property
    def result(self) -> Tensor:
        return self.ops[-1].output


def probe_norms(subgraph: Subgraph, runner: Runner) -> Iterator[ProbedNorm]:
    """Those of the subgraph's norms that the formula explains, over the last axis."""
    edges = Edges(subgraph)
    places = {op: place for place, op in enumerate(subgraph.ops)}
    for norm in find_norms(subgraph.ops, edges):
        data = _data_of(norm, edges)
        if data is None or not can_be_rows(data):
            continue
        following = sorted(computed_from(data, edges, _is_plain), key=places.__getitem__)
        # The longest candidate has the gain and the offset in it.
        for ops in closed_regions(following, edges):
            is_candidate = norm.root in ops and ops[-1].output.shape == data.shape
            if is_candidate and (probed := _probed(ops, data, norm.root, edges, runner)):
                yield probed
                break


def _is_plain(op: Op) -> bool:
    return op.kind in (*NORM_MATH, *RESHAPES, "BROADCAST_TO") and not op.activation and op.output.is_float


def _data_of(norm: Norm, edges: Edges) -> Tensor | None:
    """What the norm squares, before any centring. None unless it has one variance for each row of the last axis."""
    rows = norm.root.input(0).size
    data = None
    op: Op | None = norm.square
    while op and _is_plain(op):
        whole = [tensor for tensor in activations(op) if tensor.size > rows]
        centres = any(tensor.size == rows for tensor in activations(op))
        if not whole or not (op is norm.square or centres):
            break
        data = whole[0]
        op = edges.producer.get(data)
    return data if data and data.size == rows * data.shape[-1] else None


def _epsilon(root: Op, edges: Edges) -> float:
    op = edges.producer[root.input(0)]
    numbers = [tensor.values.item() for tensor in op.operands if tensor.data is not None and tensor.size == 1]
    return numbers[0] if op.kind == "ADD" and numbers else 0.0


def _probed(ops: list[Op], data: Tensor, root: Op, edges: Edges, runner: Runner) -> ProbedNorm | None:
    epsilon = _epsilon(root, edges)
    width = data.shape[-1]
    count = -(-_PROBED_ROWS * width // data.size)
    random = np.random.default_rng(0)
    # Each row has a mean, and a size of its own. The smallest are about as large as epsilon, which shows its part.
    shape = (count, *data.shape[:-1], 1)
    sizes = np.geomspace(max(epsilon, _MIN_VARIANCE) ** 0.5, _MAX_ROW_SIZE, count * data.size // width).reshape(shape)
    inputs = (sizes * (random.normal(size=(count, *data.shape)) + random.normal(size=shape))).astype(np.float32)

    outputs = np.reshape(run_region(ops, data, ops[-1].outputs, list(inputs), runner), (-1, width)).astype(np.float64)

    rows = inputs.reshape(-1, width).astype(np.float64)
    for centres in (True, False):
        centred = rows - centres * rows.mean(axis=1, keepdims=True)
        plain = centred / np.sqrt(np.mean(centred**2, axis=1, keepdims=True) + epsilon)
        deviations = plain - plain.mean(axis=0)
        gain = (deviations * outputs).sum(axis=0) / (deviations**2).sum(axis=0)
        offset = (outputs - gain * plain).mean(axis=0)
        if error_sums(outputs, gain * plain + offset).sqnr_db >= _EXPLAINED_DB:
            return ProbedNorm(ops, data, root.input(0), epsilon, centres, gain, offset)
    return None
