"""Masks, which are judged by their intersection over union (IoU) with the float model's, without the background."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from quantkit.evaluation.answers.outputs import FloatOutputs, comparable
from quantkit.evaluation.answers.scores import are_log_probabilities, are_probabilities, commonest, look_like_logits
from quantkit.evaluation.masks import PROBABILITY, MaskForm, mask_form, threshold_of
from quantkit.evaluation.measures import Answer, Calls, Gauge, Tally, percent_kept
from quantkit.kernels import Array

MASK_IOU = Gauge(name="mask_iou", title="IoU of masks", damaged=0.15, power=2, shown=percent_kept, unit="%")
# So many pixels of each output are looked at, to tell what they hold.
_PIXELS = 512
_MIN_PIXELS = 32 * 32
# In a mask, nearly all pixels have the class of the next one. A heat map's peaks cover less than the second share.
_MIN_COHERENCE = 0.85
_MIN_FOREGROUND = 0.005
# A lone score makes a mask if most pixels say a clear yes or no. A picture or a depth map has all shades.
_UNDECIDED = (0.1, 0.9)
_MIN_DECIDED = 0.75


def find_masks(outputs: FloatOutputs) -> Iterator[Answer]:
    for place in outputs.free("iubf"):
        values = outputs.values(place)
        form = mask_form(values[0], outputs.photo)
        if form is None or any(mask_form(value, outputs.photo) != form for value in values):
            continue
        if not outputs.is_told and not (outputs.photo and _holds_classes(outputs, place, form)):
            continue
        threshold = min(map(threshold_of, values)) if form.is_score else PROBABILITY
        masks = [form.pixels(value, threshold) for value in values]
        pixels = np.concatenate(masks, axis=None)
        background = 0 if form.is_score else commonest(pixels[:: len(pixels) // _PIXELS**2 + 1])
        coherence = np.mean([(mask[..., 1:] == mask[..., :-1]).mean() for mask in masks])
        if outputs.is_told or (coherence >= _MIN_COHERENCE and (pixels != background).mean() >= _MIN_FOREGROUND):
            yield outputs.take("masks", [place], [MASK_IOU], partial(_tally, place, form, threshold, background))


def _holds_classes(outputs: FloatOutputs, place: int, form: MaskForm) -> bool:
    values = outputs.values(place)
    if values[0].dtype.kind != "f":
        return values[0].dtype.kind == "b" or outputs.is_made_by(place, "ARG_MAX")
    rows = np.concatenate([_some_pixels(value, form) for value in values])
    if form.is_score:
        if are_probabilities(values[0].reshape(-1, values[0].shape[-1])):
            return False  # These are the tokens of a text recognizer.
        decided = (rows < _UNDECIDED[0]) | (rows > _UNDECIDED[1])
        return bool(rows.min() >= 0 and rows.max() <= 1 and decided.mean() >= _MIN_DECIDED)
    is_declared = outputs.parts.layouts[outputs.number].declared.classes == form.classes
    # A detector's raw heads and a pose model's heat maps look like logits too, but come with other maps, or are coarse.
    is_alone = len(outputs.entry.answers) == 1 and values[0].size >= _MIN_PIXELS * rows.shape[1]
    are_logits = is_declared or (is_alone and outputs.is_linear(place) and look_like_logits(rows))
    return are_logits or are_probabilities(rows) or are_log_probabilities(rows)


def _some_pixels(value: Array, form: MaskForm) -> Array:
    """[pixel, class], evenly spread."""
    by_pixel = value[..., None] if form.class_axis is None else np.moveaxis(value, form.class_axis, -1)
    rows = by_pixel.reshape(-1, by_pixel.shape[-1])
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), _PIXELS)).astype(np.intp)]


def _tally(place: int, form: MaskForm, threshold: float, background: int, expected: Calls, actual: Calls) -> Tally:
    changed = union = 0
    for pair in comparable(place, expected, actual):
        wanted, got = (form.pixels(value, threshold) for value in pair)
        changed += int(np.count_nonzero(wanted != got))
        union += int(np.count_nonzero((wanted != background) | (got != background)))
    return ((changed, union),)
