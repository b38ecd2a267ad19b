"""Recognizes how a detector's outputs are laid out."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantkit.errors import QuantkitError, listed
from quantkit.evaluation.detection import splits
from quantkit.evaluation.detection.detector import KINDS, ORIENTED, BoxLayout, Detector
from quantkit.evaluation.detection.extras import find_key_points, find_prototypes, is_angle
from quantkit.evaluation.detection.grids import (
    LARGEST_NORMALIZED,
    Declared,
    Grid,
    as_grid,
    find_grid,
    guess_grid,
    photo_size,
)
from quantkit.evaluation.detection.lists import CONFIDENT, DetectionList, find_list
from quantkit.kernels import Array
from quantkit.runtime.program import Entry, Sample
from quantkit.runtime.runner import Outputs

_log = logging.getLogger(__name__)

# A photo with no confident box still shows the boxes' form in this many of its best.
_MIN_BOXES = 10
# If the last two numbers are under the first two in more boxes than this, they are sizes and not a second corner.
_MAX_INVERTED = 0.1
# Where the boxes still need decoding, many of the numbers in the place of their sizes are negative.
_MIN_SHARE_WITH_SIZES = 0.99


def find_detector(
    entries: Sequence[Entry],
    known: Sequence[tuple[DetectionList | None, Declared]],
    survey: Sequence[tuple[Sample, Outputs]],
    asked: BoxLayout | None,
    is_required: bool = True,
) -> Detector | None:
    """`known` has each entry point's list of detections, if it was found to have one, and what its metadata says.

    With `asked`, the user has said that this is a detector, so weaker evidence is enough. To find none is then an
    error, if one `is_required`.
    """
    for number, entry in enumerate(entries):
        own = [(sample, outputs[-1]) for sample, outputs in survey if sample.entry == number]
        if not own:
            continue
        calls = [outputs for _, outputs in own]
        size = photo_size(entry, own[0][0].calls[-1].inputs)
        if found := _find_form(number, entry, *known[number], calls, size, asked):
            found = _with_columns(found, calls, asked or BoxLayout(), known[number][1])
            _log.info("The detector's outputs are read as %s", found.layout)
            return found
    if asked is None or not is_required:
        return None
    shapes = listed(str(list(port.shape)) for entry in entries for port in entry.outputs)
    wanted = f"fit --box-layout {asked.kind}" if asked.kind else "are a detector's that quantkit can decode"
    raise QuantkitError(
        f"No outputs of this model {wanted}, so mAP makes no sense for it. Their shapes are {shapes}. The layouts are "
        f"{listed(KINDS)}, each with scores from 0 to 1. For any other, give your own function as `metric` in Python."
    )


def _find_form(
    number: int,
    entry: Entry,
    known: DetectionList | None,
    declared: Declared,
    calls: Sequence[Sequence[Array]],
    size: tuple[int, int] | None,
    asked: BoxLayout | None,
) -> Detector | None:
    kind = asked.kind if asked else None
    groups = splits.output_groups(entry)
    joined = [[splits.joined(outputs, group) for group in groups] for outputs in calls]
    if kind not in ("yolov5", "yolov8"):
        is_split = len(groups) < len(entry.outputs)
        is_certain = kind is not None or declared.lists_detections or known is not None
        # The parts of a split list are read as one row again, so that its last columns stay with their boxes.
        if (is_split or (is_certain and not known)) and (found := find_list(None, joined, is_certain)):
            return Detector(number, entry, groups, _counted(found, declared))
        if known:
            apart = tuple((place,) for place in range(len(entry.outputs)))
            return Detector(number, entry, apart, _counted(known, declared))
        if kind:
            return None
    for place, group in enumerate(groups):
        values = [outputs[place] for outputs in joined]
        grid = find_grid(values, size, declared)
        if kind and (grid is None or grid.has_objectness != (kind == "yolov5")):
            grid = as_grid(values, has_objectness=kind == "yolov5", axis=grid.axis if grid else None)
        elif (asked or declared.is_detector) and not grid:
            grid = guess_grid(values, declared)
        if grid:
            return Detector(number, entry, (group,), grid)
    return None


def _counted(found: DetectionList, declared: Declared) -> DetectionList:
    """A label file may list a background too, but Ultralytics names just the model's classes."""
    return replace(found, class_count=declared.classes) if declared.is_detector and declared.classes else found


def _with_columns(
    detector: Detector, calls: Sequence[Sequence[Array]], asked: BoxLayout, declared: Declared
) -> Detector:
    """Settle what the coordinates and any further columns mean, from the best boxes of some calls."""
    photos = [found for outputs in calls for found in detector.candidates(outputs, least_score=0)]
    best = [found.where((found.scores >= CONFIDENT) | (np.arange(len(found.scores)) < _MIN_BOXES)) for found in photos]
    boxes = np.concatenate([found.boxes for found in best])
    rest = np.concatenate([found.rest for found in best])
    is_small = not len(boxes) or np.percentile(np.abs(boxes), 75) <= LARGEST_NORMALIZED
    normalized = asked.unit == "normalized" if asked.unit else bool(is_small)
    detector = replace(
        detector, order=asked.order or _order(detector, calls[0], boxes, rest, declared), normalized=normalized
    )
    if isinstance(detector.form, Grid):
        has_sizes = (detector.tables(calls[0])[..., 2:4] > 0).mean() >= _MIN_SHARE_WITH_SIZES
        detector = replace(detector, has_sizes=bool(has_sizes))
    if detector.is_oriented:
        return detector if rest.shape[1] else _with_last_class_as_angle(detector)
    if not rest.shape[1] or not detector.has_sizes:
        return detector
    if prototypes := find_prototypes(detector.ports, calls[0], rest.shape[1]):
        return replace(detector, prototypes=prototypes)
    return replace(detector, key_points=find_key_points(rest, declared, normalized))


def _order(detector: Detector, call: Sequence[Array], boxes: Array, rest: Array, declared: Declared) -> str:
    if declared.task == "obb":
        return ORIENTED
    if isinstance(detector.form, Grid):
        # An end-to-end head has corners before its selection. A size is under its centre in most cells.
        table = detector.tables(call)
        if (table[..., 2:4] > table[..., :2]).mean() > 1 - _MAX_INVERTED:
            return "xyxy"
    is_inverted = len(boxes) and (boxes[:, 2:] < boxes[:, :2]).any(axis=1).mean() > _MAX_INVERTED
    if isinstance(detector.form, Grid) or is_inverted:
        return ORIENTED if not declared.task and is_angle(rest) else "xywh"
    return "yxyx" if detector.form.y_first else "xyxy"


def _with_last_class_as_angle(detector: Detector) -> Detector:
    """Angles that lie from 0 to 1 pass for scores."""
    if not isinstance(detector.form, Grid) or detector.form.classes < 2:
        raise QuantkitError(
            f"The boxes of {detector.output} are said to be oriented, but no column is left for an angle. If they are "
            "upright, give `--box-layout xywh` or `--box-layout xyxy`."
        )
    return replace(detector, form=replace(detector.form, classes=detector.form.classes - 1))
