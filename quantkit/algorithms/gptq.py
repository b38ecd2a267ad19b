"""GPTQ without a refit (Frantar et al., 2022). `kernels/gptq.py` has the solver.

    minimize |X Q - X W|^2 over the rounded weights Q, where X is what the layer reads

The refit includes GPTQ. `GPTQ` takes X from the float model, for the weights whose inputs no order of the layers
settles: those in loops and stateful models, and those that several layers share. `round_in_order` takes X from the
layers before as they are now rounded, and keeps one Hessian at a time, which is all that a large decoder can afford.
It first moves W towards the weights that give the float model's outputs from that X (GPTAQ: Li et al., 2025).
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from quantkit.algorithms.algorithm import Algorithm, Candidate, Context
from quantkit.algorithms.fitting.driver import Fitting, fit_model
from quantkit.algorithms.fitting.moments import Moments, summed_moments
from quantkit.algorithms.fitting.rounding import DAMPING_OF_TABLES, round_with_gptq
from quantkit.algorithms.fitting.shared import Skip, Weight
from quantkit.algorithms.fitting.solve import fit_weights
from quantkit.algorithms.fitting.turns import float_rows
from quantkit.kernels import Array
from quantkit.kernels.gptq import damped_cholesky, importance_of, solved
from quantkit.rewrite.weights import set_weights

# As a share of the mean diagonal, the GPTQ paper's. More damping fits the samples less closely, and cancels less error.
_DAMPING = 0.01
# The share of the least-squares step that is taken. The whole of it would fit the text's own noise too.
_STEP = 0.5


def _is_out_of_order(fitting: Fitting, weight: Weight) -> bool:
    return len(weight.users) > 1 or weight.users[0].subgraph not in fitting.stateless


def round_in_order(context: Context, current: Candidate) -> Candidate | None:
    has_integer_weights = any(choice.weights for choice in current.plan.choices.values())
    return fit_model(summed_moments, _round, context, current) if has_integer_weights else None


def _round(fitting: Fitting, weight: Weight, moments: Moments) -> None:
    """It adds no bias. The scales are searched with the Hessian's diagonal."""
    (user,) = weight.users
    assert weight.form
    hessian = moments.hessian
    damping = DAMPING_OF_TABLES if weight.tables else _DAMPING
    factors = [damped_cholesky(block.matrix, damping) for block in hessian]
    importance = importance_of(hessian) + damping
    rows = user.layer.weights.values
    aim = None if weight.tables else _aim(moments, factors)
    rounded = round_with_gptq(weight, rows, hessian, factors, fitting.context.runner, [np.zeros(0)], importance, aim)
    if rounded is None:
        fitting.skips.add(Skip.NOT_FINITE, *weight.ops)
        return
    set_weights(user.twin.weights, *rounded, weight.form, user.twin.spec.axis, user.twin.spec.repeats_scale)
    fitting.spill.take(user.twin.weights)
    weight.spread()


def _aim(moments: Moments, factors: list[Array]) -> Callable[[Array, slice], Array]:
    """A function from some rows of the weights to the values that they are rounded towards."""
    steps = []
    for block, factor, drift in zip(moments.hessian, factors, moments.drift, strict=True):
        own = slice(block.inputs.min(), block.inputs.max() + 1)
        stream = None if moments.stream_drift is None else solved(block, factor, moments.stream_drift[own])
        steps.append((own, solved(block, factor, drift), stream))

    def aim(rows: Array, piece: slice) -> Array:
        moved = rows.copy()
        for own, mixing, stream in steps:
            moved[:, own] += _STEP * (rows[:, own] @ mixing.T + (0 if stream is None else stream[:, piece].T))
        return moved

    return aim


GPTQ = Algorithm("compensated rounding", partial(fit_model, float_rows, fit_weights, wanted=_is_out_of_order))
