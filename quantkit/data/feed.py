"""The samples of one command: read lazily, once, and checked against the model."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantkit.data import batches
from quantkit.data.binding import Binder
from quantkit.data.data_yaml import Split
from quantkit.data.oddities import Oddities
from quantkit.data.options import Samples
from quantkit.data.reading import Reading
from quantkit.data.selection import Selector, Supply
from quantkit.data.sources import open_sources
from quantkit.data.store import Shelf
from quantkit.errors import Kind, Notice, QuantkitError, concerning, listed
from quantkit.graph.links import chain_of
from quantkit.progress import progress_bar
from quantkit.runtime.program import Program, Sample

STATE_MODES = ("carry", "reset")
# Ranges hardly move beyond this many samples, and the time grows with each.
CALIBRATION_SAMPLES = 500

_log = logging.getLogger(__name__)


class Feed:
    """Iterate it once, unless it is shelved. It then knows how many samples it gave (`used`), and what was odd.

    `limit` is the number of samples that the user asked for, or 0 for all, and `default_limit` stands in for it.
    `available` and `expected` count the samples in the data and those that will be given, where that is known ahead.
    Without `annotated`, labels that are boxes or masks are never opened. `split` is the part of a data.yaml to read.
    With `transcribed`, labels are text. `complete` adds to the samples what only the model can, such as later calls.
    """

    def __init__(
        self,
        data: Any,
        program: Program,
        *,
        state: str | None = None,
        limit: int | None = None,
        default_limit: int | None = None,
        seed: int = 0,
        annotated: bool = True,
        split: Split = "train",
        transcribed: bool = False,
        complete: Callable[[Iterator[Sample]], Iterator[Sample]] = iter,
    ) -> None:
        if state not in (None, *STATE_MODES):
            raise QuantkitError(f"state must be one of {listed(STATE_MODES)}, not {state!r}.")
        if limit is not None and limit < 0:
            raise QuantkitError(f"samples must be a count, or 0 for all, not {limit}.")
        for entry in program.entries:
            for port in entry.inputs:
                port.check_feedable()
        self.warnings: list[Notice] = []
        self.notes: list[str] = []
        self._program = program
        self._complete = complete
        self._unreadable: dict[str, None] = {}  # A set that keeps its order.
        self._oddities: list[Notice] = []
        self._selector = Selector(default_limit, seed, _in_stream(program, state), self._unreadable.setdefault)
        self._supplies: list[Supply] = []
        with ExitStack() as files:
            chain = chain_of(program.entries)
            reading = Reading(Samples(None).around(data), program, files, self._warn, next(iter(chain), None))
            reading = replace(reading, annotated=annotated, transcribed=transcribed, split=split, note=self._note)
            sources = open_sources(reading)
            for source in sources:
                binder = Binder(program, source.number, source.classes, source.normalizations, self._warn)
                binder = replace(binder, chain=chain if len(sources) == 1 else (), transcribed=transcribed)
                self._supplies.append(self._selector.supply(source.records, binder))
            self.choose(limit)
            self._files = files.pop_all()  # Nothing failed, so the files stay open until the samples are read.

    def choose(self, limit: int | None) -> None:
        """Set which samples the next pass gives."""
        self._limit = limit
        self._selections = [self._selector.select(supply, limit) for supply in self._supplies]
        self.used = 0
        self.available = _total([selection.available for selection in self._selections])
        self.expected = _total([selection.expected for selection in self._selections])
        self.warnings[:] = [warning for warning in self.warnings if warning not in self._oddities]

    def shelve(self, limits: Sequence[int | None], new_file: Callable[[], Path], progress: bool | None) -> None:
        """Read all that these limits choose, so that a pass can be made for each without reading the data again."""
        shelf = Shelf(new_file)
        with self._files, progress_bar("Reading samples", None, progress) as advance:
            self._supplies = [
                supply.shelved([self._selector.select(supply, limit).positions for limit in limits], shelf, advance)
                for supply in self._supplies
            ]

    @property
    def in_stream(self) -> bool:
        return bool(self._selector.in_stream)

    @property
    def stacks(self) -> bool:
        """Whether single samples are stacked to fill a fixed batch."""
        return any(supply.batch > 1 for supply in self._supplies)

    @property
    def takes_all(self) -> bool:
        return all(selection.positions is None for selection in self._selections)

    def __iter__(self) -> Iterator[Sample]:
        return self._complete(self._as_read())

    def _as_read(self) -> Iterator[Sample]:
        oddities = Oddities()
        with self._files:
            for supply, selection in zip(self._supplies, self._selections, strict=True):
                chosen = itertools.islice(supply.take(selection.positions), self._limit or None)
                for sample in batches.filled((sample for _, sample in chosen), self._program.entries, self._warn):
                    oddities.see(sample)
                    self.used += 1
                    yield replace(sample, in_stream=True, continues=self.used > 1) if self.in_stream else sample
        self._report_what_is_missing()
        self._oddities = list(oddities.warnings())
        self.warnings += self._oddities
        how = "as one stream" if self.in_stream else "each on its own"
        _log.info("Read %d of %s samples, %s.", self.used, self.available or "the", how)

    def _report_what_is_missing(self) -> None:
        if self._unreadable:
            names = list(self._unreadable)
            left_out = f"{len(names)} file(s) could not be read and were left out.{concerning(names)}"
            if not self.used:
                raise QuantkitError(f"There are no samples: {left_out} Replace them.")
            self._warn(Kind.LEFT_OUT, left_out)
        if not self.used:
            raise QuantkitError("There are no samples in the data. Give at least one; a hundred or more is better.")

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _warn(self, kind: Kind, text: str) -> None:
        if (notice := Notice(kind, text)) not in self.warnings:
            self.warnings.append(notice)


def _in_stream(program: Program, state: str | None) -> bool | None:
    """Whether the state carries from sample to sample, or None if that depends on what the samples are."""
    is_streaming_model = program.state == "variables" or any(entry.feedback for entry in program.entries)
    if state is None and is_streaming_model:
        return None
    return program.is_stateful and state == "carry"


def _total(counts: list[int | None]) -> int | None:
    """The sum, if every count is known."""
    return None if None in counts else sum(count or 0 for count in counts)
