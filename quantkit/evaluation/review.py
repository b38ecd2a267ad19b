"""What `compare` adds to a measurement: checks of the samples, metrics and budgets."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from quantkit.calibration.runtime.program import Program
from quantkit.calibration.runtime.runner import Runner
from quantkit.calibration.runtime.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.evaluation.budget import NEEDS_LABELS, Budget
from quantkit.evaluation.evaluator import Evaluator
from quantkit.evaluation.measure import measure, used_labels
from quantkit.evaluation.saturation import Saturation
from quantkit.graph.model import Model
from quantkit.results.comparison import Comparison

_TIMING_SECONDS = 0.3


def review(
    runner: Runner,
    reference: Program,
    quantized: Program,
    graph: Model,
    samples: Iterable[Sample],
    count: int | None,
    metrics: Sequence[str],
    budget: Budget,
    float_graph: Model | None = None,
) -> Comparison:
    """`graph` is that of the quantized model."""
    saturation, labelled = Saturation(reference, quantized, graph), False

    def checked() -> Iterator[Sample]:
        nonlocal labelled
        for sample in saturation.passing(samples):
            labelled |= sample.label is not None
            if budget.max_drop is not None and not labelled and len(reference.entries) == 1:
                raise QuantkitError(NEEDS_LABELS)  # Now, not after every sample has run.
            yield sample

    comparison = measure(
        Evaluator(runner, reference, checked(), count, graph=float_graph), quantized, _TIMING_SECONDS, metrics
    )
    warnings = [*saturation.warnings(), *comparison.warnings, *budget.warnings(comparison)]
    if labelled and not used_labels(comparison):
        warnings.append(
            "The labels were not used: they are not one class for each row of scores. For real values or masks of "
            "an output's size, give --metric mae, rmse or iou."
        )
    return replace(comparison, missed=budget.missed(comparison), warnings=tuple(warnings))
