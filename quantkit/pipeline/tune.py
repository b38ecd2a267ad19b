"""The stages of `tune`."""

from dataclasses import replace
from typing import Any

from quantkit.data.data_yaml import validation_in
from quantkit.data.splits import SearchSplits
from quantkit.errors import Kind, Notice, QuantkitError
from quantkit.evaluation.budget import NEEDS_LABELS, Budget
from quantkit.evaluation.check import check_budgets
from quantkit.evaluation.sentences import doubts, sentence
from quantkit.formats.source import Source
from quantkit.pipeline.delivery import deliver
from quantkit.pipeline.reporting import with_reports
from quantkit.pipeline.start import calibrate_task, prepare_task
from quantkit.recipe import Recipe
from quantkit.report.files import Reports
from quantkit.results.model import QuantizedModel
from quantkit.results.tuning import TunedModel
from quantkit.runtime.runner import Runner
from quantkit.spelling import spelled
from quantkit.tasks.calibrated import Calibrated
from quantkit.tasks.task import SearchNeeds
from quantkit.tuning.clock import Clock
from quantkit.tuning.final_check import Outcome, search_and_check

_LABELS_DO_NOT_FIT = "The labels do not fit this metric, so the float model's answers were taken as the truth."
_CUT_SHORT = "The time limit cut the search short. More time may find a better model."


def tune(
    source: Source,
    data: Any,
    runner: Runner,
    *,
    recipe: Recipe,
    validation: Any,
    budget: Budget,
    clock: Clock,
    reports: Reports,
) -> TunedModel:
    if data is None:
        raise QuantkitError("The search needs samples. Give them with --data.")
    prepared = prepare_task(source, data, recipe, runner, transcribed=budget.reads_text)
    prepared.task.judge.check_applies(budget)
    validation = validation_in(data) if validation is None else validation
    calibrated = calibrate_task(prepared, "quantkit tune", search=SearchNeeds(validation, budget.max_drop is not None))
    if budget.needs_labels:
        _require_labels(calibrated.samples.tuning)
    # This search takes the rescue's place, also when the recipe is used again.
    recipe = replace(prepared.task.recipe, rescue=False, samples=calibrated.samples.tuning.limit)
    outcome = search_and_check(calibrated, recipe, budget, clock)
    model = deliver(prepared, calibrated, outcome.candidate, outcome.narrowed)
    return with_reports(_result(model, outcome, calibrated, budget, clock), calibrated, reports)


def _require_labels(samples: SearchSplits) -> None:
    for name, part in (("--data", samples.search), ("--validation", samples.check)):
        if not part.labelled and not samples.only_validation_is_labelled:
            raise QuantkitError(f"The samples of {name} have no labels. {NEEDS_LABELS}")


def _result(
    model: QuantizedModel, outcome: Outcome, calibrated: Calibrated, budget: Budget, clock: Clock
) -> TunedModel:
    samples = calibrated.samples.tuning
    count = len(samples.check)
    in_sample = samples.checked_on == "calibration"
    evidence = outcome.evidence
    if model.budgets:
        evidence = replace(evidence, size_bytes=model.budgets.size_bytes, ram_bytes=model.budgets.ram_bytes)
    if in_sample and not calibrated.samples.held_out:
        evidence = replace(evidence, no_grounds=("these few samples also set the ranges",))
    checks = check_budgets(budget, evidence, in_sample)
    warnings = [*model.warnings, *samples.warnings, *doubts(checks, count, samples.checked_on)]
    if samples.check.labelled and any(check.metric and check.metric.float_value is None for check in checks):
        warnings.append(Notice(Kind.LABELS, _LABELS_DO_NOT_FIT))
    if clock.cut_short:
        warnings.append(Notice(Kind.SEARCH, _CUT_SHORT))
    return TunedModel(
        model=model,
        met=all(check.verdict != "missed" for check in checks),
        summary=spelled(" ".join(sentence(check, count, samples.checked_on) for check in checks)),
        checks=checks,
        checked_on=samples.checked_on,
        checked_samples=count,
        raised=tuple(op.key for op in calibrated.model.ops() if op.key in outcome.raised),
        tradeoff=outcome.tradeoff,
        warnings=tuple(warnings),
    )
