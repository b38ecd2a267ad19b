"""Fills the table of errors, one sample at a time. This runs for every sample of every candidate, so it is lean."""

from collections.abc import Iterable

import numpy as np

from quantkit.evaluation.errors import LEVELS_KEPT, ROW, Errors
from quantkit.evaluation.output_parts import Key, OutputParts
from quantkit.kernels import Array
from quantkit.kernels.measures import ErrorSums, distinct_values, error_sums
from quantkit.runtime.program import Sample
from quantkit.runtime.runner import Outputs


class Recorder:
    """The errors of one candidate."""

    def __init__(self, parts: OutputParts, earlier: Errors | None = None) -> None:
        """`earlier` is of another candidate on the same samples. What it says of the reference is not found again."""
        # The rows of a list of detections depend on the candidate that they are paired with.
        self._earlier = None if any(layout.detections for layout in parts.layouts) else earlier
        self._parts = parts
        self._rows: list[Array] = []
        self._tallies: list[list[tuple[float, float]]] = []
        self._blank = np.zeros(len(parts), ROW)
        self._blank["lowest"] = np.inf
        self._blank["highest"] = -np.inf
        self._levels: list[tuple[set[float], set[float]]] = [
            (set(self._earlier.seen[part][0] if self._earlier else ()), set()) for part in range(len(parts))
        ]

    def add(self, pairs: Iterable[tuple[Key, Array, Array]]) -> Array:
        """Take in one sample's outputs. Returns its ErrorSums, as [part, field]."""
        row = (self._earlier.table[len(self._rows)] if self._earlier else self._blank).copy()
        sums = row["sums"]
        sums[:] = 0
        for key, expected, actual in pairs:
            for part in self._parts.of_output[key]:
                sums[part] += self._measure(row, part, expected, actual)
        self._rows.append(row)
        return sums

    def add_answers(self, sample: Sample, expected: Outputs, actual: Outputs) -> None:
        """Take in the same sample by the task's measures."""
        tallies: list[tuple[float, float]] = []
        for answer in self._parts.answers:
            calls = [number for number, call in enumerate(sample.calls) if call.entry == answer.entry]
            # A model that gives NaN is found by its SQNR.
            with np.errstate(all="ignore"):
                tallies += answer.tally([expected[call] for call in calls], [actual[call] for call in calls])
        self._tallies.append(tallies)

    def _measure(self, row: Array, part: int, expected: Array, actual: Array) -> ErrorSums:
        where = self._parts[part]
        wanted = where.of(expected).reshape(-1)
        if self._earlier is None:
            _describe(row[part], wanted)
            _note_levels(self._levels[part][0], wanted)
        if expected.shape != actual.shape:
            return ErrorSums(other_shape=1)
        got = where.of(actual).reshape(-1)
        _note_levels(self._levels[part][1], got)
        return error_sums(wanted, got)

    def errors(self) -> Errors:
        table = np.array(self._rows, ROW).reshape(len(self._rows), len(self._parts))
        gauges = sum(len(answer.gauges) for answer in self._parts.answers)
        tallies = np.nan_to_num(np.array(self._tallies, np.float64)).reshape(len(table), gauges, 2)
        seen = tuple((frozenset(first), frozenset(second)) for first, second in self._levels)
        return Errors(self._parts, table, tallies, seen)


def _describe(cell: np.void, values: Array) -> None:
    """Add the reference's values to a cell of the table."""
    with np.errstate(invalid="ignore"):
        total = values.sum(dtype=np.float64)
    if not np.isfinite(total):
        cell["not_finite"] = True
        cell["nan"] |= np.isnan(values).any()
        values = values[np.isfinite(values)]
        total = values.sum(dtype=np.float64)
    if values.size:
        cell["total"] += total
        cell["nonzero"] += np.count_nonzero(values)
        cell["lowest"] = min(cell["lowest"], values.min())
        cell["highest"] = max(cell["highest"], values.max())


def _note_levels(levels: set[float], values: Array) -> None:
    """A sound part has enough distinct values after a sample or two, and then costs nothing more."""
    if len(levels) < LEVELS_KEPT:
        levels.update(distinct_values(values, LEVELS_KEPT).tolist())
