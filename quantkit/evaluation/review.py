"""What `compare` adds to a measurement: checks of the samples, and the budgets."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from quantkit.calibration.runtime.program import Program
from quantkit.calibration.runtime.runner import Runner
from quantkit.calibration.runtime.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.evaluation.budget import NEEDS_LABELS, Budget, drop_check, sqnr_check
from quantkit.evaluation.evaluator import Evaluator
from quantkit.evaluation.measure import measure_task
from quantkit.evaluation.saturation import Saturation
from quantkit.evaluation.scoring import Scoring
from quantkit.graph.model import Model
from quantkit.results.comparison import Comparison
from quantkit.results.tuning import Check

_TIMING_SECONDS = 0.3


def review(
    runner: Runner,
    reference: Program,
    quantized: Program,
    graphs: tuple[Model, Model],
    samples: Iterable[Sample],
    count: int | None,
    budget: Budget,
) -> Comparison:
    """`graphs` are the reference's and the quantized model's. `count` is how many samples are expected."""
    budget.check_applies(is_decoder=False)
    saturation = Saturation(reference, quantized, graphs[1])
    needs_classes = budget.max_drop is not None and not budget.specs and len(reference.entries) == 1
    labelled = False

    def checked() -> Iterator[Sample]:
        nonlocal labelled
        for sample in saturation.passing(samples):
            labelled |= sample.labelled
            if needs_classes and sample.label is None:
                raise QuantkitError(NEEDS_LABELS)  # Now, not after every sample has run.
            yield sample

    evaluator = Evaluator(runner, reference, checked(), count, graph=graphs[0])
    scoring = Scoring(evaluator, budget.specs, budget.layout)
    comparison, scores = measure_task(evaluator, quantized, _TIMING_SECONDS, scoring, saturation)
    warnings = [*saturation.warnings(), *comparison.warnings]
    if labelled and not scores.against_labels:
        warnings.append(
            "The labels were not used: they are not one class for each row of scores. Give --metric map for boxes, "
            "iou for masks, or mae or rmse for real values of an output's size."
        )
    checks = []
    if budget.min_sqnr is not None:
        checks.append(sqnr_check(budget.min_sqnr, comparison.sqnr_db, comparison.worst, 0, comparison.samples))
    if budget.max_drop is not None:
        checks.append(drop_check(budget.max_drop, scores))
        warnings += _doubts(checks[-1])
    missed = [_missed(check) for check in checks if check.verdict == "missed"]
    return replace(comparison, missed=tuple(missed), warnings=tuple(warnings))


def _missed(check: Check) -> str:
    if check.metric is None:
        return f"The worst output, {check.worst}, is at {check.value:.2f} dB, below --min-sqnr {check.limit:g}."
    way = "fell" if check.metric.higher_is_better else "rose"
    return (
        f"{check.metric.title} {way} by {check.metric.amount_text(check.value)}, more than --max-drop {check.limit:g}."
    )


def _doubts(check: Check) -> Iterator[str]:
    if check.metric and check.value <= check.limit + 1e-9 and check.limit < check.value + check.margin:
        yield (
            f"{check.metric.title} is within --max-drop {check.limit:g} on these samples, but they are too few to rule "
            f"out a drop of {check.metric.amount_text(check.value + check.margin)}. More samples would tell."
        )
