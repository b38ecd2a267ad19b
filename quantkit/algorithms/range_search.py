"""Ranges of least squared error (Banner et al., 2019, "Post training 4-bit quantization of convolutional networks").

Clipping rare values makes the steps finer for all the rest. From its histogram, each tensor gets the range that
minimizes

    clip_cost * sum((value - nearest end) ** 2 over the clipped values) + count * step ** 2 / 12

`calibration/ranges.py` does that search. It can lose where the rare values are the ones that matter.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from quantkit.algorithms.algorithm import Algorithm, Candidate, Context
from quantkit.calibration.collect import Collected
from quantkit.calibration.observers import Request, SampledHistogram
from quantkit.plan.planner import Planner
from quantkit.recipe import INTEGER_SCHEMES


def missing_histograms(planner: Planner, keys: Iterable[str]) -> list[Request]:
    """For those of the tensors that were seen, but have no histogram."""
    seen = ((key, planner.observed.get(key)) for key in keys)
    return [Request(key, SampledHistogram()) for key, found in seen if found and not found.histogram.bins.size]


def with_histograms(planner: Planner, histograms: Collected) -> Planner:
    added = {key: replace(planner.observed[key], histogram=found) for (key, _), found in histograms.items()}
    return Planner(planner.model, {**planner.observed, **added}, planner.gains)


def _statistics(current: Candidate) -> list[Request]:
    """A histogram costs far more than a range, so only the tensors that are rounded get one."""
    plan = current.plan
    integer = {key for key, choice in plan.choices.items() if choice.precision in INTEGER_SCHEMES}
    read = (tensor.key for op in current.planner.model.ops() if op.key in integer for tensor in op.operands)
    return missing_histograms(current.planner, dict.fromkeys([*plan.written, *read]))


def _propose(context: Context, current: Candidate, statistics: Collected) -> Iterator[Candidate]:
    yield Candidate.planned(with_histograms(current.planner, statistics), context.recipe, "mse")


def _applies(context: Context, current: Candidate) -> bool:
    return bool(current.plan.written) and context.recipe.ranges is None


# The extremes are known from all the samples, and the shape between them shows on a few.
RANGE_SEARCH = Algorithm(
    "ranges of least error", _propose, _statistics, samples=lambda context: context.fitting_samples, applies=_applies
)
