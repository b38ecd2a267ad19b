"""From a model, samples and budgets to a checked model."""

from dataclasses import replace
from itertools import zip_longest
from typing import Any, cast

from quantkit.delivery import deliver
from quantkit.errors import QuantkitError
from quantkit.evaluation.budget import NEEDS_LABELS, Budget, held_against
from quantkit.evaluation.evaluator import Evaluator
from quantkit.formats.exporter import model_bytes
from quantkit.formats.programs import export_program
from quantkit.formats.source import Source
from quantkit.graph.model import Model
from quantkit.job import Job
from quantkit.language.window import without_window
from quantkit.progress import progress_bar
from quantkit.recipe import Recipe
from quantkit.results.tuning import TunedModel
from quantkit.runtime.runner import Runner
from quantkit.targets.catalog import target_of
from quantkit.targets.finishing import finish_for_target
from quantkit.tuning.budgets import Budgets, Judgement, judge, size_check
from quantkit.tuning.clock import Clock
from quantkit.tuning.samples import Split, has_labels, split
from quantkit.tuning.search import Finished, Search, Terms
from quantkit.tuning.standings import damage_slack_db
from quantkit.tuning.upgrades import Freedom, raised_ops
from quantkit.tuning.verdicts import sentence

# Each look at the final samples is one more chance to pass by luck, so there are few.
_CHECKS = 3
# A model that is less than this much better would differ from the last only by noise.
_MIN_RETRY_DB = 0.5


def tune_source(
    source: Source,
    data: Any,
    validation: Any,
    recipe: Recipe,
    budgets: Budgets,
    clock: Clock,
    runner: Runner,
) -> tuple[Job, TunedModel]:
    """Search, check and verify. The job is that of the chosen model, for its report."""
    if data is None:
        raise QuantkitError("The search needs samples. Give them with --data.")
    if not budgets.on_accuracy and recipe.weight_bits == 8:
        raise QuantkitError("--max-size alone chooses each layer's bits. Add --weight-bits 4, or --min-sqnr.")
    # This search takes the rescue's place, also when the recipe is used again.
    recipe = replace(recipe, rescue=False)
    samples = split(source, data, validation, recipe, runner, labelled=budgets.max_drop is not None)
    samples.job.command = "quantkit tune"
    budgets.check_applies(is_decoder=samples.job.decoding is not None)
    if budgets.max_drop is not None and not budgets.specs and not samples.only_validation_is_labelled:
        for name, part in (("--data", samples.search), ("--validation", samples.check)):
            if not has_labels(part):
                raise QuantkitError(f"The samples of {name} have no labels. {NEEDS_LABELS}")
    with progress_bar("Searching", None, runner.progress, "trials") as advance:
        judges = _Judges(samples, budgets)
        freedom = Freedom(precisions=budgets.on_accuracy)
        terms = Terms(freedom=freedom, on_accuracy=budgets.on_accuracy, max_size=budgets.max_size)
        search = Search(samples.job, samples.search, judges.in_search, terms, clock, advance)
        chosen, judgement = _checked(search, judges)

    checks = [standing.check for standing in judgement.standings]
    if samples.checked_on == "calibration":
        checks = [replace(check, verdict="unsure") if check.verdict == "met" else check for check in checks]
        if not samples.job.holds_out:
            in_sample = replace(judgement.evidence, no_grounds=("these few samples also set the ranges",))
            checks = [held_against(check, in_sample) for check in checks]
    tradeoff = search.tradeoff(chosen)
    model = deliver(chosen.job, chosen.candidate)
    if budgets.max_size is not None:
        checks.append(held_against(size_check(budgets.max_size, model.size_bytes), judgement.evidence))
    sentences = [sentence(check, len(samples.check), samples.checked_on) for check in checks]
    warnings = [*model.warnings, *samples.warnings]
    warnings += [text for text, check in zip(sentences, checks, strict=True) if check.verdict == "unsure"]
    against_float = any(check.metric and check.metric.float_value is None for check in checks)
    if against_float and has_labels(samples.check):
        warnings.append("The labels do not fit this metric, so the float model's answers were taken as the truth.")
    if clock.cut_short:
        warnings.append("The time limit cut the search short. More time may find a better model.")
    raised = {at for key in raised_ops(chosen.state) for at in search.ladder.addresses(key)}
    result = TunedModel(
        model=model,
        met=all(check.verdict != "missed" for check in checks),
        summary=" ".join(sentences),
        checks=tuple(checks),
        checked_on=samples.checked_on,
        checked_samples=len(samples.check),
        raised=tuple(op.key for op in chosen.job.model.ops() if op.key in raised),
        tradeoff=tradeoff,
        warnings=tuple(warnings),
    )
    return chosen.job, result


class _Judges:
    """Holds models against the budgets, on the search's samples and on the final ones."""

    def __init__(self, samples: Split, budgets: Budgets) -> None:
        job = samples.job
        self._samples = samples
        self._budgets = budgets
        self._searching = Evaluator(job.runner, job.reference, samples.search, graph=job.model)
        self._checking = Evaluator(job.runner, job.reference, samples.check, columns=self._searching.columns)

    def in_search(self, model: Model) -> Judgement:
        samples = self._samples
        # A drop against the float model's answers is many times that against labels, so it would raise ops for
        # nothing. The labelled check then says alone how much less error is needed.
        without_drop = Budget(min_sqnr=self._budgets.min_sqnr, box_layout=self._budgets.box_layout)
        budget = without_drop if samples.only_validation_is_labelled else self._budgets
        judgement = judge(self._searching, model, budget, samples.unfitted, len(samples.check))
        if samples.job.decoding:
            # What was run is the window, which is not what will be written.
            return replace(judgement, size_bytes=len(model_bytes(without_window(model))))
        return judgement

    def in_check(self, model: Model) -> Judgement:
        """On the target's own runtime, as the model will be written. The search uses LiteRT, which is quicker."""
        job = self._samples.job
        count = len(self._samples.check)
        if job.decoding:
            return judge(self._checking, model, self._budgets, count, count)
        target = target_of(job.recipe)
        finished = model.copy()
        finish_for_target(finished, target)
        program = export_program(finished, job.runner, "the quantized model", job.recipe.feedback)
        located, _ = target.locate(target, job.runner, program)  # Its warnings come again when the result is verified.
        judgement = judge(self._checking, located, self._budgets, count, count)
        job.runner.discard(program)
        return judgement


def _checked(search: Search, judges: _Judges) -> tuple[Finished, Judgement]:
    """The final samples choose no op. They can only send the search back for a more accurate model."""
    chosen = search.best()
    judgement = judges.in_check(chosen.candidate.quantized)
    for _ in range(_CHECKS - 1):
        pairs = zip_longest(judgement.standings, cast(Judgement, chosen.judgement).standings)
        shortfalls = [standing.shortfall_db for standing, searched in pairs if standing.calls_for_better(searched)]
        if judgement.evidence.damage and judgement.standings:
            shortfalls.append(-damage_slack_db(judgement.evidence))
        if not shortfalls:
            break
        better = search.best(chosen, max(_MIN_RETRY_DB, *shortfalls))
        if better.sqnr_db <= chosen.sqnr_db:
            break
        chosen = better
        judgement = judges.in_check(chosen.candidate.quantized)
    return chosen, judgement
