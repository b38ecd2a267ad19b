"""The solvers that fit one Weight, and its users' biases, to rows of data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from quantkit.algorithms.algorithm import Context
from quantkit.algorithms.fitting.driver import Fitting
from quantkit.algorithms.fitting.rounding import DAMPING_OF_TABLES, limits_of, round_with_gptq, steps_of
from quantkit.algorithms.fitting.rows import Rows, from_grouped, to_grouped
from quantkit.algorithms.fitting.shared import Skip, User, Weight
from quantkit.algorithms.fitting.turns import RowsByUser
from quantkit.graph.codes import ACTIVATION_LIMITS
from quantkit.graph.constants import real_values
from quantkit.kernels import Array
from quantkit.kernels.gptq import HessianBlock, damped_cholesky, hessian_blocks, transposed
from quantkit.kernels.ridge import best_length, cholesky_solve
from quantkit.kernels.symmetric import BIAS_LIMIT, as_rows, from_rows
from quantkit.ops.layers import Layer
from quantkit.ops.table import MAX_MULTIPLIER
from quantkit.rewrite.weights import bias_of, set_bias, set_weights, visible_bias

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
        if reason := Skip.NO_ROWS if own is None else correct_bias(user, own):
            fitting.skips.add(reason, user.layer.op)
    if weight.users[0] in rows:
        _pass_bias_on(weight)


def correct_bias(user: User, rows: Rows) -> Skip | None:
    """Removes the mean error of each output channel. Returns the reason if it cannot."""
    layer = user.twin
    groups = len(rows.inputs)
    weights = to_grouped(as_rows(real_values(layer.weights), layer.spec.axis), groups)
    bias = bias_of(layer)
    residual, slopes = _residual(user, rows, rows.inputs @ weights + bias.reshape(groups, 1, -1))
    corrected = bias + _mean_where(residual, slopes).reshape(-1)
    table = layer.weights.quantization
    if not _runnable(layer, table.scales if table else np.ones(1), corrected):
        return Skip.OVERFLOW
    set_bias(layer, corrected)
    return None


@dataclass(frozen=True)
class _Centred:
    """One user's rows with their mean taken out, which its bias then answers for."""

    user: User
    rows: Rows
    mean: Array
    inputs: Array
    mean_output: Array
    """What the float weights and bias give for the mean input, before the activation."""

    @classmethod
    def of(cls, user: User, rows: Rows, weights: Array) -> "_Centred":
        groups, count, _ = rows.inputs.shape
        mean = _column_sums(rows.inputs) / count
        bias = visible_bias(user.twin, from_grouped(weights), bias_of(user.layer))
        return cls(user, rows, mean, rows.inputs - mean, bias.reshape(groups, 1, -1) + mean @ weights)

    @property
    def split(self) -> int:
        """The rows before this one are solved on, and the rest check the solution."""
        count = self.inputs.shape[1]
        return count - count // _CHECKING_SHARE

    def bias_for(self, weights: Array) -> Array:
        """The bias that keeps the mean output as it was."""
        return (self.mean_output - self.mean @ weights).reshape(-1)


def _fit(context: Context, weight: Weight, rows: Sequence[Rows]) -> Skip | None:
    """There is one Rows for each user. Returns the reason if it cannot."""
    first = weight.users[0].layer
    weights = to_grouped(as_rows(first.weights.values, first.spec.axis), len(rows[0].inputs))
    parts = [_Centred.of(user, own, weights) for user, own in zip(weight.users, rows, strict=True)]
    solving = _pooled([part.inputs[:, : part.split] for part in parts])
    checking = _pooled([part.inputs[:, part.split :] for part in parts])
    if not checking.size:
        return Skip.NO_ROWS
    blocks = hessian_blocks(solving)
    if not all(np.isfinite(block.matrix).all() for block in blocks):
        return Skip.NOT_FINITE

    scarcity = len(blocks[0].inputs) / solving.shape[1]
    damping = (DAMPING_OF_TABLES if weight.tables else _DAMPING) + _DAMPING_WHEN_SCARCE * scarcity
    factors = [damped_cholesky(block.matrix, damping) for block in blocks]
    # A refit of a tied table would change what its lookups give, which the layers before were fitted to.
    if rows[0].wanted is not None and not weight.tables:
        weights = weights + _refit(parts, weights, checking, blocks, factors)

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


def _refit(
    parts: Sequence[_Centred], weights: Array, checking: Array, blocks: Sequence[HessianBlock], factors: Sequence[Array]
) -> Array | float:
    """The change of the weights. `factors` are the blocks' Cholesky factors."""
    correlations = []
    slope_sums = []
    checking_residuals = []
    checking_slopes = []
    for part in parts:
        residual, slopes = _residual(part.user, part.rows, part.inputs @ weights + part.mean_output)
        residual -= _mean_where(residual, slopes) * slopes
        solved_on = residual[:, : part.split]
        correlations.append(_correlation(part.rows, solved_on) - transposed(part.mean) @ _column_sums(solved_on))
        slope_sums.append(_column_sums(slopes[:, : part.split]))
        checking_residuals.append(residual[:, part.split :])
        checking_slopes.append(slopes[:, part.split :])

    count = sum(part.split for part in parts)
    correlation = reduce(np.add, correlations) * ((1 + _PRIOR_SHARE) * count)
    correlation /= reduce(np.add, slope_sums) + _PRIOR_SHARE * count

    change = np.empty_like(correlation)
    for block, factor in zip(blocks, factors, strict=True):
        change[:, block.inputs] = cholesky_solve(factor, correlation[:, block.inputs])
    length = best_length(change, checking, _pooled(checking_residuals), _pooled(checking_slopes))
    return change * length if length else 0.0  # A change that is not finite has no length, and must leave no NaN.


def _correlation(rows: Rows, residual: Array) -> Array:
    """Of the residual with the instruments, which lie halfway between the noisy inputs and the float ones.

    A plain regression on noisy inputs shrinks the weights, which trades noise that later layers would average away for
    an error that they would not. The float inputs as instruments avoid that, but remove no noise either.
    """
    noisy = transposed(rows.inputs[:, : residual.shape[1]])
    if rows.float_inputs is None:
        return noisy @ residual
    exact = transposed(rows.float_inputs[:, : residual.shape[1]])
    # With one output for each group, as in a depthwise layer, a second product is cheaper than the sum.
    return (exact @ residual + noisy @ residual if residual.shape[2] == 1 else (exact + noisy) @ residual) / 2


def _residual(user: User, rows: Rows, computed: Array) -> tuple[Array, Array]:
    """What each output lacks as the next op sees it, and the slope there: how much of a change would show, from 0 to 1.

    It overwrites `computed`.
    """
    assert rows.wanted is not None
    low, high = ACTIVATION_LIMITS[user.twin.op.activation]
    if affine := user.twin.op.output.affine:
        low = max(low, affine.range.low)
        high = min(high, affine.range.high)
    wanted = np.clip(rows.wanted, low, high)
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
        return _column_sums(np.square(inputs @ (stored * steps - weights))).sum(axis=2, keepdims=True)

    nearest = np.clip(np.rint(weights / steps), *limits)
    return np.where(error(nearest) < error(compensated), nearest, compensated)


def _store(weight: Weight, parts: Sequence[_Centred], stored: Array, scales: Array, steps: Array) -> Skip | None:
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


def _column_sums(rows: Array) -> Array:
    """As a matrix product, which is several times quicker than `sum` along that axis."""
    return np.ones((1, rows.shape[1]), np.float32) @ rows


def _mean_where(values: Array, slopes: Array) -> Array:
    return _column_sums(values) / (_column_sums(slopes) + _PRIOR_ROWS)
