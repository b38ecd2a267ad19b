"""The samples of one command: read lazily, once, and checked against the model."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantkit.calibration.data import batches
from quantkit.calibration.data.ahead import map_ahead
from quantkit.calibration.data.binding import Misfit, Target, bind, bind_sequence
from quantkit.calibration.data.oddities import Oddities
from quantkit.calibration.data.options import Samples
from quantkit.calibration.data.reading import Reading, is_stateful
from quantkit.calibration.data.records import Calls, Record, Records, Stream, Unreadable
from quantkit.calibration.data.signatures import addressed, is_addressed
from quantkit.calibration.data.sources import Source, open_sources
from quantkit.calibration.runtime.program import Program
from quantkit.calibration.runtime.sample import Sample
from quantkit.errors import QuantkitError, listed

STATE_MODES = ("carry", "reset")


@dataclass(frozen=True)
class _Selection:
    """The samples that will be taken from one source."""

    samples: Iterator[Sample]
    available: int | None
    expected: int | None


class Feed:
    """Iterate it once. Afterwards it knows how many samples it gave, and what was odd about them."""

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
    ) -> None:
        if state not in (None, *STATE_MODES):
            raise QuantkitError(f"state must be one of {listed(STATE_MODES)}, not {state!r}.")
        if limit is not None and limit < 0:
            raise QuantkitError(f"samples must be a count, or 0 for all, not {limit}.")
        for entry in program.entries:
            for port in entry.inputs:
                port.check_feedable()
        self._program, self._seed = program, seed
        self._limit, self._default_limit = limit, default_limit
        self._stateful = is_stateful(program)
        carried = program.state == "variables" or any(entry.feedback for entry in program.entries)
        # None until the first sample shows whether it is a sequence.
        self._in_stream = None if carried and state is None else self._stateful and state == "carry"
        self._unreadable: dict[str, None] = {}
        self.warnings: list[str] = []
        self.used = 0
        with ExitStack() as files:
            number = 0 if len(program.entries) == 1 else None
            reading = Reading(Samples(None).around(data), program, files, self._warn, number, annotated=annotated)
            sources = open_sources(reading)
            self._selections = [self._select(source) for source in sources]
            self._files = files.pop_all()
        self.available = _total([selection.available for selection in self._selections])
        self.expected = _total([selection.expected for selection in self._selections])

    def __iter__(self) -> Iterator[Sample]:
        oddities = Oddities()
        with self._files:
            for selection in self._selections:
                for sample in batches.filled(selection.samples, self._program.entries, self._warn):
                    oddities.see(sample)
                    self.used += 1
                    yield replace(sample, in_stream=True, continues=self.used > 1) if self._in_stream else sample
        if self._unreadable:
            left_out = (
                f"{len(self._unreadable)} file(s) could not be read and were left out: {listed(self._unreadable)}."
            )
            if not self.used:
                raise QuantkitError(f"There are no samples: {left_out} Replace them.")
            self._warn(left_out)
        if not self.used:
            raise QuantkitError("There are no samples in the data. Give at least one; a hundred or more is better.")
        self.warnings += oddities.warnings()

    def _warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def _select(self, source: Source) -> _Selection:
        records = source.records
        if isinstance(records, Records):
            return self._select_rows(source, records)
        if records.count is not None:
            return self._select_in_passing(source, records, records.count)
        limit = self._limit or (self._default_limit if records.endless else None)
        if records.endless and not limit:
            raise QuantkitError("The data set repeats for ever. Give a number of samples, or leave out repeat().")
        return _Selection(itertools.islice(self._bound(source, records.records), limit), None, None)

    def _select_rows(self, source: Source, records: Records) -> _Selection:
        rows: Sequence[int] = range(records.count)
        head = next((record for row in rows if (record := self._read(records, row))), None)
        first = self._bind(source, head) if head else []
        if not first:
            return _Selection(iter(()), 0, 0)
        if len(first) > 1:
            count = sum(1 for _ in self._bound(source, self._each(records, rows)))
            samples = _at(self._bound(source, self._each(records, rows)), chosen := self._chosen(count))
            return self._selection(samples, first[0], count, len(chosen))
        if records.suspect and len(self._chosen(len(rows))) < len(rows):
            # Broken files must go before the choice is made, or they would shift it.
            rows = [row for row in rows if not records.suspect(row) or self._read(records, row)]
        chosen = self._chosen(len(rows))
        samples = self._bound(source, self._each(records, (rows[position] for position in chosen)))
        return self._selection(itertools.islice(samples, self._limit or None), first[0], len(rows), len(chosen))

    def _select_in_passing(self, source: Source, stream: Stream, count: int) -> _Selection:
        head = next(stream.records, None)
        first = self._bind(source, head) if head else []
        if not first:
            return _Selection(iter(()), 0, 0)
        samples = itertools.chain(first, self._bound(source, stream.records))
        # All that is sure of a loader's last batch is that it holds a sample.
        fewest, most = (count - 1) * len(first) + 1, count * len(first)
        if not (cap := self._cap()) or cap >= most:
            known = count if fewest == most else None
            return self._selection(itertools.islice(samples, self._limit or None), first[0], known, known)
        chosen = self._chosen(max(fewest, cap))
        return self._selection(_at(samples, chosen), first[0], count if fewest == most else None, len(chosen))

    def _selection(
        self, samples: Iterator[Sample], first: Sample, available: int | None, expected: int | None
    ) -> _Selection:
        rows = batches.rows_wanted(first, self._program.entries)
        return _Selection(samples, available and available // rows, expected and expected // rows)

    def _cap(self) -> int | None:
        return self._limit if self._limit is not None or self._in_stream else self._default_limit

    def _chosen(self, count: int) -> Sequence[int]:
        """An even, seeded subset. A stream cannot skip samples, so it is cut short instead."""
        cap = self._cap()
        if not cap or cap >= count or self._in_stream:
            return range(min(count, cap or count))
        edges = np.arange(cap + 1) * count // cap
        return np.random.default_rng(self._seed).integers(edges[:-1], edges[1:]).tolist()

    def _read(self, records: Records, row: int) -> Record | None:
        return next(self._readable([_attempt(records, row)]), None)

    def _each(self, records: Records, rows: Iterable[int]) -> Iterator[Record]:
        return self._readable((map_ahead if records.suspect else map)(lambda row: _attempt(records, row), rows))

    def _readable(self, attempts: Iterable[Record | str]) -> Iterator[Record]:
        for attempt in attempts:
            if isinstance(attempt, Record):
                yield attempt
            else:
                self._unreadable[attempt] = None

    def _bound(self, source: Source, records: Iterable[Record]) -> Iterator[Sample]:
        return (sample for record in records for sample in self._bind(source, record))

    def _bind(self, source: Source, record: Record) -> list[Sample]:
        number, value = source.number, record.value
        if is_addressed(value) or not isinstance(value, Calls):
            number, value = addressed(value, number, self._program, record.name)
        if isinstance(value, Calls):
            samples = [self._bind_calls(source, number, value, record)]
        else:
            assert number is not None
            samples = self._bind_arrays(self._target(source, number), replace(record, value=value))
        if self._in_stream is None:
            self._in_stream = len(samples[0].calls) == 1 and not isinstance(value, Calls)
        return samples

    def _target(self, source: Source, number: int) -> Target:
        return Target(
            number, self._program.entries[number], self._stateful, source.classes, source.normalizations, self._warn
        )

    def _bind_calls(self, source: Source, default: int | None, calls: Calls, record: Record) -> Sample:
        steps = []
        for call in calls.calls:
            number, inputs = addressed(call, default, self._program, record.name)
            steps.append((self._target(source, number), inputs))
        return bind_sequence(steps, calls.label if record.label is None else record.label, record)

    def _bind_arrays(self, target: Target, record: Record) -> list[Sample]:
        try:
            return bind(record, target)
        except Misfit:
            if batches.fixed_batch(target.entry) > 1 and not self._stateful:
                with suppress(Misfit):
                    return bind(record, replace(target, entry=batches.one_at_a_time(target.entry)))
            raise


def _attempt(records: Records, row: int) -> Record | str:
    try:
        return records.read(row)
    except Unreadable as error:
        return str(error)


def _at(samples: Iterator[Sample], positions: Iterable[int]) -> Iterator[Sample]:
    passed = 0
    for position in positions:
        yield from itertools.islice(samples, position - passed, position - passed + 1)
        passed = position + 1


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(count or 0 for count in counts)
