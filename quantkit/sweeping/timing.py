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
_SETTLED = 1.03

Round = dict[int, float]
"""The milliseconds of each file that had a turn, by its place."""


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

    def turn(program: Program) -> float:
        requests = ({"sample": sample.message, "seconds": _TURN_SECONDS} for sample in samples)
        return 1000 * sum(runner.ask("latency", [program], request)[0] for request in requests)

    rounds: list[Round] = []
    due = list(range(len(programs)))
    with progress_bar("Timing", _ROUNDS_IF_CLOSE, runner.progress, "rounds") as advance:
        while due:
            rounds.append({place: turn(programs[place]) for place in due})
            due = _due(rounds)
            advance(1)
    return timings_of(rounds)


def timings_of(rounds: Sequence[Round]) -> list[Timing]:
    """A computer's speed drifts. What all the turns of a round have in common is that drift, so it is taken out."""
    usual = {place: median(one[place] for one in rounds if place in one) for place in rounds[0]}
    drifts = [median(one[place] / usual[place] for place in one) if len(one) > 1 else 1 for one in rounds]
    pairs = list(zip(rounds, drifts, strict=True))
    return [Timing.of([one[place] / drift for one, drift in pairs if place in one]) for place in usual]


def _due(rounds: Sequence[Round]) -> list[int]:
    """The files that have a turn in the next round."""
    timings = timings_of(rounds)
    places = [place for place, own in enumerate(timings) if len(rounds) < _ROUNDS_IF_LONG or own.low < _LONG_CALL_MS]
    if len(rounds) < _ROUNDS:
        return places
    close = [place for place in places if timings[place].low <= _CLOSE * min(one.high for one in timings)]
    is_settled = all(timings[place].high <= _SETTLED * timings[place].low for place in close)
    return [] if is_settled or len(close) < 2 or len(rounds) == _ROUNDS_IF_CLOSE else close
