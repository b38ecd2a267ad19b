"""Runs COCO's evaluator (Lin et al., 2014), which is in pycocotools, so that any groups of photos can be scored."""

import contextlib
import copy
import functools
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Row = dict[str, Any]
"""An object or a detection, as a COCO annotation."""
Figures = Callable[[tuple[bool, ...]], tuple[float, float]]
"""From which groups count to mAP and mAP50 in percent. The photos are dealt into the groups in turn."""


def evaluated(
    truths: Sequence[list[Row]], detections: Sequence[list[Row]], configure: Callable[[Any], None]
) -> Figures:
    """Match each photo's detections with its truth once. `configure` tells the COCOeval how the two overlap."""
    from pycocotools.cocoeval import COCOeval

    categories = sorted({row["category_id"] for rows in truths for row in rows})
    with contextlib.redirect_stdout(io.StringIO()):  # It prints its progress.
        evaluation = COCOeval(_dataset(truths, categories), _dataset(detections, categories), "bbox")
        # Only the main figure is needed, and not those for each size of object or for fewer detections.
        evaluation.params.areaRng = [[-np.inf, np.inf]]
        configure(evaluation)
        evaluation.evaluate()

    @functools.cache
    def figures(groups: tuple[bool, ...]) -> tuple[float, float]:
        subset = copy.copy(evaluation)
        subset.evalImgs = [
            one if one and groups[one["image_id"] % len(groups)] else None for one in evaluation.evalImgs
        ]
        with contextlib.redirect_stdout(io.StringIO()):
            subset.accumulate()
        precision = subset.eval["precision"][..., 0, 0]  # By IoU threshold, recall and class.
        precision = precision[..., precision[0, 0] >= 0]  # A class with no object has -1.
        return (100 * float(precision.mean()), 100 * float(precision[0].mean())) if precision.size else (np.nan, np.nan)

    return figures


def _dataset(photos: Sequence[list[Row]], categories: list[int]) -> Any:
    from pycocotools.coco import COCO

    annotations = [row | {"image_id": number} for number, rows in enumerate(photos) for row in rows]
    dataset = COCO()
    dataset.dataset = {
        # It looks up a size for each mask, but run lengths carry their own.
        "images": [{"id": number, "width": 0, "height": 0} for number in range(len(photos))],
        "categories": [{"id": category} for category in categories],
        # An id of 0 would be read as no match.
        "annotations": [row | {"id": number} for number, row in enumerate(annotations, 1)],
    }
    dataset.createIndex()
    return dataset
