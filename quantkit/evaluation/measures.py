"""What a task measures of a model's answers, with the float model's answers as the truth.

Every measure is a mean loss. To weigh unlike measures against each other, each is put on the scale of the SQNR: it
counts as 15 dB where it shows damage, and gains 10 dB when the model's noise has a tenth of the power.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quantkit.kernels import Array
from quantkit.kernels.measures import decibels

# Here the error is a sixth of the signal, and at the second a twentieth.
DAMAGED_DB = 15.0
CLOSE_DB = 25.0
_DAMAGED_RATIO = 10 ** (-DAMAGED_DB / 10)


@dataclass(frozen=True, kw_only=True)
class Gauge:
    """One kind of loss, and how to read it. docs/judging.md has the evidence for each mark."""

    name: str
    title: str
    damaged: float
    """The mean loss from which a model is damaged."""
    power: int = 1
    """The power of the model's noise grows as the loss to this power."""
    shown: Callable[[float], float] = float
    """From a mean loss to the figure that users read."""
    unit: str = ""
    counts_events: bool = False
    """A count of rare events can show damage, but is too coarse to choose by or to show closeness."""

    def decibels(self, loss: float) -> float:
        return decibels(self.ratio(loss))

    def ratio(self, loss: float) -> float:
        """The noise over signal that this mean loss counts as."""
        return _DAMAGED_RATIO * (loss / self.damaged) ** self.power


def percent_kept(loss: float) -> float:
    return 100 * max(1 - loss, 0)


def percent(loss: float) -> float:
    return 100 * loss


def share_of_events(*, name: str, title: str, damaged: float, shown: Callable[[float], float]) -> Gauge:
    """A gauge whose loss is the share of classes, words or the like that changed."""
    return Gauge(name=name, title=title, damaged=damaged, power=2, shown=shown, unit="%", counts_events=True)


SIGNAL = "signal"
"""The task of an output that is nothing else."""
SQNR = Gauge(name="sqnr", title="SQNR", damaged=_DAMAGED_RATIO, shown=decibels, unit="dB")

Calls = Sequence[Sequence[Array]]
"""One model's outputs, for each call of one entry point."""
Tally = Sequence[tuple[float, float]]
"""For each gauge: a sum of losses, and how much was measured."""


@dataclass(frozen=True, kw_only=True)
class Answer:
    """Some outputs of one entry point, read as what the application takes from them."""

    task: str
    entry: int
    places: tuple[int, ...]
    """The positions of the outputs that it reads."""
    output: str
    """The name of the main one."""
    parts: frozenset[int]
    """The parts that it judges in place of their SQNR."""
    gauges: tuple[Gauge, ...]
    tally: Callable[[Calls, Calls], Tally]
    """From the float model's outputs and another's, on one sample."""
