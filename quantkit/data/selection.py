"""Chooses which samples of a source are used: all of them, or an even and seeded subset."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.data.ahead import map_ahead
from quantkit.data.batches import rows_wanted
from quantkit.data.binding import Binder, is_sequence
from quantkit.data.records import Record, Records, RecordStream, Unreadable
from quantkit.errors import QuantkitError
from quantkit.runtime.sample import Sample


@dataclass(frozen=True)
class Selection:
    """The samples that will be taken from one source. A count is None if only reading them would tell."""

    samples: Iterator[Sample]
    available: int | None
    expected: int | None


@dataclass
class Selector:
    """Chooses among the records of each source of one command, and notes the files that could not be read."""

    limit: int | None
    """The count that the user asked for, where 0 means all."""
    default_limit: int | None
    seed: int
    in_stream: bool | None
    """Whether the state carries from sample to sample. None leaves that to the first sample: a sequence says no."""
    on_unreadable: Callable[[str], None]

    def select(self, records: Records | RecordStream, binder: Binder) -> Selection:
        """Reads the first record at once if it can, so that samples which do not fit are refused before any work."""
        if isinstance(records, Records):
            return self._from_rows(records, binder)
        if records.count is not None:
            return self._in_passing(records.records, records.count, binder)
        limit = self.limit or (self.default_limit if records.endless else None)
        if records.endless and not limit:
            raise QuantkitError("The data set repeats for ever. Give a number of samples, or leave out repeat().")
        return Selection(itertools.islice(self._bound(records.records, binder), limit), None, None)

    def _from_rows(self, records: Records, binder: Binder) -> Selection:
        """Records in any order: only those that are chosen have to be read."""
        rows: Sequence[int] = range(records.count)
        head = next(filter(None, (self._read(records, row) for row in rows)), None)
        if head is None or not (first := self._bind(head, binder)):
            return Selection(iter(()), 0, 0)
        if len(first) > 1:
            # The records are batches, perhaps of unequal size, so it takes one pass to count the samples.
            count = sum(1 for _ in self._bound(self._read_all(records, rows), binder))
            chosen = self._chosen(count)
            samples = _at(self._bound(self._read_all(records, rows), binder), chosen)
            return _in_batches(Selection(samples, count, len(chosen)), first[0], binder)
        if records.suspect and len(self._chosen(len(rows))) < len(rows):
            # Broken files must go before the choice is made, or they would shift it.
            rows = [row for row in rows if not records.suspect(row) or self._read(records, row)]
        chosen_rows = [rows[position] for position in self._chosen(len(rows))]
        samples = itertools.islice(self._bound(self._read_all(records, chosen_rows), binder), self.limit or None)
        return _in_batches(Selection(samples, len(rows), len(chosen_rows)), first[0], binder)

    def _in_passing(self, records: Iterator[Record], count: int, binder: Binder) -> Selection:
        """A known number of records that come in order, as from a loader: the chosen ones are kept as they pass."""
        head = next(records, None)
        if head is None or not (first := self._bind(head, binder)):
            return Selection(iter(()), 0, 0)
        samples = itertools.chain(first, self._bound(records, binder))
        most = count * len(first)
        fewest = most - len(first) + 1  # A loader's last batch may hold as little as one sample.
        available = count if fewest == most else None
        cap = self._cap()
        if not cap or cap >= most:
            selection = Selection(itertools.islice(samples, self.limit or None), available, available)
        else:
            chosen = self._chosen(max(fewest, cap))
            selection = Selection(_at(samples, chosen), available, len(chosen))
        return _in_batches(selection, first[0], binder)

    def _cap(self) -> int | None:
        """A stream is read whole by default, since its state may take long to build up."""
        return self.limit if self.limit is not None or self.in_stream else self.default_limit

    def _chosen(self, count: int) -> Sequence[int]:
        """One position at random from each of equal parts. A stream cannot skip samples, so it is cut short instead."""
        cap = self._cap() or count
        if cap >= count or self.in_stream:
            return range(min(count, cap))
        edges = np.arange(cap + 1) * count // cap
        return np.random.default_rng(self.seed).integers(edges[:-1], edges[1:]).tolist()

    def _read(self, records: Records, row: int) -> Record | None:
        return next(self._readable([_attempt(records, row)]), None)

    def _read_all(self, records: Records, rows: Iterable[int]) -> Iterator[Record]:
        """Photos and audio are slow to decode, and are the only records that may be read on several threads."""
        mapper = map_ahead if records.suspect else map
        return self._readable(mapper(lambda row: _attempt(records, row), rows))

    def _readable(self, attempts: Iterable[Record | str]) -> Iterator[Record]:
        for attempt in attempts:
            if isinstance(attempt, Record):
                yield attempt
            else:
                self.on_unreadable(attempt)

    def _bound(self, records: Iterable[Record], binder: Binder) -> Iterator[Sample]:
        for record in records:
            yield from self._bind(record, binder)

    def _bind(self, record: Record, binder: Binder) -> list[Sample]:
        samples = binder.bind(record)
        if self.in_stream is None and samples:
            self.in_stream = len(samples[0].calls) == 1 and not is_sequence(record)
        return samples


def _in_batches(selection: Selection, first: Sample, binder: Binder) -> Selection:
    """With counts of whole batches, if single samples will be stacked for a model whose batch size is fixed."""
    size = rows_wanted(first, binder.program.entries)
    available = selection.available and selection.available // size
    expected = selection.expected and selection.expected // size
    return replace(selection, available=available, expected=expected)


def _attempt(records: Records, row: int) -> Record | str:
    """The record, or why it cannot be read. Threads hand the reason back, so that warnings keep the files' order."""
    try:
        return records.read(row)
    except Unreadable as error:
        return str(error)


def _at(samples: Iterator[Sample], positions: Iterable[int]) -> Iterator[Sample]:
    """The samples at these rising positions."""
    passed = 0
    for position in positions:
        skipped = position - passed
        yield from itertools.islice(samples, skipped, skipped + 1)
        passed = position + 1
