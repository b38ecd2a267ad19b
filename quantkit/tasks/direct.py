"""The task of most models: each sample holds the inputs of one call, or of a series of calls."""

import logging
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from quantkit.calibration.calibrator import Calibrator
from quantkit.data.data_yaml import Split
from quantkit.data.encoders import encoded
from quantkit.data.feed import CALIBRATION_SAMPLES, Feed
from quantkit.data.output_classes import OutputClasses, output_classes
from quantkit.data.splits import (
    ASIDE_SHARE,
    ENOUGH_TO_SEARCH,
    KEPT,
    MAX_ASIDE,
    MAX_HELD,
    MIN_CHECKED,
    SearchSplits,
    Splits,
    aside_count,
    split_for_search,
)
from quantkit.data.store import Kept, Store, Subset
from quantkit.data.tokenizer import Tokenizer
from quantkit.errors import Kind, Notice, listed
from quantkit.evaluation.evaluator import Evaluator
from quantkit.evaluation.matching import align
from quantkit.graph.model import Model
from quantkit.progress import progress_bar
from quantkit.results.comparison import Latency
from quantkit.runtime.program import Program, Sample
from quantkit.tasks.alphabets import alphabet_of
from quantkit.tasks.task import SampleStream, SearchNeeds, Task

_log = logging.getLogger(__name__)

# SQNR settles on hundreds of samples. A fraction of a point of accuracy takes thousands.
_MAX_FOR_SQNR = 1000
_MAX_FOR_LABELS = 20_000
# A search keeps its samples on disk, so large inputs get fewer.
_MAX_SEARCH_BYTES = 2 << 30
# How long the two models are timed. The shorter time keeps small runs quick, at the price of a rough latency.
_TIMING_SECONDS = 0.3
_BRIEF_TIMING_SECONDS = 0.02


@dataclass(frozen=True)
class Direct(Task):
    data: Any
    transcribed: bool = field(default=False, kw_only=True)
    """Whether its labels are text that it should write."""

    @cached_property
    def alphabet(self) -> Tokenizer | None:
        return alphabet_of(self.source, self.program, self.data) if self.transcribed else None

    @property
    def output_classes(self) -> OutputClasses:
        return output_classes(self.program, self.data)

    def read(self, calibrator: Calibrator | None, search: SearchNeeds | None = None) -> Splits:
        if self.data is None:
            return Splits()
        feed = self._feed(self.data, self.recipe.samples, annotated=search is not None, split="train")
        return self._read_for_search(feed, calibrator, search) if search else self._split(feed, feed, calibrator)

    def _feed(self, data: Any, limit: int | None, annotated: bool, split: Split) -> Feed:
        """`annotated` says that boxes or masks will be needed. Otherwise their files are not even opened."""
        program = self.fed_program
        data = encoded(data, self.source, program)
        default = CALIBRATION_SAMPLES if self.fits else None
        return Feed(
            data,
            program,
            state=self.recipe.state,
            limit=limit,
            default_limit=default,
            seed=self.recipe.seed,
            annotated=annotated,
            split=split,
            transcribed=self.transcribed,
            complete=self.completed,
        )

    @property
    def fed_program(self) -> Program:
        """What the user's samples are for."""
        return self.program

    def completed(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        """Those samples, with any calls that follow from them."""
        return samples

    def _split(self, feed: Feed, samples: Iterable[Sample], calibrator: Calibrator | None) -> Splits:
        """`samples` are the feed's."""
        effort = self.recipe.effort
        store = self._store(KEPT[effort] + MAX_ASIDE, MAX_ASIDE + MAX_HELD if calibrator else 0, hides=True)
        if calibrator:
            _calibrate(calibrator, store, samples, feed.expected, effort)
        else:
            deque(store.passing(samples), maxlen=0)  # Reads them all, so that the store can choose.
        splits = Splits.from_store(store, effort)
        counts = (len(splits.fit), len(splits.held), len(splits.aside))
        _log.info("Read %d sample(s): %d to fit to, %d to choose by, and %d to check on.", feed.used, *counts)
        warnings = feed.warnings
        entries = enumerate(self.program.entries)
        if idle := [entry.signature for number, entry in entries if not len(splits.kept.of_entry(number))]:
            text = f"There were no samples for the signature(s) {listed(idle)}, so they were not checked."
            warnings.append(Notice(Kind.NOT_CHECKED, text))
        held_out = not calibrator or len(splits.checked) == len(splits.aside)
        splits = replace(splits, read=feed.used, available=feed.available, held_out=held_out)
        return replace(splits, warnings=tuple(warnings), notes=tuple(feed.notes))

    def _read_for_search(self, feed: Feed, calibrator: Calibrator | None, search: SearchNeeds) -> Splits:
        """Calibration takes the samples that `quantize` would with a lower `samples`, so a recipe can repeat it."""
        limit = self.recipe.samples
        wanted = _MAX_FOR_LABELS if search.labelled or self.program.is_stateful else _MAX_FOR_SQNR
        most = max(self._affordable(wanted), 2 * (limit or 0))
        validation = None
        warnings: list[Notice] = []
        if search.validation is not None:
            count = self._affordable(_MAX_FOR_LABELS)
            given = self._feed(search.validation, count, annotated=True, split="val")
            validation, _ = self._all_of(given, count)
            warnings = given.warnings
            feed.notes += [note for note in given.notes if note not in feed.notes]
        everything = Subset()
        leaves_some = validation is None and not search.only_checks
        # Beside validation samples, only a search has a use for those that calibration does not take.
        wants_others = leaves_some or (not feed.takes_all and (validation is None or not search.only_checks))
        # Single samples that fill a fixed batch give other batches at each count, so none can be set aside.
        if not feed.stacks and wants_others:
            if leaves_some:
                limit = self._calibration_count(most, feed)
            feed.shelve([most, limit], self.runner.scratch_file, self.runner.progress)
            feed.choose(most)
            everything, total = self._all_of(feed, most)
            if leaves_some and feed.available == feed.expected:
                limit = self._calibration_count(total, feed)
            feed.choose(limit)
        calibration = self._store(most)
        splits = self._split(feed, calibration.passing(feed), calibrator)
        splits = replace(splits, tuning=SearchSplits(limit=limit, warnings=tuple(warnings)))
        max_search = 0 if search.only_checks else None if search.labelled else ENOUGH_TO_SEARCH
        return split_for_search(splits, calibration.subset(), everything, validation, max_search)

    def _calibration_count(self, total: int, feed: Feed) -> int:
        """As many as were asked for, while a quarter of all stay aside. Calibration sets some aside itself."""
        asked = self.recipe.samples
        wanted = asked or (total if asked == 0 or feed.in_stream else CALIBRATION_SAMPLES)
        counts = range(min(wanted, total), 0, -1)
        return next((n for n in counts if total - n + aside_count(n) >= total // ASIDE_SHARE), wanted)

    def _affordable(self, wanted: int) -> int:
        values = max(sum(math.prod(port.shape) for port in entry.inputs) for entry in self.program.entries)
        return max(min(wanted, _MAX_SEARCH_BYTES // max(4 * values, 1)), 2 * MIN_CHECKED)

    def _all_of(self, feed: Feed, capacity: int) -> tuple[Subset, int]:
        """The feed's samples, and how many the entry point with the most of them has. A stream counts its calls."""
        store = self._store(capacity)
        counts: Counter[int] = Counter()
        with progress_bar("Reading samples", feed.expected, self.runner.progress) as advance:
            for sample in store.passing(feed):
                counts[sample.entry] += 1
                advance(1)
        return store.subset(), max(counts.values())

    def _store(self, capacity: int, hold_back: int = 0, hides: bool = False) -> Store:
        hidden = MAX_ASIDE if hides else 0
        return Store(capacity, self.recipe.seed, self.runner.scratch_file, hold_back, ASIDE_SHARE, hidden)

    def stream(self) -> SampleStream:
        feed = self._feed(
            self.data, self.recipe.samples, annotated=not self.fits, split="train" if self.fits else "val"
        )
        return SampleStream(feed, feed.expected, feed.warnings, tuple(feed.notes))

    def speed(self, evaluator: Evaluator, quantized: Program, graph: Model, thorough: bool) -> dict[str, Any]:
        programs = [evaluator.reference, align(evaluator.reference, quantized).program]
        seconds = _TIMING_SECONDS if thorough else _BRIEF_TIMING_SECONDS
        latencies = {}
        for entry, sample in up_to_each_entry(sample for sample, _ in evaluator.survey).items():
            before, after = self.runner.ask("latency", programs, {"sample": sample.message, "seconds": seconds})
            latencies[entry] = Latency(evaluator.reference.entries[entry].signature or "", 1000 * before, 1000 * after)
        main = latencies[evaluator.survey[0][0].entry]
        several = tuple(latencies[entry] for entry in sorted(latencies)) if len(latencies) > 1 else ()
        return {"float_latency_ms": main.float_ms, "quantized_latency_ms": main.quantized_ms, "latencies": several}


def up_to_each_entry(samples: Iterable[Sample]) -> dict[int, Sample]:
    """For each entry point, the first sample that calls it, up to the last such call."""
    found: dict[int, Sample] = {}
    for sample in samples:
        ends = {call.entry: end for end, call in enumerate(sample.calls, 1)}
        found = {entry: replace(sample, calls=sample.calls[:end]) for entry, end in ends.items()} | found
    return found


def _calibrate(calibrator: Calibrator, store: Store, samples: Iterable[Sample], count: int | None, effort: str) -> None:
    """Which samples are set aside or held out is known only at the end, so the store holds back those that may be."""
    late: list[Kept] = []

    def all_but_the_held_out() -> Iterator[Sample]:
        yield from store.passing(samples)
        splits = Splits.from_store(store, effort)
        held = set(splits.held.items) if len(splits.fit) else set()
        aside = set(splits.aside.items)
        waiting = [item for item in store.held_back().items if item not in aside]
        late.extend(item for item in waiting if item in held)
        yield from (item.load() for item in waiting if item not in held)

    calibrator.observe(all_but_the_held_out(), count)
    if late:
        calibrator.observe_held_out(Subset(late))
