"""What `compare` adds to a measurement: checks of the samples, and the budgets."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from quantkit.errors import QuantkitError
from quantkit.evaluation.budget import NEEDS_LABELS, Budget, flag, is_within
from quantkit.evaluation.evaluator import Evaluator
from quantkit.evaluation.evidence import Evidence
from quantkit.evaluation.measure import measure
from quantkit.evaluation.saturation import Saturation
from quantkit.evaluation.scoring import Scoring
from quantkit.graph.model import Model
from quantkit.plan.advice import Adviser
from quantkit.results.comparison import Comparison
from quantkit.results.tuning import Check
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner
from quantkit.runtime.sample import Sample

_TIMING_SECONDS = 0.3
# Some samples may lack a label, but a run that has none should not go through a large test set before it says so.
_SAMPLES_TO_FIND_A_LABEL = 1000
_LABELS_ARE_NO_CLASSES = (
    "The labels were not used: they are not one class for each row of scores. Give --metric map for boxes, "
    "iou for masks, or mae or rmse for real values of an output's size."
)
_LABELS_DO_NOT_FIT = "The labels were not used, since they do not fit this metric."


def review(
    runner: Runner,
    reference: Program,
    quantized: Program,
    graphs: tuple[Model, Model],
    samples: Iterable[Sample],
    count: int | None,
    budget: Budget,
    adviser: Adviser,
) -> Comparison:
    """`graphs` are the reference's and the quantized model's. `count` is how many samples are expected."""
    budget.check_applies(is_decoder=False)
    saturation = Saturation(reference, quantized, graphs[1])
    needs_classes = budget.max_drop is not None and not budget.specs and len(reference.entries) == 1
    labelled = False

    def checked() -> Iterator[Sample]:
        nonlocal labelled
        for number, sample in enumerate(saturation.passing(samples), 1):
            labelled |= sample.labelled
            if needs_classes and not labelled and number == _SAMPLES_TO_FIND_A_LABEL:
                raise QuantkitError(f"The first {number} samples have no label. {NEEDS_LABELS}")
            yield sample

    evaluator = Evaluator(runner, reference, checked(), count, graph=graphs[0])
    scoring = Scoring(evaluator, budget.specs, budget.layout)
    comparison, seen = measure(evaluator, quantized, _TIMING_SECONDS, scoring, adviser, saturation)
    warnings = [*saturation.warnings(), *comparison.warnings]
    if labelled and not seen.scores.against_labels:
        warnings.append(_LABELS_DO_NOT_FIT if budget.specs else _LABELS_ARE_NO_CLASSES)
    return with_budgets(replace(comparison, warnings=tuple(warnings)), budget, seen.evidence(budget.accepted_db))


def with_budgets(comparison: Comparison, budget: Budget, evidence: Evidence) -> Comparison:
    checks = budget.checks(evidence)
    missed = [_missed(check) for check in checks if check.verdict == "missed"]
    doubts = [doubt for check in checks if check.verdict == "unsure" for doubt in _doubts(check)]
    return replace(comparison, missed=tuple(missed), warnings=(*comparison.warnings, *doubts))


def _missed(check: Check) -> str:
    budget = f"{flag(check.budget)} {check.limit:g}"
    if is_within(check):
        return f"{budget} is not met, although the figure is within it. {check.objection}"
    if check.budget == "max_kl":
        return f"The KL divergence is {check.value:.4f}, more than {budget}."
    if check.metric is None:
        return f"The worst output, {check.worst}, is at {check.value:.2f} dB, below {budget}."
    way = "fell" if check.metric.higher_is_better else "rose"
    return f"{check.metric.title} {way} by {check.metric.amount_text(check.value)}, more than {budget}."


def _doubts(check: Check) -> Iterator[str]:
    if check.metric and check.limit < check.value + check.margin:
        yield (
            f"{check.metric.title} is within --max-drop {check.limit:g} on these samples, but they are too few to rule "
            f"out a drop of {check.metric.amount_text(check.value + check.margin)}. More samples would tell."
        )
