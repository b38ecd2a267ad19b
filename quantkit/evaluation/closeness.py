"""From the losses by a task's measures to the figures that users read, and to how close those show a model to be."""

from collections.abc import Iterator
from typing import Any

from quantkit.errors import Finding, Kind
from quantkit.evaluation.losses import Losses
from quantkit.evaluation.measures import CLOSE_DB, DAMAGED_DB, SIGNAL
from quantkit.kernels.intervals import MIN_SAMPLES_TO_TELL
from quantkit.kernels.measures import decibels
from quantkit.results.comparison import Measure

_MAY_BE_DAMAGED = "The quantized model MAY BE DAMAGED: {}. A few hard samples could explain that, so compare on more."


def measure_of(losses: Losses, column: int) -> Measure:
    task, gauge, subject = losses.columns[column]
    ends = sorted(gauge.shown(float(end[column])) for end in losses.bounds)
    low, high = ends if losses.enough[column] else (None, None)
    return Measure(
        task=task,
        name=gauge.name,
        title=gauge.title,
        output=subject,
        unit=gauge.unit,
        value=gauge.shown(float(losses.means[column])),
        low=low,
        high=high,
        limit=gauge.shown(gauge.damaged),
    )


def task_figures(losses: Losses, is_damaged: bool, sqnr_low_db: float | None) -> dict[str, Any]:
    """By the names of Comparison's fields."""
    own = [column for column, found in enumerate(losses.columns) if found.task != SIGNAL]
    return {
        "task": losses.columns[own[0]].task if own else SIGNAL,
        "measures": tuple(measure_of(losses, column) for column in own if losses.weights[:, column].any()),
        "sqnr_low_db": sqnr_low_db,
        "verdict": "damaged" if is_damaged else _verdict(losses, sqnr_low_db),
        "far": is_damaged,
        "_decisive": measure_of(losses, losses.worst_smooth),
        "_decisive_db": decibels(float(losses.ratios[losses.worst_smooth])),
    }


def _verdict(losses: Losses, sqnr_low_db: float | None) -> str:
    low_db = losses.low_db
    if low_db is None or min(low_db, losses.db) < DAMAGED_DB or len(losses) < MIN_SAMPLES_TO_TELL:
        return "unsure"
    # If the raw errors have too heavy a tail for these samples, the task's errors may have one that did not show.
    return "close" if low_db >= CLOSE_DB and sqnr_low_db is not None else "noisy"


def doubts(losses: Losses) -> Iterator[Finding]:
    """The figures that are past their mark, though their intervals are not."""
    sure = losses.surely_under(DAMAGED_DB)
    for column in losses.under(DAMAGED_DB):
        if column not in sure:
            yield Finding(Kind.UNSURE, _MAY_BE_DAMAGED, measure_of(losses, column).clause)
