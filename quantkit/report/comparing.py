"""The work of `compare`: measure two models, diagnose their layers, and write the reports."""

from dataclasses import dataclass, replace
from typing import Any

from quantkit.data.encoders import encoded
from quantkit.data.feed import Feed
from quantkit.data.store import Store
from quantkit.evaluation.budget import Budget
from quantkit.evaluation.review import review
from quantkit.evaluation.tokens import compare_decoders
from quantkit.files import PathLike
from quantkit.formats.importer import import_model
from quantkit.formats.programs import export_program, source_program
from quantkit.formats.source import Source
from quantkit.graph.interface import Feedback, entries_of
from quantkit.graph.model import Model
from quantkit.language.decoding import decoding_for
from quantkit.passes.splitting import split_outputs
from quantkit.plan.advice import Adviser, recipe_like
from quantkit.preparation import load_model
from quantkit.recipe import Recipe
from quantkit.report.files import Reports, try_diagnosis
from quantkit.results.comparison import Comparison
from quantkit.results.model import QuantizedModel
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner
from quantkit.targets.runtimes import moved_to
from quantkit.verify.reference import reference_beside


@dataclass(frozen=True, kw_only=True)
class Comparing(Budget):
    """The arguments of `quantkit.compare` that say what to measure, beyond the budgets and metrics."""

    layers: bool
    runtime: str
    runtime_python: PathLike | None
    reports: Reports


def compare_models(
    source: Source,
    other: Source,
    data: Any,
    asked: Comparing,
    recipe: Recipe,
    runner: Runner,
    made: object,
) -> Comparison:
    """`source` is the float model, and `made` what `other` was given as. The recipe says how to read the samples."""
    from quantkit.diagnosis.diagnose import DIAGNOSIS_SAMPLES, diagnose

    float_graph = load_model(source, runner)
    graph = import_model(other)
    quantized = moved_to(source_program(other, graph, runner), asked.runtime, asked.runtime_python)
    reference = _split_like(source, float_graph, quantized, runner, recipe.feedback)
    decoding = decoding_for(source, float_graph, data, recipe.samples, recipe.seed)
    asked.check_applies(is_decoder=decoding is not None)
    adviser = _adviser(made, graph, recipe, asked)
    if decoding:
        comparison = compare_decoders(decoding, runner, reference, quantized, graph, asked, adviser)
        # Measuring each layer of a language model takes minutes, so a report alone does not ask for it.
        if asked.layers or asked.reports.explorer:
            comparison = replace(comparison, diagnosis=diagnose(runner, *decoding.to_diagnose(graph), adviser))
        asked.reports.write_compared(comparison, source, reference, other, made)
        return comparison
    reference, notes = reference_beside(runner, reference, quantized)

    feed = Feed(encoded(data, source, reference), reference, state=recipe.state, limit=recipe.samples, seed=recipe.seed)
    store = Store(DIAGNOSIS_SAMPLES, recipe.seed, runner.scratch_file)
    samples = store.passing(feed) if asked.layers or asked.reports.wanted else feed
    comparison = review(runner, reference, quantized, (float_graph, graph), samples, feed.expected, asked, adviser)

    diagnosis = None
    problems: list[str] = []
    if asked.layers:
        diagnosis = diagnose(runner, float_graph, graph, store.subset(), adviser)
    elif asked.reports.wanted:
        diagnosis, problems = try_diagnosis(runner, float_graph, graph, store.subset(), adviser)
    warnings = (*feed.warnings, *notes, *comparison.warnings, *problems)
    comparison = replace(comparison, float_bytes=len(source.content), diagnosis=diagnosis, warnings=warnings)
    asked.reports.write_compared(comparison, source, reference, other, made)
    return comparison


def _adviser(made: object, graph: Model, reading: Recipe, asked: Comparing) -> Adviser:
    """The settings that made the model are known if it came as a result, and else read from its graph."""
    recipe = made.recipe if isinstance(made, QuantizedModel) else recipe_like(graph)
    given = {"--layers": asked.layers, "--report-samples": asked.reports.shows_samples}
    return Adviser(replace(recipe, feedback=reading.feedback), frozenset(flag for flag in given if given[flag]))


def _split_like(source: Source, graph: Model, other: Program, runner: Runner, feedback: Feedback | None) -> Program:
    """The float model. If the other was made with --split-outputs, `graph` is split in the same way, in place."""
    names = {port.name for entry in other.entries for port in entry.outputs}
    own_names = {port.name for entry in entries_of(graph) for port in entry.outputs}
    if len(names) > len(own_names) and split_outputs(graph, fed_back=names):
        return export_program(graph, runner, source.title, feedback)
    return source_program(source, graph, runner, feedback)
