"""Fits one layer of the quantized model to rows of inputs and wanted outputs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.algorithms.rows import from_grouped, to_grouped
from quantkit.graph import codes
from quantkit.graph.constants import real_values
from quantkit.kernels import Array
from quantkit.kernels.solvers import damped_factor, round_compensated, solve_factored, transposed
from quantkit.kernels.weights import BIAS_LIMIT, as_rows, from_rows, levels, step_sizes
from quantkit.ops.forms import WeightFormat
from quantkit.ops.layers import Layer
from quantkit.ops.table import MOST_MULTIPLIER
from quantkit.plan.weights import BIAS_TYPES
from quantkit.rewrite.weights import bias_of, scales_for, set_bias, set_weights, visible_bias

ACTIVATION_LIMITS = {
    codes.NO_ACTIVATION: (-math.inf, math.inf),
    codes.RELU: (0.0, math.inf),
    codes.RELU_N1_TO_1: (-1.0, 1.0),
    codes.RELU6: (0.0, 6.0),
}
# But for scale and offset, these ops are tanh(x / width).
_SQUASH_WIDTHS = {"TANH": 1.0, "LOGISTIC": 2.0}
_CHECKING_SHARE = 5
# A mean over few rows is shrunk as if this many more had been zero.
_PRIOR_ROWS = 10
# As shares of the mean input variance. The second grows with the weights per row of data.
_DAMPING, _DAMPING_WHEN_SCARCE = 0.002, 0.1
_FLOAT16_LEVELS = (-2047, 2047)


@dataclass(frozen=True)
class Rows:
    inputs: Array
    """[group, row, input]: what the quantized layer reads. The rows of one sample are adjacent."""
    wanted: Array | None = None
    """[group, row, output]: what the float layer gave, after its activation."""
    instruments: Array | None = None
    """Like the inputs, but with less of their rounding noise."""
    reader: str = ""
    """The kind of the one op that reads the output."""


def _residual(layer: Layer, rows: Rows, computed: Array) -> tuple[Array, Array]:
    """What is missing from each output as its reader sees it, and how much of a change would show, from 0 to 1.

    It overwrites `computed`.
    """
    assert rows.wanted is not None
    low, high = ACTIVATION_LIMITS[layer.op.activation]
    if affine := layer.op.output.affine:
        low, high = max(low, affine.range.low), min(high, affine.range.high)
    wanted, computed = np.clip(rows.wanted, low, high), np.clip(computed, low, high, out=computed)
    shows = (((wanted > low) | (computed > low)) & ((wanted < high) | (computed < high))).astype(np.float32)
    if width := _SQUASH_WIDTHS.get(rows.reader):
        wanted, computed = np.tanh(wanted / width), np.tanh(computed / width)
        return (wanted - computed) * width, shows * (1 - wanted * computed)
    return np.subtract(wanted, computed, out=computed), shows


def _sums(rows: Array) -> Array:
    return np.ones((1, rows.shape[1]), np.float32) @ rows


def _mean_where(values: Array, shows: Array) -> Array:
    return _sums(values) / (_sums(shows) + _PRIOR_ROWS)


def correct_bias(layer: Layer, rows: Rows) -> None:
    """Removes the mean error of each output channel."""
    groups = len(rows.inputs)
    weights, bias = to_grouped(as_rows(real_values(layer.weights), layer.spec.axis), groups), bias_of(layer)
    shift = _mean_where(*_residual(layer, rows, rows.inputs @ weights + bias.reshape(groups, 1, -1)))
    bias, table = bias + shift.reshape(-1), layer.weights.quantization
    if _runnable(layer, table.scales if table else shift, bias):
        set_bias(layer, bias)


def fit_weights(source: Layer, layer: Layer, form: WeightFormat | None, rows: Rows, ridges: Sequence[float]) -> None:
    """Refits the float layer's weights if there are wanted outputs, then rounds them. No form means float16.

    The last rows take no part in either solve. They choose among the ridges, and say how far to trust each solve.
    """
    groups, count, width = rows.inputs.shape
    split = count - count // _CHECKING_SHARE
    mean = _sums(rows.inputs) / count
    inputs = rows.inputs - mean
    gram = transposed(inputs[:, :split]) @ inputs[:, :split]
    if split == count or not np.isfinite(gram).all():
        return
    order = np.argsort(np.diagonal(gram, axis1=1, axis2=2).sum(axis=0), kind="stable")
    gram, undo = gram.take(order, axis=1).take(order, axis=2), np.argsort(order)
    factor = damped_factor(gram, _DAMPING + _DAMPING_WHEN_SCARCE * width / split)
    weights = to_grouped(as_rows(source.weights.values, source.spec.axis), groups)
    centre = visible_bias(layer, from_grouped(weights), bias_of(source)).reshape(groups, 1, -1) + mean @ weights

    if rows.wanted is not None:
        residual, shows = _residual(layer, rows, inputs @ weights + centre)
        residual -= _mean_where(residual, shows) * shows
        instruments = rows.inputs if rows.instruments is None else rows.instruments
        correlation = transposed(instruments[:, :split]) @ residual[:, :split] - transposed(mean) @ _sums(
            residual[:, :split]
        )
        # A channel that is seldom past its RELU sees few of the rows, so its step is longer by as much.
        correlation = correlation[:, order] * (1.1 * split) / (_sums(shows[:, :split]) + 0.1 * split)
        factors = (factor, *(damped_factor(gram, ridge * width / split) for ridge in ridges))
        changes = (solve_factored(each, correlation)[:, undo] for each in factors)
        weights = weights + _best_step(changes, inputs[:, split:], residual[:, split:], shows[:, split:])

    def bias_for(final: Array) -> Array:
        return (centre - mean @ final).reshape(-1)

    scales, steps, limits = _grid(layer, form, from_grouped(weights), bias_for(weights))
    steps = to_grouped(steps, groups)
    nearest = np.clip(np.rint(weights / steps), *limits)
    compensated = round_compensated(weights[:, order], steps[:, order], factor, limits)[:, undo]
    errors = [_sums(np.square(inputs[:, split:] @ (each * steps - weights))) for each in (nearest, compensated)]
    stored = np.where((errors[0].sum(axis=2) < errors[1].sum(axis=2))[:, :, None], nearest, compensated)
    if not np.isfinite(stored).all() or not _runnable(layer, scales, bias_for(stored * steps)):
        return
    if form is None:
        layer.weights.data = from_rows(from_grouped(stored * steps), layer.weights.shape, layer.spec.axis).astype(
            np.float16
        )
    else:
        set_weights(
            layer.weights, from_grouped(stored).astype(np.int8), scales, form, layer.spec.axis, layer.spec.repeats_scale
        )
    set_bias(layer, bias_for(stored * steps))


def _best_step(changes: Iterable[Array], inputs: Array, residual: Array, shows: Array) -> Array | float:
    """Of these changes of weights, the one that best predicts the residual, shortened to where it does so best."""
    best: Array | float = 0.0
    best_gain = 0.0
    for change in changes:
        effect = inputs @ change
        along, size = float((effect * residual).sum()), float((np.square(effect) * shows).sum())
        step = min(along / size, 1.0) if along > 0 and size > 0 else 0.0
        if (gain := 2 * step * along - step**2 * size) > best_gain:
            best, best_gain = change * np.float32(step), gain
    return best


def _grid(layer: Layer, form: WeightFormat | None, rows: Array, bias: Array) -> tuple[Array, Array, tuple[int, int]]:
    """The scales to store, the step of each weight, and how many steps it may take each way."""
    if form is None:
        steps = np.spacing(np.abs(rows).astype(np.float16)).astype(np.float32)
        return steps, steps, _FLOAT16_LEVELS
    scales = scales_for(layer.op, layer.data, rows, 2 * bias, form)  # Twice, since the bias is not final.
    return scales, step_sizes(scales, rows.shape[1]), levels(form.bits)


def _runnable(layer: Layer, scales: Array, bias: Array) -> bool:
    data, output = layer.data.affine, layer.op.output.affine
    if not (data and output):
        return bool(np.isfinite(bias).all())
    fits = np.abs(bias) < BIAS_LIMIT[BIAS_TYPES[data.dtype]] * data.scale * scales.reshape(-1).astype(np.float64)
    return bool(fits.all() and scales.max() * data.scale / output.scale < MOST_MULTIPLIER)
