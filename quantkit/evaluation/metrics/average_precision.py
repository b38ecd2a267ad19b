"""COCO's mean average precision (mAP) over overlaps of 0.5 to 0.95, and at 0.5 alone: of boxes, masks or poses."""

import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from quantkit.errors import Kind, Notice, QuantkitError, listed
from quantkit.evaluation.detection.coco_evaluator import Row, evaluated
from quantkit.evaluation.detection.detector import Detector
from quantkit.evaluation.detection.lists import CONFIDENT, SAME_OBJECT
from quantkit.evaluation.detection.shapes import Masks, Poses, Shape, boxes_of, photo_boxes
from quantkit.evaluation.evaluator import Compared
from quantkit.evaluation.metrics.spec import GROUPS, MetricSpec, Score, Survey
from quantkit.kernels import Array
from quantkit.kernels.boxes import overlaps
from quantkit.runtime.annotations import Categories, Objects, Placement
from quantkit.runtime.program import Sample
from quantkit.runtime.runner import Outputs

# As in YOLO's validation. Even very unsure detections add a little recall at the end of each curve.
_MIN_SCORE = 0.001
# Wrongly decoded boxes or shifted classes still hit an object now and then, but stay under this mAP50.
_CHANCE_MAP50 = 2.0


class _Found(NamedTuple):
    """One model's detections in one photo."""

    boxes: Array
    scores: Array
    classes: Array
    rows: list[Row]

    def numbered(self, category_ids: Array | None) -> list[Row]:
        """With the labels' category ids, or else the model's own classes."""
        categories = self.classes if category_ids is None else self.categories(category_ids)
        return [
            row | {"category_id": category, "score": score}
            for row, category, score in zip(self.rows, categories.tolist(), self.scores.tolist(), strict=True)
        ]

    def categories(self, category_ids: Array) -> Array:
        is_known = (self.classes >= 0) & (self.classes < len(category_ids))
        return np.where(is_known, category_ids[self.classes * is_known], -1)


class _Scene(NamedTuple):
    """One photo: the truth and both models' detections, in the same pixels."""

    truth: list[Row]
    expected: _Found
    actual: _Found
    merits: list[float]
    """How much of the truth the float model finds under each numbering of its classes."""


class AveragePrecision:
    """Scores against the photos' labels. If no photo has any, the float model's confident detections are the truth."""

    def __init__(self, shape_of: Callable[[Detector], Shape], survey: Survey) -> None:
        assert survey.detector
        self._detector = survey.detector
        self._shape = shape_of(survey.detector)
        if importlib.util.find_spec("pycocotools") is None:
            raise QuantkitError('mAP needs pycocotools. From a clone of quantkit: pip install ".[detection]"')
        self._labelled: list[_Scene] = []
        self._unlabelled: list[_Scene] = []
        self._categories: Categories | None = None
        self._numberings: list[Array] = []
        """The ways to give the model's classes the labels' category ids."""

    def add(self, compared: Compared) -> None:
        for call in [compared] if compared.sample.labelled else compared.by_call():
            if call.sample.entry == self._detector.entry:
                self._add_call(call)

    def _add_call(self, compared: Compared) -> None:
        sample = compared.sample
        pairs = zip(self._found(sample, compared.expected), self._found(sample, compared.actual), strict=False)
        for item, (wanted, got) in enumerate(pairs):
            if sample.photos and (objects := sample.photos[item].objects):
                truth = self._truth(objects, sample.photos[item].placement)
                merits = [_merit(objects, wanted, ids) for ids in self._numberings]
                self._labelled.append(_Scene(truth, wanted, got, merits))
            else:
                confident = [row for row in wanted.numbered(None) if row["score"] >= CONFIDENT]
                truth = [self._shape.as_truth(row) | {"iscrowd": False} for row in confident]
                self._unlabelled.append(_Scene(truth, wanted, got, []))

    def _found(self, sample: Sample, outputs: Outputs) -> Iterator[_Found]:
        """For each photo of the batch."""
        size = self._detector.input_size(sample)
        decoded = self._detector.decode(sample, outputs, _MIN_SCORE)
        as_it_is = Placement(size, size, (1, 1), (0, 0))
        placements = [photo.placement for photo in sample.photos] or [as_it_is] * len(decoded)
        for item, (found, placement) in enumerate(zip(decoded, placements, strict=False)):
            rows = self._shape.of_detections(found, placement, outputs[-1], item)
            yield _Found(photo_boxes(found, placement), found.scores, found.classes, rows)

    def _truth(self, objects: Objects, placement: Placement) -> list[Row]:
        if self._categories is None:
            self._categories = objects.categories
            self._numberings = objects.categories.numberings(self._detector.classes)
        rows = self._shape.of_objects(objects, placement)
        return [
            row | {"category_id": category, "iscrowd": crowd}
            for row, category, crowd in zip(rows, objects.category_ids.tolist(), objects.crowd.tolist(), strict=True)
        ]

    def scores(self) -> list[Score]:
        against_labels = bool(self._labelled)
        scenes = self._labelled or self._unlabelled
        truths = [scene.truth for scene in scenes]
        if not any(not row["iscrowd"] and row.get("num_keypoints") != 0 for truth in truths for row in truth):
            source = "The labels hold no object" if against_labels else "The float model finds no object"
            raise QuantkitError(
                f"{source} in these {len(scenes)} photos, so there is no {self._shape.title}. Check the photos, their "
                "labels and their preprocessing."
            )
        # Of several numberings, that under which the float model finds most is taken. A wrong one finds little.
        ids = self._numberings[np.sum([scene.merits for scene in scenes], axis=0).argmax()] if against_labels else None
        evaluate = functools.partial(evaluated, truths, configure=self._shape.configure)
        quantized = evaluate([scene.actual.numbered(ids) for scene in scenes])
        original = evaluate([scene.expected.numbered(ids) for scene in scenes]) if against_labels else None

        def figures(which: int, groups: Array) -> tuple[float, float]:
            chosen = tuple(groups.tolist())
            return original(chosen)[which] if original else 100.0, quantized(chosen)[which]

        return [
            Score(
                name=self._shape.name + suffix,
                title=self._shape.title + suffix,
                output=self._detector.output,
                unit="%",
                against_labels=against_labels,
                samples=len(scenes),
                left_out=len(self._unlabelled),
                figures=functools.partial(figures, which),
                float_at_chance=figures(1, np.ones(GROUPS, bool))[0] < _CHANCE_MAP50,
                warnings=() if ids is None else tuple(self._unpaired(truths, ids)),
            )
            for which, suffix in enumerate(("", "50"))
        ]

    def _unpaired(self, truths: Sequence[list[Row]], ids: Array) -> Iterator[Notice]:
        assert self._categories
        if unpaired := sorted({row["category_id"] for truth in truths for row in truth} - set(ids.tolist())):
            names = listed(self._categories.names.get(category, category) for category in unpaired)
            text = f"The model has no class for the labels' {names}, so those count as missed."
            yield Notice(Kind.LABELS, f"{text} If it has them under other names, give --class-names.")


def _merit(objects: Objects, found: _Found, category_ids: Array) -> float:
    """The sum of the scores with which the labelled objects were detected."""
    is_same_class = objects.category_ids[:, None] == found.categories(category_ids)
    hits = (overlaps(objects.boxes, found.boxes) >= SAME_OBJECT) & is_same_class
    return float((hits * found.scores).max(axis=1, initial=0).sum())


BOX_MAP = MetricSpec("map", functools.partial(AveragePrecision, boxes_of), needs_detector=True)
MASK_MAP = MetricSpec("mask_map", functools.partial(AveragePrecision, Masks), needs_detector=True)
OKS_MAP = MetricSpec("oks_map", functools.partial(AveragePrecision, Poses), needs_detector=True)
SPECS = [BOX_MAP, MASK_MAP, OKS_MAP]
