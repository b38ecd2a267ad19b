"""Boxes, outlines and key points from a COCO JSON file: https://cocodataset.org/#format-data."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.data.categories import CategoryList
from quantkit.errors import QuantkitError
from quantkit.files import open_text
from quantkit.runtime.annotations import Objects, Outline, stacked_keypoints

# How far a photo's aspect ratio may be from the labelled one. Scaling a photo rounds its sides to whole pixels.
_ASPECT_TOLERANCE = 0.05


@dataclass(frozen=True)
class CocoImage:
    """One entry of the file's "images", with its objects."""

    file_name: str
    size: tuple[float, float] | None
    """The width and height at which it was labelled, if the file says."""
    objects: Objects

    def __str__(self) -> str:
        return f"image {self.objects.image_id}"

    def objects_at(self, photo_size: tuple[int, int]) -> Objects:
        """The objects in the pixels of the photo on disk, which may be a scaled copy of the one that was labelled."""
        if self.size in (None, photo_size):
            return self.objects
        scale = np.divide(photo_size, self.size)
        if not math.isclose(scale[0], scale[1], rel_tol=_ASPECT_TOLERANCE):
            raise QuantkitError(
                f"{self.file_name} is {photo_size[0]} by {photo_size[1]} pixels, but was labelled at "
                f"{self.size[0]:g} by {self.size[1]:g}. Give the photos that were labelled, turned the same way."
            )
        objects = self.objects
        return replace(
            objects,
            boxes=objects.boxes * np.tile(scale, 2),
            areas=objects.areas * scale.prod(),
            keypoints=None if objects.keypoints is None else objects.keypoints * [*scale, 1],
            outlines=tuple(
                [part * scale for part in one] if isinstance(one, list) else one for one in objects.outlines
            ),
        )


def read_coco(path: Path, class_names: dict[int, str], with_outlines: bool = False) -> list[CocoImage]:
    """Every image in the file. `class_names` are the model's, if they are known."""
    try:
        with open_text(path) as file:
            content = json.load(file, object_hook=_with_outline if with_outlines else _without_outlines)
    except (ValueError, RecursionError) as error:
        raise QuantkitError(f"Cannot read {path} as JSON: {error}.") from error
    try:
        names = {int(category["id"]): str(category["name"]) for category in content["categories"]}
        categories = CategoryList(names, class_names, str(path))
        by_image = defaultdict(list)
        for annotation in content["annotations"]:
            by_image[str(annotation["image_id"])].append(annotation)
        return [_image(image, by_image[str(image["id"])], categories) for image in content["images"]]
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise QuantkitError(
            f"{path} is not a COCO file of boxes: {cause}. Give one with images, annotations and categories, such "
            "as instances_val2017.json."
        ) from error


def _without_outlines(entry: dict[str, Any]) -> dict[str, Any]:
    """Outlines are most of such a file, and are dropped as it is parsed so that they never fill memory."""
    entry.pop("segmentation", None)
    return entry


def _with_outline(entry: dict[str, Any]) -> dict[str, Any]:
    """Arrays take far less memory than lists of numbers."""
    if "segmentation" in entry:
        entry["segmentation"] = _outline(entry["segmentation"])
    return entry


def _outline(segmentation: Any) -> Outline | None:
    """A polygon of fewer than three points covers nothing."""
    if isinstance(segmentation, dict) and {"size", "counts"} <= segmentation.keys():
        return segmentation
    try:
        polygons = [np.array(numbers, float).reshape(-1, 2) for numbers in segmentation or ()]
    except (TypeError, ValueError) as error:
        raise ValueError("a segmentation is neither a list of polygons nor run lengths") from error
    return [polygon for polygon in polygons if len(polygon) >= 3 and np.isfinite(polygon).all()] or None


def _image(image: dict[str, Any], annotations: list[dict[str, Any]], categories: CategoryList) -> CocoImage:
    boxes = np.zeros((len(annotations), 4))
    for row, annotation in enumerate(annotations):
        box = np.array(annotation["bbox"], float)
        if box.shape != (4,) or not np.isfinite(box).all() or (box[2:] < 0).any():
            raise ValueError(f"the bbox {annotation['bbox']} of image {image['id']} is not x, y, width and height")
        if int(annotation["category_id"]) not in categories.names:
            raise ValueError(f"the category {annotation['category_id']} of image {image['id']} is not listed")
        boxes[row] = box
    box_areas = boxes[:, 2] * boxes[:, 3]
    boxes[:, 2:] += boxes[:, :2]
    points = [np.array(one.get("keypoints") or (), float).reshape(-1, 3) for one in annotations]
    objects = Objects(
        boxes,
        category_ids=np.array([int(one["category_id"]) for one in annotations], np.int64),
        areas=np.array([one.get("area") or area for one, area in zip(annotations, box_areas, strict=True)], float),
        crowd=np.array([int(one.get("iscrowd") or 0) for one in annotations], bool),
        image_id=image["id"],
        categories=categories,
        keypoints=stacked_keypoints(points) if any(map(len, points)) else None,
        outlines=tuple(one.get("segmentation") for one in annotations),
    )
    size = (float(image["width"]), float(image["height"])) if image.get("width") and image.get("height") else None
    return CocoImage(str(image["file_name"]), size, objects)
