"""The first stages of `quantize`, for tests of the later ones."""

import quantkit
from quantkit.algorithms.algorithm import Candidate, Context
from quantkit.formats.source import open_source
from quantkit.pipeline.start import calibrate_task, prepare_task
from quantkit.plan.planner import Planner


def calibrated(model, samples, runner, recipe=None, search=None):
    prepared = prepare_task(open_source(model), samples, recipe or quantkit.Recipe(), runner)
    return calibrate_task(prepared, "quantkit quantize", search=search)


def rounded_to_nearest(start):
    return Candidate.planned(Planner(start.model, start.observed), start.task.recipe, "minmax")


def context_of(start):
    recipe = start.task.recipe
    return Context(start.model, recipe, start.samples, start.evaluator, start.task.efforts[recipe.effort].workload)
