"""Checks and scores in words, so that `compare`, `tune`, the terminal and the report say the same."""

import math
from collections.abc import Sequence

from quantkit.errors import Kind, Notice, listed
from quantkit.evaluation.budget import DEVICE_LIMITS, is_within, room_of
from quantkit.evaluation.measures import SIGNAL
from quantkit.evaluation.scoring import TOP1
from quantkit.kernels.intervals import MIN_SAMPLES_TO_TELL
from quantkit.kernels.measures import Z_95
from quantkit.results.comparison import AccuracyChange, Check, Comparison, DetectionAgreement, Metric
from quantkit.spelling import flag, spelled

_SAMPLES = {
    "": "samples",
    "validation": "validation samples",
    "held-out": "samples set aside",
    "calibration": "calibration samples",
}


def sentence(check: Check, count: int, checked_on: str = "") -> str:
    """The verdict on one budget, which was checked on so many samples. Only a search says what those were."""
    budget = f"{flag(check.budget)} {check.limit:.10g}"
    if check.budget in DEVICE_LIMITS:
        subject = "the arena" if check.budget == "max_ram" else "the file"
        if not is_within(check):
            return f"Missed {budget}: {subject} of the nearest model has {check.value:.0f} bytes."
        if check.objection:
            return f"Missed {budget}, although {subject} has {check.value:.0f} bytes. {check.objection}"
        return f"Met {budget} with {check.value:.0f} bytes."
    # A budget that is unsure though its whole interval is within it had too few samples for that interval to hold.
    is_bounded = count >= MIN_SAMPLES_TO_TELL and not (check.verdict == "unsure" and room_of(check) >= check.margin)
    if check.metric:
        found = _change(check.metric)
    elif check.budget == "max_kl":
        found = f"the KL divergence is {check.value:.3g}"
        found += f", and at most {check.value + check.margin:.3g}" * is_bounded
    else:
        found = f"the worst output, {check.worst}, is at {check.value:.1f} dB"
        found += f", and at least {check.value - check.margin:.1f}" * is_bounded
    found = f"on {count} {_SAMPLES[checked_on]} {found}."
    if check.verdict == "met":
        return f"Met {budget}: {found}"
    advice = _advice(check, count, checked_on)
    if not is_within(check):
        close = abs(check.value - check.limit) < check.margin
        doubt = f" They are too few to tell that from chance. {advice}" if close else ""
        closest = ". This is the closest that the search came" if checked_on else ""
        return f"Missed {budget}{closest}: {found}{doubt}"
    if check.objection:
        return f"Missed {budget}, although {found} {check.objection}" + f" {advice}" * (checked_on == "calibration")
    return f"Within {budget}, but the samples are too few to tell whether that holds: {found} {advice}"


def doubts(checks: Sequence[Check], count: int, checked_on: str = "") -> list[Notice]:
    """A warning for each budget that seems met, on too few samples to be sure."""
    return [Notice(Kind.UNSURE, sentence(check, count, checked_on)) for check in checks if check.verdict == "unsure"]


def _change(metric: Metric) -> str:
    after = metric.value_text(metric.quantized_value)
    if metric.float_value is None:
        figures = f"{metric.title} against the float model is {after}"
    else:
        figures = f"{metric.title} went from {metric.value_text(metric.float_value)} to {after}"
    change = metric.amount_text(metric.change, signed=True)
    return f"{figures}, a change of {change} with a 95% interval of {metric.interval_text()}"


def _advice(check: Check, count: int, checked_on: str) -> str:
    if checked_on == "calibration":
        return "None could be set aside: give others with --validation."
    how = " with --validation" if checked_on == "held-out" else ""
    if check.metric and check.metric.name == TOP1 and check.limit > 0:
        # Even if no answer changes, the interval of top-1 is this wide.
        needed = math.ceil(100 * Z_95 * math.sqrt(2) / check.limit)
        if count < needed:
            return f"Give at least {needed} labelled ones{how}, and several times that if answers change."
    return f"Give {'more' if count >= MIN_SAMPLES_TO_TELL else f'at least {MIN_SAMPLES_TO_TELL}'} samples{how}."


def _change_sentence(change: AccuracyChange) -> str:
    """What happened to top-1, and whether chance explains it."""
    counts = f"({change.lost} lost, {change.gained} gained)"
    interval = f"{counts}. The 95% interval is {change.low:+.2f} to {change.high:+.2f}"
    if not change.points:
        return f"Top-1 is unchanged {interval} points."
    return f"Top-1 changed by {change.points:+.2f} points {interval}, so that is {_reading(change.low, change.high)}."


def _reading(least_gain: float, most_gain: float) -> str:
    return "a real loss" if most_gain < 0 else "a real gain" if least_gain > 0 else "within chance"


def _metric_sentence(metric: Metric) -> str:
    """The same for a metric that was scored against labels."""
    gains = (metric.low, metric.high) if metric.higher_is_better else (-metric.high, -metric.low)
    left_out = f" {metric.left_out} sample(s) without a label were left out." if metric.left_out else ""
    return (
        f"{metric.title} changed by {metric.amount_text(metric.change, signed=True)} on {metric.samples} samples. "
        f"The 95% interval is {metric.interval_text()}, so that is {_reading(*gains)}.{left_out}"
    )


def _detections_sentence(found: DetectionAgreement) -> str:
    layout = spelled(f"The outputs were read as `--box-layout {found.layout}`.")
    if found.matched is None:
        return layout
    kept = found.float_detections - found.lost
    return (
        f"The quantized model finds {kept} of the float model's {found.float_detections} detections, "
        f"and {found.gained} other(s). {layout}"
    )


def closeness_sentence(comparison: Comparison) -> str:
    """The figure that the verdict went by."""
    return f"Against the float model, {comparison._decisive.clause}."


def task_sentence(comparison: Comparison) -> str:
    """What the outputs were taken to hold."""
    outputs: dict[str, dict[str, None]] = {}
    for measure in comparison.measures:
        outputs.setdefault(measure.task, {})[measure.output] = None
    taken = [f"{task} ({listed(names, 3)})" for task, names in outputs.items()]
    if not taken:
        taken = ["signal, which goes by its SQNR" if comparison.task == SIGNAL else comparison.task]
    advice = " If that is wrong, give --task." if comparison.kl is None else ""
    return f"Task: {listed(taken)}." + spelled(advice)


def task_sentences(comparison: Comparison) -> list[str]:
    """What the figures say in the task's own terms."""
    sentences = [_metric_sentence(metric) for metric in comparison.metrics if metric.float_value is not None]
    if comparison.top1_change:
        sentences.append(_change_sentence(comparison.top1_change))
    if comparison.detections:
        sentences.append(_detections_sentence(comparison.detections))
    return sentences
