"""The intersection over union (IoU) of masks, over the pixels of all samples.

    IoU of a class = pixels that have it in both masks / pixels that have it in either

The figure is the foreground's IoU if the model gives one score for each pixel, and else the mean over the classes.
"""

from dataclasses import dataclass, field

import numpy as np

from quantkit.data.mask_files import mask_on_grid
from quantkit.errors import Kind, Notice, QuantkitError, listed
from quantkit.evaluation.detection.grids import photo_size
from quantkit.evaluation.evaluator import Compared
from quantkit.evaluation.masks import LOGIT, PROBABILITY, MaskForm, mask_form, threshold_of
from quantkit.evaluation.metrics.spec import GROUPS, MetricSpec, Score, Survey
from quantkit.evaluation.output_parts import Key
from quantkit.kernels import Array
from quantkit.runtime.program import Sample

# Datasets mark the pixels that nobody labelled with this. Here they become negative.
_VOID = 255
_UNLABELLED = -1
# Class indices beyond this are counted as one class.
_MAX_CLASSES = 4096
# The float model is at chance if its pixels agree with the labels' by less than this Cohen's kappa.
_CHANCE_KAPPA = 0.05


class _Confusion:
    """For masks against their truth: by group and class, the pixels in the one, in the other and in both."""

    def __init__(self, classes: int) -> None:
        self._counts = np.zeros((GROUPS, 3, classes), np.int64)
        self.samples = 0

    def add(self, mask: Array, truth: Array) -> None:
        classes = self._counts.shape[-1]
        known = truth >= 0
        mask = mask[known].clip(0, classes - 1)
        truth = truth[known].clip(0, classes - 1)
        for row, values in enumerate((mask, truth, mask[mask == truth])):
            self._counts[self.samples % GROUPS, row] += np.bincount(values, minlength=classes)
        self.samples += 1

    def iou(self, groups: Array, first_class: int) -> float:
        """In percent, over the classes that occur."""
        given, true, shared = self._counts[groups].sum(axis=0)[:, first_class:]
        union = given + true - shared
        return 100 * float((shared[union > 0] / union[union > 0]).mean()) if union.any() else 100.0

    @property
    def highest_class(self) -> int:
        return int(np.flatnonzero(self._counts[:, 0].sum(axis=0)).max(initial=0))

    @property
    def true_classes(self) -> Array:
        return np.flatnonzero(self._counts[:, 1].sum(axis=0))

    @property
    def at_chance(self) -> bool:
        given, true, shared = self._counts.sum(axis=0) / max(self._counts[:, 1].sum(), 1)
        chance = float((given * true).sum())
        return bool(true.max() < 1 and shared.sum() - chance < _CHANCE_KAPPA * (1 - chance))


@dataclass
class _Confusions:
    float_to_labels: _Confusion
    quantized_to_labels: _Confusion
    quantized_to_float: _Confusion


@dataclass
class _Output:
    """The counts of one output."""

    form: MaskForm
    threshold: float = PROBABILITY
    by_threshold: dict[float, _Confusions] = field(default_factory=dict)
    """Only at the end is it known whether lone scores are probabilities, so both kinds are counted."""

    def __post_init__(self) -> None:
        classes = max(self.form.classes or _MAX_CLASSES, _VOID + 1)
        for threshold in (PROBABILITY, LOGIT) if self.form.is_score else (PROBABILITY,):
            self.by_threshold[threshold] = _Confusions(*(_Confusion(classes) for _ in range(3)))

    def add(self, sample: Sample, expected: Array, actual: Array) -> None:
        if self.form.is_score:
            self.threshold = min(self.threshold, threshold_of(expected))
        truths = None
        for threshold, counts in self.by_threshold.items():
            wanted = self.form.pixels(expected, threshold)
            got = self.form.pixels(actual, threshold)
            truths = truths or _truths(sample, self.form, wanted.shape)
            for first, second, truth in zip(wanted, got, truths, strict=False):
                counts.quantized_to_float.add(second, first)
                if truth is not None:
                    counts.float_to_labels.add(first, truth)
                    counts.quantized_to_labels.add(second, truth)

    @property
    def counts(self) -> _Confusions:
        return self.by_threshold[self.threshold]

    @property
    def _first_class(self) -> int:
        """The background does not count in a model that has one value for each pixel, and that is yes or no."""
        apart = self.counts.quantized_to_float
        return int(self.form.class_axis is None and max(apart.highest_class, apart.true_classes.max(initial=0)) <= 1)

    def against_labels(self, groups: Array) -> tuple[float, float]:
        first = self._first_class
        return self.counts.float_to_labels.iou(groups, first), self.counts.quantized_to_labels.iou(groups, first)

    def against_float(self, groups: Array) -> tuple[float, float]:
        return 100.0, self.counts.quantized_to_float.iou(groups, self._first_class)


def _truths(sample: Sample, form: MaskForm, shape: tuple[int, ...]) -> list[Array | None]:
    """The labels' class of each pixel, for each item of the batch that has a mask."""
    if sample.label is not None and sample.label.size == np.prod(shape):
        labels = sample.label.reshape(shape).astype(np.float64)
        is_yes_or_no = form.class_axis is None and form.classes == 2
        classes = labels > 0.5 if is_yes_or_no else _without_void(np.rint(labels), form)
        missing = np.isnan(labels)
        truths = np.where(missing, _UNLABELLED, classes).astype(np.int64)
        return [None if gaps.all() else truth for truth, gaps in zip(truths, missing, strict=True)]
    if len(shape) == 3 and sample.photos:
        return [_from_file(mask_on_grid(photo, *shape[1:]), form) if photo.mask else None for photo in sample.photos]
    return [None] * shape[0]


def _without_void(truth: Array, form: MaskForm) -> Array:
    return truth if (form.classes or 0) > _VOID else np.where(truth == _VOID, _UNLABELLED, truth)


def _from_file(mask: Array, form: MaskForm) -> Array:
    """For a model of two classes, the file may be in black and white, where 255 is the foreground and not void."""
    if form.classes != 2:
        return _without_void(mask, form)
    values = set(np.unique(mask[mask > 0]).tolist())
    has_indices = bool(values - {_VOID}) and max(values - {_VOID}) <= _VOID // 2
    if has_indices:
        return np.minimum(_without_void(mask, form), 1)
    return np.where(mask < 0, _UNLABELLED, mask > _VOID // 2)


def _find_masks(survey: Survey) -> dict[Key, MaskForm]:
    found = {}
    for sample, outputs in survey.answers:
        entry = survey.parts.entries[sample.entry]
        photo = photo_size(entry, sample.calls[-1].inputs)
        for place in entry.answers:
            has_boxes = survey.detector and survey.detector.entry == sample.entry and outputs[-1][place].ndim < 4
            if not has_boxes and (form := mask_form(outputs[-1][place], photo)):
                found[sample.entry, place] = form
    return found


class _Overlap:
    """Labels go to the mask that the float model does best on. Others are held against float."""

    def __init__(self, survey: Survey) -> None:
        self._parts = survey.parts
        self._outputs = {key: _Output(form) for key, form in sorted(_find_masks(survey).items())}
        if not self._outputs:
            shapes = listed(str(list(port.shape)) for entry in survey.parts.entries for port in entry.outputs)
            advice = " For a detector, use --metric map." if survey.detector else ""
            raise QuantkitError(
                f"--metric iou makes no sense for this model. No output is a mask, with a height and a width like the "
                f"input's: the shapes are {shapes}.{advice}"
            )

    def add(self, compared: Compared) -> None:
        for call in [compared] if compared.sample.labelled else compared.by_call():
            for (entry, place), output in self._outputs.items():
                if entry == call.sample.entry and call.expected[-1][place].shape == call.actual[-1][place].shape:
                    output.add(call.sample, call.expected[-1][place], call.actual[-1][place])

    def scores(self) -> list[Score]:
        everything = np.ones(GROUPS, bool)
        outputs = {key: output for key, output in self._outputs.items() if output.counts.quantized_to_float.samples}
        fitting = [key for key, output in outputs.items() if output.counts.float_to_labels.samples]
        labelled = max(fitting, key=lambda key: outputs[key].against_labels(everything)[0], default=None)
        return [self._score(key, output, key == labelled) for key, output in outputs.items()]

    def _score(self, key: Key, output: _Output, against_labels: bool) -> Score:
        counted = output.counts.float_to_labels if against_labels else output.counts.quantized_to_float
        classes = output.form.classes
        warnings: tuple[Notice, ...] = ()
        if classes and (unknown := counted.true_classes[counted.true_classes >= classes]).size:
            text = (
                f"The masks hold the value(s) {listed(unknown)}, but the model's classes are 0 to {classes - 1}, so "
                "those pixels count as wrong. Each pixel must be a class index, or 255 for no label."
            )
            warnings = (Notice(Kind.LABELS, text),)
        return Score(
            name="iou",
            title="IoU",
            output=self._parts.name(key),
            unit="%",
            against_labels=against_labels,
            samples=counted.samples,
            left_out=output.counts.quantized_to_float.samples - counted.samples,
            figures=output.against_labels if against_labels else output.against_float,
            float_at_chance=against_labels and counted.at_chance,
            warnings=warnings,
        )


SPECS = [MetricSpec("iou", _Overlap, masks=_find_masks)]
