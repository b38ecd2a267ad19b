"""Lists of finished detections, which are compared as sets.

The least noise reorders such a list, or swaps its last rows for others. Row by row, a sound model would look ruined.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from flatbuffers import flexbuffers

from quantkit.graph.model import Edges, Op, Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.kernels.boxes import overlaps, partners

POSTPROCESS_OP = "TFLite_Detection_PostProcess"
_SELECTING_OPS = ("TOPK_V2", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
# Two detections of one class are the same object from this IoU on, as in PASCAL VOC.
SAME_OBJECT = 0.5
# Applications commonly show the detections from this score on, and exported models commonly cut their lists there.
CONFIDENT = 0.25
# Pairing takes time with the square of the length. Exporters allow 100 or 300 detections, and seldom 1,000.
_MAX_ROWS = 2000
# Where exporters put the box, the score and the class in one row. Some begin it with the photo's index.
_ROW_FORMS = ((0, 4, 5), (0, 5, 4), (1, 6, 5), (1, 5, 6))
NO_PARTNER = -1


class Field(NamedTuple):
    """Where a value of each detection is: an output, and the first of its columns."""

    output: int
    column: int = 0


@dataclass(frozen=True)
class DetectionList:
    """Outputs of shape [batch, rows] or [batch, rows, columns], with one detection in each row."""

    boxes: Field
    scores: Field
    classes: Field | None
    count: int | None = None
    """The output that says how many rows are filled."""
    others: tuple[int, ...] = ()
    """Further outputs with a row for each detection, such as key points."""
    y_first: bool = False
    """Whether a box is y0, x0, y1, x1, as in TensorFlow."""
    has_batch: bool = True
    """False if the rows are on the first axis, for one photo."""
    class_count: int | None = None
    """How many classes the model has, if the op that makes the list says so."""

    @property
    def outputs(self) -> list[int]:
        """The positions of all outputs that have rows."""
        fields = [field for field in (self.boxes, self.scores, self.classes) if field]
        return sorted({field.output for field in fields}.union(self.others))

    def batched(self, outputs: Sequence[Array]) -> list[Array]:
        """The outputs with a batch axis, as `rows` takes them."""
        return [value if self.has_batch else value[None] for value in outputs]

    def rows(self, outputs: Sequence[Array], item: int) -> dict[int, Array]:
        """The filled rows of one item of the batch, as [row, column] for each output."""
        filled = None
        if self.count is not None:
            filled = max(int(np.nan_to_num(outputs[self.count].reshape(-1)[item]).round()), 0)
        return {place: _as_table(outputs[place])[item, :filled] for place in self.outputs}

    def read(self, rows: dict[int, Array]) -> tuple[Array, Array, Array]:
        """The boxes, scores and classes in such rows."""
        boxes = rows[self.boxes.output][:, self.boxes.column : self.boxes.column + 4]
        scores = rows[self.scores.output][:, self.scores.column]
        if self.classes is None:
            return boxes, scores, np.zeros(len(scores), np.int64)
        classes = np.nan_to_num(rows[self.classes.output][:, self.classes.column], posinf=0, neginf=0)
        return boxes, scores, np.rint(classes).astype(np.int64)

    def rest(self, rows: dict[int, Array]) -> Array:
        """The columns that follow those in the boxes' output, such as key points."""
        beside = [field.column for field in (self.scores, self.classes) if field and field.output == self.boxes.output]
        return rows[self.boxes.output][:, max([self.boxes.column + 3, *beside]) + 1 :]


def _as_table(value: Array) -> Array:
    return value.reshape(*value.shape[:2], int(np.prod(value.shape[2:])))


def find_list(
    graph: Subgraph | None, calls: Sequence[Sequence[Array]], is_certain: bool = False
) -> DetectionList | None:
    """Recognize a list by the op that makes it, or else by the outputs of some calls of the float model.

    `is_certain` says that there is one, so that only its columns remain to be found.
    """
    if graph and (found := _from_postprocess(graph)):
        return found
    if not calls:
        return None
    selects = is_certain or bool(graph and any(op.kind in _SELECTING_OPS for op in graph.ops))
    for has_batch in (True, False):
        batched = [[value if has_batch else value[None] for value in outputs] for outputs in calls]
        for candidate in _candidate_lists(batched[0]):
            if _is_plausible(candidate, batched, selects):
                return replace(_with_companions(candidate, batched), has_batch=has_batch)
    return None


def _from_postprocess(graph: Subgraph) -> DetectionList | None:
    """That op gives boxes, classes, scores and a count, but converters list them in any order."""
    if (op := next((op for op in graph.ops if op.custom_code == POSTPROCESS_OP), None)) is None:
        return None
    producer = Edges(graph).producer
    places = {}
    for position, output in enumerate(graph.outputs):
        tensor = _before_casts(output, producer)
        if tensor in producer and producer[tensor].custom_code == POSTPROCESS_OP:
            places[producer[tensor].outputs.index(tensor)] = position
    if not places.keys() >= {0, 1, 2}:
        return None
    boxes, classes, scores = (Field(places[place]) for place in range(3))
    return DetectionList(boxes, scores, classes, places.get(3), y_first=True, class_count=_class_count(op))


def _class_count(postprocess: Op) -> int | None:
    """Its options count the classes without the background, as its output numbers them."""
    try:
        count = flexbuffers.GetRoot(postprocess.custom_options).AsMap["num_classes"].AsInt
    except (KeyError, IndexError, TypeError, ValueError, struct.error):
        return None
    return count if count > 0 else None


def _before_casts(tensor: Tensor, producer: dict[Tensor, Op]) -> Tensor:
    while tensor in producer and producer[tensor].kind in ("QUANTIZE", "DEQUANTIZE", "CAST"):
        tensor = producer[tensor].input(0)
    return tensor


def _candidate_lists(outputs: Sequence[Array]) -> Iterator[DetectionList]:
    """Each way in which outputs of these shapes could be a list, the likeliest first."""
    tables = {
        place: _as_table(value).shape
        for place, value in enumerate(outputs)
        if value.ndim in (2, 3) and value.dtype.kind in "iuf" and value.shape[1] <= _MAX_ROWS
    }
    for place, (batch, rows, width) in tables.items():
        if outputs[place].dtype.kind != "f":
            continue
        for box, score, kind in _ROW_FORMS:
            if width > max(score, kind):
                yield DetectionList(Field(place, box), Field(place, score), Field(place, kind))
        if width == 5:
            yield DetectionList(Field(place), Field(place, 4), None)
        if width == 4:
            singles = [other for other, shape in tables.items() if shape == (batch, rows, 1)]
            for scores in singles:
                # The parts of a split row keep its rank and its order. Outputs that were always apart are TensorFlow's.
                y_first = outputs[scores].ndim == 2
                rest: list[Field | None] = [Field(other) for other in singles if other != scores]
                for classes in rest or [None]:
                    yield DetectionList(Field(place), Field(scores), classes, y_first=y_first)


def _is_plausible(candidate: DetectionList, calls: Sequence[Sequence[Array]], selects: bool) -> bool:
    """Scores lie from 0 to 1 and classes are whole. Unless an op selects rows, the scores must also be in order."""
    steps = []
    is_fractional = False
    for outputs in calls:
        if [value.shape[2:] for value in outputs] != [value.shape[2:] for value in calls[0]]:
            return False
        if len({outputs[place].shape[:2] for place in candidate.outputs}) > 1:
            return False
        for item in range(len(outputs[candidate.boxes.output])):
            rows = candidate.rows(outputs, item)
            scores = rows[candidate.scores.output][:, candidate.scores.column]
            if not ((scores >= 0) & (scores <= 1)).all():
                return False
            if candidate.classes and not _is_whole(rows[candidate.classes.output][:, candidate.classes.column]):
                return False
            is_fractional |= not _is_whole(scores)
            steps += np.diff(scores.astype(np.float64)).tolist()
    in_order = bool(steps) and max(steps) <= 0 and min(steps) < 0
    # Without classes, a falling column is weak evidence: a forecast or a decay has one too.
    return is_fractional and ((in_order or selects) if candidate.classes else (in_order and selects))


def _is_whole(values: Array) -> bool:
    return bool((values == np.rint(values)).all())


def _with_companions(found: DetectionList, calls: Sequence[Sequence[Array]]) -> DetectionList:
    """Add the outputs that go with the list: its count, and whatever else has a row for each detection."""
    counts = []
    others = []
    for place in sorted(set(range(len(calls[0]))) - set(found.outputs)):
        pairs = [(outputs[place], outputs[found.boxes.output].shape) for outputs in calls]
        if any(value.dtype.kind not in "iuf" for value, _ in pairs):
            continue
        if all(value.size == shape[0] and _is_whole(value) and value.max() <= shape[1] for value, shape in pairs):
            counts.append(place)
        elif all(value.shape[:2] == shape[:2] for value, shape in pairs):
            others.append(place)
    return replace(found, count=counts[0] if counts else None, others=tuple(others))


def _is_blank(found: DetectionList, rows: dict[int, Array]) -> Array:
    """Which rows only pad the list to its fixed length."""
    boxes, scores, _ = found.read(rows)
    return (scores == 0) & (boxes == 0).all(axis=1)


def _find_partners(found: DetectionList, expected: dict[int, Array], actual: dict[int, Array]) -> Array:
    """For each expected row, the actual row that is the same object, or -1."""
    boxes, _, classes = found.read(expected)
    other_boxes, _, other_classes = found.read(actual)
    blank = _is_blank(found, expected)
    other_blank = _is_blank(found, actual)
    rows = np.flatnonzero(~blank)
    likeness = overlaps(boxes[rows], other_boxes) * (classes[rows, None] == other_classes) * ~other_blank
    partner = np.full(len(boxes), NO_PARTNER)
    partner[rows] = partners(likeness, SAME_OBJECT)
    # Hundreds of blank rows are all alike, and are simply paired in order.
    count = min(blank.sum(), other_blank.sum())
    partner[np.flatnonzero(blank)[:count]] = np.flatnonzero(other_blank)[:count]
    return partner


def paired(found: DetectionList, expected: Sequence[Array], actual: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """Both models' outputs, rearranged so that the same row is the same object in each.

    A detection that only one model has gets a row in both. Its error shows in the score, and its class is unlike.
    """
    wanted, got = _paired_batch(found, found.batched(expected), found.batched(actual))
    return (wanted, got) if found.has_batch else ([value[0, ...] for value in wanted], [value[0, ...] for value in got])


def _paired_batch(found: DetectionList, expected: list[Array], actual: list[Array]) -> tuple[list[Array], list[Array]]:
    wanted = list(expected)
    got = list(actual)
    if not all(_is_alike(expected[place], actual[place]) for place in found.outputs):
        return wanted, got
    items = [
        _paired_rows(found, found.rows(expected, item), found.rows(actual, item))
        for item in range(len(expected[found.boxes.output]))
    ]
    for side, outputs in enumerate((wanted, got)):
        for place in found.outputs:
            # Pairing must not hide a NaN, so an output that has one stays as it is.
            if items and np.isfinite(actual[place]).all():
                rows = np.concatenate([item[side][place] for item in items])
                outputs[place] = rows.reshape(1, len(rows), *expected[place].shape[2:])
    return wanted, got


def _is_alike(first: Array, second: Array) -> bool:
    """Whether two outputs differ in no more than their number of rows."""
    return first.ndim == second.ndim >= 2 and len(first) == len(second) and first.shape[2:] == second.shape[2:]


def _paired_rows(
    found: DetectionList, expected: dict[int, Array], actual: dict[int, Array]
) -> tuple[dict[int, Array], dict[int, Array]]:
    partner = _find_partners(found, expected, actual)
    shared = np.flatnonzero(partner != NO_PARTNER)
    lost = np.flatnonzero(partner == NO_PARTNER)
    gained = np.setdiff1d(np.arange(len(actual[found.boxes.output])), partner)
    # A row can slip off the end of a list by chance. That excuse holds less as fewer than half of the rows pair up.
    filled = partner[~_is_blank(found, expected)]
    trust = min(2 * np.count_nonzero(filled != NO_PARTNER) / max(len(filled), 1), 1)
    lost_rows = _stand_ins(found, expected, lost, trust * _cutoff(found, actual))
    gained_rows = _stand_ins(found, actual, gained, trust * _cutoff(found, expected))
    wanted = {}
    got = {}
    for place in found.outputs:
        wanted[place] = np.concatenate([expected[place][shared], expected[place][lost], gained_rows[place]])
        got[place] = np.concatenate([actual[place][partner[shared]], lost_rows[place], actual[place][gained]])
    return wanted, got


def _cutoff(found: DetectionList, rows: dict[int, Array]) -> float:
    """The highest score that a detection can have had in a model that did not list it."""
    scores = found.read(rows)[1]
    is_full = found.count is None and len(scores) > 1 and scores.min() > 0
    return float(scores.min() if is_full else scores[scores > 0].min(initial=CONFIDENT))


def _stand_ins(found: DetectionList, rows: dict[int, Array], unpaired: Array, cutoff: float) -> dict[int, Array]:
    """What the other model is taken to have given for detections that it lacks."""
    copies = {place: values[unpaired] for place, values in rows.items()}
    scores = copies[found.scores.output][:, found.scores.column]
    np.minimum(scores, cutoff, out=scores)
    if found.classes:
        copies[found.classes.output][:, found.classes.column] += 1
    return copies
