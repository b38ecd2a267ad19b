"""The solvers that fit one Weight, and its users' biases, to rows of data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from quantkit.algorithms.algorithm import Context
from quantkit.algorithms.fitting.driver import Fitting
from quantkit.algorithms.fitting.rounding import DAMPING_OF_TABLES, limits_of, round_with_gptq, steps_of
from quantkit.algorithms.fitting.rows import Rows, column_sums, from_grouped, to_grouped
from quantkit.algorithms.fitting.shared import Skip, User, Weight
from quantkit.algorithms.fitting.turns import RowsByUser
from quantkit.graph.codes import ACTIVATION_LIMITS
from quantkit.graph.constants import real_values
from quantkit.kernels import Array
from quantkit.kernels.gptq import HessianBlock, damped_cholesky, hessian_blocks
from quantkit.kernels.ridge import best_length
from quantkit.kernels.symmetric import BIAS_LIMIT, as_rows, from_rows
from quantkit.kernels.triangular import cholesky_solve, transposed
from quantkit.ops.layers import Layer
from quantkit.ops.table import MAX_MULTIPLIER
from quantkit.rewrite.weights import bias_of, set_bias, set_weights, visible_bias
from quantkit.runtime.runner import Runner

# But for scale and offset, these ops are tanh(x / width).
_SQUASH_WIDTHS = {"TANH": 1.0, "LOGISTIC": 2.0}
# One row in this many takes no part in a solve, and says instead how far to trust it.
_CHECKING_SHARE = 5
# A mean over few rows is shrunk as if this many more had been zero.
_PRIOR_ROWS = 10
# As shares of the mean input variance. More damping fits less noise, and cancels less error. The second part grows
# with the number of weights for each row of data.
_DAMPING = 0.002
_DAMPING_WHEN_SCARCE = 0.1
# A channel that is seldom past its RELU sees few of the rows, so its step is longer by as much. This share of all rows
# is added to both counts, which keeps that factor under 11.
_PRIOR_SHARE = 0.1


def fit_weights(fitting: Fitting, weight: Weight, rows: RowsByUser) -> None:
    """Refits the float weights if the rows have wanted outputs, then rounds them. The users' rows are pooled."""
    found = [own for own in rows.values() if own is not None]
    if len(rows) < len(weight.users):
        # The cache has already passed the other users, or has yet to reach them.
        reason: Skip | None = Skip.SHARED
    elif weight.tied:
        reason = Skip.TIED
    else:
        reason = _fit(fitting.context, weight, found) if len(found) == len(rows) else Skip.NO_ROWS
    if reason:
        fitting.skips.add(reason, *weight.ops)


def correct_biases(fitting: Fitting, weight: Weight, rows: RowsByUser) -> None:
    for user, own in rows.items():
        if reason := Skip.NO_ROWS if own is None else correct_bias(user, own, fitting.context.runner):
            fitting.skips.add(reason, user.layer.op)
    if weight.users[0] in rows:
        _pass_bias_on(weight)


def correct_bias(user: User, rows: Rows, runner: Runner) -> Skip | None:
    """Removes the mean error of each output channel. Returns the reason if it cannot."""
    layer = user.twin
    groups = len(rows.inputs)
    weights = to_grouped(as_rows(real_values(layer.weights), layer.spec.axis), groups)
    bias = bias_of(layer)
    mean_output = bias.reshape(groups, 1, -1) + rows.mean @ weights

    def sums(half: slice) -> Array:
        return np.stack([column_sums(each) for each in _residual(user, rows, weights, mean_output, half)])

    middle = rows.inputs.shape[1] // 2
    halves = runner.together(partial(sums, slice(middle)), partial(sums, slice(middle, None)))
    corrected = bias + _mean_of(*np.add(*halves)).reshape(-1)
    table = layer.weights.quantization
    if not _runnable(layer, table.scales if table else np.ones(1), corrected):
        return Skip.OVERFLOW
    set_bias(layer, corrected)
    return None


@dataclass(frozen=True)
class _Part:
    """One user's share of a fit."""

    user: User
    rows: Rows
    mean_output: Array
    """What the float weights and bias give for the mean input, before the activation."""

    @classmethod
    def of(cls, user: User, rows: Rows, weights: Array) -> "_Part":
        bias = visible_bias(user.twin, from_grouped(weights), bias_of(user.layer))
        return cls(user, rows, bias.reshape(len(weights), 1, -1) + rows.mean @ weights)

    @property
    def split(self) -> int:
        """The rows before this one are solved on, and the rest check the solution."""
        count = self.rows.inputs.shape[1]
        return count - count // _CHECKING_SHARE

    def bias_for(self, weights: Array) -> Array:
        """The bias that keeps the mean output as it was."""
        return (self.mean_output - self.rows.mean @ weights).reshape(-1)


def _fit(context: Context, weight: Weight, rows: Sequence[Rows]) -> Skip | None:
    """There is one Rows for each user. Returns the reason if it cannot."""
    first = weight.users[0].layer
    weights = to_grouped(as_rows(first.weights.values, first.spec.axis), len(rows[0].inputs))
    parts = [_Part.of(user, own, weights) for user, own in zip(weight.users, rows, strict=True)]
    solving = _pooled([part.rows.inputs[:, : part.split] for part in parts])
    checking = _pooled([part.rows.inputs[:, part.split :] for part in parts])
    if not checking.size:
        return Skip.NO_ROWS
    # A refit of a tied table would change what its lookups give, which the layers before were fitted to.
    refits = rows[0].wanted is not None and not weight.tables
    factored, lacking = context.runner.together(
        partial(_factored, solving, DAMPING_OF_TABLES if weight.tables else _DAMPING),
        lambda: _lacking(parts, weights) if refits else None,
    )
    if factored is None:
        return Skip.NOT_FINITE
    blocks, factors = factored
    if lacking:
        weights = weights + _refit(lacking, checking, blocks, factors)

    # The biases get room to double, since they are not final. Weighing the scales by the Hessian, as for a decoder,
    # loses as often as it gains on small CNNs.
    biases = [2 * part.bias_for(weights) for part in parts]
    rounded = round_with_gptq(weight, from_grouped(weights), blocks, factors, context.runner, biases)
    if rounded is None:
        return Skip.NOT_FINITE
    groups, width, _ = weights.shape
    compensated, scales = to_grouped(rounded[0].astype(weights.dtype), groups), rounded[1]
    steps = steps_of(weight, scales, width, groups)
    stored = _better_rounding(compensated, weights, steps, limits_of(weight), checking)
    return _store(weight, parts, stored, scales, steps)


def _factored(inputs: Array, least_damping: float) -> tuple[list[HessianBlock], list[Array]] | None:
    """The blocks of the Hessian, and their Cholesky factors. None if they are not finite."""
    blocks = hessian_blocks(inputs)
    if not all(np.isfinite(block.matrix).all() for block in blocks):
        return None
    damping = least_damping + _DAMPING_WHEN_SCARCE * len(blocks[0].inputs) / inputs.shape[1]
    return blocks, [damped_cholesky(block.matrix, damping) for block in blocks]


@dataclass(frozen=True)
class _Lacking:
    """What the outputs lack with the float weights."""

    correlation: Array
    """With the inputs, on the rows that are solved on."""
    residual: Array
    slopes: Array
    """These two are of the rows that check the solution."""


def _lacking(parts: Sequence[_Part], weights: Array) -> _Lacking:
    correlations = []
    slope_sums = []
    checking_residuals = []
    checking_slopes = []
    for part in parts:
        residual, slopes = _residual(part.user, part.rows, weights, part.mean_output)
        residual -= _mean_of(column_sums(residual), column_sums(slopes)) * slopes
        correlations.append(_correlation(part.rows, residual[:, : part.split]))
        slope_sums.append(column_sums(slopes[:, : part.split]))
        checking_residuals.append(residual[:, part.split :])
        checking_slopes.append(slopes[:, part.split :])

    count = sum(part.split for part in parts)
    correlation = reduce(np.add, correlations) * ((1 + _PRIOR_SHARE) * count)
    correlation /= reduce(np.add, slope_sums) + _PRIOR_SHARE * count
    return _Lacking(correlation, _pooled(checking_residuals), _pooled(checking_slopes))


def _refit(
    lacking: _Lacking, checking: Array, blocks: Sequence[HessianBlock], factors: Sequence[Array]
) -> Array | float:
    """The change of the weights. `factors` are the blocks' Cholesky factors."""
    change = np.empty_like(lacking.correlation)
    for block, factor in zip(blocks, factors, strict=True):
        change[:, block.inputs] = cholesky_solve(factor, lacking.correlation[:, block.inputs])
    length = best_length(change, checking, lacking.residual, lacking.slopes)
    return change * length if length else 0.0  # A change that is not finite has no length, and must leave no NaN.


def _correlation(rows: Rows, residual: Array) -> Array:
    """Of the residual with the instruments, which lie halfway between the noisy inputs and the float ones.

    A plain regression on noisy inputs shrinks the weights, which trades noise that later layers would average away for
    an error that they would not. The float inputs as instruments avoid that, but remove no noise either.
    """
    noisy = rows.inputs[:, : residual.shape[1]]
    if rows.float_inputs is None:
        return transposed(noisy) @ residual
    exact = rows.float_inputs[:, : residual.shape[1]]
    if residual.shape[2] == 1:
        # A depthwise layer's float inputs lie as they were gathered, with the groups innermost, which suits einsum.
        of_exact = np.einsum("rig,rg->ig", exact.transpose(1, 2, 0), np.ascontiguousarray(residual[:, :, 0].T))
        both = of_exact.T[:, :, None] + transposed(noisy) @ residual
    else:
        both = transposed(exact + noisy) @ residual
    return (both - transposed(rows.mean) @ column_sums(residual)) / 2


def _residual(
    user: User, rows: Rows, weights: Array, mean_output: Array, some: slice = slice(None)
) -> tuple[Array, Array]:
    """What each output lacks as the next op sees it, and the slope: how much of a change would show, from 0 to 1."""
    computed = rows.inputs[:, some] @ weights
    computed += mean_output
    assert rows.wanted is not None
    low, high = ACTIVATION_LIMITS[user.twin.op.activation]
    if affine := user.twin.op.output.affine:
        low = max(low, affine.range.low)
        high = min(high, affine.range.high)
    wanted = np.clip(rows.wanted[:, some], low, high)
    np.clip(computed, low, high, out=computed)
    above_floor = (wanted > low) | (computed > low)
    below_ceiling = (wanted < high) | (computed < high)
    slopes = (above_floor & below_ceiling).astype(np.float32)
    if width := _SQUASH_WIDTHS.get(user.reader):
        wanted = np.tanh(wanted / width)
        computed = np.tanh(computed / width)
        return (wanted - computed) * width, slopes * (1 - wanted * computed)
    return np.subtract(wanted, computed, out=computed), slopes


def _better_rounding(compensated: Array, weights: Array, steps: Array, limits: tuple[int, int], inputs: Array) -> Array:
    """For each group, GPTQ's rounding unless nearest rounding does better on rows that GPTQ has not seen."""

    def error(stored: Array) -> Array:
        return column_sums(np.square(inputs @ (stored * steps - weights))).sum(axis=2, keepdims=True)

    nearest = np.clip(np.rint(weights / steps), *limits)
    return np.where(error(nearest) < error(compensated), nearest, compensated)


def _store(weight: Weight, parts: Sequence[_Part], stored: Array, scales: Array, steps: Array) -> Skip | None:
    real = stored * steps
    biases = [part.bias_for(real) for part in parts]
    twins = [user.twin for user in weight.users]
    if not all(_runnable(twin, scales, bias) for twin, bias in zip(twins, biases, strict=True)):
        return Skip.OVERFLOW

    first = twins[0].weights
    spec = twins[0].spec
    if weight.form is None:
        first.data = from_rows(from_grouped(real), first.shape, spec.axis).astype(np.float16)
    else:
        set_weights(first, from_grouped(stored).astype(np.int8), scales, weight.form, spec.axis, spec.repeats_scale)
    weight.spread()
    for twin, bias in zip(twins, biases, strict=True):
        set_bias(twin, bias)
    _pass_bias_on(weight)
    return None


def _pass_bias_on(weight: Weight) -> None:
    """Shift the followers' biases as the first user's was shifted, since they read much the same activations."""
    if weight.followers:
        shift = bias_of(weight.users[0].twin) - bias_of(weight.users[0].layer)
        for follower in weight.followers:
            set_bias(follower.twin, bias_of(follower.layer) + np.nan_to_num(shift))


def _runnable(layer: Layer, scales: Array, bias: Array) -> bool:
    """Whether the bias fits the kernel's accumulator, and the requantization its multiplier."""
    data = layer.data.affine
    output = layer.op.output.affine
    if not (data and output):
        return bool(np.isfinite(bias).all())
    largest_bias = BIAS_LIMIT * data.scale * scales.reshape(-1).astype(np.float64)
    return bool((np.abs(bias) < largest_bias).all() and scales.max() * data.scale / output.scale < MAX_MULTIPLIER)


def _pooled(parts: Sequence[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def _mean_of(residual_sums: Array, slope_sums: Array) -> Array:
    return residual_sums / (slope_sums + _PRIOR_ROWS)
