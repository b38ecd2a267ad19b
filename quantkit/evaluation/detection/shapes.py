"""The shapes by which a detection is matched with an object, each in the form that COCO's evaluator takes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.evaluation.detection.coco_evaluator import Row
from quantkit.evaluation.detection.detections import Detections
from quantkit.evaluation.detection.detector import NO_PHOTO, Detector
from quantkit.evaluation.detection.extras import VISIBLE, instance_mask
from quantkit.kernels import Array
from quantkit.kernels.polygons import oriented_overlaps
from quantkit.runtime.annotations import Objects, Outline, Placement

# Masks of larger photos are scored at this size. A model's maps are far coarser, and the time grows with the pixels.
_MAX_MASK_SIDE = 1024


class Shape(ABC):
    """Making one raises QuantkitError if the model gives no such shape. All rows are in the photo's pixels."""

    name: str
    title: str

    def __init__(self, detector: Detector) -> None:
        self.detector = detector

    @abstractmethod
    def of_objects(self, objects: Objects, placement: Placement) -> list[Row]:
        """Raises QuantkitError if the labels lack this shape."""

    @abstractmethod
    def of_detections(self, found: Detections, placement: Placement, outputs: Sequence[Array], item: int) -> list[Row]:
        """`outputs` are those of the call, in whose batch the photo is this item."""

    @abstractmethod
    def configure(self, evaluation: Any) -> None:
        """Set up a COCOeval."""

    def as_truth(self, row: Row) -> Row:
        """A detection of the float model, for want of labels."""
        return row


def boxes_of(detector: Detector) -> Shape:
    return OrientedBoxes(detector) if detector.is_oriented else Boxes(detector)


def photo_boxes(found: Detections, placement: Placement) -> Array:
    """Undo the resize. A model that takes no photo has no edges to keep its boxes within."""
    boxes = placement.to_photo(found.boxes)
    return boxes if placement.input_size == NO_PHOTO else boxes.clip(0, np.tile(placement.photo_size, 2))


def _box_rows(boxes: Array) -> list[Row]:
    sides = (boxes[:, 2:] - boxes[:, :2]).tolist()
    return [
        {"bbox": [*corner, *side], "area": side[0] * side[1]}
        for corner, side in zip(boxes[:, :2].tolist(), sides, strict=True)
    ]


def _outlines(objects: Objects, wanted: str) -> list[Outline]:
    outlines = [outline for outline in objects.outlines if outline is not None]
    if len(outlines) < len(objects.boxes):
        raise QuantkitError(f"Some labelled objects have only a box. Give labels with {wanted}.")
    return outlines


class Boxes(Shape):
    name = "map"
    title = "mAP"

    def of_objects(self, objects: Objects, placement: Placement) -> list[Row]:
        return _box_rows(objects.boxes)

    def of_detections(self, found: Detections, placement: Placement, outputs: Sequence[Array], item: int) -> list[Row]:
        return _box_rows(photo_boxes(found, placement))

    def configure(self, evaluation: Any) -> None:
        evaluation.params.maxDets = [self.detector.most]


class OrientedBoxes(Shape):
    name = "map"
    title = "Oriented mAP"

    def of_objects(self, objects: Objects, placement: Placement) -> list[Row]:
        wanted = "the four corners of each, since the model's boxes are oriented"
        outlines = _outlines(objects, wanted)
        corners = [_open(outline[0]) for outline in outlines if isinstance(outline, list) and len(outline) == 1]
        if len(corners) < len(outlines) or any(len(points) != 4 for points in corners):
            raise QuantkitError(f"Some labelled objects have an outline that is no box. Give labels with {wanted}.")
        return [{"corners": points, "area": 0} for points in corners]

    def of_detections(self, found: Detections, placement: Placement, outputs: Sequence[Array], item: int) -> list[Row]:
        assert found.corners is not None
        return [{"corners": points, "area": 0} for points in placement.to_photo(found.corners)]

    def configure(self, evaluation: Any) -> None:
        """The evaluator knows no oriented boxes, so it is given their overlap."""

        def overlaps(photo: int, category: int) -> Array | list[float]:
            truth = evaluation._gts[photo, category]
            found = sorted(evaluation._dts[photo, category], key=lambda row: -row["score"])
            if not truth or not found:
                return []
            return oriented_overlaps(*(np.array([row["corners"] for row in rows]) for rows in (found, truth)))

        evaluation.params.maxDets = [self.detector.most]
        evaluation.computeIoU = overlaps


def _open(polygon: Array) -> Array:
    """Some tools repeat the first point at the end."""
    return polygon[:-1] if len(polygon) > 4 and (polygon[0] == polygon[-1]).all() else polygon


class Masks(Shape):
    name = "mask_map"
    title = "Mask mAP"

    def __init__(self, detector: Detector) -> None:
        if detector.prototypes is None:
            raise QuantkitError("The model gives no mask for each detection. For its boxes, use --metric map.")
        super().__init__(detector)
        self._prototypes = detector.prototypes

    def of_objects(self, objects: Objects, placement: Placement) -> list[Row]:
        size, scale = _canvas(placement)
        outlines = _outlines(objects, "the outline of each")
        return [{"segmentation": _run_lengths(outline, size, scale), "area": 0} for outline in outlines]

    def of_detections(self, found: Detections, placement: Placement, outputs: Sequence[Array], item: int) -> list[Row]:
        from pycocotools.mask import encode

        size, scale = _canvas(placement)
        maps = self._prototypes.maps(outputs, item)
        extent = placement.to_photo(np.array([0, 0, *placement.input_size])) * np.tile(scale, 2)
        boxes = photo_boxes(found, placement) * np.tile(scale, 2)
        masks = (instance_mask(maps, rest, box, extent, size) for rest, box in zip(found.rest, boxes, strict=True))
        return [{"segmentation": encode(mask), "area": 0} for mask in masks]

    def configure(self, evaluation: Any) -> None:
        evaluation.params.iouType = "segm"
        evaluation.params.maxDets = [self.detector.most]


def _canvas(placement: Placement) -> tuple[tuple[int, int], Array]:
    """The size at which a photo's masks are drawn, and the factors from its pixels to those."""
    factor = min(1, _MAX_MASK_SIDE / max(placement.photo_size))
    width, height = (max(round(side * factor), 1) for side in placement.photo_size)
    return (width, height), np.divide((width, height), placement.photo_size)


def _run_lengths(outline: Outline, size: tuple[int, int], scale: Array) -> Any:
    from PIL import Image
    from pycocotools import mask as coding

    width, height = size
    if isinstance(outline, list):
        return coding.merge(coding.frPyObjects([(part * scale).ravel().tolist() for part in outline], height, width))
    try:
        coded = coding.frPyObjects(outline, *outline["size"]) if isinstance(outline["counts"], list) else outline
        pixels = Image.fromarray(coding.decode(coded))
    except (TypeError, ValueError, OverflowError) as error:
        raise QuantkitError(f"The run lengths of a labelled mask cannot be read: {error}") from error
    return coding.encode(np.asfortranarray(pixels.resize(size, Image.Resampling.NEAREST)))


class Poses(Shape):
    """Matched by their object key point similarity (OKS)."""

    name = "oks_map"
    title = "OKS mAP"

    def __init__(self, detector: Detector) -> None:
        if detector.key_points is None:
            raise QuantkitError("The model gives no key points for each detection. For its boxes, use --metric map.")
        super().__init__(detector)
        self._count = detector.key_points.count
        self._sigmas: tuple[float, ...] = ()

    def of_objects(self, objects: Objects, placement: Placement) -> list[Row]:
        if not len(objects.boxes):
            return []
        if objects.keypoints is None or objects.keypoints.shape[1] != self._count:
            count = "none" if objects.keypoints is None else objects.keypoints.shape[1]
            raise QuantkitError(
                f"The model has {self._count} key points, and the labels have {count}. Give labels with its points."
            )
        if len(objects.sigmas) not in (0, self._count):
            raise QuantkitError(f"`kpt_oks_sigmas` needs {self._count} numbers, one for each key point.")
        self._sigmas = objects.sigmas
        return [
            _labelled_pose(row | {"area": area}, points, points[:, 2] > 0)
            for row, area, points in zip(_box_rows(objects.boxes), objects.areas, objects.keypoints, strict=True)
        ]

    def of_detections(self, found: Detections, placement: Placement, outputs: Sequence[Array], item: int) -> list[Row]:
        assert found.points is not None
        poses = np.dstack([placement.to_photo(found.points[..., :2]), found.points[..., 2]])
        rows = _box_rows(photo_boxes(found, placement))
        # The evaluator would take a NaN for a match.
        return [row | {"keypoints": pose.ravel()} for row, pose in zip(rows, np.nan_to_num(poses), strict=True)]

    def as_truth(self, row: Row) -> Row:
        points = row["keypoints"].reshape(-1, 3)
        return _labelled_pose(row, points, points[:, 2] >= VISIBLE)

    def configure(self, evaluation: Any) -> None:
        """COCO measured its sigmas for its own points. For others Ultralytics takes one over their number."""
        from pycocotools.cocoeval import Params

        coco = Params("keypoints")
        usual = coco.kpt_oks_sigmas if self._count == len(coco.kpt_oks_sigmas) else [1 / self._count] * self._count
        evaluation.params.iouType = coco.iouType
        evaluation.params.maxDets = coco.maxDets
        evaluation.params.kpt_oks_sigmas = np.array(self._sigmas or usual)


def _labelled_pose(row: Row, points: Array, is_labelled: Array) -> Row:
    keypoints = np.column_stack([points[:, :2], is_labelled]).ravel()
    return row | {"keypoints": keypoints, "num_keypoints": int(is_labelled.sum())}
