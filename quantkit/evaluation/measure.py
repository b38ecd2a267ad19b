"""From an evaluation to the Comparison that users read."""

import os
from collections.abc import Iterator, Sequence

from quantkit.calibration.runtime.program import Program
from quantkit.calibration.runtime.sample import Sample
from quantkit.errors import QuantkitError, listed
from quantkit.evaluation.changes import Changes
from quantkit.evaluation.classes import Classification, ClassScores
from quantkit.evaluation.evaluator import Compared, Evaluator
from quantkit.evaluation.matching import align
from quantkit.evaluation.metrics import Metrics
from quantkit.evaluation.outputs import OutputFigures
from quantkit.results.comparison import Comparison, Metric, OutputError

FAR_BELOW_DB = 15.0
FAR_BELOW_AGREEMENT = 80.0


class _FirstSample:
    """Keeps a sample to time the models on, since a stream cannot be read again."""

    def __init__(self) -> None:
        self.sample: Sample | None = None

    def add(self, compared: Compared) -> None:
        self.sample = self.sample or compared.sample


def measure(
    evaluator: Evaluator, quantized: Program, timing: float, metrics: Sequence[str] = (), held_out: bool = True
) -> Comparison:
    """`timing` is how many seconds to spend on latency. `held_out` is false if the model was made from these alone."""
    reference = evaluator.reference
    first = _FirstSample()
    figures = OutputFigures()
    named = Metrics(metrics, reference.entries)
    classification = Classification(reference.entries)
    changes = Changes(evaluator.columns, classification)
    errors = evaluator.evaluate(quantized, [first, figures, named, classification, changes], "Comparing").errors
    outputs = figures.results(errors)
    if first.sample is None or not outputs:
        raise QuantkitError("There is nothing to compare: the samples reach no numeric output.")
    aligned = align(reference, quantized)
    request = {"sample": first.sample.message, "seconds": timing}
    latencies = evaluator.runner.ask("latency", [reference, aligned.program], request)
    measured = named.results(evaluator.columns)
    classifier = classification.classifier()
    if measured and classifier and (_use_labels(measured) or not classifier[1].counts["labelled"]):
        classifier = None  # Asking for such a metric says that the outputs are not classes.
    scores = classifier[1] if classifier else ClassScores()
    warnings = [*figures.warnings(errors), *_far_from_float(outputs, scores), *scores.warnings()]
    if not held_out:
        warnings.append(
            f"Nothing was held out, so there is NO VERDICT on accuracy: it was checked on the same {len(errors)} "
            "sample(s) that set its ranges, and may do far worse on any other. Calibrate on 100 or more."
        )
    if aligned.guessed:
        warnings.append(f"Neither names nor shapes tell {listed(aligned.guessed)} apart, so they were paired in order.")
    if "iou" in metrics and all(metric.name != "iou" for metric in measured):
        warnings.append("No output is a mask, with a height and a width, so there is no IoU.")
    return Comparison(
        samples=len(errors),
        held_out=held_out,
        outputs=outputs,
        sqnr_db=errors.sqnr_db,
        worst=errors.columns.title(errors.worst),
        **scores.figures(),
        metrics=measured,
        changed_most=changes.worst(errors, classifier),
        float_bytes=os.path.getsize(reference.path),
        quantized_bytes=os.path.getsize(quantized.path),
        float_latency_ms=1000 * latencies[0],
        quantized_latency_ms=1000 * latencies[1],
        runtime=quantized.runtime,
        warnings=tuple(warnings),
    )


def _use_labels(metrics: Sequence[Metric]) -> bool:
    return any(metric.float_value is not None for metric in metrics)


def used_labels(comparison: Comparison) -> bool:
    return comparison.float_top1 is not None or _use_labels(comparison.metrics)


def is_far(output: OutputError) -> bool:
    if output.identical is not None:
        return output.identical < FAR_BELOW_AGREEMENT and not output.holds
    return any(part.judged and part.sqnr_db < FAR_BELOW_DB for part in output.parts or [output])


def _far_from_float(outputs: Sequence[OutputError], scores: ClassScores) -> Iterator[str]:
    far = [
        listed(
            f"{p.name} is at {p.sqnr_db:.1f} dB" for p in one.parts or [one] if p.judged and p.sqnr_db < FAR_BELOW_DB
        )
        if one.identical is None
        else f"only {one.identical:.0f}% of {one.name} is the same"
        for one in filter(is_far, outputs)
    ]
    if far and (agreement := scores.percentages().get("top1_agreement", 100)) < FAR_BELOW_AGREEMENT:
        far.append(f"only {agreement:.0f}% of top-1 classes agree")
    if far:
        yield (
            f"The quantized model is FAR FROM the float model: {listed(far)}. Check the samples' preprocessing; "
            "`quantkit compare --layers` finds the cause and `quantkit tune` mends it."
        )
