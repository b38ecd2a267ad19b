"""COCO's mean average precision (mAP) over IoU 0.5 to 0.95, and at 0.5 alone (Lin et al., 2014), by pycocotools."""

import contextlib
import copy
import functools
import importlib.util
import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.evaluation.detection.detector import Detections
from quantkit.evaluation.detection.lists import CONFIDENT, SAME_OBJECT
from quantkit.evaluation.evaluator import Compared
from quantkit.evaluation.metrics.spec import GROUPS, MetricSpec, Score, Survey
from quantkit.kernels import Array
from quantkit.kernels.boxes import overlaps
from quantkit.runtime.annotations import Photo

# As in YOLO's validation. Even very unsure detections add a little recall at the end of each curve.
_MIN_SCORE = 0.001
_MAX_DETECTIONS = 100
# Wrongly decoded boxes or shifted classes still hit an object now and then, but stay under this mAP50.
_CHANCE_MAP50 = 2.0


class _Truth(NamedTuple):
    boxes: Array
    classes: Array
    crowd: Array


class _Scene(NamedTuple):
    """One photo: the truth and both models' detections, in the same pixels."""

    truth: _Truth
    expected: Detections
    actual: Detections


class _AveragePrecision:
    """Scores against the photos' boxes. If no photo has any, the float model's confident detections are the truth."""

    def __init__(self, survey: Survey) -> None:
        if importlib.util.find_spec("pycocotools") is None:
            raise QuantkitError('--metric map needs pycocotools. From a clone of quantkit: pip install ".[detection]"')
        assert survey.detector
        self._detector = survey.detector
        self._labelled: list[_Scene] = []
        self._unlabelled: list[_Scene] = []
        self._numberings: list[Array] = []
        """The ways to give the model's classes the labels' category ids."""

    def add(self, compared: Compared) -> None:
        for call in [compared] if compared.sample.labelled else compared.by_call():
            self._add_call(call)

    def _add_call(self, compared: Compared) -> None:
        sample = compared.sample
        if sample.entry != self._detector.entry:
            return
        expected = self._detector.decode(sample, compared.expected, _MIN_SCORE)
        actual = self._detector.decode(sample, compared.actual, _MIN_SCORE)
        photos: Sequence[Photo | None] = sample.photos or [None] * len(expected)
        for photo, wanted, got in zip(photos, expected, actual, strict=False):
            if photo and (objects := photo.objects):
                truth = _Truth(objects.boxes, objects.category_ids, objects.crowd)
                self._numberings = self._numberings or objects.categories.numberings(self._detector.classes)
                self._labelled.append(_Scene(truth, _in_photo(wanted, photo), _in_photo(got, photo)))
            else:
                confident = wanted.where(wanted.scores >= CONFIDENT)
                truth = _Truth(confident.boxes, confident.classes, np.zeros(len(confident.boxes), bool))
                self._unlabelled.append(_Scene(truth, wanted, got))

    def _numbered_as_the_labels(self) -> list[_Scene]:
        """Of several numberings, that under which the float model finds most is taken. A wrong one finds little."""
        scenes = self._labelled

        def merit(ids: Array) -> float:
            return sum(_found(scene.truth, _renumbered(scene.expected, ids)) for scene in scenes)

        ids = max(self._numberings, key=merit) if len(self._numberings) > 1 else self._numberings[0]
        return [_Scene(truth, _renumbered(wanted, ids), _renumbered(got, ids)) for truth, wanted, got in scenes]

    def scores(self) -> list[Score]:
        against_labels = bool(self._labelled)
        scenes = self._numbered_as_the_labels() if against_labels else self._unlabelled
        truths = [scene.truth for scene in scenes]
        if all(truth.crowd.all() for truth in truths):
            source = "The labels hold no object" if against_labels else "The float model finds no object"
            raise QuantkitError(
                f"{source} in these {len(scenes)} photos, so there is no mAP. Check the photos, their labels and "
                "their preprocessing."
            )
        quantized = _evaluated(truths, [scene.actual for scene in scenes])
        original = _evaluated(truths, [scene.expected for scene in scenes]) if against_labels else None

        def figures(which: int, groups: Array) -> tuple[float, float]:
            chosen = tuple(groups.tolist())
            return original(chosen)[which] if original else 100.0, quantized(chosen)[which]

        return [
            Score(
                name=title.lower(),
                title=title,
                output=self._detector.output,
                unit="%",
                against_labels=against_labels,
                samples=len(scenes),
                left_out=len(self._unlabelled),
                figures=functools.partial(figures, which),
                float_at_chance=figures(1, np.ones(GROUPS, bool))[0] < _CHANCE_MAP50,
            )
            for which, title in enumerate(("mAP", "mAP50"))
        ]


def _in_photo(found: Detections, photo: Photo) -> Detections:
    """Undo the resize."""
    return found._replace(boxes=photo.placement.to_photo(found.boxes).clip(0, np.tile(photo.placement.photo_size, 2)))


def _renumbered(found: Detections, category_ids: Array) -> Detections:
    found = found.where((found.classes >= 0) & (found.classes < len(category_ids)))
    return found._replace(classes=category_ids[found.classes])


def _found(truth: _Truth, found: Detections) -> float:
    """The sum of the scores with which the labelled objects were detected."""
    hits = (overlaps(truth.boxes, found.boxes) >= SAME_OBJECT) & (truth.classes[:, None] == found.classes)
    return float((hits * found.scores).max(axis=1, initial=0).sum())


def _evaluated(
    truths: Sequence[_Truth], detections: Sequence[Detections]
) -> Callable[[tuple[bool, ...]], tuple[float, float]]:
    """Match the detections with the truth once. The function returned gives mAP and mAP50 for any groups of photos."""
    from pycocotools.cocoeval import COCOeval

    categories = np.unique(np.concatenate([truth.classes for truth in truths])).tolist()
    true_rows = [_rows(truth.boxes, truth.classes, "iscrowd", truth.crowd) for truth in truths]
    found_rows = [_rows(found.boxes, found.classes, "score", found.scores) for found in detections]
    with contextlib.redirect_stdout(io.StringIO()):  # It prints its progress.
        evaluation = COCOeval(_dataset(true_rows, categories), _dataset(found_rows, categories), "bbox")
        # Only the main figure is needed, and not those for each size of object or for fewer detections.
        evaluation.params.areaRng = [[-np.inf, np.inf]]
        evaluation.params.maxDets = [_MAX_DETECTIONS]
        evaluation.evaluate()

    @functools.cache
    def figures(groups: tuple[bool, ...]) -> tuple[float, float]:
        subset = copy.copy(evaluation)
        subset.evalImgs = [one if one and groups[one["image_id"] % GROUPS] else None for one in evaluation.evalImgs]
        with contextlib.redirect_stdout(io.StringIO()):
            subset.accumulate()
        precision = subset.eval["precision"][..., 0, 0]  # By IoU threshold, recall and class.
        precision = precision[..., precision[0, 0] >= 0]  # A class with no object has -1.
        return (100 * float(precision.mean()), 100 * float(precision[0].mean())) if precision.size else (np.nan, np.nan)

    return figures


def _rows(boxes: Array, classes: Array, field: str, values: Array) -> list[dict[str, Any]]:
    """One photo's boxes as COCO annotations, each with one more field."""
    sides = (boxes[:, 2:] - boxes[:, :2]).tolist()
    return [
        {"bbox": [*corner, *side], "area": side[0] * side[1], "category_id": category, field: value}
        for corner, side, category, value in zip(
            boxes[:, :2].tolist(), sides, classes.tolist(), values.tolist(), strict=True
        )
    ]


def _dataset(photos: Sequence[list[dict[str, Any]]], categories: list[int]) -> Any:
    from pycocotools.coco import COCO

    annotations = [row | {"image_id": number} for number, rows in enumerate(photos) for row in rows]
    dataset = COCO()
    dataset.dataset = {
        "images": [{"id": number} for number in range(len(photos))],
        "categories": [{"id": category} for category in categories],
        # An id of 0 would be read as no match.
        "annotations": [row | {"id": number} for number, row in enumerate(annotations, 1)],
    }
    dataset.createIndex()
    return dataset


SPECS = [MetricSpec("map", _AveragePrecision, needs_detector=True)]
