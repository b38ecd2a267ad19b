"""Signs that a model is damaged, or that its figures prove nothing. Each names the cause that was measured."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from quantkit.errors import Notice
from quantkit.evaluation.classes import ClassScores
from quantkit.evaluation.columns import Key
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.matching import Aligned
from quantkit.evaluation.scoring import TaskScores
from quantkit.kernels.measures import Z_95, decibels
from quantkit.results.comparison import DetectionAgreement, OutputError

# Here the error is a sixth of the signal. Classifiers above it seldom lose more than a point or two.
FAR_BELOW_DB = 15.0
# In percent. Sound models agree on 90 or more, and the samples must also be enough to rule that out.
_LEAST_AGREEMENT = 80.0
_SOUND_AGREEMENT = 90.0
# For an output that may be an embedding, whose largest value changes place easily.
_LEAST_AGREEMENT_IF_UNSURE = 60.0
# A part that is this many times smaller than its output gets few steps from a scale that they share.
_MUCH_SMALLER = 16.0
# The error is blamed on a few samples if this share of them makes most of it.
_FEW_SAMPLES = 0.1
_MOST_OF_THE_ERROR = 0.8

_FAR = "The quantized model is FAR FROM the float model: {}. "
_NOT_FINITE = _FAR + "It gives NaN or infinity where the float model gives numbers."
_OTHER_SHAPE = _FAR + "The two models' shapes never match there. Check the two paths."
_SATURATED = _FAR + "The samples do not fit the range that it was calibrated for, so check their preprocessing."
_SHARED_SCALE = _FAR + (
    "That part shares one scale with far larger values of the same output, and is lost in its steps. Quantize with "
    "--split-outputs, or with float outputs and without --integer-only."
)
_COARSE_OUTPUT = _FAR + (
    "The steps of the integer output are too coarse for these values. Quantize with --io float, or --scheme int16."
)
_HARD_SAMPLES = _FAR + (
    "A tenth of the samples make most of that error, and `changed_most` and --report name them. They may lie outside "
    "the calibrated ranges: calibrate on more like them."
)
_INSIDE = _FAR + (
    "The error arises inside the model, on most samples. `quantkit compare --layers` finds the layers, and "
    "`quantkit tune` gives them more precision."
)
_OFFSET = (
    "The SQNR HIDES the error of {}. The values vary little around a large offset, which uses up the quantized range. "
    "Keep the last ops in float, or let the model predict the difference from that offset."
)
_COLLAPSED = (
    "Only a FEW DISTINCT VALUES are left of {}, since the range that they are quantized for is much wider than their "
    "own. Keep the last ops in float, or use --scheme int16."
)
_DISAGREE = (
    "The two models DISAGREE: {}. `quantkit compare --layers` finds the layers that change those answers, and "
    "`quantkit tune` gives them more precision."
)
_MAY_DISAGREE = (
    "If the output holds class scores, the two models DISAGREE: {}. Give labels to see what that costs. For an "
    "embedding or a regression, it does not matter."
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
_NOTHING_DETECTED = (
    "The float model detects nothing in {}, so they say little about the quantized model's detections. Check their "
    "preprocessing, or use samples with objects in them."
)
_NOT_HELD_OUT = (
    "Nothing was held out, so there is NO VERDICT on accuracy: the model was checked on the same {} that set its "
    "ranges, and may do far worse on any other. Calibrate on 100 or more."
)


def far_parts(errors: Errors, aligned: Aligned, inputs_saturate: bool) -> Iterator[Notice]:
    """Each part of real values with too low an SQNR."""
    for column, ratio in enumerate(errors.ratios):
        if decibels(ratio) < FAR_BELOW_DB and errors.columns.is_real(column):
            subject = f"{errors.columns.title(column)} is at {decibels(ratio):.1f} dB"
            yield Notice(_cause(errors, column, aligned, inputs_saturate), subject)


def _cause(errors: Errors, column: int, aligned: Aligned, inputs_saturate: bool) -> str:
    total = errors.total
    if total.not_finite[column]:
        return _NOT_FINITE
    if not total.values[column]:
        return _OTHER_SHAPE
    entry, place = key = errors.columns.keys[column]
    step = aligned.program.entries[entry].outputs[aligned.output_order[entry][place]].scale
    sizes = np.maximum(np.abs(errors.lowest), np.abs(errors.highest))
    is_dwarfed = sizes[errors.columns.of_output[key]].max() >= _MUCH_SMALLER * sizes[column]
    # Rounding moves no value by more than half a step, so it cannot explain a larger error.
    by_rounding = total.noise[column] <= total.values[column] * step**2 / 4
    few_steps = step**2 * total.values[column] >= 6 * total.noise[column]
    if is_dwarfed and (errors.collapsed[column] or (by_rounding and few_steps)):
        return _SHARED_SCALE
    if inputs_saturate:
        return _SATURATED
    if by_rounding and few_steps:
        return _COARSE_OUTPUT
    noise = np.sort(errors.by_sample.noise[:, column])[::-1]
    few = int(_FEW_SAMPLES * len(noise))
    return _HARD_SAMPLES if noise[:few].sum() >= _MOST_OF_THE_ERROR * noise.sum() else _INSIDE


def lost_variation(errors: Errors) -> Iterator[Notice]:
    """Parts whose SQNR looks sound, though little is left of how they vary."""
    varying = errors.against_variation().ratios
    for column, ratio in enumerate(errors.ratios):
        variation_db = decibels(varying[column])
        if decibels(ratio) < FAR_BELOW_DB or not (variation_db < FAR_BELOW_DB or errors.collapsed[column]):
            continue
        subject = (
            f"{errors.columns.title(column)}, which runs from {errors.lowest[column]:.6g} to "
            f"{errors.highest[column]:.6g} and is at {variation_db:.1f} dB"
        )
        if errors.mostly_offset[column]:
            subject += " against its variation"
        if errors.collapsed[column]:
            subject += f", with {errors.levels[column, 1]} distinct value(s)"
        yield Notice(_OFFSET if errors.mostly_offset[column] else _COLLAPSED, subject)


def changed_answers(
    outputs: Sequence[OutputError], scores: TaskScores, detections: DetectionAgreement | None
) -> Iterator[Notice]:
    """Classes, indices and detections that differ too often, whatever the SQNR."""
    for output in outputs:
        if output.identical is not None and output.identical < _LEAST_AGREEMENT and not output.holds:
            yield Notice(_DISAGREE, f"only {output.identical:.0f}% of {output.name} is the same")
    if scores.classifier and scores.classifier[1].are_surely_classes:
        yield from _other_classes(scores.classifier[1], _DISAGREE, _LEAST_AGREEMENT)
    if detections and detections.matched is not None:
        count = detections.float_detections
        if _is_low(detections.matched, count, _LEAST_AGREEMENT):
            yield Notice(_DISAGREE, f"only {detections.matched:.0f}% of the float model's {count} detections are found")
        if _is_low(100 * count / (count + detections.gained), count + detections.gained, _LEAST_AGREEMENT):
            yield Notice(_DISAGREE, f"{detections.gained} detections are new, beside the float model's {count}")


def _other_classes(classes: ClassScores, kind: str, least: float) -> Iterator[Notice]:
    agreement = 100 * classes.counts.agreed / classes.counts.rows
    if _is_low(agreement, classes.counts.rows, least):
        yield Notice(kind, f"they agree on only {agreement:.0f}% of top-1 classes")


def _is_low(percent: float, count: int, least: float) -> bool:
    """Whether it is under `least`, and the top of Wilson's 95% interval is under a sound model's agreement."""
    share = percent / 100
    spread = Z_95 * math.sqrt(share * (1 - share) / count + Z_95**2 / (4 * count**2))
    top = (share + Z_95**2 / (2 * count) + spread) / (1 + Z_95**2 / count)
    return percent < least and 100 * top < _SOUND_AGREEMENT + least - _LEAST_AGREEMENT


def uncompared(errors: Errors, reached: Iterable[Key]) -> Iterator[Notice]:
    """Calls and outputs that the figures do not cover."""
    for key in reached:
        name = errors.columns.name(key)
        sums = errors.of(key)
        if calls := int(sums.not_finite):
            yield Notice("In {} was NaN or infinite in the quantized model only.", f"{calls} call(s) the output {name}")
        if calls := int(sums.other_shape):
            yield Notice("In {} had another shape, so those were not compared.", f"{calls} call(s) the output {name}")
        if not sums.values and not sums.other_shape:
            yield Notice("The float model's output {} was always empty or not finite, so it was not compared.", name)
        elif samples := int(errors.float_nan[:, errors.columns.of_output[key]].any(axis=1).sum()):
            yield Notice(
                "The FLOAT model gives NaN in {}. Those values were not compared. Check the samples' range.",
                f"{name} on {samples} of {len(errors)} samples",
            )


def no_grounds(
    scores: TaskScores, detections: DetectionAgreement | None, samples: int, held_out: bool
) -> Iterator[Notice]:
    """Reasons why good figures would prove nothing."""
    for metric in scores.against_labels:
        if metric.float_at_chance:
            subject = f"its {metric.title} is {metric.value_text(metric.float_value)}"
            yield Notice(_BOXES_AT_CHANCE if detections else _AT_CHANCE, subject)
    if scores.classifier and scores.classifier[1].is_flat and not scores.classifier[1].are_surely_classes:
        yield from _other_classes(scores.classifier[1], _MAY_DISAGREE, _LEAST_AGREEMENT_IF_UNSURE)
    if detections and not detections.float_detections:
        yield Notice(_NOTHING_DETECTED, f"these {samples} sample(s)")
    if not held_out:
        yield Notice(_NOT_HELD_OUT, f"{samples} sample(s)")
