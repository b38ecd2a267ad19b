"""Runs two models side by side."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from quantkit.calibration.runtime.program import Entry, Program
from quantkit.calibration.runtime.runner import Outputs, Runner
from quantkit.calibration.runtime.sample import Sample
from quantkit.errors import QuantkitError, listed
from quantkit.evaluation.changes import Changes
from quantkit.evaluation.classes import ClassScores
from quantkit.evaluation.errors import Key, OutputErrors
from quantkit.evaluation.matching import align, with_real_values
from quantkit.evaluation.metrics import Metrics
from quantkit.kernels import Array
from quantkit.progress import progress_bar
from quantkit.results.comparison import Comparison, Metric, OutputError

FAR_BELOW_DB = 15.0
FAR_BELOW_AGREEMENT = 80.0


class Tally:
    """All that is counted about two models' outputs."""

    def __init__(self, entries: tuple[Entry, ...], metrics: Sequence[str] = ()) -> None:
        # What is fed back is state, not an answer.
        self._answers = [sorted(set(range(len(e.outputs))) - {source for source, _ in e.feedback}) for e in entries]
        self._classes: dict[Key, ClassScores] = defaultdict(ClassScores)
        self.errors, self.metrics, self.changes = OutputErrors(entries), Metrics(metrics), Changes()
        self.samples = self.labelled = 0

    def add(self, sample: Sample, expected: Outputs, actual: Outputs) -> None:
        self.samples += 1
        self.labelled += sample.label is not None
        noise = self.errors.add(sample.entry, expected, actual)
        flips: dict[int, Array | None] = {}
        answers = self._answers[sample.entry]
        for position in answers:
            key, wanted, got = (sample.entry, position), expected[-1][position], actual[-1][position]
            self.metrics.add(key, wanted, got, sample.label)
            # Among several outputs, only labels can say which holds classes.
            if sample.label is not None or len(answers) == 1:
                flips[position] = self._classes[key].add(wanted, got, sample.label)
        self.changes.add(sample, noise, flips, expected[-1], actual[-1])

    def classifier(self) -> tuple[Key, ClassScores] | None:
        """The output that holds classes: of those that could, the one where the float model is right most often."""
        able = [(key, scores) for key, scores in sorted(self._classes.items()) if scores.counts]
        return max(able, key=lambda item: item[1].percentages().get("float_top1", -1), default=None)


def measure(
    runner: Runner,
    reference: Program,
    quantized: Program,
    samples: Iterable[Sample],
    count: int | None,
    timing: float,
    metrics: Sequence[str] = (),
) -> Comparison:
    """`timing` is how many seconds to spend on latency."""
    aligned, tally, first = align(reference, quantized), Tally(reference.entries, metrics), None
    samples = (with_real_values(sample, reference.entries) for sample in samples)
    with progress_bar("Comparing", count, runner.progress) as advance:
        for sample, (expected, actual) in runner.predict([reference, aligned.program], samples):
            tally.add(sample, expected, aligned.outputs_like(expected, actual, sample.entry))
            first = first or sample
            advance(1)
    if first is None or not tally.errors.sums:
        raise QuantkitError("There is nothing to compare: the samples reach no numeric output.")
    latencies = runner.ask("latency", [reference, aligned.program], {"sample": first.message, "seconds": timing})
    measured, classifier = tally.metrics.results(tally.errors), tally.classifier()
    if measured and classifier and (_use_labels(measured) or not classifier[1].counts["labelled"]):
        classifier = None  # Asking for such a metric says that the outputs are not classes.
    scores = classifier[1] if classifier else ClassScores()
    warnings = [*tally.errors.warnings(), *_far_from_float(tally.errors, scores), *scores.warnings()]
    if aligned.guessed:
        warnings.append(f"Neither names nor shapes tell {listed(aligned.guessed)} apart, so they were paired in order.")
    if "iou" in metrics and all(metric.name != "iou" for metric in measured):
        warnings.append("No output is a mask, with a height and a width, so there is no IoU.")
    return Comparison(
        samples=tally.samples,
        outputs=tally.errors.by_output(),
        sqnr_db=tally.errors.worst_sqnr_db,
        **scores.figures(),
        metrics=measured,
        changed_most=tally.changes.worst(tally.errors, classifier),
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
    return output.sqnr_db < FAR_BELOW_DB if output.identical is None else output.identical < FAR_BELOW_AGREEMENT


def _far_from_float(errors: OutputErrors, scores: ClassScores) -> Iterator[str]:
    far = [
        f"{one.name} is at {one.sqnr_db:.1f} dB"
        if one.identical is None
        else f"only {one.identical:.0f}% of {one.name} is the same"
        for one in filter(is_far, errors.by_output())
    ]
    if far and (agreement := scores.percentages().get("top1_agreement", 100)) < FAR_BELOW_AGREEMENT:
        far.append(f"only {agreement:.0f}% of top-1 classes agree")
    if far:
        yield (
            f"The quantized model is FAR FROM the float model: {listed(far)}. Check the samples' preprocessing; "
            "`quantkit compare --layers` finds the cause and `quantkit tune` mends it."
        )
