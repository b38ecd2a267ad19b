"""Runs two models side by side."""

import os
from collections import defaultdict
from collections.abc import Iterable

from quantkit.calibration.errors import QuantkitError
from quantkit.calibration.progress import progress_bar
from quantkit.calibration.running.program import Entry, Program
from quantkit.calibration.running.runner import Outputs, Runner
from quantkit.calibration.samples.sample import Sample
from quantkit.comparison.classes import ClassScores, class_output
from quantkit.comparison.matching import align
from quantkit.comparison.result import Comparison, OutputError
from quantkit.kernels.measures import ErrorSums

FAR_BELOW_DB = 15.0
_FAR_BELOW_AGREEMENT = 80.0


class OutputErrors:
    """The error of each output, over every call of the samples seen so far."""

    def __init__(self, entries: tuple[Entry, ...]) -> None:
        self._entries = entries
        self.sums: dict[tuple[int, int], ErrorSums] = defaultdict(ErrorSums)

    def add(self, entry: int, expected: Outputs, actual: Outputs) -> None:
        for wanted, got in zip(expected, actual, strict=True):
            for position, value in enumerate(wanted):
                if value.dtype.kind in "biuf":
                    self.sums[entry, position].add(value, got[position])

    def name(self, entry: int, position: int) -> str:
        prefix = f"{self._entries[entry].signature}/" if len(self._entries) > 1 else ""
        return prefix + self._entries[entry].outputs[position].name

    def by_output(self) -> tuple[OutputError, ...]:
        return tuple(
            OutputError(self.name(*key), sums.sqnr_db, sums.cosine, sums.largest_error)
            for key, sums in sorted(self.sums.items())
        )


def measure(
    runner: Runner, reference: Program, quantized: Program, samples: Iterable[Sample], count: int | None, timing: float
) -> Comparison:
    """`timing` is how many seconds to spend on latency."""
    aligned = align(reference, quantized)
    errors, classes = OutputErrors(reference.entries), ClassScores()
    first, seen = None, 0
    with progress_bar("Comparing", count, runner.progress) as advance:
        for sample, (expected, unordered) in runner.predict([reference, aligned.program], samples):
            actual = [[call[place] for place in aligned.output_order[sample.entry]] for call in unordered]
            errors.add(sample.entry, expected, actual)
            entry = reference.entries[sample.entry]
            if (scores := _scores_position(entry, sample.label is not None)) is not None:
                classes.add(expected[-1][scores], actual[-1][scores], sample.label)
            first, seen = first or sample, seen + 1
            advance(1)
    if first is None or not errors.sums:
        raise QuantkitError("There is nothing to compare: the samples reach no numeric output.")
    latencies = runner.ask("latency", [reference, aligned.program], {"sample": first.message, "seconds": timing})
    outputs, percentages = errors.by_output(), classes.percentages()
    return Comparison(
        samples=seen,
        outputs=outputs,
        sqnr_db=min(output.sqnr_db for output in outputs),
        float_bytes=os.path.getsize(reference.path),
        quantized_bytes=os.path.getsize(quantized.path),
        float_latency_ms=1000 * latencies[0],
        quantized_latency_ms=1000 * latencies[1],
        runtime=quantized.runtime,
        warnings=tuple(_warnings(errors, percentages.get("top1_agreement"))),
        **percentages,
    )


def _scores_position(entry: Entry, labelled: bool) -> int | None:
    fed_back = {source for source, _ in entry.feedback}
    places = [place for place in range(len(entry.outputs)) if place not in fed_back]
    found = class_output([entry.outputs[place] for place in places], labelled)
    return None if found is None else places[found]


def _warnings(errors: OutputErrors, agreement: float | None) -> Iterable[str]:
    remedy = (
        "Check the samples' preprocessing; `quantkit compare --layers` finds the cause and `quantkit tune` mends it."
    )
    far = []
    for key, sums in sorted(errors.sums.items()):
        if sums.unusable:
            yield f"In {sums.unusable} call(s) the output {errors.name(*key)} had another shape, or was not finite."
        if not sums.count and not sums.unusable:
            yield f"The float model's output {errors.name(*key)} was never finite, so it was not compared."
        if sums.sqnr_db < FAR_BELOW_DB:
            far.append(f"{errors.name(*key)} is at {sums.sqnr_db:.1f} dB")
    if far and agreement is not None and agreement < _FAR_BELOW_AGREEMENT:
        far.append(f"only {agreement:.0f}% of top-1 classes agree")
    if far:
        yield f"The quantized model is FAR FROM the float model: {'; '.join(far)}. {remedy}"
