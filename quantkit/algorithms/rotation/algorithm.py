"""Rotation of a decoder's residual stream (QuaRot: Ashkboos et al., 2024), followed by GPTQ.

An RMS norm without its gain commutes with any orthogonal matrix R, since R keeps each row's length:

    norm(x R) = norm(x) R

So the whole stream can be rotated by folding R into the weights around it. A few huge channels then become many
ordinary ones, in the activations and in the weights that meet them. By itself that makes nearest rounding no better,
so it is judged together with the GPTQ that follows it.
"""

import logging

from quantkit.algorithms.algorithm import Algorithm, Candidate, Context, Declined
from quantkit.algorithms.gptq import round_in_order
from quantkit.algorithms.rotation.folding import rotate
from quantkit.algorithms.rotation.stream import NotRotatable
from quantkit.plan.planner import Planner

logger = logging.getLogger(__name__)

# Rounding in float32 gives a KL of about 1e-9, and any weight that was folded wrongly gives far more than this.
_SAME_FUNCTION_KL = 1e-4


def _propose_rotated(context: Context, current: Candidate) -> Candidate | None:
    if all(choice.weights is None for choice in current.plan.choices.values()):
        return None  # float16 has range to spare, and gains nothing.
    try:
        rotated = rotate(current.planner.model, context.recipe.seed, context.runner.scratch_file())
    except NotRotatable as reason:
        raise Declined(str(reason)) from reason
    # Every weight takes part in every token, so one window shows a fault.
    losses = context.difference(current.planner.model, rotated.model, 1).by_task
    divergence = losses.means[losses.worst]
    logger.info("The rotated float model differs from the plain one by a KL of %.1g.", divergence)
    if divergence > _SAME_FUNCTION_KL:
        raise Declined(f"it would change the float model's results, by a KL of {divergence:.2g}")
    # The layer before a tied head is tiny, and all of the head's input passes through it. So it stays float.
    planner = Planner(rotated.model, {}, dict.fromkeys(rotated.added, "float"))
    return round_in_order(context, Candidate.planned(planner, context.recipe, current.range_method))


ROTATION = Algorithm("rotation and compensated rounding", _propose_rotated, work=4)
