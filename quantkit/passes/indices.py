"""Writes arithmetic on indices in integers, where converters spelled it in float or the long way round.

An index has few values. So the ops are run on every one of them, and are replaced only by a formula that gives the same
results. Float arithmetic that is off by one for some index, as 41 * (1 / 41) is, stays as it is.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from quantkit.analysis.elementwise import Prober, functions_starting_with
from quantkit.graph.codes import TYPE_CODES
from quantkit.graph.model import Edges, Op, Tensor
from quantkit.graph.rewriting import Rewrite, RewriteRule, rule
from quantkit.kernels import Array
from quantkit.ops.table import ELEMENTWISE, RESHAPES, SLICES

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


def index_rule(prober: Prober) -> RewriteRule:
    @rule(*ELEMENTWISE, scope="index")
    def index_arithmetic(op: Op, build: Rewrite) -> None:
        data = op.computed[0] if len(op.computed) == 1 else None
        count = _count_of_values(data, build.edges, prober) if data and data.dtype in _INDEX_TYPES else None
        if data is None or count is None:
            return
        for ops in (ops for ops in functions_starting_with(op, build.edges) if len(ops) > 1):
            results = _results(ops, count, prober)
            formula = next(_formulas(results), None) if results is not None else None
            if formula and _write(formula, ops, build):
                return

    return index_arithmetic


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


def _formulas(results: Array) -> Iterator[_Formula]:
    """The first change gives the divisor and the factor, and the first return to the start the modulus."""
    changes = np.flatnonzero(results != results[0])
    if not len(changes):
        return
    divisor = int(changes[0])
    returns = np.flatnonzero(results[divisor::divisor] == results[0])
    modulus = int(returns[0]) + 1 if len(returns) else 0
    formula = _Formula(divisor, modulus, int(results[divisor] - results[0]), int(results[0]))
    if np.array_equal(formula.of(np.arange(len(results))), results):
        yield formula


def _write(formula: _Formula, ops: list[Op], build: Rewrite) -> bool:
    """Returns whether the formula is the better spelling. It is in int32, for which most runtimes have kernels."""
    data, result = ops[0].computed[0], ops[-1].output
    steps = formula != (1, 0, 1, 0)
    cost = (formula.divisor > 1) + 3 * bool(formula.modulus) + (formula.factor != 1) + bool(formula.offset)
    cost += (data.dtype != "int32") + (result.dtype != "int32") if steps else data.dtype != result.dtype
    has_float = any(op.output.is_float for op in ops[:-1])
    if not has_float and cost >= len(ops):
        return False
    if not cost:
        if not build.can_alias(result, data):
            return False
        build.alias(result, data)
    else:
        _compute(formula, data, result, build)
    build.remove(*ops)
    return True


def _compute(formula: _Formula, data: Tensor, result: Tensor, build: Rewrite) -> None:
    def step(kind: str, *operands: Tensor | int, dtype: str = "int32", **options: int) -> Tensor:
        found = build.like(result)
        found.dtype = dtype
        return build.op(kind, operands, [found], **options).output

    def cast(tensor: Tensor, dtype: str) -> Tensor:
        types = {"inDataType": TYPE_CODES[tensor.dtype], "outDataType": TYPE_CODES[dtype]}
        return tensor if tensor.dtype == dtype else step("CAST", tensor, dtype=dtype, **types)

    value = data if formula == (1, 0, 1, 0) else cast(data, "int32")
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
