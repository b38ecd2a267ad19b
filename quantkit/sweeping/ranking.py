"""Which rows nothing beats, which meet the budgets, and which of those to recommend.

Figures that differ by less than their noise count as equal throughout, so that chance decides nothing.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from quantkit.errors import listed
from quantkit.evaluation.check import drop_of, verdict_of
from quantkit.evaluation.measures import CLOSE_DB
from quantkit.evaluation.sentences import closeness_sentence, sentence
from quantkit.results.comparison import Comparison
from quantkit.results.sweep import SweepRow
from quantkit.spelling import spelled

# Times and sizes within these factors are called the same, and so are errors within so many decibels.
_SAME_TIME = 1.05
_SAME_BYTES = 1.02
_SAME_DB = 1.0
# However noisy the timing, a larger lead than this is more likely real than not, and too much to give away.
_SAME_NOISY_TIME = 1.15
# Where the samples are too few to show that a model is close, it must seem closer by so much.
_DOUBT_DB = 5.0

_Order = Callable[[SweepRow, SweepRow], bool]
"""Whether the first row is clearly better than the second in one respect."""


def _is_less(first: float | None, second: float | None, same: float) -> bool:
    return first is not None and second is not None and first * same < second


def _is_smaller(row: SweepRow, other: SweepRow) -> bool:
    return _is_less(row.size_bytes, other.size_bytes, _SAME_BYTES)


def _needs_less_ram(row: SweepRow, other: SweepRow) -> bool:
    return _is_less(row.ram_bytes, other.ram_bytes, _SAME_BYTES)


def _is_quicker_here(row: SweepRow, other: SweepRow) -> bool:
    are_apart = _is_less(row.latency_high_ms, other.latency_low_ms, 1)
    return _is_less(row.latency_ms, other.latency_ms, _SAME_TIME if are_apart else _SAME_NOISY_TIME)


_QUICKER: dict[str, _Order] = {
    "latency": _is_quicker_here,
    "cycles": lambda row, other: _is_less(row.cycles, other.cycles, _SAME_TIME),
    "estimate": lambda row, other: _is_less(row.estimated_time, other.estimated_time, _SAME_TIME),
}


def _comparison(row: SweepRow) -> Comparison:
    assert row.model and row.model.comparison
    return row.model.comparison


def _closeness_db(row: SweepRow) -> float:
    return math.inf if row.closeness_db is None else row.closeness_db


def _scores_higher(row: SweepRow, other: SweepRow) -> bool:
    return bool(row.score and other.score and drop_of(row.score)[2] < drop_of(other.score)[1])


def _is_more_accurate(row: SweepRow, other: SweepRow) -> bool:
    """A few lucky labels can lift a score, so the distance from the float model decides unless the labels are sure."""
    is_closer = _closeness_db(row) > _closeness_db(other) + _SAME_DB
    return _scores_higher(row, other) or (is_closer and not _scores_higher(other, row))


class Recommendation(NamedTuple):
    row: SweepRow | None
    summary: str


@dataclass(frozen=True)
class Ranking:
    speed_by: str
    """As in the result."""

    def judged(self, rows: Sequence[SweepRow]) -> list[SweepRow]:
        """With what each misses, and what beats it."""
        rows = [self._against_budgets(row) if row.model else row for row in rows]
        # The float model is no rival on a device that cannot run it.
        rivals = [row for row in rows if row.verdict != "damaged" and row.ram_bytes is not None]
        beaten_by = [tuple(rival.name for rival in rivals if self._beats(rival, row)) for row in rows]
        return [
            replace(row, beaten_by=names, unbeaten=row in rivals and not names)
            for row, names in zip(rows, beaten_by, strict=True)
        ]

    def _beats(self, row: SweepRow, other: SweepRow) -> bool:
        orders = (_is_smaller, _needs_less_ram, _QUICKER[self.speed_by], _is_more_accurate)
        return any(order(row, other) for order in orders) and not any(order(other, row) for order in orders)

    def _against_budgets(self, row: SweepRow) -> SweepRow:
        comparison = _comparison(row)
        device = row.model and row.model.budgets
        missed = [device.limit] if device and not device.met else []
        missed += comparison.missed
        if row.verdict == "damaged" and not comparison.missed:
            missed.append(f"It is damaged. {closeness_sentence(comparison)}")
        is_sure = all(check.verdict == "met" for check in comparison.checks)
        return replace(row, budgets="missed" if missed else "met" if is_sure else "unsure", missed=_spelled(missed))

    def recommend(self, rows: Sequence[SweepRow]) -> Recommendation:
        """Of the judged rows, whose first is the float model's."""
        baseline, *made = rows
        within = [row for row in made if row.budgets != "missed"]
        if not within:
            return Recommendation(None, spelled(_none_will_do(made)))
        if _comparison(within[0]).checks:
            chosen, sentences = self._under_budget(within)
        else:
            chosen, sentences = self._by_default(within)
        if self.speed_by == "latency" and _is_quicker_here(baseline, chosen):
            sentences.append("On this computer the float model is faster still.")
        return Recommendation(chosen, spelled(" ".join(sentences)))

    def _under_budget(self, within: Sequence[SweepRow]) -> tuple[SweepRow, list[str]]:
        """As for `tune`, a row that seems to meet the budgets does, with a word on how sure that is."""
        chosen = self._fastest(within)
        comparison = _comparison(chosen)
        sentences = [self._rank(chosen, within, "within the budgets")]
        sentences += [sentence(check, comparison.samples) for check in comparison.checks]
        if chosen.budgets == "unsure" and (sure := [row for row in within if row.budgets == "met"]):
            sentences.append(f"The fastest that is sure to meet them is {self._fastest(sure).name}.")
        return chosen, sentences

    def _by_default(self, within: Sequence[SweepRow]) -> tuple[SweepRow, list[str]]:
        fitting = " that fits" * any(row.model and row.model.budgets for row in within)
        if sound := [row for row in within if _seems_sound(_comparison(row))]:
            chosen = self._fastest(sound)
            sentences = [self._rank(chosen, sound, f"that {'fits and ' * bool(fitting)}shows little or no loss")]
        else:
            chosen = max(within, key=_closeness_db)
            sentences = [f"Every file{fitting} may lose accuracy, and {chosen.name} is the closest to the float model."]
        comparison = _comparison(chosen)
        sentences.append(closeness_sentence(comparison))
        sentences.append(f"{verdict_of(comparison, ()).headline}.")
        quickest = self._fastest(within)
        if _QUICKER[self.speed_by](quickest, chosen):
            budget = "--max-kl" if comparison.kl is not None else "--max-drop" if chosen.score else "--min-sqnr"
            sentences.append(f"{quickest.name} is faster but loses more; {budget} says how much you accept.")
        return chosen, sentences

    def _fastest(self, rows: Sequence[SweepRow]) -> SweepRow:
        """Among equals, the surest to be accurate enough, then the smallest, and then the most accurate."""
        quickest = _best(rows, _QUICKER[self.speed_by])
        surest = _best(quickest, lambda row, other: _certainty(row) > _certainty(other))
        return max(_best(_best(surest, _is_smaller), _needs_less_ram), key=_closeness_db)

    def _rank(self, chosen: SweepRow, rows: Sequence[SweepRow], condition: str) -> str:
        """Why it was chosen among the rows, which all meet the condition."""
        equals = listed(row.name for row in _best(rows, _QUICKER[self.speed_by]) if row is not chosen)
        ties = f" Others are as fast, but no better: {equals}." if equals else ""
        return f"{chosen.name} is the {'fastest' if len(rows) > 1 else 'only'} file {condition}.{ties}"


def _best(rows: Sequence[SweepRow], order: _Order) -> list[SweepRow]:
    return [row for row in rows if not any(order(other, row) for other in rows)]


def _certainty(row: SweepRow) -> int:
    """Where the samples leave a budget in doubt, a row that is close to the float model is the safer."""
    return 2 if row.budgets == "met" else int(row.verdict == "close")


def _seems_sound(comparison: Comparison) -> bool:
    """The labels decide if they are enough to. Otherwise it must be close to the float model."""
    tone = verdict_of(comparison, ()).tone
    return tone == "good" or (tone != "bad" and comparison._decisive_db >= CLOSE_DB + _DOUBT_DB)


def _none_will_do(made: Sequence[SweepRow]) -> str:
    """The nearest row misses the fewest budgets. Of those that miss only sizes it is the smallest."""
    sound = [row for row in made if row.verdict != "damaged"]
    if not sound:
        return "Every file is damaged, so none is recommended. `quantkit compare --layers` shows the cause."
    if accurate := [row for row in sound if not _comparison(row).missed]:
        nearest = min(accurate, key=lambda row: (len(row.missed), row.size_bytes + (row.ram_bytes or 0)))
    else:
        nearest = min(sound, key=lambda row: (len(row.missed), -_closeness_db(row)))
    advice = " `quantkit tune` searches between the rows, layer by layer." * (not accurate)
    return f"No file meets the budgets. The nearest is {nearest.name}. {' '.join(nearest.missed)}{advice}"


def _spelled(sentences: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(spelled, sentences))
