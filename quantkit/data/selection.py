"""Chooses which samples of a source are used: all of them, or an even and seeded subset."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeVar

import numpy as np

from quantkit.data.batches import rows_wanted
from quantkit.data.binding import Binder, is_sequence
from quantkit.data.records import Record, Records, RecordStream, Unreadable
from quantkit.data.store import Kept, Shelf
from quantkit.errors import QuantkitError
from quantkit.runtime.program import Sample
from quantkit.runtime.runner import map_in_order

Positions = Sequence[int] | None
"""Rising positions in a source, or None for all."""
_Placed = Iterator[tuple[int, Sample]]
# Decoding only has to keep up with the workers that run the model, and more threads would take cores from them.
_MAX_THREADS = 4
_Read = TypeVar("_Read")


@dataclass(frozen=True)
class Supply:
    """The samples of one source, before any are chosen."""

    take: Callable[[Positions], _Placed]
    bounds: tuple[int, int] | None
    """The fewest and the most that it can hold, or None if only reading them would tell."""
    batch: int = 1
    """How many of them make one call."""
    endless: bool = False
    readable: Callable[[], Sequence[int]] | None = None
    """Gives the positions without those of broken files."""

    def shelved(self, choices: Sequence[Positions], shelf: Shelf, advance: Callable[[int], object]) -> "Supply":
        """Reads the samples of all these choices now, so that each can then be taken without the source."""
        wanted = None if None in choices else sorted({position for choice in choices for position in choice or ()})
        kept: dict[int, list[Kept]] = defaultdict(list)
        for position, sample in self.take(wanted):
            kept[position].append(shelf.keep(sample))
            advance(1)

        def take(positions: Positions) -> _Placed:
            present = kept if positions is None else (position for position in positions if position in kept)
            return ((position, item.load()) for position in present for item in kept[position])

        return replace(self, take=take)


@dataclass(frozen=True)
class Selection:
    """Which samples will be taken from one source. The counts are of calls, and None if only reading would tell."""

    positions: Positions
    available: int | None
    expected: int | None


@dataclass
class Selector:
    """Chooses among the records of each source of one command, and notes the files that could not be read."""

    default_limit: int | None
    seed: int
    in_stream: bool | None
    """Whether the state carries from sample to sample. None leaves that to the first sample: a sequence says no."""
    on_unreadable: Callable[[str], None]

    def supply(self, records: Records | RecordStream, binder: Binder) -> Supply:
        """Reads the first record at once, so that samples which do not fit are refused before any work."""
        source = (
            records.records
            if isinstance(records, RecordStream)
            else filter(None, (self._read(records, row) for row in range(records.count)))
        )
        first = next(filter(None, (self._bind(record, binder) for record in source)), None)
        if first is None:
            return Supply(lambda _: iter(()), (0, 0))
        if isinstance(records, RecordStream):
            supply = self._in_order(records, first, binder)
        else:
            supply = self._by_row(records, len(first) > 1, binder)
        return replace(supply, batch=rows_wanted(first[0], binder.program.entries))

    def select(self, supply: Supply, limit: int | None) -> Selection:
        """`limit` is the count that the user asked for, where 0 means all."""
        if supply.bounds is None:
            limit = limit or (self.default_limit if supply.endless else None)
            if supply.endless and not limit:
                raise QuantkitError("The data set repeats for ever. Give a number of samples, or leave out repeat().")
            return Selection(range(limit) if limit else None, None, None)
        fewest, most = supply.bounds
        # A stream is read whole by default, since its state may take long to build up.
        cap = limit if limit is not None or self.in_stream else self.default_limit
        if not cap or cap >= most:
            count = most // supply.batch if fewest == most else None
            return Selection(None, count, count)
        # Broken files must go before the choice is made, or they would shift it.
        rows = supply.readable() if supply.readable else range(max(fewest, cap))
        # A stream cannot skip samples, so it is cut short.
        chosen = rows[:cap] if self.in_stream else [rows[place] for place in spread(len(rows), cap, self.seed)]
        return Selection(chosen, len(rows) // supply.batch if fewest == most else None, len(chosen) // supply.batch)

    def _in_order(self, stream: RecordStream, first: list[Sample], binder: Binder) -> Supply:
        """Records that come once, as from a loader. The chosen ones are kept as they pass."""
        take = partial(_at, itertools.chain(first, self._bound(stream.records, binder)))
        if stream.count is None:
            return Supply(take, None, endless=stream.endless)
        most = stream.count * len(first)
        # A loader's last batch may hold as little as one sample.
        return Supply(take, (most - len(first) + 1, most))

    def _by_row(self, records: Records, are_batches: bool, binder: Binder) -> Supply:
        """Records in any order. Only those that are chosen have to be read."""
        rows = range(records.count)

        def take(positions: Positions) -> _Placed:
            for row, record in self._read_all(records, rows if positions is None else positions):
                yield from ((row, sample) for sample in self._bind(record, binder))

        def all_samples() -> Iterator[Sample]:
            return (sample for _, sample in take(None))

        if are_batches:
            # Their sizes may differ, so it takes one pass to count the samples.
            count = sum(1 for _ in all_samples())
            return Supply(lambda positions: _at(all_samples(), positions), (count, count))

        @cache
        def readable() -> list[int]:
            return [row for row in rows if not (records.suspect and records.suspect(row)) or self._read(records, row)]

        return Supply(take, (len(rows), len(rows)), readable=readable if records.suspect else None)

    def _read(self, records: Records, row: int) -> Record | None:
        return self._noted(_attempt(records, row))

    def _read_all(self, records: Records, rows: Sequence[int]) -> Iterator[tuple[int, Record]]:
        """Photos and audio are slow to decode, and are the only records that may be read on several threads."""
        mapper = map_ahead if records.suspect else map
        attempts = zip(rows, mapper(partial(_attempt, records), rows), strict=True)
        return ((row, record) for row, attempt in attempts if (record := self._noted(attempt)))

    def _noted(self, attempt: Record | str) -> Record | None:
        if isinstance(attempt, Record):
            return attempt
        self.on_unreadable(attempt)
        return None

    def _bound(self, records: Iterable[Record], binder: Binder) -> Iterator[Sample]:
        for record in records:
            yield from self._bind(record, binder)

    def _bind(self, record: Record, binder: Binder) -> list[Sample]:
        samples = binder.bind(record)
        if self.in_stream is None and samples:
            self.in_stream = len(samples[0].calls) == 1 and not is_sequence(record)
        return samples


def spread(available: int, count: int, seed: int | np.random.Generator) -> Sequence[int]:
    """One position at random from each of `count` equal stretches. A count of 0 takes all."""
    if not 0 < count < available:
        return range(available)
    edges = np.arange(count + 1) * available // count
    return np.random.default_rng(seed).integers(edges[:-1], edges[1:]).tolist()


def _attempt(records: Records, row: int) -> Record | str:
    """The record, or why it cannot be read. Threads hand the reason back, so that warnings keep the files' order."""
    try:
        return records.read(row)
    except Unreadable as error:
        return str(error)


def _at(samples: Iterator[Sample], positions: Positions) -> _Placed:
    if positions is None:
        yield from enumerate(samples)
        return
    passed = 0
    for position in positions:
        sample = next(itertools.islice(samples, position - passed, None), None)
        if sample is None:
            return
        yield position, sample
        passed = position + 1


def map_ahead(function: Callable[[int], _Read], rows: Iterable[int]) -> Iterator[_Read]:
    """Like `map`. Unlike an executor's, it holds a bounded number of results."""
    threads = min(_MAX_THREADS, os.cpu_count() or 1)
    pool = ThreadPoolExecutor(threads, "quantkit-decode")
    try:
        yield from map_in_order(pool, 2 * threads, function, rows)
    finally:
        # The garbage collector closes an abandoned reader on any thread, which may hold a lock that these ones need.
        pool.shutdown(wait=False, cancel_futures=True)
