"""Divides the samples by their use: to fit weights to, to judge techniques on, to search with and to check on."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from quantkit.data.store import Kept, Store, Subset
from quantkit.errors import Kind, Notice
from quantkit.runtime.program import Sample

# How many samples each effort keeps for each entry point. A fit's time grows with them, and its gain levels off.
KEPT = {"fast": 32, "balanced": 256, "best": 512}
# One in this many of the default effort's is held out from fitting.
_HELD_SHARE = 4
MAX_HELD = KEPT["balanced"] // _HELD_SHARE
# One in this many of a stream's pieces or a text's windows is set aside for the figures. `tune` checks on no fewer.
ASIDE_SHARE = 4
# So many samples give the figures a useful interval.
MAX_ASIDE = 64
# With fewer samples than this, the ranges need nearly every one of them.
_FEW_SAMPLES = 80
# Every model of a search runs on its samples, so more of them cost time and steady the SQNR only a little.
ENOUGH_TO_SEARCH = 200
# The final check gets this many of the spare samples before the search gets any.
MIN_CHECKED = 128


def aside_count(total: int) -> int:
    """How many separate samples are set aside. A heavy tail shows only in dozens of them."""
    if total >= _FEW_SAMPLES:
        return min(total // 3, MAX_ASIDE)
    return max(total // 8, min(total // 4, 2))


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
    aside: Subset = field(default_factory=Subset)
    """These give the figures. They set no range and choose nothing."""
    held: Subset = field(default_factory=Subset)
    """These choose among techniques, and no weight is fitted to them. When nothing is fitted, they are all the rest."""
    fit: Subset = field(default_factory=Subset)
    made_up: Subset = field(default_factory=Subset)
    """With no samples: inputs that can choose between two models, but give no figure that users could go by."""
    tuning: SearchSplits = field(default_factory=SearchSplits)
    read: int = 0
    available: int | None = None
    held_out: bool = True
    """False if the figures come from samples that set the ranges too, which then fit them too well."""
    warnings: tuple[Notice, ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, kept: Subset, aside_counts: Mapping[int, int], effort: str, max_held: int | None = None) -> "Splits":
        """`aside_counts` says how many of the first samples of each entry point are set aside.

        Every effort sets aside the same samples, and every one that fits holds out the same, so that they compare.
        """
        wanted = Counter(aside_counts)
        aside: list[Kept] = []
        rest: list[Kept] = []
        for item in kept.items:
            (aside if wanted[item.sample.entry] > 0 else rest).append(item)
            wanted[item.sample.entry] -= 1
        others = Subset(rest)
        count = min(_count_at(others, "balanced") // _HELD_SHARE, max_held or len(rest))
        if effort == "fast" or not aside:
            return cls(Subset(aside), others[: _count_at(others, effort)])
        return cls(Subset(aside), others[: max(count, 1)], others[max(count, 1) :])

    @classmethod
    def from_store(cls, store: Store, effort: str) -> "Splits":
        counts = {entry: store.hidden[entry] or aside_count(count) for entry, count in store.counts.items()}
        return cls.of(store.subset(), counts, effort)

    @property
    def checked(self) -> Subset:
        """The samples that the result is measured on. An entry point with none set aside has only its others."""
        if len(self.tuning.check):
            return self.tuning.check
        covered = {item.sample.entry for item in self.aside.items}
        return self.aside + Subset([item for item in self.kept.items if item.sample.entry not in covered])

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

    `calibration` was read to calibrate, and `everything` may hold more. Samples are told apart by content, since data
    repeats. If `max_search` is 0, the check gets all that are spare.
    """
    kept = _digests(splits.kept)
    aside = _digests(splits.aside) - kept
    seen = (kept | _digests(calibration)) - aside
    spare = _without(splits.aside, seen) + _without(everything, seen | aside)
    if validation is None:
        check = spare if max_search == 0 else spare[: max(len(spare) // 2, MIN_CHECKED)]
    else:
        check = _without(validation, seen | aside)
        if repeats := len(validation) - len(check):
            text = f"{repeats} validation sample(s) are calibration samples too, so they were left out."
            warning = Notice(Kind.LEFT_OUT, text)
            splits = replace(splits, tuning=replace(splits.tuning, warnings=(*splits.tuning.warnings, warning)))
    unfitted = (splits.held + _without(calibration, kept | aside) + _without(spare, _digests(check)))[:max_search]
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
