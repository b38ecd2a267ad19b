"""Small copies of a sample's input and of both models' answers, for the report to draw."""

import contextlib

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.evaluation.agreement import Seen
from quantkit.evaluation.detection.detections import Detections
from quantkit.evaluation.detection.detector import Detector
from quantkit.evaluation.detection.extras import VISIBLE, instance_mask
from quantkit.kernels import Array
from quantkit.results.comparison import DrawnBox
from quantkit.runtime.program import Sample

THUMBNAIL_SIDE = 128
# Boxes and masks need a larger picture to be seen on.
DRAWING_SIDE = 320
_SMALLEST_PICTURE = 8


def picture(sample: Sample, row: int, side: int) -> Array | None:
    """Of the first input that is a photo or a plane, such as a spectrogram, with any colours last."""
    for value in sample.calls[-1].inputs:
        if value.ndim < 3 or value.dtype.kind not in "iuf" or row >= len(value):
            continue
        item = np.squeeze(value[row])
        if item.ndim == 3 and item.shape[0] == 3 != item.shape[2]:
            item = item.transpose(1, 2, 0)
        if item.ndim >= 2 and item.shape[2:] in ((), (3,)) and min(item.shape[:2]) >= _SMALLEST_PICTURE:
            return thinned(item, side).astype(np.float32)
    return None


def thinned(image: Array, side: int) -> Array:
    """With at most so many rows and columns, evenly chosen."""
    rows, columns = (np.linspace(0, size - 1, min(size, side)).round().astype(int) for size in image.shape[:2])
    return image[rows][:, columns]


def drawn_boxes(detector: Detector, sample: Sample, row: int, seen: Seen) -> tuple[DrawnBox, ...]:
    """One model's detections in one photo of the batch."""
    found = seen.detections
    size = detector.input_size(sample)
    edges = (found.boxes / np.tile(size, 2)).clip(0, 1).tolist()
    names = _class_names(detector, sample, row)
    return tuple(
        DrawnBox(
            *edges[at],
            score=float(found.scores[at]),
            class_index=index,
            class_name=names.get(index, ""),
            alone=bool(seen.alone[at]),
            corners=() if found.corners is None else tuple(map(tuple, (found.corners[at] / size).tolist())),
            points=() if found.points is None else _visible(found.points[at] / [*size, 1]),
        )
        for at, index in enumerate(found.classes.tolist())
    )


def _visible(points: Array) -> tuple[tuple[int, float, float], ...]:
    return tuple((number, x, y) for number, (x, y, confidence) in enumerate(points.tolist()) if confidence >= VISIBLE)


def drawn_masks(found: Detections, maps: Array, input_size: tuple[int, int]) -> Array:
    """One model's masks in one picture. A pixel is one more than the class of the best detection on it, or else 0."""
    factor = DRAWING_SIDE / max(input_size)
    width, height = (max(round(side * factor), 1) for side in input_size)
    extent = np.array([0, 0, width, height])
    classes = np.zeros((height, width), np.int64)
    for at in reversed(range(len(found.boxes))):
        mask = instance_mask(maps, found.rest[at], found.boxes[at] * factor, extent, (width, height))
        classes[mask > 0] = found.classes[at] + 1
    return classes


def _class_names(detector: Detector, sample: Sample, row: int) -> dict[int, str]:
    """Those that the photo's labels give."""
    if row < len(sample.photos) and (objects := sample.photos[row].objects):
        # Labels that do not fit the model's classes are an error only where they are scored.
        with contextlib.suppress(QuantkitError):
            numberings = [ids.tolist() for ids in objects.categories.numberings(detector.classes)]
            names = objects.categories.names
            # Where the numbering is open, a class is named only if every reading that has it agrees.
            return {
                index: names[number]
                for index, number in enumerate(numberings[0])
                if number in names and all(ids[index : index + 1] in ([], [number]) for ids in numberings)
            }
    return {}
