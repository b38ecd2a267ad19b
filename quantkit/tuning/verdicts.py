"""The final check, in words."""

import math

from quantkit.evaluation.budget import MIN_SAMPLES_TO_TELL, flag, is_within
from quantkit.evaluation.scoring import TOP1
from quantkit.kernels.measures import Z_95
from quantkit.results.comparison import Metric
from quantkit.results.tuning import Check

_SAMPLES = {"validation": "validation samples", "held-out": "samples set aside", "calibration": "calibration samples"}


def sentence(check: Check, count: int, checked_on: str) -> str:
    """The verdict on one budget, which was checked on so many samples."""
    budget = f"{flag(check.budget)} {check.limit:.10g}"
    if check.budget == "max_size":
        if not is_within(check):
            return f"Missed {budget}: the smallest model with these settings has {check.value:.0f} bytes."
        if check.objection:
            return f"Missed {budget}, although the file has {check.value:.0f} bytes. {check.objection}"
        return f"Met {budget} with {check.value:.0f} bytes."
    if check.metric:
        found = _change(check.metric)
    elif check.budget == "max_kl":
        found = f"the KL divergence is {check.value:.4f}, give or take {check.margin:.2g}"
    else:
        found = f"the worst output, {check.worst}, is at {check.value:.1f} dB, give or take {check.margin:.1f}"
    found = f"on {count} {_SAMPLES[checked_on]} {found}."
    if check.verdict == "met":
        return f"Met {budget}: {found}"
    advice = _advice(check, count, checked_on)
    if not is_within(check):
        close = abs(check.value - check.limit) < check.margin
        doubt = f" They are too few to tell that from chance. {advice}" if close else ""
        return f"Missed {budget}. This is the closest that the search came: {found}{doubt}"
    if check.objection:
        return f"Missed {budget}, although {found} {check.objection}" + f" {advice}" * (checked_on == "calibration")
    return f"Within {budget}, but the samples are too few to tell whether that holds: {found} {advice}"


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
    how = "" if checked_on == "validation" else " with --validation"
    if check.metric and check.metric.name == TOP1 and check.limit > 0:
        # Even if no answer changes, the interval of top-1 is this wide.
        needed = math.ceil(100 * Z_95 * math.sqrt(2) / check.limit)
        if count < needed:
            return f"Give at least {needed} labelled ones{how}, and several times that if answers change."
    return f"Give {'more' if count >= MIN_SAMPLES_TO_TELL else f'at least {MIN_SAMPLES_TO_TELL}'} samples{how}."
