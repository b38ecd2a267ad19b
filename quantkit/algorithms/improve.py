"""Makes the plain quantized model and, if there are samples to fit to, a better one."""

import numpy as np

from quantkit.algorithms.outcome import Outcome
from quantkit.job import Job
from quantkit.plan.planner import Planner
from quantkit.plan.refusals import refuse_if_unmet
from quantkit.rewrite.rewriter import rewrite


def improve(job: Job) -> Outcome:
    planner, method = Planner(job.model, job.observed), job.recipe.ranges or "minmax"
    plan = planner.plan(job.recipe, method)
    refuse_if_unmet(planner, plan, job.recipe)
    plain = Outcome(planner, plan, rewrite(job.model, plan), method=method)
    if not len(job.fit):
        return plain
    from threadpoolctl import threadpool_limits

    from quantkit.algorithms.trials import Trials

    # BLAS gives other bits with another number of threads. A step that overflows is dropped like any that fails.
    with threadpool_limits(1), np.errstate(all="ignore"):
        return Trials(job, plain).run()
