"""Delivery under the device's budgets: the proof that fitting changed no output, and the verdict."""

import numpy as np

from quantkit.device.budgets import Fit
from quantkit.device.limits import ram_limit, size_limit
from quantkit.errors import InternalError
from quantkit.formats.programs import export_program
from quantkit.graph.model import Model
from quantkit.recipe import Recipe
from quantkit.results.budgets import Budgets
from quantkit.runtime.program import Program
from quantkit.spelling import spelled
from quantkit.tasks.calibrated import Calibrated
from quantkit.tuning.narrowing import Narrowed
from quantkit.verify.causes import made_up_samples

# A wrong halo, or two tensors in one place, shows on nearly any sample.
_COMPARED_SAMPLES = 3


def check_unchanged(calibrated: Calibrated, model: Model, program: Program) -> None:
    """Run the file beside the model that it was made from, on the target's runtime."""
    task, target = calibrated.task, calibrated.device.target
    plain = export_program(model, task.runner, "the quantized model")
    programs = [target.locate(target, task.runner, one)[0] for one in (plain, program)]
    # If that runtime is not installed, verification warns of it.
    if all(one.runtime == target.runtime for one in programs):
        real = list(calibrated.samples.held[:_COMPARED_SAMPLES]) if task.calibrates_as_it_reads else []
        for _, (before, after) in task.runner.predict(programs, real or made_up_samples(plain)):
            pairs = (pair for calls in zip(before, after, strict=True) for pair in zip(*calls, strict=True))
            if not all(np.array_equal(*pair, equal_nan=True) for pair in pairs):
                raise InternalError(
                    "Fitting the model to the device changed its outputs, so nothing was written. Leave out "
                    "--max-ram and --max-size, and please report this."
                )
    for one in programs:
        task.runner.unload(one)
    task.runner.discard(plain)


def budgets_of(calibrated: Calibrated, recipe: Recipe, fit: Fit, narrowed: Narrowed) -> Budgets:
    size_bytes = fit.after.size_bytes + calibrated.task.source.beside_bytes
    limits = []
    if recipe.max_ram and fit.spare_ram < 0:
        limits.append(ram_limit(fit, recipe.max_ram, calibrated.adviser(recipe)))
    if recipe.max_size and size_bytes > recipe.max_size:
        limits.append(f"{size_limit(fit, recipe.max_size, size_bytes)} {narrowed.remark}".strip())
    return Budgets(
        max_ram=recipe.max_ram,
        max_size=recipe.max_size,
        ram_bytes=fit.after.ram_bytes,
        size_bytes=size_bytes,
        met=not limits,
        limit=spelled(" ".join(limits)),
        steps=(*fit.steps, *narrowed.steps),
    )
