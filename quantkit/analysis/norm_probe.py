"""Finds the layer norms and RMS norms of a graph, in whatever ops a converter wrote them.

The graph only says where one might be. The runtime then runs those ops on random rows, and they are a norm if

    y = gain * (x - mean(x)) / sqrt(var(x) + epsilon) + offset

explains the result, with or without the mean, for some gain and offset of each channel.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quantkit.formats.programs import export_program
from quantkit.graph.channelwise import can_be_rows
from quantkit.graph.model import Edges, Model, Op, Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.kernels.measures import error_sums
from quantkit.runtime.runner import Runner
from quantkit.runtime.sample import Call, Sample

_ARITHMETIC = ("ADD", "SUB", "MUL", "DIV", "SQUARED_DIFFERENCE", "MEAN", "SUM", "SQRT", "RSQRT")
_MOVES = ("RESHAPE", "EXPAND_DIMS", "SQUEEZE", "BROADCAST_TO")
# No norm has more ops than this, nor as many between its input and its root.
_MAX_OPS = 32
# A fit of two numbers for each channel that explains so many rows is no accident.
_PROBED_ROWS = 16
# Rounding in float32 leaves about 120 dB, and another function far less than this.
_EXPLAINED_DB = 80.0


@dataclass(frozen=True, eq=False)
class Norm:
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


def find_norms(subgraph: Subgraph, runner: Runner) -> Iterator[Norm]:
    edges = Edges(subgraph)
    places = {op: place for place, op in enumerate(subgraph.ops)}
    for root in subgraph.ops:
        data = _data_of(root, edges) if root.kind in ("RSQRT", "SQRT") else None
        if data is None or not can_be_rows(data):
            continue
        following = _computed_from(data, edges, places)
        # The longest candidate has the gain and the offset in it.
        for last in reversed(following):
            ops = _closed_region(last, following, edges) if last.output.shape == data.shape else []
            if root in ops and (norm := _probed(ops, data, root, edges, runner)):
                yield norm
                break


def _is_plain(op: Op) -> bool:
    return op.kind in (*_ARITHMETIC, *_MOVES) and not op.activation and op.output.is_float


def _activations(op: Op) -> list[Tensor]:
    return [tensor for tensor in dict.fromkeys(op.operands) if tensor.data is None]


def _data_of(root: Op, edges: Edges) -> Tensor | None:
    """Goes back from the root to the first tensor with whole rows, and on through its squaring and its centring."""
    tensor = root.input(0)
    rows = tensor.size
    for _ in range(_MAX_OPS):
        op = edges.producer.get(tensor)
        whole = [source for source in _activations(op) if source.size > rows] if op and _is_plain(op) else []
        if tensor.size > rows and not (op and whole and _squares_or_centres(op, rows)):
            return tensor if tensor.size == rows * tensor.shape[-1] else None
        if op is None or not _is_plain(op) or not _activations(op):
            return None
        tensor = (whole or _activations(op))[0]
    return None


def _squares_or_centres(op: Op, rows: int) -> bool:
    is_square = op.kind == "MUL" and op.input(0) is op.input(1)
    return is_square or op.kind == "SQUARED_DIFFERENCE" or any(t.size == rows for t in _activations(op))


def _computed_from(data: Tensor, edges: Edges, places: dict[Op, int]) -> list[Op]:
    """The first few plain ops that depend on nothing but the data, in running order."""
    known = [data]
    found: list[Op] = []
    for tensor in known:
        for op in edges.consumers[tensor]:
            if op not in found and len(found) < _MAX_OPS and _is_plain(op) and set(_activations(op)) <= set(known):
                found.append(op)
                known.append(op.output)
    return sorted(found, key=places.__getitem__)


def _closed_region(last: Op, among: list[Op], edges: Edges) -> list[Op]:
    """The ops that the last one needs. Empty if anything else reads one of their results."""
    needed = {last.output}
    ops = []
    for op in reversed(among):
        if op.output in needed:
            ops.append(op)
            needed.update(op.operands)
    inner = [op.output for op in ops[1:]]
    is_closed = edges.outputs.isdisjoint(inner) and all(set(edges.consumers[t]) <= set(ops) for t in inner)
    return ops[::-1] if is_closed else []


def _epsilon(root: Op, edges: Edges) -> float:
    op = edges.producer[root.input(0)]
    numbers = [tensor.values.item() for tensor in op.operands if tensor.data is not None and tensor.size == 1]
    return numbers[0] if op.kind == "ADD" and numbers else 0.0


def _probed(ops: list[Op], data: Tensor, root: Op, edges: Edges, runner: Runner) -> Norm | None:
    epsilon = _epsilon(root, edges)
    width = data.shape[-1]
    count = -(-_PROBED_ROWS * width // data.size)
    random = np.random.default_rng(0)
    # Each row has a mean, and a size of its own. The smallest are about as large as epsilon, which shows its part.
    shape = (count, *data.shape[:-1], 1)
    sizes = np.geomspace(max(epsilon, 1e-12) ** 0.5, 10, count * data.size // width).reshape(shape)
    inputs = (sizes * (random.normal(size=(count, *data.shape)) + random.normal(size=shape))).astype(np.float32)

    piece = Subgraph("norm", "norm", [data], [ops[-1].output], ops)
    program = export_program(Model([piece]), runner, "a part of the model")
    answers = runner.predict([program], [Sample((Call(0, (value,)),)) for value in inputs])
    outputs = np.reshape([calls[0][0] for _, (calls,) in answers], (-1, width)).astype(np.float64)
    runner.discard(program)

    rows = inputs.reshape(-1, width).astype(np.float64)
    for centres in (True, False):
        centred = rows - centres * rows.mean(axis=1, keepdims=True)
        plain = centred / np.sqrt(np.mean(centred**2, axis=1, keepdims=True) + epsilon)
        deviations = plain - plain.mean(axis=0)
        gain = (deviations * outputs).sum(axis=0) / (deviations**2).sum(axis=0)
        offset = (outputs - gain * plain).mean(axis=0)
        if error_sums(outputs, gain * plain + offset).sqnr_db >= _EXPLAINED_DB:
            return Norm(ops, data, root.input(0), epsilon, centres, gain, offset)
    return None
