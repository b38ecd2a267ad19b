"""Ranges of least squared error (Banner et al., 2019, "Post training 4-bit quantization of convolutional networks").

Clipping rare values makes the steps finer for all the rest. From its histogram, each tensor gets the range that
minimizes

    clip_cost * sum((value - nearest end) ** 2 over the clipped values) + count * step ** 2 / 12

`calibration/ranges.py` does that search. It can lose where the rare values are the ones that matter.
"""

from collections.abc import Iterable
from dataclasses import replace

from quantkit.algorithms.algorithm import Algorithm, Candidate, Context
from quantkit.calibration.observers import Request, SampledHistogram
from quantkit.data.store import Subset
from quantkit.plan.planner import Planner
from quantkit.recipe import INTEGER_SCHEMES


def with_histograms(context: Context, planner: Planner, keys: Iterable[str], samples: Subset) -> Planner:
    """Collects one for each of those tensors that was seen, and has none."""
    seen = ((key, planner.observed.get(key)) for key in keys)
    requests = [Request(key, SampledHistogram()) for key, found in seen if found and not found.histogram.bins.size]
    histograms = context.collect(planner.model, requests, samples)
    added = {key: replace(planner.observed[key], histogram=found) for (key, _), found in histograms.items()}
    return Planner(planner.model, {**planner.observed, **added}, planner.gains)


def _propose(context: Context, current: Candidate) -> Candidate | None:
    plan = current.plan
    if not plan.written or context.recipe.ranges is not None:
        return None
    # A histogram costs far more than a range, so only the tensors that are rounded get one.
    integer = {key for key, choice in plan.choices.items() if choice.precision in INTEGER_SCHEMES}
    read = (tensor.key for op in current.planner.model.ops() if op.key in integer for tensor in op.operands)
    # The extremes are known from all the samples, and the shape between them shows on a few.
    planner = with_histograms(context, current.planner, dict.fromkeys([*plan.written, *read]), context.fitting_samples)
    return Candidate.planned(planner, context.recipe, "mse")


RANGE_SEARCH = Algorithm("ranges of least error", _propose)
