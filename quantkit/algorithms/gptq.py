"""GPTQ without a refit (Frantar et al., 2022). `kernels/gptq.py` has the solver.

    minimize |X Q - X W|^2 over the rounded weights Q, where X is what the layer reads

The refit includes GPTQ. `GPTQ` takes X from the float model, for the weights whose inputs no order of the layers
settles: those in loops and stateful models, and those that several layers share. `GPTQ_IN_ORDER` takes X from the
layers before as they are now rounded, and keeps one Hessian at a time, which is all that a large decoder can afford.
"""

from functools import partial

import numpy as np

from quantkit.algorithms.algorithm import Algorithm, Candidate, Context
from quantkit.algorithms.fitting.driver import Fitting, fit_model
from quantkit.algorithms.fitting.rounding import DAMPING_OF_TABLES, round_with_gptq
from quantkit.algorithms.fitting.shared import Skip, Weight
from quantkit.algorithms.fitting.solve import fit_weights
from quantkit.algorithms.fitting.turns import float_rows, summed_hessians
from quantkit.kernels.gptq import HessianBlock, damped_cholesky, importance_of
from quantkit.rewrite.weights import set_weights

# As a share of the mean diagonal, the GPTQ paper's. More damping fits the samples less closely, and cancels less error.
_DAMPING = 0.01


def _is_out_of_order(fitting: Fitting, weight: Weight) -> bool:
    return len(weight.users) > 1 or weight.users[0].subgraph not in fitting.stateless


def round_in_order(context: Context, current: Candidate) -> Candidate | None:
    has_integer_weights = any(choice.weights for choice in current.plan.choices.values())
    return fit_model(summed_hessians, _round, context, current) if has_integer_weights else None


def _round(fitting: Fitting, weight: Weight, hessian: list[HessianBlock]) -> None:
    """It adds no bias. The scales are searched with the Hessian's diagonal."""
    (user,) = weight.users
    assert weight.form
    damping = DAMPING_OF_TABLES if weight.tables else _DAMPING
    factors = [damped_cholesky(block.matrix, damping) for block in hessian]
    importance = importance_of(hessian) + damping
    rows = user.layer.weights.values
    rounded = round_with_gptq(weight, rows, hessian, factors, fitting.context.runner, [np.zeros(0)], importance)
    if rounded is None:
        fitting.skips.add(Skip.NOT_FINITE, *weight.ops)
        return
    set_weights(user.twin.weights, *rounded, weight.form, user.twin.spec.axis, user.twin.spec.repeats_scale)
    fitting.spill.take(user.twin.weights)
    weight.spread()


GPTQ = Algorithm("compensated rounding", partial(fit_model, float_rows, fit_weights, wanted=_is_out_of_order))
GPTQ_IN_ORDER = Algorithm("compensated rounding", round_in_order)
