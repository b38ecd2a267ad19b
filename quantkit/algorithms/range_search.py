"""Ranges of least squared error (Banner et al., 2019, "Post training 4-bit quantization of convolutional networks").

Clipping rare values makes the steps finer for all the rest. From its histogram, each tensor gets the range that
minimizes

    clip_cost * sum((value - nearest end) ** 2 over the clipped values) + count * step ** 2 / 12

`calibration/ranges.py` does that search. It can lose where the rare values are the ones that matter.
"""

from collections.abc import Iterator

from quantkit.algorithms.algorithm import Algorithm, Candidate, Context
from quantkit.observe.collect import Collected


def _propose(context: Context, current: Candidate, statistics: Collected) -> Iterator[Candidate]:
    recipe = context.job.recipe
    if current.plan.written and recipe.ranges is None:
        yield Candidate.planned(current.planner, recipe, "mse")


RANGE_SEARCH = Algorithm("ranges of least error", _propose)
