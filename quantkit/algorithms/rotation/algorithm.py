"""Rotation of a decoder's residual stream (QuaRot: Ashkboos et al., 2024), followed by GPTQ.

An RMS norm without its gain commutes with any orthogonal matrix R, since R keeps each row's length:

    norm(x R) = norm(x) R

So the whole stream can be rotated by folding R into the weights around it. A few huge channels then become many
ordinary ones, in the activations and in the weights that meet them. By itself that makes nearest rounding no better,
so it is judged together with the GPTQ that follows it.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace

from quantkit.algorithms.algorithm import Algorithm, Candidate, Context, Declined
from quantkit.algorithms.fitting.driver import Fit, fit_model
from quantkit.algorithms.rotation.folding import rotate
from quantkit.algorithms.rotation.stream import NotRotatable
from quantkit.calibration.collect import Collected
from quantkit.evaluation.evaluator import Evaluator
from quantkit.graph.model import Model
from quantkit.job import Job
from quantkit.language.window import without_window
from quantkit.plan.planner import Planner

logger = logging.getLogger(__name__)

# Rounding in float32 gives a KL of about 1e-9, and any weight that was folded wrongly gives far more than this.
_SAME_FUNCTION_KL = 1e-4
# Every weight takes part in every token, so a few tokens show a fault.
_CHECKED_TOKENS = 16


def _propose_rotated(context: Context, current: Candidate, statistics: Collected) -> Iterator[Candidate]:
    job = context.job
    if all(choice.weights is None for choice in current.plan.choices.values()):
        return  # float16 has range to spare, and gains nothing.
    try:
        rotated = rotate(current.planner.model, job.recipe.seed, job.runner.scratch_file())
    except NotRotatable as reason:
        raise Declined(str(reason)) from reason
    divergence = _divergence_by_rotating(job, rotated.model)
    logger.info("The rotated float model differs from the plain one by a KL of %.1g.", divergence)
    if divergence > _SAME_FUNCTION_KL:
        raise Declined(f"it would change the float model's results, by a KL of {divergence:.2g}")
    # The layer before a tied head is tiny, and all of the head's input passes through it. So it stays float.
    planner = Planner(rotated.model, {}, dict.fromkeys(rotated.added, "float"))
    yield from fit_model(context, Candidate.planned(planner, job.recipe, current.range_method), Fit.ROUNDING_IN_ORDER)


def _divergence_by_rotating(job: Job, rotated: Model) -> float:
    """Of the decode signatures, on a short window. Verifying the final file shows that prefill agrees with decode."""
    assert job.decoding is not None
    short = replace(job.decoding, windows=job.decoding.windows[:1, :_CHECKED_TOKENS])
    reference = short.window_program(short.with_window(without_window(job.model)), job.runner)
    candidate = short.window_program(short.with_window(without_window(rotated)), job.runner)
    errors = Evaluator(job.runner, reference, iter(short.kept(0))).evaluate(candidate).errors
    job.runner.discard(reference)
    job.runner.discard(candidate)
    return errors.mean_ratio


def _propose_plain(context: Context, current: Candidate, statistics: Collected) -> Iterator[Candidate]:
    if any(choice.weights for choice in current.plan.choices.values()):
        yield from fit_model(context, current, Fit.ROUNDING_IN_ORDER)


ROTATION = Algorithm("rotation and compensated rounding", _propose_rotated)
GPTQ_IN_ORDER = Algorithm("compensated rounding", _propose_plain, part_of=ROTATION)
