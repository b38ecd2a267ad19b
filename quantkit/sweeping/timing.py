"""Times several files in turns, so that a change in the machine's load falls on all of them alike."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from quantkit.progress import progress_bar
from quantkit.runtime.program import Program, Sample
from quantkit.runtime.runner import Runner

# A turn runs one file again and again, as an application would, so its caches are warm. A worker holds only that file.
_ROUNDS = 5
_TURN_SECONDS = 0.02
# A file whose call takes longer than this has averaged the noise out by itself, and gets fewer turns.
_LONG_CALL_MS = 250
_ROUNDS_IF_LONG = 2
# Files that may be the quickest get more turns, since the recommendation hangs on their order.
_ROUNDS_IF_CLOSE = 21
_CLOSE = 1.15


class Timing(NamedTuple):
    """In milliseconds for a call: the middle turn, and how far chance could move that."""

    middle: float
    low: float
    high: float

    @classmethod
    def of(cls, turns: Sequence[float]) -> "Timing":
        """The place of a median among so many turns has a standard error of half their square root."""
        left_out = max(round((len(turns) - 1 - math.sqrt(len(turns))) / 2), 0)
        return cls(median(turns), sorted(turns)[left_out], sorted(turns)[-1 - left_out])


def time_in_turns(runner: Runner, programs: Sequence[Program], samples: Sequence[Sample]) -> list[Timing]:
    """Of the samples' last calls together, on one thread, while every other worker waits."""
    turns: list[list[float]] = [[] for _ in programs]
    with progress_bar("Timing", _ROUNDS_IF_CLOSE, runner.progress, "rounds") as advance:
        for number in range(_ROUNDS_IF_CLOSE):
            for place in _due(turns, number):
                requests = ({"sample": sample.message, "seconds": _TURN_SECONDS} for sample in samples)
                seconds = sum(runner.ask("latency", [programs[place]], request)[0] for request in requests)
                turns[place].append(1000 * seconds)
            advance(1)
    return [Timing.of(own) for own in turns]


def _due(turns: Sequence[Sequence[float]], number: int) -> list[int]:
    """The files that have a turn in this round."""
    places = [place for place, own in enumerate(turns) if number < _ROUNDS_IF_LONG or min(own) < _LONG_CALL_MS]
    if number < _ROUNDS:
        return places
    timings = [Timing.of(own) for own in turns]
    close = [place for place in places if timings[place].low <= _CLOSE * min(one.high for one in timings)]
    return close if len(close) > 1 else []
