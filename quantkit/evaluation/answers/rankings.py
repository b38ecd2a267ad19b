"""Ranked lists, as a recommender gives. The least noise reorders one, so it is judged by which items come first."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from quantkit.evaluation.answers.outputs import FloatOutputs, paired_rows, rows_of
from quantkit.evaluation.measures import Answer, Calls, Gauge, Tally, percent_kept
from quantkit.kernels import Array
from quantkit.kernels.ranking import FIRST, first_items, overlap

OVERLAP = Gauge(name="overlap", title=f"First {FIRST} items kept", damaged=0.25, power=2, shown=percent_kept, unit="%")


def find_rankings(outputs: FloatOutputs) -> Iterator[Answer]:
    """A list of ids. Scores for all items are a ranking only if the user says so, since they look like classes."""
    found = False
    for place in outputs.free("iuf"):
        width = _width(outputs, place)
        is_ranked = outputs.is_told or outputs.is_made_by(place, "TOPK_V2")
        if width > 1 and is_ranked and holds_ids(rows_of(outputs.values(place), width)):
            found = True
            yield outputs.take("ranking", [place], [OVERLAP], partial(_tally, place, width, True))
    for place in outputs.free() if outputs.is_told and not found else ():
        if (width := _width(outputs, place)) > 1:
            yield outputs.take("ranking", [place], [OVERLAP], partial(_tally, place, width, False))


def _width(outputs: FloatOutputs, place: int) -> int:
    widths = {value.shape[-1] if value.ndim else 0 for value in outputs.values(place)}
    return widths.pop() if len(widths) == 1 else 0


def holds_ids(rows: Array) -> bool:
    """Whether they are whole numbers, none of which comes twice in a row."""
    return bool((rows == np.rint(rows)).all() and np.diff(np.sort(rows, axis=1), axis=1).all())


def _tally(place: int, width: int, are_ids: bool, expected: Calls, actual: Calls) -> Tally:
    wanted, got = (first_items(rows, are_ids) for rows in paired_rows(place, width, expected, actual))
    return ((float((1 - overlap(wanted, got)).sum()), len(wanted)),)
