"""From a task's two files to the Comparison that users read."""

from dataclasses import replace

from quantkit.errors import Kind, Notice
from quantkit.evaluation.budget import Budget
from quantkit.evaluation.check import check_budgets
from quantkit.evaluation.evaluator import Evaluator
from quantkit.evaluation.judges.judge import Question
from quantkit.evaluation.sentences import doubts, sentence
from quantkit.graph.model import Model
from quantkit.plan.advice import Adviser
from quantkit.results.comparison import Comparison
from quantkit.runtime.program import Program
from quantkit.spelling import spelled
from quantkit.tasks.task import Task

_NOT_HELD_OUT = (
    "Nothing was held out, so there is NO VERDICT on accuracy: the model was checked on {} sample(s) that also set "
    "its ranges, and may do far worse on any other. Give 100 or more samples, and with --stats other ones than those "
    "that the statistics were taken on."
)


def measure(
    task: Task,
    evaluator: Evaluator,
    whole: Program,
    graph: Model,
    size_bytes: int,
    adviser: Adviser,
    budget: Budget,
    *,
    judged: Program | None = None,
    is_test_set: bool = False,
    in_sample: bool = False,
) -> Comparison:
    """`whole` is the driven quantized file, and `graph` its graph. `judged` is its view, if the samples are for that.

    A test set is not the data of calibration. Figures are `in_sample` if no samples could be kept from that.
    """
    question = Question(budget, adviser, graph if is_test_set else None, task.alphabet)
    evidence = task.judge.examine(evaluator, judged or whole, question)
    checks = check_budgets(budget, evidence, in_sample)
    speed = task.speed(evaluator, whole, graph, thorough=is_test_set)
    speed_warnings = speed.pop("warnings", ())
    count = len(evidence.errors)
    missed = [spelled(sentence(check, count)) for check in checks if check.verdict == "missed"]
    if is_test_set and evidence.damage and task.judge.damage_fails and not missed:
        missed.append(f"The model is damaged, since {'; '.join(evidence.damage)}.")
    return Comparison(
        **{**evidence.figures, **speed},
        samples=count,
        float_bytes=task.source.size_bytes,
        quantized_bytes=size_bytes,
        runtime=whole.runtime,
        checks=checks,
        missed=tuple(missed),
        _fails_without_budget=bool(missed) and not checks,
        warnings=(*evidence.warnings, *doubts(checks, count), *speed_warnings),
    )


def on_calibration_samples(comparison: Comparison) -> Comparison:
    """For figures from samples that also set the ranges."""
    warning = Notice(Kind.NO_GROUNDS, _NOT_HELD_OUT.format(comparison.samples))
    return replace(comparison, held_out=False, warnings=(*comparison.warnings, warning))
