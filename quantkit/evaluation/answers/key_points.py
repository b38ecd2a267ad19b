"""Key points, which are judged by how far they move, over the size of the object that they lie on."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from quantkit.evaluation.answers.outputs import FloatOutputs, paired_rows, rows_of
from quantkit.evaluation.measures import Answer, Calls, Gauge, Tally, percent
from quantkit.kernels import Array

DISTANCE = Gauge(
    name="distance", title="Shift of key points, over the object's size", damaged=0.05, power=2, shown=percent, unit="%"
)
_MIN_POINTS = 5
# Two coordinates, perhaps with a depth or a confidence, and in MediaPipe's poses with a visibility and a presence.
_POINT_WIDTHS = (2, 3, 4, 5)
# As shares of the photo's side: where nearly all coordinates lie, and where their mean does.
_INSIDE = (-0.25, 1.25)
_MIDDLE = (0.2, 0.8)
# A model that finds no object may put all points in one place. They are then measured against this share of the photo.
_SMALLEST_OBJECT = 0.1


def find_key_points(outputs: FloatOutputs) -> Iterator[Answer]:
    for place in outputs.free():
        values = outputs.values(place)
        shape = values[0].shape
        is_steady = len(shape) > 1 and all(value.shape[1:] == shape[1:] for value in values)
        if not is_steady or not (outputs.photo or outputs.is_told):
            continue
        flat = outputs.flat_width(place)
        # A flat row from 0 to 1 could be any scores, so it takes a name or the user's word.
        may_be_normalized = not flat or outputs.is_told or outputs.is_named(place, "landmark|key_?point")
        sides = [*([max(outputs.photo)] if outputs.photo else []), *([1] if may_be_normalized else [])]
        forms = [(flat // width, width) for width in _POINT_WIDTHS if flat % width == 0] if flat else [shape[-2:]]
        forms = [(count, width) for count, width in forms if width in _POINT_WIDTHS and count >= _least(outputs)]
        points = {form: rows_of(values, form[0] * form[1]).reshape(-1, *form) for form in forms}
        fitting = [(form, side) for form in forms for side in sides if _lie_in_photo(points[form], side)]
        if outputs.is_told and forms and not fitting:
            fitting = [(forms[0], 0)]
        if fitting and (outputs.is_told or flat or _is_one_list(shape)):
            yield outputs.take("keypoints", [place], [DISTANCE], partial(_tally, place, *fitting[0]))


def _least(outputs: FloatOutputs) -> int:
    return 2 if outputs.is_told else _MIN_POINTS


def _is_one_list(shape: tuple[int, ...]) -> bool:
    """A row of four or five is more often a box, and a map of such rows is a picture or a flow."""
    return shape[-1] <= 3 and all(size == 1 for size in shape[1:-2])


def _lie_in_photo(points: Array, side: float) -> bool:
    places = points[..., :2].reshape(-1, 2) / side
    low, high = np.quantile(places, [0.02, 0.98])
    means = places.mean(axis=0)
    return bool(low >= _INSIDE[0] and high <= _INSIDE[1] and _MIDDLE[0] <= means.min() and means.max() <= _MIDDLE[1])


def _tally(place: int, form: tuple[int, int], side: float, expected: Calls, actual: Calls) -> Tally:
    """A depth or a confidence counts as a third coordinate."""
    wanted, got = (rows.reshape(-1, *form) for rows in paired_rows(place, form[0] * form[1], expected, actual))
    sizes = np.ptp(wanted[..., :2], axis=1).max(axis=1, initial=_SMALLEST_OBJECT * side or 1e-9)
    return (shifts(wanted, got, sizes),)


def shifts(wanted: Array, got: Array, sizes: Array) -> tuple[float, float]:
    """For points as [object, point, coordinate]. A point that left its object counts as one size away."""
    distances = np.linalg.norm(got.astype(np.float64) - wanted, axis=-1) / sizes[:, None]
    return float(np.fmin(distances, 1).sum()), distances.size
