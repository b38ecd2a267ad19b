"""Times several files in turns, so that a change in the machine's load falls on all of them alike."""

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


class Timing(NamedTuple):
    """In milliseconds for a call: the middle turn, and the turns on either side of it."""

    middle: float
    low: float
    high: float

    @classmethod
    def of(cls, turns: Sequence[float]) -> "Timing":
        """With enough turns, the quickest and the slowest are left out."""
        kept = sorted(turns)[1:-1] if len(turns) >= _ROUNDS else sorted(turns)
        return cls(median(kept), kept[0], kept[-1])


def time_in_turns(runner: Runner, programs: Sequence[Program], samples: Sequence[Sample]) -> list[Timing]:
    """Of the samples' last calls together, on one thread, while every other worker waits."""
    turns: list[list[float]] = [[] for _ in programs]
    with progress_bar("Timing", _ROUNDS * len(programs), runner.progress, "turns") as advance:
        for number in range(_ROUNDS):
            for program, own in zip(programs, turns, strict=True):
                if number < _ROUNDS_IF_LONG or min(own) < _LONG_CALL_MS:
                    requests = ({"sample": sample.message, "seconds": _TURN_SECONDS} for sample in samples)
                    own.append(1000 * sum(runner.ask("latency", [program], request)[0] for request in requests))
                advance(1)
    return [Timing.of(own) for own in turns]
