"""The last stage of `quantize` and `tune`: check the chosen model, write it, run it, and describe it."""

import mmap
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantkit.algorithms.algorithm import Candidate
from quantkit.errors import Kind, Notice
from quantkit.formats.exporter import model_bytes
from quantkit.formats.importer import import_model
from quantkit.formats.parts import split
from quantkit.formats.programs import export_program
from quantkit.formats.source import Source
from quantkit.graph.functions import FUNCTION
from quantkit.graph.model import Model
from quantkit.language.tying import untied_warnings
from quantkit.ops.releases import stamp_min_runtime_version
from quantkit.passes.canonical import skipped_notes
from quantkit.passes.composites import restore_composites
from quantkit.pipeline.budgets import budgets_of, check_unchanged
from quantkit.pipeline.footprint import footprint_of
from quantkit.pipeline.inspect import describe_ops, describe_ports
from quantkit.pipeline.start import Prepared
from quantkit.plan.input_columns import column_warnings
from quantkit.plan.requests import io_type, quantizes_activations
from quantkit.plan.warnings import no_positive_warnings
from quantkit.plan.work import arithmetic_share, multiplications
from quantkit.preparation import runs_composites
from quantkit.recipe import Recipe
from quantkit.results.firmware import Firmware
from quantkit.results.model import QuantizedModel
from quantkit.runtime.program import Program
from quantkit.spelling import spelled
from quantkit.targets.catalog import target_of
from quantkit.targets.deployment import Deployment
from quantkit.targets.finishing import finish_for_target
from quantkit.tasks.calibrated import Calibrated
from quantkit.tasks.task import Task
from quantkit.tuning.narrowing import Narrowed
from quantkit.verify.resizing import resizing_warnings
from quantkit.verify.verifier import check_invariants, verify

# A larger result stays in its file.
_IN_MEMORY_BYTES = 32 << 20


def deliver(prepared: Prepared, calibrated: Calibrated, candidate: Candidate, narrowed: Narrowed) -> QuantizedModel:
    """It changes the candidate's model, by the target's last rewrites."""
    task = calibrated.task
    samples = calibrated.samples
    model, plan, recipe = candidate.quantized, candidate.plan, candidate.recipe
    adviser = calibrated.adviser(recipe)
    functions = {op.key for op in model.ops() if op.kind == FUNCTION and op.output.is_float}
    target_warnings = finish_for_target(model, target_of(recipe))
    check_invariants(model, plan)
    # Every op of a function that stays float is listed, with the function's reason.
    choices = {op.key: plan.choices[at] for op in model.ops() for _, _, at in op.formerly if at in functions}
    choices |= plan.choices
    ops = describe_ops(model, choices, {op.key: op.name for op in prepared.model.ops()})
    _restore(prepared, model, recipe)
    device = calibrated.device
    form = device.form_of(model, plan)
    fit = device.fit(form) if device.has_budgets else None
    form = fit.after.form if fit else form
    program = export_program(form.graph, task.runner, "the quantized model")
    if form.graph is not model:
        check_unchanged(calibrated, model, program)
    files = _files(task, form.graph, program)
    size_bytes = sum(os.path.getsize(file.path) for _, file in files.values())
    verified = verify(calibrated, program, form.graph, size_bytes, adviser)
    budgets = budgets_of(calibrated, recipe, fit, narrowed) if fit else None

    warnings = [*prepared.warnings, *samples.warnings, *plan.warnings, *verified.warnings]
    if verified.deployment.verified_on:
        warnings += resizing_warnings(program, task.runner, prepared.resizings, prepared.split_outputs)
    warnings += target_warnings
    warnings += no_positive_warnings(candidate.planner.network, plan, candidate.planner.observed)
    warnings += untied_warnings(prepared.model, plan) if recipe.rules else []
    if all(op.precision == "float" for op in ops):
        by_search = "to be accurate enough, every op had to be float." + adviser.advice({"scheme": "dynamic"})
        cause = "the rules keep every op float." if recipe.rules == task.recipe.rules else by_search
        warnings.append(Notice(Kind.SETTINGS, f"Nothing was quantized: {cause}"))
    if program.metadata and io_type(recipe) != "float":
        text = "The model's metadata still describes float inputs and outputs. Apply the scales yourself."
        warnings.append(Notice(Kind.INTERFACE, text))
    # Users may read only the first warning. An input that is rounded away explains any damage, which comes next.
    warnings.sort(key=lambda warning: warning.kind is not Kind.DAMAGE)
    if io_type(recipe) != "float":
        warnings = [*column_warnings(program.entries, samples.kept, adviser), *warnings]

    if budgets and not budgets.met:
        warnings.insert(0, Notice(Kind.BUDGET, budgets.limit))

    def without_cache() -> Model:
        other = Candidate.planned(candidate.planner, replace(recipe, cache=None), candidate.range_method).quantized
        finish_for_target(other, target_of(recipe))
        _restore(prepared, other, recipe)
        return other

    result = QuantizedModel(
        size_bytes=size_bytes,
        float_bytes=task.source.size_bytes,
        **describe_ports(program.entries),
        cut_off=prepared.cut_off,
        split_outputs=prepared.split_outputs,
        ops=ops,
        footprint=footprint_of(form.graph, target_of(recipe).runtime),
        int8_work=arithmetic_share(candidate.planner.model, plan.choices, ("int8", "dynamic")),
        cache=task.cache_info(model, without_cache),
        samples=samples.read,
        samples_available=samples.available,
        notes=(*map(spelled, task.notes), *samples.notes, *skipped_notes(prepared.model)),
        steps=tuple(candidate.steps),
        comparison=verified.comparison,
        damaged=bool(verified.comparison and verified.comparison.far),
        deployment=verified.deployment,
        budgets=budgets,
        warnings=tuple(warnings),
        recipe=recipe,
        _content=_content(Path(files[""][1].path)),
        _plain=None if form.graph is model else model_bytes(model),
        _firmware=Firmware.of(task.output_classes, sum(map(multiplications, prepared.model.ops())), task.runner),
    )
    if len(files) == 1:
        return result
    return replace(
        result, members={part: _member(result, part, task.source.parts[part], *files[part]) for part in files}
    )


def _restore(prepared: Prepared, model: Model, recipe: Recipe) -> None:
    if quantizes_activations(recipe) and runs_composites(recipe):
        restore_composites(prepared.task.model, prepared.model, model)


def _files(task: Task, model: Model, whole: Program) -> dict[str, tuple[Model, Program]]:
    """By part. The whole is what is run on the samples, so each file only has to show that it loads."""
    if not task.source.parts:
        return {"": (model, whole)}
    files = {}
    for part, graph in split(model).items():
        source = import_model(task.source.parts[part])
        graph = replace(graph, metadata=source.metadata, description=source.description, attachments=source.attachments)
        stamp_min_runtime_version(graph)
        program = export_program(graph, task.runner, f"the quantized {task.source.parts[part].title}")
        task.runner.ask("forget", [replace(program, xnnpack=False)], None)
        files[part] = graph, program
    return files


def _member(whole: QuantizedModel, part: str, source: Source, graph: Model, program: Program) -> QuantizedModel:
    """The result for one part of a language model. What was measured on the whole goes with the decoder."""
    keys = {op.key for op in graph.ops()}
    content = _content(Path(program.path))
    result = replace(
        whole,
        size_bytes=len(content),
        float_bytes=len(source.content),
        **describe_ports(program.entries),
        ops=tuple(op for op in whole.ops if op.at in keys),
        footprint=footprint_of(graph, target_of(whole.recipe).runtime),
        _content=content,
    )
    if not part:
        return result
    nothing: dict[str, Any] = dict.fromkeys(("int8_work", "cache", "comparison", "samples_available", "budgets"))
    return replace(result, samples=0, notes=(), steps=(), warnings=(), deployment=Deployment(), **nothing)


def _content(path: Path) -> bytes | mmap.mmap:
    if path.stat().st_size <= _IN_MEMORY_BYTES:
        return path.read_bytes()
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
