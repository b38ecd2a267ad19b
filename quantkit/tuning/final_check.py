"""`tune`'s search, and the final check of what it finds."""

from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import cast

from quantkit.algorithms.algorithm import Candidate
from quantkit.evaluation.budget import Budget
from quantkit.evaluation.judges.judge import Evidence, Question
from quantkit.formats.programs import export_program
from quantkit.graph.model import Model
from quantkit.progress import progress_bar
from quantkit.recipe import Recipe
from quantkit.results.tuning import Trial
from quantkit.targets.catalog import target_of
from quantkit.targets.finishing import finish_for_target
from quantkit.tasks.calibrated import Calibrated
from quantkit.tuning.clock import Clock
from quantkit.tuning.judging import Judgement, judgement_of
from quantkit.tuning.margins import damage_slack_db
from quantkit.tuning.search import FullEvaluation, Search, SearchSettings
from quantkit.tuning.space import Freedom, raised_ops

# Each look at the final samples is one more chance to pass by luck, so there are few.
_CHECKS = 3
# A model that is less than this much better would differ from the last only by noise.
_MIN_RETRY_DB = 0.5


@dataclass(frozen=True)
class Outcome:
    candidate: Candidate
    evidence: Evidence
    """From the final check's samples."""
    raised: set[str]
    """The addresses of the ops that were given a higher precision."""
    tradeoff: tuple[Trial, ...]


def search_and_check(calibrated: Calibrated, recipe: Recipe, budget: Budget, clock: Clock) -> Outcome:
    on_accuracy = bool(budget.on_accuracy)
    settings = SearchSettings(
        freedom=Freedom(precisions=on_accuracy), on_accuracy=on_accuracy, max_size=budget.max_size
    )
    # The search keeps to the size by itself, so the judges are asked only about accuracy.
    judges = _Judges(calibrated, recipe, replace(budget, max_size=None))
    with progress_bar("Searching", None, calibrated.task.runner.progress, "trials") as advance:
        search = Search(
            calibrated, recipe, calibrated.samples.tuning.search, judges.in_search, settings, clock, advance
        )
        chosen, judgement = _checked(search, judges)
    raised = {at for key in raised_ops(chosen.state) for at in search.space.addresses(key)}
    return Outcome(chosen.candidate, judgement.evidence, raised, search.tradeoff(chosen))


class _Judges:
    """Holds models against the budgets, on the search's samples and on the final ones."""

    def __init__(self, calibrated: Calibrated, recipe: Recipe, budget: Budget) -> None:
        self._task = calibrated.task
        self._samples = calibrated.samples.tuning
        self._question = Question(budget, calibrated.adviser(recipe))
        self._searching = self._task.evaluator(calibrated.evaluator.reference, calibrated.model, self._samples.search)
        self._checking = self._searching.on(self._samples.check)

    def in_search(self, model: Model) -> Judgement:
        question = self._question
        if self._samples.only_validation_is_labelled:
            # A drop against the float model's answers is many times that against labels, so it would raise ops for
            # nothing. The labelled check then says alone how much less error is needed.
            question = replace(question, budget=replace(question.budget, max_drop=None, metric=None))
        evidence = self._task.judge.examine(self._searching, model, question)
        return judgement_of(evidence, question.budget, self._samples.unfitted, len(self._samples.check))

    def in_check(self, model: Model) -> Judgement:
        """On the target's own runtime, as the model will be written. The search uses LiteRT, which is quicker."""
        task = self._task
        target = target_of(task.recipe)
        finished = model.copy()
        finish_for_target(finished, target)
        program = export_program(task.view(finished), task.runner, "the quantized model")
        located, _ = target.locate(target, task.runner, program)  # Its warnings come again when the result is verified.
        evidence = task.judge.examine(self._checking, located, self._question)
        task.runner.discard(program)
        return judgement_of(evidence, self._question.budget, len(self._samples.check), len(self._samples.check))


def _checked(search: Search, judges: _Judges) -> tuple[FullEvaluation, Judgement]:
    """The final samples choose no op. They can only send the search back for a more accurate model."""
    chosen = search.best()
    judgement = judges.in_check(chosen.candidate.quantized)
    for _ in range(_CHECKS - 1):
        pairs = zip_longest(judgement.margins, cast(Judgement, chosen.judgement).margins)
        shortfalls = [margin.shortfall_db for margin, searched in pairs if margin.calls_for_better(searched)]
        if judgement.evidence.damage and judgement.margins:
            shortfalls.append(-damage_slack_db(judgement.evidence))
        if not shortfalls:
            break
        better = search.best(chosen, max(_MIN_RETRY_DB, *shortfalls))
        if better.sqnr_db <= chosen.sqnr_db:
            break
        chosen = better
        judgement = judges.in_check(chosen.candidate.quantized)
    return chosen, judgement
