"""The first two stages of `quantize` and `tune`: prepare the model, then read the samples and calibrate."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from quantkit.calibration.calibrator import Calibrator
from quantkit.calibration.statistics import Observed, Statistics, observations_for
from quantkit.data.splits import Splits
from quantkit.device.limits import check_measurable
from quantkit.errors import Kind, Notice, QuantkitError
from quantkit.evaluation.evaluator import SURVEY_SAMPLES, Evaluator
from quantkit.formats.source import Source
from quantkit.graph.model import Model
from quantkit.ops.table import CASTS
from quantkit.passes.ending import CutOff
from quantkit.passes.requantizing import weights_to_expand
from quantkit.passes.sizes import Resizing, find_free_axes, with_outputs_of
from quantkit.passes.splitting import SplitOutput
from quantkit.pipeline.outputs import NewOutputs, cut_as_asked, split_as_asked
from quantkit.plan.advice import check_combination
from quantkit.plan.requests import clips_ranges, is_as_asked, needs_ranges, quantizes_activations, requests_of
from quantkit.preparation import prepare
from quantkit.recipe import Recipe
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner
from quantkit.targets.catalog import target_of
from quantkit.targets.missing import refuse_missing_ops
from quantkit.tasks.calibrated import Calibrated
from quantkit.tasks.choosing import choose_task
from quantkit.tasks.task import SearchNeeds, Task

_ROUNDED_TWICE = (
    "The weights came quantized, and were rounded again to the form that you asked for. The figures are against the "
    "file that you gave, so they leave out the first rounding. A float export is the better start."
)


@dataclass(frozen=True)
class Prepared:
    task: Task
    model: Model
    """Simplified."""
    cut_off: tuple[CutOff, ...]
    split_outputs: tuple[SplitOutput, ...]
    resizings: tuple[Resizing, ...]
    """Other input sizes at which the source runs, and so the result must."""
    warnings: tuple[Notice, ...]


@dataclass(frozen=True)
class Opened:
    """A task with the outputs that were asked for, which is the same for every scheme."""

    outputs: NewOutputs
    unsplit: Model
    """Advice must name tensors that --cut-at knows, and a split puts others in their place."""
    resizings: tuple[Resizing, ...]

    def prepared(self, recipe: Recipe) -> Prepared:
        """The recipe is the task's own, or differs from that only in its scheme and its weights."""
        outputs = self.outputs
        task = outputs.task if recipe is outputs.task.recipe else replace(outputs.task, recipe=recipe)
        model = prepare(task.model, recipe, task.runner)
        requests_of(model, recipe)  # A rule that matches nothing fails now, not after calibration.
        refuse_missing_ops(model, target_of(recipe), source=self.unsplit)
        if recipe.max_ram:
            check_measurable(model, target_of(recipe), task.runner)
        warnings = outputs.warnings
        if any(weights_to_expand(task.model, partial(is_as_asked, recipe))):
            warnings.append(Notice(Kind.PRECISION, _ROUNDED_TWICE))
        return Prepared(task, model, outputs.cuts, outputs.splits, self.resizings, tuple(warnings))


def prepare_task(
    source: Source, data: Any, recipe: Recipe, runner: Runner, has_statistics: bool = False, transcribed: bool = False
) -> Prepared:
    """It refuses all that can be refused without running the samples."""
    opened = open_task(source, data, recipe, runner, has_statistics, transcribed)
    return opened.prepared(opened.outputs.task.recipe)


def open_task(
    source: Source, data: Any, recipe: Recipe, runner: Runner, has_statistics: bool = False, transcribed: bool = False
) -> Opened:
    check_combination(recipe)
    target = target_of(recipe)
    task = choose_task(source, data, recipe, runner, has_statistics=has_statistics, transcribed=transcribed)
    recipe = task.recipe
    original = task.model
    if not any(op.kind not in CASTS and (op.float_inputs() or op.float_outputs()) for op in original.ops()):
        raise QuantkitError(f"{source.title} is already fully quantized, or has no float op. Give the float model.")
    # A language model's runtime changes only the sizes that the file declares as free.
    resizings = find_free_axes(original, task.program, runner) if target.resizes and not original.buffers else ()
    outputs = cut_as_asked(task)
    if outputs.cuts:
        resizings = with_outputs_of(outputs.task.program, runner, resizings)
    unsplit = original.copy() if recipe.split_outputs else original
    return Opened(split_as_asked(outputs), unsplit, resizings)


def calibrate_task(
    prepared: Prepared, command: str, stats: Statistics | None = None, search: SearchNeeds | None = None
) -> Calibrated:
    """`command` is the one that the user ran."""
    task = prepared.task
    recipe = task.recipe
    observed: Mapping[str, Observed] = (
        {} if stats is None else observations_for(stats, task.source.sha256, prepared.model)
    )
    reference = task.reference(prepared.model)
    calibrator = None
    if stats is None and quantizes_activations(recipe) and task.calibrates_as_it_reads:
        calibrator = calibrator_of(prepared, reference)
    samples = task.read(calibrator, search)
    if stats is not None and not task.calibrates_as_it_reads:
        raise QuantkitError("A language model is calibrated after it is rotated, so leave out --stats.")
    if needs_ranges(recipe) and not task.calibrates_as_it_reads:
        observed = task.observe(prepared.model, samples)
    elif observed and len(samples.aside) and quantizes_activations(recipe):
        again = Calibrator(task.view(prepared.model), task.runner, reference.entries)
        # If the statistics were taken on this data, then they were taken on the samples that are set aside too.
        samples = replace(samples, held_out=not again.set_any_range(observed, samples.aside + samples.kept))
    evaluator = evaluator_of(prepared, reference, samples)
    given = frozenset([command, "--data"] if samples.read else [command])
    return Calibrated(task, prepared.model, calibrator.observed if calibrator else observed, samples, evaluator, given)


def calibrator_of(prepared: Prepared, reference: Program) -> Calibrator:
    task = prepared.task
    view = task.view(prepared.model)
    return Calibrator(view, task.runner, reference.entries, clips_ranges(task.recipe), task.recipe.effort != "fast")


def evaluator_of(prepared: Prepared, reference: Program, samples: Splits) -> Evaluator:
    """On the held-out samples. A few show too little of the outputs to recognize them, so others then join in."""
    task = prepared.task
    if len(samples.held) < SURVEY_SAMPLES and len(samples.fit):
        return task.evaluator(reference, prepared.model, samples.kept[:SURVEY_SAMPLES]).on(samples.held)
    return task.evaluator(reference, prepared.model, samples.held)
