"""The stages of `compare`."""

from dataclasses import dataclass, replace
from typing import Any

from quantkit.data.store import Store
from quantkit.diagnosis.diagnose import DIAGNOSIS_SAMPLES, diagnose
from quantkit.errors import Kind, Notice
from quantkit.evaluation.budget import Budget
from quantkit.files import PathLike
from quantkit.formats.importer import import_model
from quantkit.formats.index_metadata import OFFLINE_PLAN
from quantkit.formats.programs import export_program, source_program
from quantkit.formats.source import Source, open_source
from quantkit.graph.lookup_tables import decoded, has_tables
from quantkit.graph.model import Model
from quantkit.pipeline import outputs
from quantkit.pipeline.footprint import footprint_of
from quantkit.pipeline.reporting import ops_in, try_diagnosis
from quantkit.plan.advice import Adviser, recipe_like
from quantkit.recipe import Recipe
from quantkit.report.files import Reports
from quantkit.report.findings import device_of, findings_of
from quantkit.results.comparison import Comparison
from quantkit.results.model import QuantizedModel
from quantkit.runtime.program import Sample
from quantkit.runtime.runner import Runner
from quantkit.spelling import spelled
from quantkit.targets.runtimes import moved_to
from quantkit.tasks.choosing import choose_task
from quantkit.tasks.measuring import measure
from quantkit.verify.reference import reference_beside

_IN_PARTS = (
    "The layers were NOT DIAGNOSED, since some run in stripes or pieces. Diagnose the model that its recipe gives "
    "without --max-ram, which has the same outputs."
)
_EXPANDED = "The weights in look-up tables were expanded first, since only --runtime micro reads those."


@dataclass(frozen=True, kw_only=True)
class Comparing:
    """The arguments of `quantkit.compare`."""

    recipe: Recipe
    """Says how to read the samples."""
    budget: Budget
    layers: bool
    runtime: str
    runtime_python: PathLike | None
    reports: Reports
    made: QuantizedModel | None
    """The quantized model, if it came as a result. That knows its settings and the reasons for its precisions."""


def compare(source: Source, data: Any, runner: Runner, other: Source, asked: Comparing) -> Comparison:
    """`source` is the float model, and `other` the quantized one."""
    task = choose_task(source, data, asked.recipe, runner, fits=False, transcribed=asked.budget.reads_text)
    task.judge.check_applies(asked.budget)
    stored = import_model(other)
    graph = decoded(stored)
    program = source_program(other, stored, runner)
    if graph is not stored:
        program = replace(program, stand_in=export_program(graph, runner, other.title).path)
    quantized = task.driven(moved_to(program, asked.runtime, asked.runtime_python), graph)
    task = task if task.model.buffers else outputs.like(task, quantized)
    reference, notes = reference_beside(runner, task.float_program, quantized)
    adviser = _adviser(graph, asked)

    samples, expected, sample_warnings, sample_notes = task.stream()
    store = Store(DIAGNOSIS_SAMPLES, asked.recipe.seed, runner.scratch_file)
    diagnoses = asked.layers or (asked.reports.wanted if task.reports_layers else asked.reports.explorer)
    evaluator = task.evaluator(reference, task.model, store.passing(samples) if diagnoses else samples, expected)
    comparison = measure(task, evaluator, quantized, graph, other.size_bytes, adviser, asked.budget, is_test_set=True)

    if quantized.runtime == "micro":
        # With no calls, the model is only loaded.
        arena_bytes = runner.ask("describe", [quantized], Sample(()).message)["arena_bytes"]
        comparison = replace(comparison, arena_bytes=arena_bytes, footprint=footprint_of(graph, "micro"))

    diagnosis = None
    problems: list[Notice] = []
    if diagnoses:
        made_with = asked.made.recipe if asked.made else replace(adviser.recipe, seed=asked.recipe.seed)
        graph = import_model(open_source(asked.made._plain)) if asked.made and asked.made._plain else graph
        model, doubts = task.counterpart(graph, made_with)
        inputs = (runner, task.view(model), task.view(graph), task.to_diagnose(store.subset()), adviser)
        diagnosis, problems = (diagnose(*inputs), []) if asked.layers else try_diagnosis(*inputs)
        problems += doubts
        # Equalization cannot be undone beside a layer that was not found, so the figures of the others would mislead.
        if diagnosis and diagnosis.unmatched and OFFLINE_PLAN in dict(graph.metadata):
            diagnosis = None
            problems.append(Notice(Kind.REPORT, _IN_PARTS))
    expanded = [spelled(_EXPANDED)] * (has_tables(stored) and asked.runtime != "micro")
    warnings = (*sample_warnings, *notes, *comparison.warnings, *problems)
    comparison = replace(
        comparison, diagnosis=diagnosis, warnings=warnings, notes=(*task.notes, *sample_notes, *expanded)
    )

    if asked.reports.wanted:
        ops = asked.made.ops if asked.made else ops_in(other)
        findings = findings_of(comparison)
        device = (asked.made and device_of(asked.made)) or findings.device
        asked.reports.write(replace(findings, ops=ops, device=device), source, reference, other)
    return comparison


def _adviser(graph: Model, asked: Comparing) -> Adviser:
    given = {"--layers": asked.layers, "--report-samples": asked.reports.shows_samples}
    recipe = asked.made.recipe if asked.made else recipe_like(graph)
    return Adviser(recipe, frozenset(flag for flag in given if given[flag]))
