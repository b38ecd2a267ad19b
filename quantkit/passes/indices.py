"""Writes arithmetic on indices in integers, where converters spelled it in float or the long way round.

An index has few values. So the ops are run on every one of them, and are replaced only by a formula that gives the same
results. Float arithmetic that is off by one for some index, as 41 * (1 / 41) is, stays as it is.
"""

from itertools import islice
from typing import NamedTuple

import numpy as np

from quantkit.analysis.elementwise import Prober
from quantkit.analysis.regions import computed_from
from quantkit.graph.codes import TYPE_CODES
from quantkit.graph.model import Edges, Op, Tensor
from quantkit.graph.rewriting import Rewrite, RewriteRule, rule
from quantkit.graph.traversal import walk
from quantkit.kernels import Array
from quantkit.ops.table import ELEMENTWISE, RESHAPES, SLICES
from quantkit.passes.identities import is_unquantized

_INDEX_TYPES = ("int32", "int64")
# Each of their values is one of their first input's.
_COPIES = (*RESHAPES, *SLICES, "BROADCAST_TO", "GATHER", "GATHER_ND", "TILE", "TRANSPOSE", "UNPACK")
# Running more values than this would take longer than the rest of the passes.
_MAX_VALUES = 2**22
_MAX_DEPTH = 32


class _Formula(NamedTuple):
    """factor * (x // divisor % modulus) + offset. A modulus of 0 stands for none."""

    divisor: int
    modulus: int
    factor: int
    offset: int

    def of(self, x: Array) -> Array:
        quotient = x // self.divisor
        return self.factor * (quotient % self.modulus if self.modulus else quotient) + self.offset


_IDENTITY = _Formula(divisor=1, modulus=0, factor=1, offset=0)


def index_rule(prober: Prober) -> RewriteRule:
    @rule(*ELEMENTWISE, scope="index")
    def index_arithmetic(op: Op, build: Rewrite) -> None:
        ops = _function_ending_in(op, build.edges)
        count = _count_of_values(ops[0].computed[0], build.edges, prober) if len(ops) > 1 else None
        results = _results(ops, count, prober) if count else None
        if results is not None and (formula := _formula_of(results)):
            _write(formula, ops, build)

    return index_arithmetic


def _function_ending_in(last: Op, edges: Edges) -> list[Op]:
    """The elementwise ops that lead to it from one tensor of indices, in running order. Other ops may read them too."""

    def is_elementwise(op: Op) -> bool:
        return op.kind in ELEMENTWISE and is_unquantized(op) and op.output.shape == last.output.shape

    def sources(tensor: Tensor) -> list[Tensor]:
        writer = edges.producer.get(tensor)
        return writer.computed if writer and is_elementwise(writer) else []

    earlier = list(islice(walk([last.output], sources), _MAX_DEPTH))
    starts = [tensor for tensor in earlier if not sources(tensor)]
    if len(starts) != 1 or starts[0].dtype not in _INDEX_TYPES:
        return []
    ops = computed_from(starts[0], edges, lambda op: is_elementwise(op) and op.output in earlier)
    return ops if ops[-1:] == [last] else []


def _count_of_values(index: Tensor, edges: Edges, prober: Prober, depth: int = 0) -> int | None:
    """A number that all its values are below, if none of them can be negative."""
    op = edges.producer.get(index)
    if op is None or depth > _MAX_DEPTH:
        return None
    if op.kind in ("TOPK_V2", "ARG_MAX", "ARG_MIN") and op.input(0).shape and index is op.outputs[-1]:
        axis = np.array(-1) if op.kind == "TOPK_V2" else op.input(1).data
        length = -1 if axis is None else op.input(0).free_dimensions[axis.item()]
        return length if 0 < length <= _MAX_VALUES else None
    if op.kind in _COPIES:
        return _count_of_values(op.input(0), edges, prober, depth + 1)
    if op.kind not in ELEMENTWISE or len(op.computed) != 1 or op.computed[0].dtype not in _INDEX_TYPES:
        return None
    count = _count_of_values(op.computed[0], edges, prober, depth + 1)
    results = _results([op], count, prober) if count else None
    return int(results.max()) + 1 if results is not None and 0 <= results.min() <= results.max() < _MAX_VALUES else None


def _results(ops: list[Op], count: int, prober: Prober) -> Array | None:
    """For each index, if they are whole numbers that int32 holds, and the same with and without XNNPACK."""
    indices = np.arange(count, dtype=ops[0].computed[0].dtype)
    builtin, delegated = (prober.values(ops, indices, xnnpack=xnnpack) for xnnpack in (False, True))
    if builtin is None or delegated is None or builtin[0].shape[1] > 1 or builtin[0].dtype == bool:
        return None
    results = builtin[0][:, 0]
    are_whole = np.array_equal(results, results.round()) and np.array_equal(results, delegated[0][:, 0])
    return results.astype(np.int64) if are_whole and np.abs(results).max() < 2**30 else None


def _formula_of(results: Array) -> _Formula | None:
    """The first change gives the divisor and the factor, and the first return to the start the modulus."""
    changes = np.flatnonzero(results != results[0])
    if not len(changes):
        return None
    divisor = int(changes[0])
    returns = np.flatnonzero(results[divisor::divisor] == results[0])
    modulus = int(returns[0]) + 1 if len(returns) else 0
    formula = _Formula(divisor, modulus, int(results[divisor] - results[0]), int(results[0]))
    return formula if np.array_equal(formula.of(np.arange(len(results))), results) else None


def _write(formula: _Formula, ops: list[Op], build: Rewrite) -> None:
    """Only if the ops pass through float, or the formula takes fewer."""
    data, result = ops[0].computed[0], ops[-1].output
    if formula == _IDENTITY and data.dtype == result.dtype:
        build.pass_through(data)
        return
    _compute(formula, data, result, build)
    if len(build.ops) >= len(ops) and not any(op.output.is_float for op in ops[:-1]):
        build.ops.clear()


def _compute(formula: _Formula, data: Tensor, result: Tensor, build: Rewrite) -> None:
    """In int32, for which most runtimes have kernels."""

    def step(kind: str, *operands: Tensor | int, dtype: str = "int32", **options: int) -> Tensor:
        found = build.like(result)
        found.dtype = dtype
        return build.op(kind, operands, [found], **options).output

    def cast(tensor: Tensor, dtype: str) -> Tensor:
        types = {"inDataType": TYPE_CODES[tensor.dtype], "outDataType": TYPE_CODES[dtype]}
        return tensor if tensor.dtype == dtype else step("CAST", tensor, dtype=dtype, **types)

    value = data if formula == _IDENTITY else cast(data, "int32")
    # DIV rounds towards zero, which for an index is down. TFLite Micro has no FLOOR_DIV or FLOOR_MOD of integers.
    if formula.divisor > 1:
        value = step("DIV", value, formula.divisor)
    if formula.modulus:
        value = step("SUB", value, step("MUL", step("DIV", value, formula.modulus), formula.modulus))
    if formula.factor != 1:
        value = step("MUL", value, formula.factor)
    if formula.offset:
        value = step("ADD", value, formula.offset)
    cast(value, result.dtype)
    build.ops[-1].outputs = [result]
