"""The final check, in words."""

from quantkit.results.tuning import Check
from quantkit.tuning.budgets import FEWEST_TO_TELL, flag, samples_needed

_SAMPLES = {"validation": "validation samples", "held-out": "samples set aside", "calibration": "calibration samples"}


def sentence(check: Check, count: int, checked_on: str, own_metric: bool) -> str:
    budget = f"{flag(check.budget)} {check.limit:.10g}"
    if check.budget == "max_size":
        missed = f"Missed {budget}: the smallest model with these settings has {check.value:.0f} bytes."
        return missed if check.verdict == "missed" else f"Met {budget} with {check.value:.0f} bytes."
    if check.budget == "min_sqnr":
        found = f"the worst output is at {check.value:.1f} dB, give or take {check.margin:.1f}"
    else:
        way, unit = "rose" if check.value < 0 else "fell", "" if own_metric else " points"
        subject = "the metric" if own_metric else "top-1"
        found = f"{subject} {way} by {abs(check.value):.3g}{unit}, give or take {check.margin:.2g}"
    found = f"on {count} {_SAMPLES[checked_on]} {found}."
    if check.verdict == "met":
        return f"Met {budget}: {found}"
    advice = _advice(check, count, checked_on, own_metric)
    if check.verdict == "unsure" and check.budget == "min_sqnr" and check.value < check.limit:
        return f"All samples together meet {budget}, but they are too few to tell whether that holds: {found} {advice}"
    if check.verdict == "unsure":
        return f"Within {budget}, but the samples are too few to tell whether that holds: {found} {advice}"
    close = abs(check.value - check.limit) < check.margin
    doubt = f" They are too few to tell that from chance. {advice}" if close else ""
    return f"Missed {budget}. This is the closest that the search came: {found}{doubt}"


def _advice(check: Check, count: int, checked_on: str, own_metric: bool) -> str:
    if checked_on == "calibration":
        return "None could be set aside: give others with --validation."
    needed = samples_needed(check.limit) if check.budget == "max_drop" and not own_metric else None
    if needed and count < needed:
        return f"It takes at least {needed} labelled ones, and several times that if answers change: give --validation."
    return f"Give {'more' if count >= FEWEST_TO_TELL else f'at least {FEWEST_TO_TELL}'} with --validation."
