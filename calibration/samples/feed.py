"""The samples of one command: read lazily, once, and checked against the model."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.calibration.errors import QuantkitError, listed
from quantkit.calibration.running.program import Program
from quantkit.calibration.samples.binding import bind
from quantkit.calibration.samples.sample import Record, Records, Sample
from quantkit.calibration.samples.sources import open_sources

STATE_MODES = ("carry", "reset")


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
    ) -> None:
        if state not in (None, *STATE_MODES):
            raise QuantkitError(f"state must be one of {listed(STATE_MODES)}, not {state!r}.")
        if limit is not None and limit < 0:
            raise QuantkitError(f"samples must be a count, or 0 for all, not {limit}.")
        self._program, self._state, self._seed = program, state, seed
        self._carried = program.state == "variables" or any(entry.feedback for entry in program.entries)
        self._stateful = self._carried or program.state != "none"
        self._limit, self._default_limit = limit, default_limit
        self._files = ExitStack()
        self.warnings: list[str] = []
        self.used = 0
        with self._files:
            self._sources = open_sources(data, program.entries, self._files)
            self._files = self._files.pop_all()
        counts = [records.count for _, records in self._sources if isinstance(records, Records)]
        known = len(counts) == len(self._sources)
        self.available = sum(counts) if known else None
        cap = default_limit if limit is None else limit
        self.expected = sum(min(count, cap or count) for count in counts) if known else None

    def __iter__(self) -> Iterator[Sample]:
        with self._files:
            in_stream = None
            for sample in self._bound():
                if in_stream is None:
                    in_stream = self._is_stream(sample)
                yield replace(sample, in_stream=True, continues=self.used > 0) if in_stream else sample
                self.used += 1
        if not self.used:
            raise QuantkitError("There are no samples in the data. Give at least one; a hundred or more is better.")

    def _is_stream(self, first: Sample) -> bool:
        if self._state is not None:
            return self._stateful and self._state == "carry"
        return self._carried and len(first.calls) == 1

    def _bound(self) -> Iterator[Sample]:
        for number, records in self._sources:
            for record in self._chosen(records):
                entry, record = self._addressed(record, number)
                yield from bind(record, self._program.entries[entry], entry, self._stateful)

    def _chosen(self, records: Iterable[Record]) -> Iterator[Record]:
        """An even, seeded subset. A stream cannot skip samples, so it is cut short instead."""
        contiguous = self._state == "carry" or (self._carried and self._state is None)
        if not isinstance(records, Records):
            for position, record in enumerate(records):
                yield record
                if position + 1 == self._limit:
                    return
            return
        limit = self._limit if self._limit is not None or contiguous else self._default_limit
        rows: Iterable[int] = range(min(records.count, limit or records.count))
        if limit and limit < records.count and not contiguous:
            edges = np.arange(limit + 1) * records.count // limit
            rows = np.random.default_rng(self._seed).integers(edges[:-1], edges[1:]).tolist()
        yield from (record for record in map(records.read, rows) if record is not None)

    def _addressed(self, record: Record, number: int | None) -> tuple[int, Record]:
        """The entry point of a record, which may be a (signature, inputs) pair as TFLiteConverter takes them."""
        entries, value = self._program.entries, record.value
        signatures = [entry.signature for entry in entries]
        if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str):
            if value[0] not in signatures and signatures != [None]:
                raise QuantkitError(
                    f"{record.name} is for the signature {value[0]}; the model has {listed(signatures)}."
                )
            return signatures.index(value[0]) if value[0] in signatures else 0, replace(record, value=value[1])
        if number is not None:
            return number, record
        if isinstance(value, Mapping):
            given = set(value) - {"labels"}
            matches = [n for n, entry in enumerate(entries) if given == {port.name for port in entry.inputs}]
            if len(matches) == 1:
                return matches[0], record
        raise QuantkitError(
            f"The model has the signatures {listed(signatures)}. Say which one the samples are for: "
            "--data SIGNATURE/=PATH for each, or in Python a dict by signature."
        )
