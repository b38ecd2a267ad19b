"""`tune`'s search, and the final check of what it finds."""

import math
from dataclasses import dataclass, replace

from quantkit.algorithms.algorithm import Candidate
from quantkit.evaluation.budget import Budget
from quantkit.evaluation.evaluator import Evaluator
from quantkit.evaluation.judges.judge import Evidence, Question
from quantkit.formats.programs import export_program
from quantkit.recipe import Recipe
from quantkit.results.tuning import Trial
from quantkit.targets.catalog import target_of
from quantkit.targets.finishing import finish_for_target
from quantkit.tasks.calibrated import Calibrated
from quantkit.tasks.task import Task
from quantkit.tuning.clock import Clock
from quantkit.tuning.margins import misses, slack_db
from quantkit.tuning.narrowing import Narrowed, narrowing_of
from quantkit.tuning.search import TOLERANCE_DB, FullEvaluation, Search, SearchSettings
from quantkit.tuning.space import Freedom, raised_ops

# Each look at the final samples is one more chance to pass by luck, so there are few.
_MAX_RETRIES = 2


@dataclass(frozen=True)
class Outcome:
    candidate: Candidate
    evidence: Evidence
    """From the final check's samples."""
    raised: set[str]
    """The addresses of the ops that were given a higher precision."""
    tradeoff: tuple[Trial, ...]
    narrowed: Narrowed


def search_and_check(calibrated: Calibrated, recipe: Recipe, budget: Budget, clock: Clock) -> Outcome:
    """The final samples choose no op. They can only send the search back for a more accurate model."""
    task = calibrated.task
    samples = calibrated.samples.tuning
    freedom = Freedom(precisions=bool(budget.on_accuracy))
    settings = SearchSettings(freedom=freedom, by_task=budget.min_sqnr is None)
    # The search keeps to the device's budgets by itself, so the judge is asked only about accuracy.
    accuracy = replace(budget, max_ram=None, max_size=None)
    in_check = in_search = Question(accuracy, calibrated.adviser(recipe), alphabet=task.alphabet)
    if samples.only_validation_is_labelled:
        # A drop against the float model's answers is many times that against labels, so it would raise ops for nothing.
        # The labelled check then says alone how much less error is needed.
        in_search = replace(in_check, budget=replace(accuracy, max_drop=None, metric=None))
    searching = calibrated.evaluator.on(samples.search)
    checking = calibrated.checking
    missed_in_search: dict[Candidate, bool] = {}

    def evaluate(candidate: Candidate) -> FullEvaluation:
        evidence = task.judge.examine(searching, candidate.quantized, in_search)
        missed_in_search[candidate] = misses(evidence, in_search.budget)
        return FullEvaluation(candidate, evidence.errors, evidence.size_bytes, slack_db(evidence, in_search.budget))

    with clock.timing_evaluation():
        narrowing = narrowing_of(calibrated, calibrated.quantized(recipe))
        start = evaluate(narrowing.start)
    calibrated = narrowing.calibrated
    search = Search(calibrated, start, samples.search, evaluate, settings, clock)
    with search.showing_progress("Searching"):
        # With the size as its only budget, no model is accurate enough, so the search fills the size.
        chosen = search.best(math.inf) if budget.max_size and not budget.on_accuracy else search.best()
        evidence = _examine_on_target(task, checking, chosen.candidate, in_check)
        for _ in range(_MAX_RETRIES):
            # Chance may explain a miss on one set of samples, but seldom on both.
            shortfall_db = -slack_db(evidence, accuracy, forgive_chance=not missed_in_search[chosen.candidate])
            if not misses(evidence, accuracy) or shortfall_db <= 0:
                break
            better = search.best(search.db(chosen) + max(shortfall_db, TOLERANCE_DB))
            if search.db(better) <= search.db(chosen):
                break
            chosen = better
            evidence = _examine_on_target(task, checking, chosen.candidate, in_check)
    raised = {at for key in raised_ops(chosen.state) for at in search.space.addresses(key)}
    return Outcome(chosen.candidate, evidence, raised, search.tradeoff(chosen), narrowing.outcome(chosen.candidate))


def _examine_on_target(task: Task, evaluator: Evaluator, candidate: Candidate, question: Question) -> Evidence:
    """On the target's own runtime, as the model will be written. The search uses LiteRT, which is quicker."""
    target = target_of(task.recipe)
    finished = candidate.quantized.copy()
    finish_for_target(finished, target)
    program = export_program(task.view(finished), task.runner, "the quantized model")
    located, _ = target.locate(target, task.runner, program)  # Its warnings come again when the result is verified.
    evidence = task.judge.examine(evaluator, located, question)
    task.runner.discard(program)
    return evidence
