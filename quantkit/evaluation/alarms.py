"""Warnings that a model is damaged, or that its figures prove nothing. Each names the cause that was measured."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from quantkit.errors import Finding, Kind
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.matching import Aligned
from quantkit.evaluation.measures import SIGNAL
from quantkit.evaluation.metrics.transcripts import CER, WER
from quantkit.evaluation.observations import Observations, other_classes
from quantkit.evaluation.output_parts import Key
from quantkit.plan.advice import FLOAT_PORTS, TUNE, Adviser, Remedy
from quantkit.results.comparison import Metric

# In percent, for an output that may be a regression's, whose largest value changes place easily.
_MIN_AGREEMENT_IF_UNSURE = 60.0
# A part that is this many times smaller than its output gets few steps from a scale that they share.
_MUCH_SMALLER = 16.0
# The error is blamed on a few samples if this share of them makes most of it.
_FEW_SAMPLES = 0.1
_THEIR_SHARE = 0.8
# Rounding alone gives a mean square error of step ** 2 / 12. Up to twice that, it is the main cause.
_ROUNDING_NOISE = 1 / 6


class _Alarm(NamedTuple):
    template: str
    remedies: tuple[Remedy, ...] = ()

    def about(self, subject: str, adviser: Adviser) -> Finding:
        return Finding(Kind.DAMAGE, self.template + adviser.advice(*self.remedies), subject)


_FIND_AND_RAISE = ("`quantkit compare --layers` to find the layers", f"{TUNE} to give them more precision")
_FAR = "The quantized model is FAR FROM the float model: {}. "
_NOT_FINITE = _Alarm(_FAR + "It gives NaN or infinity where the float model gives numbers.")
_OTHER_SHAPE = _Alarm(_FAR + "The two models' shapes never match there. Check the two paths.")
_SATURATED = _Alarm(_FAR + "The samples do not fit the range that it was calibrated for, so check their preprocessing.")
_SHARED_SCALE = _Alarm(
    _FAR + "That part shares one scale with far larger values of the same output, and is lost in its steps.",
    ({"split_outputs": True}, FLOAT_PORTS),
)
_COARSE_OUTPUT = _Alarm(
    _FAR + "The steps of the integer output are too coarse for these values.", (FLOAT_PORTS, {"scheme": "int16"})
)
_HARD_SAMPLES = _Alarm(
    _FAR + "A tenth of the samples make most of that error, and `changed_most` names them.",
    ("calibrating on more like them", "--report-samples to see them in a report"),
)
_INSIDE = _Alarm(_FAR + "The error arises before the output, on most samples.", _FIND_AND_RAISE)
_OFFSET = _Alarm(
    "The SQNR HIDES the error of {}. The values vary little around a large offset.",
    ("keeping the last ops in float", "letting the model predict the difference from that offset"),
)
_COLLAPSED = _Alarm(
    "Only a FEW DISTINCT VALUES are left of {}.", ("keeping the last ops in float", {"scheme": "int16"})
)
_DISAGREE = _Alarm("The two models DISAGREE: {}.", _FIND_AND_RAISE)
_MAY_DISAGREE = (
    "If the output holds class scores, the two models DISAGREE: {}. Give labels or `--task classes` to see what that "
    "costs. For a regression, it does not matter."
)
_AT_CHANCE = (
    "The FLOAT model is no better than chance on the labels ({}), so these figures cannot show a loss. The likely "
    "causes are wrong normalization (--mean, --std), inputs or columns in another order than the model's (also RGB "
    "for BGR), or labels that number the classes differently or belong to other samples."
)
_BOXES_AT_CHANCE = (
    "The FLOAT model finds next to none of the labelled objects ({}), so these figures cannot show a loss. The likely "
    "causes are wrong normalization (--mean, --std), a wrong --box-layout, or labels that number the classes "
    "differently (--class-names)."
)
_TEXT_AT_CHANCE = (
    "The FLOAT model writes next to nothing of the labels ({}), so these figures cannot show a loss. The likely causes "
    "are wrong --features, the tokenizer of another model, a wrong prompt, or labels that belong to other samples."
)
_NOTHING_DETECTED = "The figures say little, since {}. Check their preprocessing, or use samples with objects in them."
_CONSTANT = "The figures prove NOTHING, since {}. Check that the samples differ, and their preprocessing."


def damage(seen: Observations, aligned: Aligned, inputs_saturate: bool, adviser: Adviser) -> Iterator[Finding]:
    for column, finding in seen.far_columns():
        yield _cause(seen.errors, column, aligned, inputs_saturate).about(finding, adviser)
    for part, subject in seen.flattened_parts():
        yield (_OFFSET if seen.errors.mostly_offset[part] else _COLLAPSED).about(subject, adviser)
    for finding in seen.changed_answers():
        yield _DISAGREE.about(finding, adviser)


def _noisiest_part(errors: Errors, column: int) -> int:
    """Of those that a column of the task's losses is taken from."""
    parts = errors.parts
    if column < len(parts):
        return column
    answer = [answer for answer in parts.answers for _ in answer.gauges][column - len(parts)]
    read = (part for place in answer.places for part in parts.of_output[answer.entry, place])
    return max(read, key=lambda part: errors.ratios[part])


def _cause(errors: Errors, column: int, aligned: Aligned, inputs_saturate: bool) -> _Alarm:
    part = _noisiest_part(errors, column)
    total = errors.total
    if total.not_finite[part]:
        return _NOT_FINITE
    if not total.values[part]:
        return _OTHER_SHAPE
    entry, place = key = errors.parts.keys[part]
    step = aligned.program.entries[entry].outputs[aligned.output_order[entry][place]].scale
    sizes = np.maximum(np.abs(errors.lowest), np.abs(errors.highest))
    is_dwarfed = sizes[errors.parts.of_output[key]].max() >= _MUCH_SMALLER * sizes[part]
    by_rounding = 0 < total.noise[part] <= total.values[part] * step**2 * _ROUNDING_NOISE
    if is_dwarfed and (errors.has_few_levels[part] or by_rounding):
        return _SHARED_SCALE
    if inputs_saturate:
        return _SATURATED
    if by_rounding:
        return _COARSE_OUTPUT
    noise = np.sort(errors.by_task.losses[:, column])[::-1]
    few = int(_FEW_SAMPLES * len(noise))
    return _HARD_SAMPLES if noise[:few].sum() >= _THEIR_SHARE * noise.sum() else _INSIDE


def uncompared(errors: Errors, reached: Iterable[Key]) -> Iterator[Finding]:
    """Calls and outputs that the figures do not cover."""
    for key in reached:
        name = errors.parts.name(key)
        sums = errors.of(key)
        if calls := int(sums.not_finite):
            text = "In {} was NaN or infinite in the quantized model only."
            yield Finding(Kind.DAMAGE, text, f"{calls} call(s) the output {name}")
        if calls := int(sums.other_shape):
            text = "In {} had another shape, so those were not compared."
            yield Finding(Kind.NO_GROUNDS, text, f"{calls} call(s) the output {name}")
        if not sums.values and not sums.other_shape:
            text = "The float model's output {} was always empty or not finite, so it was not compared."
            yield Finding(Kind.NO_GROUNDS, text, name)
        elif samples := int(errors.float_nan[:, errors.parts.of_output[key]].any(axis=1).sum()):
            text = "The FLOAT model gives NaN in {}. Those values were not compared. Check the samples' range."
            yield Finding(Kind.NO_GROUNDS, text, f"{name} on {samples} of {len(errors)} samples")


def at_chance(metrics: Iterable[Metric], has_detections: bool = False) -> Iterator[Finding]:
    for metric in (metric for metric in metrics if metric.float_at_chance):
        text = _TEXT_AT_CHANCE if metric.name in (WER, CER) else _BOXES_AT_CHANCE if has_detections else _AT_CHANCE
        yield Finding(Kind.NO_GROUNDS, text, f"its {metric.title} is {metric.value_text(metric.float_value)}")


def no_grounds(seen: Observations) -> Iterator[Finding]:
    """Reasons why good figures would prove nothing."""
    yield from at_chance(seen.scores.against_labels, bool(seen.detections))
    classifier = seen.scores.classifier
    is_unknown = classifier and seen.errors.parts.task_of(classifier[0]) == SIGNAL
    if classifier and is_unknown and classifier[1].is_flat and not classifier[1].are_surely_classes:
        for finding in other_classes(classifier[1], _MIN_AGREEMENT_IF_UNSURE):
            yield Finding(Kind.NO_GROUNDS, _MAY_DISAGREE, finding)
    if seen.nothing_detected:
        yield Finding(Kind.NO_GROUNDS, _NOTHING_DETECTED, seen.nothing_detected)
    elif seen.constant:
        yield Finding(Kind.NO_GROUNDS, _CONSTANT, seen.constant)
