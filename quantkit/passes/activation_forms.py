"""The activations that are known by name, each with the ops that compute it best in integers."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from quantkit.graph import codes
from quantkit.graph.model import Tensor
from quantkit.kernels import Array

Step = Callable[..., Tensor]
"""Adds an op of this kind, operands and options, and returns its result."""


class Form(NamedTuple):
    name: str
    values: Array
    """Of the function at the inputs that were probed."""
    write: Callable[[Step, Tensor], Tensor]
    is_exact: bool = True


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(x / 2)


def _builtin(kind: str, values: Array, **options: Any) -> Form:
    return Form(kind.lower(), values, lambda step, data: step(kind, data, **options))


def candidates(inputs: Array, results: Array, channels: tuple[int, ...]) -> Iterator[Form]:
    """Those that have parameters take them from the results, so every form must still be checked against those."""
    x = inputs.astype(np.float64)[:, None]
    softplus = np.logaddexp(0, x)
    yield Form("identity", x, lambda step, data: data)
    yield _builtin("RELU", np.maximum(x, 0))
    yield _builtin("ABS", np.abs(x))
    yield _builtin("RELU6", np.clip(x, 0, 6))
    yield _builtin("LOGISTIC", _sigmoid(x))
    yield _builtin("TANH", np.tanh(x))
    yield _builtin("ELU", np.where(x > 0, x, np.expm1(np.minimum(x, 0))))
    yield _builtin("HARD_SWISH", x * np.clip(x + 3, 0, 6) / 6)
    yield _builtin("GELU", x * (0.5 + 0.5 * np.vectorize(math.erf)(x / math.sqrt(2))))
    yield _builtin("GELU", x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)), approximate=True)
    yield Form("silu", x * _sigmoid(x), lambda step, data: step("MUL", data, step("LOGISTIC", data)))
    yield Form("softplus", softplus, _softplus, is_exact=False)
    yield Form("mish", x * np.tanh(softplus), _mish, is_exact=False)
    yield _leaky(x, results, channels)
    yield from _clamped_line(x, results)


def scaled(form: Form, factor: float) -> Form:
    def write(step: Step, data: Tensor) -> Tensor:
        return step("MUL", form.write(step, data), float(factor))

    return Form(f"scaled_{form.name}", factor * form.values, write, form.is_exact)


def _leaky(x: Array, results: Array, channels: tuple[int, ...]) -> Form:
    below = int(np.abs(x + 1).argmin())
    slopes = (results[below] / x[below]).astype(np.float32)
    values = np.where(x > 0, x, slopes * x)
    if len(slopes) == 1 and 0 < slopes[0] < 1:
        return _builtin("LEAKY_RELU", values, alpha=float(slopes[0]))
    return Form("prelu", values, lambda step, data: step("PRELU", data, slopes.reshape(channels or (1,))))


def _clamped_line(x: Array, results: Array) -> Iterator[Form]:
    """A hard sigmoid of any slope. RELU6 is the one clamp with two ends that every target fuses."""
    y = results[:, 0].astype(np.float64)
    rising = np.flatnonzero((y > 0) & (y < y[-1]))
    if y[0] != 0 or y[-1] != y[-2] or len(rising) < 2 or not np.isfinite(y).all():
        return
    gain = y[-1] / 6
    slope, offset = np.polyfit(x[rising, 0], y[rising] / gain, 1).round(6).tolist()

    def write(step: Step, data: Tensor) -> Tensor:
        line = data if math.isclose(slope, 1, rel_tol=1e-5) else step("MUL", data, slope)
        return step("MUL", step("ADD", line, offset, fusedActivationFunction=codes.RELU6), float(gain))

    yield Form("ramp", gain * np.clip(slope * x + offset, 0, 6), write)


# The constants below minimize the largest error. Every value on the way stays about as large as the input.


def _softplus(step: Step, data: Tensor) -> Tensor:
    """relu(x) + a sigmoid(b - |x|), which is within 0.002. Accelerators take a fused RELU more readily than an ABS."""
    above, below = (step("MUL", data, sign, fusedActivationFunction=codes.RELU) for sign in (1.0, -1.0))
    logit = step("SUB", -0.85871, step("ADD", above, below))
    return step("ADD", above, step("MUL", step("LOGISTIC", logit), 2.32388))


def _mish(step: Step, data: Tensor) -> Tensor:
    """x sigmoid(x + a sigmoid(x - b)), which is within 0.003."""
    lift = step("MUL", step("LOGISTIC", step("ADD", data, -1.90501)), 3.01025)
    return step("MUL", data, step("LOGISTIC", step("ADD", data, lift)))
