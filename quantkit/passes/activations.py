"""Gives an activation that was written in pieces the best form that the target has.

Each piece would round its result, and some need ranges that no integer type has: the EXP in a softplus spans all
decades. So the region is run, and what it computes decides its form:

1. A known activation becomes its builtin, or its usual product.
2. Any other becomes one FUNCTION op, which in int8 is a table.
3. Where a table would not do, softplus and mish become close approximations whose pieces are all of ordinary size.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.analysis.elementwise import Prober, channel_shape, functions_starting_with, on_rows
from quantkit.graph.build import Builder, new_op
from quantkit.graph.functions import FUNCTION
from quantkit.graph.model import Curve, Op, Tensor
from quantkit.graph.rewriting import Rewrite, RewriteRule, rule
from quantkit.kernels import Array
from quantkit.kernels.affine import EVERYTHING, Range, covering, hull
from quantkit.ops.table import COMPARISONS, ELEMENTWISE, TABLE
from quantkit.passes.activation_forms import Form, candidates, scaled
from quantkit.passes.gates import as_product
from quantkit.passes.settings import PassSettings

# They lie 1.6% apart, and closer around zero, up to about 100,000.
_INPUTS = (0.02 * np.sinh(np.linspace(-16, 16, 2049))).astype(np.float32)
_LARGE = int(np.searchsorted(_INPUTS, 20))
# Beyond this, a spelling with EXP may overflow although its function does not.
_MUST_BE_FINITE = np.abs(_INPUTS) <= 30
_OVERFLOW = 1e37
# A steeper function, such as a logarithm near zero, needs a finer input than a table has. The planner sees to those.
_MAX_SLOPE = 16.0
# What activations usually get. No two neighbours round alike.
_USUAL_INPUTS = np.linspace(-8, 8, 499, dtype=np.float32)
# Rounding the result alone costs 0.3 of its steps. The roundings inside may cost about three times that.
_MAX_ERROR_IN_STEPS = 1.0
# These have no integer kernels, but are written as ops that do.
_SUBSTITUTED = ("NEG", "SQUARE")


def activation_rule(prober: Prober, settings: PassSettings) -> RewriteRule:
    @rule(*ELEMENTWISE, scope="activation")
    def activation_in_pieces(op: Op, build: Rewrite) -> None:
        if not all(tensor.is_float for tensor in op.computed):
            return
        regions = [ops for ops in functions_starting_with(op, build.edges) if ops[-1].output.is_float]
        for ops in (ops for ops in regions if _may_gain(ops, settings)):
            parts = _best_form(ops, prober, settings)
            if parts == [] and build.can_alias(ops[-1].output, op.computed[0]):
                build.alias(ops[-1].output, op.computed[0])
            elif parts:
                build.add(*parts)
            else:
                continue
            build.remove(*ops)
            return

    return activation_in_pieces


def _may_gain(ops: list[Op], settings: PassSettings) -> bool:
    return not all(map(_is_linear, ops)) and (len(ops) > 1 or not _runs(ops[0], settings))


def _is_linear(op: Op) -> bool:
    factors = {"MUL": op.operands, "DIV": op.operands[1:]}.get(op.kind, ())
    is_scaling = any(tensor.data is not None for tensor in factors)
    return not op.activation and (op.kind in ("ADD", "SUB", "NEG") or is_scaling)


def _best_form(ops: list[Op], prober: Prober, settings: PassSettings) -> list[Op] | None:
    """None if the region is best left as it is."""
    probed = prober.values(ops, _INPUTS)
    channels = channel_shape(ops)
    if probed is None or channels is None or not np.isfinite(probed[0][_MUST_BE_FINITE]).all():
        return None
    (results,) = probed
    form = _known_form(ops, results, channels, prober)
    parts = _written(form, ops) if form else []
    all_run = all(_runs(op, settings) for op in ops)
    if form and (form.is_exact or not settings.prefers_tables) and all(_runs(part, settings) for part in parts):
        is_better = len(parts) < len(ops) or not all_run or (_is_noisy(ops, prober) and not _is_noisy(parts, prober))
        return parts if is_better else None
    # A lone op has no range inside. It is a table only where it cannot be float, as the SIN of a box's angle may be.
    needs_table = settings.forbids_float if len(ops) == 1 else not all_run or _is_noisy(ops, prober)
    # A factor for each channel at either end would make the table that many times larger.
    ends_in_line = _is_linear(ops[-1]) and len(ops[-1].computed) == 1
    has_shorter = bool(channels) and (ends_in_line or (_is_linear(ops[0]) and _is_chain(ops)))
    if not needs_table or has_shorter or not _is_gentle(results):
        return None
    function = new_op(ops[-1].key, FUNCTION, ops[0].computed, ops[-1].outputs)
    function.curve = Curve(tuple(on_rows(ops)), _INPUTS, results, channels)
    return [function]


def _known_form(ops: list[Op], results: Array, channels: tuple[int, ...], prober: Prober) -> Form | None:
    forms = list(candidates(_INPUTS, results, channels))
    # A converter may have moved a factor of the function into the next layer.
    forms += [scaled(form, results[_LARGE, 0] / form.values[_LARGE, 0]) for form in forms[1:]]
    is_excused = _overflows(ops, prober) & ~_MUST_BE_FINITE[:, None]
    return next((form for form in forms if (_explains(form, results) | is_excused).all()), None)


def _is_chain(ops: list[Op]) -> bool:
    """Whether only the first op reads the region's input, so that the rest are a function on their own."""
    return all(ops[0].computed[0] not in op.operands for op in ops[1:])


def _explains(form: Form, results: Array) -> Array:
    """Where it does. Only float32's rounding is forgiven, so that an epsilon before a LOG or a DIV is never lost."""
    tolerance = 1e-4 * np.abs(form.values) + 1e-6 * np.abs(_INPUTS[:, None]) * np.minimum(
        np.abs(form.values[_LARGE]), 1
    )
    return np.abs(results - form.values) <= tolerance


def _overflows(ops: list[Op], prober: Prober) -> Array:
    """Where an EXP does. There, the spelling no longer gives what its author meant."""
    powers = (prober.values(ops[: place + 1], _INPUTS) for place, op in enumerate(ops) if op.kind == "EXP")
    return np.any([(values[0] > _OVERFLOW).any(axis=1, keepdims=True) for values in powers if values], axis=0)


def _written(form: Form, ops: list[Op]) -> list[Op]:
    result = ops[-1].output
    build = Builder(f"{ops[-1].key}/{form.name}")

    def step(kind: str, *operands: Any, **options: Any) -> Tensor:
        return build.op(kind, operands, [result.derive(f"{form.name}{len(build.ops)}")], **options).output

    form.write(step, ops[0].computed[0])
    if build.ops:
        build.ops[-1].outputs = [result]
        build.ops[-1].key = ops[-1].key
    return build.ops


def _runs(op: Op, settings: PassSettings) -> bool:
    """Whether the target has it, or the ops that it will be written as."""
    constant = op.input(1).data if op.kind in ("DIV", "POW") else None
    if op.kind in _SUBSTITUTED or (constant is not None and (op.kind == "DIV" or (constant == 2).all())):
        return True
    kinds = [part.kind for part in as_product(op) or [op]]
    return op.kind not in COMPARISONS and (settings.runs_natively(op.kind) or all(map(settings.runs_natively, kinds)))


def _is_noisy(ops: list[Op], prober: Prober) -> bool:
    """Whether 8 bits for the values inside would do far more harm than 8 bits for the result."""
    exact = prober.values(ops, _USUAL_INPUTS, inner=True)
    if exact is None or not all(np.isfinite(values).all() for values in exact):
        return exact is not None
    ranges = {op: Range(float(values.min()), float(values.max())) for op, values in zip(ops, exact, strict=True)}
    rounded = prober.values(_rounded(ops, ranges), _USUAL_INPUTS)
    error = 0.0 if rounded is None else np.sqrt(np.mean(np.square(rounded[0] - exact[-1], dtype=np.float64)))
    return not error <= _MAX_ERROR_IN_STEPS * covering(ranges[ops[-1]], "int8").scale


def _rounded(ops: list[Op], ranges: Mapping[Op, Range]) -> list[Op]:
    """With a FAKE_QUANT after each op but the last, over as much of its range as its readers tell apart."""
    build = Builder("rounded")
    twins: dict[Tensor, Tensor] = {}
    for op in ops:
        build.ops.append(replace(op, inputs=[twins.get(tensor, tensor) for tensor in op.operands]))
        if op is not ops[-1] and op.output.is_float:
            readers = (TABLE.get(reader.kind) for reader in ops if op.output in reader.operands)
            visible = hull(spec.visible.get("int8", EVERYTHING) if spec else EVERYTHING for spec in readers)
            low, high = covering(ranges[op].within(visible), "int8").range
            twins[op.output] = build("FAKE_QUANT", op.output, min=low, max=high, numBits=8)
    return build.ops


def _is_gentle(results: Array) -> bool:
    with np.errstate(invalid="ignore"):
        slopes = np.abs(np.diff(results, axis=0)) / np.diff(_INPUTS)[:, None]
    return 0 < slopes[np.isfinite(slopes)].max() <= _MAX_SLOPE
