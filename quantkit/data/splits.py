"""Divides the samples by their use: to fit weights to, to judge techniques on, to search with and to check on."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from quantkit.data.store import Subset
from quantkit.errors import Kind, Notice
from quantkit.runtime.program import Sample

# How many samples each effort keeps for each entry point. A fit's time grows with them, and its gain levels off.
KEPT = {"fast": 8, "balanced": 256, "best": 512}
# One in this many of the default effort's is held out from fitting.
_HELD_SHARE = 4
MAX_HELD = KEPT["balanced"] // _HELD_SHARE
# Every model of a search runs on its samples, so more of them cost time and steady the SQNR only a little.
ENOUGH_TO_SEARCH = 200
# The final check gets this many of the spare samples before the search gets any.
MIN_CHECKED = 128


@dataclass(frozen=True)
class SearchSplits:
    """The further samples of `tune`."""

    search: Subset = field(default_factory=Subset)
    check: Subset = field(default_factory=Subset)
    checked_on: str = "calibration"
    """As in the result: validation, held-out, or calibration if the search's own samples must do."""
    limit: int | None = None
    """The `samples` of a recipe that calibrates on the same samples, and so makes the same model."""
    warnings: tuple[Notice, ...] = ()

    @property
    def only_validation_is_labelled(self) -> bool:
        return self.checked_on == "validation" and self.check.labelled and not self.search.labelled


@dataclass(frozen=True)
class Splits:
    held: Subset = field(default_factory=Subset)
    """No weight is fitted to these. When nothing is fitted, they are all that were kept."""
    fit: Subset = field(default_factory=Subset)
    tuning: SearchSplits = field(default_factory=SearchSplits)
    read: int = 0
    available: int | None = None
    held_out: bool = True
    """False if the held samples are so few that they alone set the ranges, which then fit them too well."""
    warnings: tuple[Notice, ...] = ()

    @classmethod
    def of(cls, kept: Subset, effort: str, max_held: int | None = None) -> "Splits":
        """Every effort that fits holds out the same samples, so that their figures compare."""
        count = min(_count_at(kept, "balanced") // _HELD_SHARE, max_held or len(kept))
        return cls(kept[:count], kept[count:]) if count and effort != "fast" else cls(kept)

    @property
    def kept(self) -> Subset:
        return self.held + self.fit

    def at_effort(self, effort: str) -> "Splits":
        """What a lower effort would have kept. The samples are ranked, so those are the first of the same series."""
        return replace(self, fit=self.fit[: _count_at(self.kept, effort) - len(self.held)])


def _count_at(kept: Subset, effort: str) -> int:
    by_entry = Counter(item.sample.entry for item in kept.items)
    return sum(min(count, KEPT[effort]) for count in by_entry.values())


def split_for_search(
    splits: Splits, calibration: Subset, everything: Subset, validation: Subset | None, max_search: int | None
) -> Splits:
    """Adds the samples for a search, and those for a final check that nothing else has seen.

    `calibration` set the ranges, and `everything` may hold more. Samples are told apart by content, since data repeats.
    """
    kept = _digests(splits.kept)
    seen = kept | _digests(calibration)
    spare = _without(everything, seen)
    if validation is None:
        check = spare[: max(len(spare) // 2, MIN_CHECKED)]
    else:
        check = _without(validation, seen)
        if repeats := len(validation) - len(check):
            text = f"{repeats} validation sample(s) are calibration samples too, so they were left out."
            warning = Notice(Kind.LEFT_OUT, text)
            splits = replace(splits, tuning=replace(splits.tuning, warnings=(*splits.tuning.warnings, warning)))
    unfitted = (splits.held + _without(calibration, kept) + _without(spare, _digests(check)))[:max_search]
    # If the search has few samples, those that weights are fitted to are better than none.
    search = unfitted + splits.fit[: max(ENOUGH_TO_SEARCH - len(unfitted), 0)]
    return with_check(splits, search, len(unfitted), check, validation is not None)


def with_check(splits: Splits, search: Subset, unfitted: int, check: Subset, is_validation: bool) -> Splits:
    """With no samples for the final check, it takes the search's first ones, to which no weight is fitted."""
    checked_on = "calibration" if not len(check) else "validation" if is_validation else "held-out"
    checked = check if len(check) else search[:unfitted]
    return replace(splits, tuning=replace(splits.tuning, search=search, check=checked, checked_on=checked_on))


def _prefixes(sample: Sample) -> list[bytes]:
    """A digest of its first call, of its first two, and so on."""
    digest = hashlib.sha256(bytes([sample.entry % 256]))
    found = []
    for call in sample.calls:
        for value in call.inputs:
            digest.update(np.ascontiguousarray(value).data)
        found.append(digest.digest())
    return found


def _digests(samples: Subset) -> set[bytes]:
    return {_prefixes(sample)[-1] for sample in samples}


def _without(samples: Subset, digests: set[bytes]) -> Subset:
    """Those that neither equal a digested sample nor begin with one."""
    return Subset([item for item in samples.items if digests.isdisjoint(_prefixes(item.load()))])
