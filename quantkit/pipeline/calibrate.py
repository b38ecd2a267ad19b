"""The stages of `calibrate`."""

import itertools
from typing import Any

from quantkit.calibration.calibrator import Calibrator
from quantkit.calibration.statistics import Statistics
from quantkit.errors import Notice
from quantkit.formats.source import Source
from quantkit.preparation import prepare
from quantkit.recipe import Recipe
from quantkit.runtime.runner import Runner
from quantkit.tasks.choosing import choose_task


def calibrate(source: Source, data: Any, runner: Runner, *, recipe: Recipe) -> tuple[Statistics, list[Notice]]:
    """The statistics, and the warnings about the samples."""
    task = choose_task(source, data, recipe, runner)
    samples, expected, warnings, notes = task.stream()
    # The default target's rewrites only add tensors, so these statistics serve every target.
    model = prepare(task.model, recipe, runner, fuse_activations=False)
    numbers = itertools.count()
    counted = (sample for sample, _ in zip(samples, numbers, strict=False))
    observed = Calibrator(model, runner, task.program.entries, histograms=True).statistics(counted, expected)
    return Statistics(source.sha256, next(numbers), observed, notes), warnings
