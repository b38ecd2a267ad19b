"""Divides an output that joins unlike things into parts, so that large values cannot hide the ruin of small ones.

The parts come from what is known of the output, in this order: a detector's layout, the joins in the float graph,
and the size of each column's values on a few samples.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from quantkit.analysis.parts import Tracer
from quantkit.evaluation.detection.grids import Grid
from quantkit.evaluation.detection.lists import DetectionList
from quantkit.graph.model import Tensor
from quantkit.kernels import Array

# An output that is joined from more pieces than this is a series of like things, such as a head for each label.
_MAX_PARTS = 16
# With up to this many columns, each may be a quantity of its own, as in a regression of several targets.
_FEW_COLUMNS = 16
# Columns that are this many times smaller than the rest get 4 of 8 bits from a shared scale.
# A lower figure would begin to cut up logits and embeddings, whose columns differ several times by chance.
_SIZE_GAP = 16.0
# A column whose standard deviation is under this share of its mean is mostly an offset, which may be its own.
_MOSTLY_OFFSET = 0.01
_MIN_ROWS = 4
# A column that is zero more often than this, as after a RELU, says nothing about its size.
_MOSTLY_ZERO = 0.75
# Nor does a column of a wide output that stays under this share of the largest. Training left that unit dead.
_DEAD_SHARE = 1e-6
# A lone small column in a wide output is a score if it reaches this, and otherwise a feature that is barely used.
_MIN_LONE_SCORE = 0.1


@dataclass(frozen=True)
class Part:
    """Some columns of an output, or all of it."""

    axis: int | None = None
    """None for the whole output."""
    columns: tuple[int, ...] = ()
    holds: str = ""
    """What the values are, such as boxes or scores, if that is known."""
    probabilities: bool = False
    """Whether the values are known to be on a scale from 0 to 1, however small they are on the samples."""
    indices: bool = False
    """Whether the values are classes or counts, whose distances mean little."""

    @cached_property
    def _slice(self) -> slice | None:
        return _as_slice(self.columns)

    def of(self, value: Array) -> Array:
        if self.axis is None or self.axis >= value.ndim:
            return value
        where = self._slice or [column for column in self.columns if column < value.shape[self.axis]]
        return value[(*[slice(None)] * self.axis, where)]

    def index_text(self, rank: int) -> str:
        """As NumPy would index it, such as [..., 4:85]."""
        if self.axis is None:
            return ""
        if len(self.columns) == 1:
            text = str(self.columns[0])
        elif where := self._slice:
            text = f"{where.start}:{where.stop}" + (f":{where.step}" if where.step > 1 else "")
        else:
            text = "[" + ", ".join(map(str, self.columns[:6])) + (", ...]" if len(self.columns) > 6 else "]")
        before = "..., " if self.axis == rank - 1 and self.axis else ":, " * self.axis
        return f"[{before}{text}]"


WHOLE = Part()


def _as_slice(columns: Sequence[int]) -> slice | None:
    """The slice that selects these columns, if they are evenly spaced."""
    step = columns[1] - columns[0] if len(columns) > 1 else 1
    stop = columns[-1] + 1
    return slice(columns[0], stop, step) if tuple(columns) == tuple(range(columns[0], stop, step)) else None


def _run(axis: int, start: int, stop: int, holds: str = "", probabilities: bool = False) -> Part:
    return Part(axis, tuple(range(start, stop)), holds, probabilities)


def grid_parts(grid: Grid, width: int) -> list[Part]:
    """The parts of a YOLO head's output, which has so many columns."""
    parts = [_run(grid.axis, 0, 4, "boxes")]
    if grid.has_objectness:
        parts.append(_run(grid.axis, 4, 5, "objectness scores", probabilities=True))
    end = grid.first_class + grid.classes
    parts.append(_run(grid.axis, grid.first_class, end, "class scores", probabilities=True))
    return parts if end == width else [*parts, _run(grid.axis, end, width)]


def parts_within(parts: Sequence[Part], start: int, stop: int) -> list[Part]:
    """The parts of an output that has only these of the columns."""
    cut = [replace(part, columns=tuple(at - start for at in part.columns if start <= at < stop)) for part in parts]
    return _whole_if_alone([part for part in cut if part.columns])


def _whole_if_alone(parts: list[Part]) -> list[Part]:
    return [replace(parts[0], axis=None, columns=())] if len(parts) == 1 else parts


def list_parts(found: DetectionList, position: int, shape: tuple[int, ...]) -> list[Part]:
    """The parts of one output of a list of detections."""
    if position == found.count:
        return [Part(holds="count", indices=True)]
    axis = 2 if found.has_batch else 1
    parts = []
    if found.boxes.output == position:
        parts.append(_run(axis, found.boxes.column, found.boxes.column + 4, "boxes"))
    if found.scores.output == position:
        parts.append(Part(axis, (found.scores.column,), "scores", probabilities=True))
    if found.classes and found.classes.output == position:
        parts.append(Part(axis, (found.classes.column,), "classes", indices=True))
    taken = {column for part in parts for column in part.columns}
    if parts and len(shape) > axis and (rest := sorted(set(range(shape[axis])) - taken)):
        parts.append(Part(axis, tuple(rest)))
    return _whole_if_alone(sorted(parts, key=lambda part: part.columns)) or [WHOLE]


def joined_parts(tracer: Tracer, tensor: Tensor, values: Sequence[Array]) -> list[Part]:
    """The parts that the graph shows. Each is divided further if its own columns are unlike."""
    found = tracer.parts(tensor) if tensor.is_float else None
    if found is None or found.alike or len(found.kinds) > _MAX_PARTS:
        return []
    length = sum(found.sizes)
    if any(value.ndim != len(tensor.shape) or value.shape[found.axis] != length for value in values):
        return []  # The file's shapes are placeholders.
    parts = []
    for numbers in found.kinds:
        part = Part(found.axis, found.places(numbers))
        start, stop = found.bounds[numbers[0]]
        if len(numbers) == 1 and _is_squashed(tracer, tensor, found.axis, Fraction(start + stop, 2 * length)):
            parts.append(replace(part, holds="scores", probabilities=True))
        else:
            parts += _divided(_rows(values, found.axis), part) if values else [part]
    return parts


def _is_squashed(tracer: Tracer, tensor: Tensor, axis: int | None, at: Fraction) -> bool:
    """Whether a sigmoid or a softmax made the values at this fraction of the axis."""
    while axis is not None and (sources := tracer.sources(tensor, axis)):
        source = next(source for source in sources if source.start <= at < source.stop)
        at = (at - source.start) / (source.stop - source.start)
        tensor = source.tensor
        axis = source.axis
    return tensor in tracer.producer and tracer.producer[tensor].kind in ("LOGISTIC", "SOFTMAX")


def measured_parts(values: Sequence[Array], dimensions: Sequence[int]) -> list[Part]:
    """The parts that the values show. `dimensions` is the output's shape, with -1 for each axis that may change."""
    shape = values[0].shape
    if values[0].dtype.kind != "f" or any(value.ndim != len(shape) for value in values):
        return [WHOLE]
    # The first axis is the batch, unless there is no other.
    long_axes = [axis for axis in range(len(shape) > 1, len(shape)) if shape[axis] > 1]
    # Columns come last, or in channels-first layouts straight after the batch.
    for axis in dict.fromkeys(long_axes[-1:] + long_axes[:1]):
        is_fixed = len(dimensions) != len(shape) or dimensions[axis] >= 0
        could_be_columns = axis == long_axes[-1] or shape[axis] < shape[long_axes[-1]]
        if is_fixed and could_be_columns and all(value.shape[axis] == shape[axis] for value in values):
            parts = _divided(_rows(values, axis), _run(axis, 0, shape[axis]))
            if len(parts) > 1:
                return sorted(parts, key=lambda part: part.columns)
    return [WHOLE]


def _rows(values: Sequence[Array], axis: int) -> Array:
    """All values as [row, column], with zero for any that is not finite."""
    rows = np.concatenate([np.moveaxis(value, axis, -1).reshape(-1, value.shape[axis]) for value in values])
    return np.nan_to_num(rows, copy=False, posinf=0, neginf=0)


def _divided(all_rows: Array, part: Part) -> list[Part]:
    """Cut a part wherever its columns are unlike."""
    rows = replace(part, axis=1).of(all_rows)
    if len(rows) < _MIN_ROWS or rows.shape[1] == 1 or _is_one_kind(rows):
        return [part]
    apart = _small_columns(rows)
    if apart is None:
        apart = _offset_column(rows)
    if apart is None:
        return [part]
    parts = []
    for chosen in (apart, ~apart):
        are_scores = chosen is apart and _is_within_one(rows[:, chosen]) and rows[:, chosen].max() >= _MIN_LONE_SCORE
        columns = tuple(np.array(part.columns)[chosen].tolist())
        parts += _divided(all_rows, Part(part.axis, columns, "scores" if are_scores else ""))
    return parts


def _is_within_one(rows: Array) -> bool:
    return bool(rows.min() >= 0 and rows.max() <= 1)


def _is_one_kind(rows: Array) -> bool:
    """Whether they are probabilities or their logarithms. A rare class is then small, but no other kind of thing."""
    return _is_within_one(rows) or bool(rows.max() <= 0 and np.allclose(np.exp(rows).sum(axis=1), 1, atol=0.01))


def _small_columns(rows: Array) -> Array | None:
    """Which columns lie below a wide gap in size, if they look like a thing of their own."""
    peaks = np.abs(rows).max(axis=0)
    dead = (peaks < _DEAD_SHARE * peaks.max()) & (rows.shape[1] > _FEW_COLUMNS)
    telling = np.flatnonzero(((rows == 0).mean(axis=0) <= _MOSTLY_ZERO) & ~dead)
    if len(telling) < 2:
        return None
    # The other columns go with their neighbour to the left.
    neighbours = np.maximum(np.searchsorted(telling, np.arange(rows.shape[1]), side="right") - 1, 0)
    sizes = peaks[telling[neighbours]].astype(np.float64)
    ordered = np.sort(sizes)
    for place in np.flatnonzero(ordered[1:] >= _SIZE_GAP * ordered[:-1])[::-1]:
        small = sizes <= ordered[place]
        if rows.shape[1] <= _FEW_COLUMNS or _is_laid_out(rows, small):
            return small
    return None


def _is_laid_out(rows: Array, small: Array) -> bool:
    """In a wide output, someone put a part's columns side by side or at even steps. Chance scatters them."""
    columns = np.flatnonzero(small).tolist()
    where = _as_slice(columns)
    if len(columns) == 1:
        return _is_within_one(rows[:, small]) and bool(rows[:, small].max() >= _MIN_LONE_SCORE)
    return where is not None and (where.step == 1 or len(columns) > 2)


def _offset_column(rows: Array) -> Array | None:
    """One of a few columns that varies little around its mean. The others' means would pass for its variation."""
    if rows.shape[1] > _FEW_COLUMNS:
        return None
    spread = rows.std(axis=0, dtype=np.float64)
    is_offset = (spread > 0) & (spread < _MOSTLY_OFFSET * np.abs(rows.mean(axis=0, dtype=np.float64)))
    return np.arange(rows.shape[1]) == is_offset.argmax() if is_offset.any() else None
