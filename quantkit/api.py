"""The verbs as users call them: their arguments are checked here, and `pipeline/` has their stages."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from typing import Any, TypedDict, Unpack

from quantkit.calibration.statistics import Statistics
from quantkit.errors import Notice, QuantkitWarning, printable
from quantkit.evaluation.budget import Budget
from quantkit.files import PathLike
from quantkit.formats.source import ModelLike, Source
from quantkit.paths import check_overwrites
from quantkit.pipeline import bundles
from quantkit.pipeline import calibrate as calibrating
from quantkit.pipeline import compare as comparing
from quantkit.pipeline import inspect as inspecting
from quantkit.pipeline import quantize as quantizing
from quantkit.pipeline import sweep as sweeping
from quantkit.pipeline import tune as tuning
from quantkit.recipe import Recipe, Rule
from quantkit.report.files import Reports
from quantkit.results.base import Result
from quantkit.results.comparison import Comparison
from quantkit.results.folder import file_names
from quantkit.results.model import Inspection, QuantizedModel
from quantkit.results.sweep import Sweep
from quantkit.results.tuning import Metric, TunedModel
from quantkit.runtime.runner import Runner
from quantkit.sweeping.forms import Wanted
from quantkit.targets.catalog import option_owners, target_of
from quantkit.targets.runtimes import find_runtime
from quantkit.tasks.sources import Models, open_models
from quantkit.tuning.clock import Clock
from quantkit.verify.causes import explaining_failures


def _notebook_cell(result: Any) -> str:
    from quantkit.report import rendering, sweep_page

    return sweep_page.notebook_cell(result) if isinstance(result, Sweep) else rendering.notebook_cell(result)


Result.notebook_view = _notebook_cell


class RunOptions(TypedDict, total=False):
    jobs: int | None
    """Worker processes; all cores by default."""
    timeout: float | None
    """Seconds that one call of a model may take."""
    progress: bool | None
    """Whether to show progress bars; by default in terminals and notebooks."""
    executor: Executor | None
    """Runs the shards of samples, perhaps on other machines. Its workers need quantkit installed."""


class SampleOptions(RunOptions, total=False):
    samples: int | None
    """How many to use; 0 for all."""
    seed: int | None
    state: str | None
    feedback: Mapping[str, str] | None
    tokenizer: PathLike | None
    """A tokenizer.json or SentencePiece model, with which text serves as samples. A bundle has its own."""
    language: str | None
    prompt: str | None
    member: str | Sequence[str] | None
    """Which of a bundle's models to work on; all by default."""


class ModelOptions(SampleOptions, total=False):
    """Each one given overrides the recipe's."""

    target: PathLike | None
    """A target's name, or the path of a profile in TOML."""
    vela_accelerator: str | None
    vela_config: PathLike | None
    vela_system_config: str | None
    vela_memory_mode: str | None
    io: str | None
    input_range: tuple[float, float] | None
    cut_at: str | Sequence[str] | None
    split_outputs: bool | None
    integer_only: bool | None
    effort: str | None
    task: str | None
    rescue: bool | None
    ranges: str | None
    per_tensor: bool | None
    cache: str | None
    keep_float: str | Sequence[str] | None
    """Op types, or patterns of op names."""
    runtime_python: PathLike | None
    """The Python of another environment, whose copy of the target's runtime verifies the result."""


class Options(ModelOptions, total=False):
    """The form of the model, of which `sweep` tries each."""

    scheme: str | None
    weight_bits: int | None
    block_size: int | None


def quantize(
    model: ModelLike,
    data: Any = None,
    *,
    stats: Statistics | PathLike | None = None,
    max_ram: int | None = None,
    max_size: int | None = None,
    recipe: Recipe | PathLike | None = None,
    report: PathLike | None = None,
    report_samples: bool = False,
    explorer: PathLike | None = None,
    **options: Unpack[Options],
) -> QuantizedModel:
    """Quantize a float model, and verify the result on the runtime.

    `model` is a path or bytes. `data` is a path, an array or a dict of arrays with samples on the first axis, any
    iterable of samples, or a function that returns one, such as TFLiteConverter's `representative_dataset`.
    `report` is an HTML file to write, and `explorer` a JSON file of each layer's error for Model Explorer.
    The report shows pictures and names of samples only with `report_samples`.
    `max_ram` and `max_size` are the device's budgets, in bytes. If one is missed, `budgets.met` is False.
    A damaged model is returned all the same, with `damaged` set.
    Bad input raises QuantkitError. Each of the result's warnings is also issued as a QuantkitWarning.
    """
    settings = recipe_from(recipe, options, Options, max_ram=max_ram, max_size=max_size)
    reports = Reports(report, explorer, data, report_samples)
    _check_reports(reports, model=model, data=data, stats=stats, recipe=recipe, **options)
    statistics = stats if stats is None or isinstance(stats, Statistics) else Statistics.load(stats)
    if data is None and options.get("jobs") is None:
        options["jobs"] = 1  # There is nothing to share out.

    def quantize_one(source: Source, samples: Any) -> QuantizedModel:
        with running(source, settings, options) as runner:
            return quantizing.quantize(source, samples, runner, recipe=settings, stats=statistics, reports=reports)

    with _opened(model, options, settings, data, reports) as models:
        settings = bundles.with_fixed_ports(models, settings)
        result = bundles.quantize_each(models, data, settings, quantize_one)
    warn(result.warnings)
    return result


def tune(
    model: ModelLike,
    data: Any,
    *,
    min_sqnr: float | None = None,
    max_drop: float | None = None,
    max_kl: float | None = None,
    max_ram: int | None = None,
    max_size: int | None = None,
    metric: str | Metric | None = None,
    box_layout: str | None = None,
    validation: Any = None,
    time_limit: float | None = None,
    recipe: Recipe | PathLike | None = None,
    report: PathLike | None = None,
    report_samples: bool = False,
    explorer: PathLike | None = None,
    **options: Unpack[Options],
) -> TunedModel:
    """Find the cheapest quantization that meets the budgets. If none does, the result is the closest, and not `met`.

    `max_drop` is in points of top-1 or of a detector's mAP, or in the units of `metric`. That is mae, rmse, iou,
    map, mask_map, oks_map, cosine, recall, wer, cer, or a function
    `metric(outputs, labels)`, which gets a dict of outputs and a label for each sample and returns a score; higher is
    better. `box_layout` and `max_kl` are as for `compare`. `max_ram` and `max_size` are as for `quantize`.
    `time_limit` is in seconds.
    The budgets are checked on `validation`, or on a data.yaml's val photos, or else on some of `data` set aside.
    `report`, `report_samples` and `explorer` are as for `quantize`.
    """
    clock = Clock(time_limit)
    settings = recipe_from(recipe, options, Options, max_ram=max_ram, max_size=max_size)
    budget = Budget(
        min_sqnr=min_sqnr,
        max_drop=max_drop,
        max_kl=max_kl,
        max_ram=settings.max_ram,
        max_size=settings.max_size,
        metric=metric,
        box_layout=box_layout,
    )
    budget.check_searchable()
    reports = Reports(report, explorer, data, report_samples)
    _check_reports(reports, model=model, data=data, validation=validation, recipe=recipe, **options)

    def tune_one(source: Source) -> TunedModel:
        with running(source, settings, options) as runner:
            return tuning.tune(
                source,
                data,
                runner,
                recipe=settings,
                validation=validation,
                budget=budget,
                clock=clock,
                reports=reports,
            )

    with _opened(model, options, settings, data) as models:
        settings = bundles.with_fixed_ports(models, settings)
        result = bundles.tune_only(models, settings, tune_one)
    warn(result.warnings)
    return result


def sweep(
    model: ModelLike,
    data: Any,
    *,
    scheme: str | Sequence[str] | None = None,
    weight_bits: int | Sequence[int] | None = None,
    block_size: int | None = None,
    min_sqnr: float | None = None,
    max_drop: float | None = None,
    max_kl: float | None = None,
    max_ram: int | None = None,
    max_size: int | None = None,
    metric: str | Metric | None = None,
    box_layout: str | None = None,
    validation: Any = None,
    recipe: Recipe | PathLike | None = None,
    report: PathLike | None = None,
    **options: Unpack[ModelOptions],
) -> Sweep:
    """Make each scheme and width of weights that the target runs, measure them, and recommend one.

    `scheme` and `weight_bits` narrow the rows to those that they name. `block_size` is for the row that has blocks:
    32 by default, and 0 for no such row. The budgets, `metric`, `box_layout` and `validation` are as for `tune`.
    Each row is fitted to `max_ram` and `max_size`, as by `quantize`. `report` is an HTML file to write.
    No model is written until you call the result's `save`.
    """
    settings = recipe_from(recipe, options, ModelOptions, max_ram=max_ram, max_size=max_size)
    budget = Budget(min_sqnr=min_sqnr, max_drop=max_drop, max_kl=max_kl, metric=metric, box_layout=box_layout)
    budget.check_drop()
    wanted = Wanted.of(scheme, weight_bits, block_size)
    _check_reports(Reports(report, None, data), model=model, data=data, validation=validation, recipe=recipe, **options)

    def sweep_one(source: Source, packed: bundles.Packing) -> Sweep:
        asked = sweeping.Sweeping(settings, wanted, budget, validation, partial(file_names, model), packed)
        with running(source, settings, options) as runner:
            return sweeping.sweep(source, data, runner, asked)

    with _opened(model, options, settings, data) as models:
        settings = bundles.with_fixed_ports(models, settings)
        result = bundles.sweep_only(models, settings, sweep_one)
    if report is not None:
        from quantkit.report.sweep_page import with_report

        result = with_report(result, report, model)
    warn(result.warnings)
    return result


def calibrate(model: ModelLike, data: Any, **options: Unpack[SampleOptions]) -> Statistics:
    """Take the range and a histogram of every float tensor, for `quantize(model, stats=...)`."""
    recipe = recipe_from(None, options, SampleOptions)
    with (
        _opened(model, options, recipe, data) as models,
        running(source := models.only("calibrate"), recipe, options) as runner,
    ):
        statistics, messages = calibrating.calibrate(source, data, runner, recipe=recipe)
    warn(messages)
    return statistics


def compare(
    float_model: ModelLike,
    quantized_model: ModelLike | QuantizedModel | TunedModel,
    data: Any,
    *,
    layers: bool = False,
    task: str | None = None,
    metric: str | Metric | Sequence[str | Metric] | None = None,
    box_layout: str | None = None,
    min_sqnr: float | None = None,
    max_drop: float | None = None,
    max_kl: float | None = None,
    runtime: str = "litert",
    runtime_python: PathLike | None = None,
    report: PathLike | None = None,
    report_samples: bool = False,
    explorer: PathLike | None = None,
    **options: Unpack[SampleOptions],
) -> Comparison:
    """Run both models on the samples. The quantized one may come from any tool.

    `layers` adds a diagnosis: the error of each layer, and those that harm the outputs most, with causes and remedies.
    `task` says what the outputs hold, if that is not recognized rightly.
    `metric` adds a named metric or your own function, as for `tune`; `max_drop` then applies to the first one.
    `box_layout` says how a detector's outputs are laid out, if they are not recognized rightly.
    `max_kl` is the budget of a language model: the KL divergence of its next token, in nats.
    A budget that is not met is named in the result's `missed`.
    `runtime` is litert, tflite-runtime, tensorflow or micro; `runtime_python` finds it in another environment.
    `report`, `report_samples` and `explorer` are as for `quantize`. Either file implies `layers`.
    """
    made = quantized_model.model if isinstance(quantized_model, TunedModel) else quantized_model
    own = made.recipe if isinstance(made, QuantizedModel) else Recipe()
    inherited = Recipe(task=own.task if task is None else task, language=own.language, prompt=own.prompt)
    recipe = recipe_from(inherited, options, SampleOptions)
    asked = comparing.Comparing(
        recipe=recipe,
        budget=Budget(min_sqnr=min_sqnr, max_drop=max_drop, max_kl=max_kl, metric=metric, box_layout=box_layout),
        layers=layers,
        runtime=runtime,
        runtime_python=runtime_python,
        reports=Reports(report, explorer, data, report_samples),
        made=made if isinstance(made, QuantizedModel) else None,
    )
    _check_reports(asked.reports, float_model=float_model, quantized_model=quantized_model, data=data)

    def compare_one(source: Source, other: Source, samples: Any) -> Comparison:
        with running(source, recipe, options) as runner:
            return comparing.compare(source, samples, runner, other, asked)

    content = made.to_bytes() if isinstance(made, QuantizedModel) else made
    with (
        _opened(float_model, options, recipe, data, asked.reports) as floats,
        open_models(content, links=recipe.feedback, data=data, like=floats) as others,
    ):
        comparison = bundles.compare_each(floats, others, data, compare_one)
    warn(comparison.warnings)
    return comparison


def inspect(
    model: ModelLike, *, scheme: str = "int8", target: str = "litert", member: str | Sequence[str] | None = None
) -> Inspection:
    """The model's inputs, outputs, ops and scales, and what would stay float under a scheme and why."""

    def inspect_one(source: Source) -> Inspection:
        recipe = Recipe(scheme=scheme, target=target)
        with explaining_failures(source, recipe):
            return inspecting.inspect(source, recipe)

    with open_models(model, member, joins=False) as models:
        return bundles.inspect_each(models, inspect_one)


def _check_reports(reports: Reports, **arguments: Any) -> None:
    """Refuse reports that would overwrite each other, or a file that one of the arguments names."""
    inputs = {f"a file of `{name}`": value for name, value in arguments.items()}
    check_overwrites({"report": reports.report, "explorer": reports.explorer}, inputs)


def recipe_from(recipe: Recipe | PathLike | None, options: Mapping[str, Any], allowed: type, **named: Any) -> Recipe:
    """The recipe with the keyword arguments laid over it.

    `allowed` is the TypedDict of a verb's options, and `named` are the settings that the verb takes by name.
    """
    if unknown := options.keys() - allowed.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    options = {**options, **named}
    base = Recipe() if recipe is None else recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)
    given = {item.name: options[item.name] for item in fields(Recipe) if options.get(item.name) is not None}
    patterns = options.get("keep_float") or ()
    rules = [Rule.keeping_float(pattern) for pattern in ([patterns] if isinstance(patterns, str) else patterns)]
    if "target" in given:
        # A profile that is named again is read again, and the options of another target no longer apply.
        stale = [name for name, owner in option_owners().items() if owner != given["target"]]
        given = dict.fromkeys(["profile", *stale]) | given
    settings = replace(base, **given, rules=(*base.rules, *rules))
    # A wrong option or path fails now, not after calibration.
    target = target_of(settings)
    if python := options.get("runtime_python"):
        find_runtime(target.runtime, python)
    return settings


@contextmanager
def _opened(
    model: ModelLike, options: Mapping[str, Any], recipe: Recipe, data: Any, reports: Reports | None = None
) -> Iterator[Models]:
    """The model, or those of a bundle. A report can show only one."""
    member, tokenizer = options.get("member"), options.get("tokenizer")
    with open_models(model, member, tokenizer, links=recipe.feedback, data=data) as models:
        if reports and reports.wanted:
            models.check_one("the report")
        yield models


@contextmanager
def running(source: Source, recipe: Recipe, options: Mapping[str, Any]) -> Iterator[Runner]:
    """The workers for one model. A failure inside is turned into its cause."""
    settings = {name: options.get(name) for name in (*RunOptions.__annotations__, "runtime_python")}
    with Runner(**settings) as runner, explaining_failures(source, recipe, runner.timeout):
        yield runner


def warn(notices: Sequence[Notice]) -> None:
    """Issue each as a QuantkitWarning that points at the verb's caller."""
    for notice in notices:
        warning = QuantkitWarning(printable(notice))
        warning.kind = notice.kind.value
        warnings.warn(warning, stacklevel=3)
