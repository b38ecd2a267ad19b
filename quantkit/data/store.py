"""A bounded subset of a stream of samples, kept in memory or on disk for the steps that read samples again."""

import hashlib
import heapq
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quantkit.runtime.program import Call, Sample
from quantkit.runtime.worker import wire

# A stream is kept as sequences of this many calls, each of which then starts from the initial state. Longer pieces
# let more state build up, and shorter ones give more independent samples to fit and to hold out.
_STREAM_PIECE = 32
# Samples past this many bytes wait on disk, where reading one back costs far less than running the model on it.
_MEMORY_BYTES = 32 << 20
_MAX_COLOURS = 4


@dataclass(frozen=True, eq=False)
class Kept:
    """A sample whose inputs may be on disk. Its name, labels and entry points are always at hand in `sample`."""

    sample: Sample
    spilled_to: Path | None = None

    def load(self) -> Sample:
        if self.spilled_to is None:
            return self.sample
        with self.spilled_to.open("rb") as file:
            calls = tuple(Call(*call) for call in wire.receive(file))
        return replace(self.sample, calls=calls)


@dataclass(frozen=True)
class Subset:
    """Samples that can be read any number of times."""

    items: Sequence[Kept] = ()

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Sample]:
        return (item.load() for item in self.items)

    def __getitem__(self, part: slice) -> "Subset":
        return Subset(self.items[part])

    def __add__(self, other: "Subset") -> "Subset":
        return Subset([*self.items, *other.items])

    @property
    def labelled(self) -> bool:
        return any(item.sample.labelled for item in self.items)

    def of_entry(self, entry: int) -> "Subset":
        """The samples that call this entry point. They stay whole, since their other calls make its state."""
        return Subset([item for item in self.items if entry in item.sample.entries])


class Shelf:
    """Keeps samples in memory while they are small, and on disk after that."""

    def __init__(self, new_file: Callable[[], Path]) -> None:
        self._new_file = new_file
        self._bytes_in_memory = 0

    def keep(self, sample: Sample) -> Kept:
        if self._bytes_in_memory + sample.nbytes <= _MEMORY_BYTES:
            self._bytes_in_memory += sample.nbytes
            return Kept(sample)
        path = self._new_file()
        with path.open("wb") as file:
            wire.send(file, sample.message["calls"])
        without_inputs = tuple(Call(call.entry, ()) for call in sample.calls)
        return Kept(replace(sample, calls=without_inputs), path)

    def drop(self, kept: Kept) -> None:
        self._bytes_in_memory -= kept.sample.nbytes
        if kept.spilled_to:
            kept.spilled_to.unlink()


class _Ranked(NamedTuple):
    """An item of a heap, whose first item is the next to be dropped."""

    negated_hash: int
    arrival: int
    """Tells equal samples apart, so that the heap never compares the samples themselves."""
    kept: Kept


class Store:
    """Keeps the samples whose seeded content hashes are lowest, so that their order of arrival does not matter.

    `capacity` is for each entry point. A sample counts for the one that it calls last. Of those, the `hold_back` that
    rank first are not handed on, unless later ones push them out of that rank.

    No call can be taken out of a stream, since the state runs through it. So with `hide_every`, every such piece of it
    ranks first, and its calls are handed on as not to be observed.
    """

    def __init__(
        self,
        capacity: int,
        seed: int,
        new_file: Callable[[], Path],
        hold_back: int = 0,
        hide_every: int = 0,
        max_hidden: int = 0,
    ) -> None:
        self._capacity = capacity
        # A sample must be handed on before it is dropped.
        self._hold_back = min(hold_back, capacity - 1)
        self._waiting: dict[int, list[_Ranked]] = defaultdict(list)
        self._seed = seed
        self._shelf = Shelf(new_file)
        self._heaps: dict[int, list[_Ranked]] = defaultdict(list)
        self._arrivals = 0
        self._hide_every = hide_every
        self._max_hidden = max_hidden
        self.counts: Counter[int] = Counter()
        """How many samples, or pieces of a stream, each entry point has had."""
        self.hidden: Counter[int] = Counter()

    def passing(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Hand every sample on, keeping some. Those of a stream are first joined into sequences."""
        piece: Sample | None = None
        for sample in samples:
            if piece is not None and (piece.entry != sample.entry or len(piece.calls) >= _STREAM_PIECE):
                self._offer(piece, self._is_hidden(piece.entry))
                piece = None
            if sample.in_stream:
                earlier_calls = piece.calls if piece else ()
                piece = replace(sample, calls=earlier_calls + sample.calls, in_stream=False, continues=False)
                yield replace(sample, observed=False) if self._is_hidden(sample.entry) else sample
            elif (ranked := self._offer(sample)) and self._hold_back:
                yield from self._no_longer_waiting(ranked)
            else:
                yield sample
        if piece is not None:
            self._offer(piece, self._is_hidden(piece.entry))

    def _is_hidden(self, entry: int) -> bool:
        """Of the piece that is being joined."""
        number = self.counts[entry] + 1
        return 0 < number <= self._hide_every * self._max_hidden and number % self._hide_every == 0

    def _no_longer_waiting(self, ranked: _Ranked) -> Iterator[Sample]:
        waiting = self._waiting[ranked.kept.sample.entry]
        heapq.heappush(waiting, ranked)
        if len(waiting) > self._hold_back:
            yield heapq.heappop(waiting).kept.load()

    def held_back(self) -> Subset:
        """The samples that were not handed on."""
        return Subset([ranked.kept for waiting in self._waiting.values() for ranked in sorted(waiting)])

    def subset(self) -> Subset:
        """What was kept, shuffled, with the entry points taking turns so that any slice holds some of each."""
        by_turn: dict[tuple[int, int], Kept] = {}
        for entry, heap in self._heaps.items():
            for turn, ranked in enumerate(sorted(heap, reverse=True)):
                by_turn[turn, entry] = ranked.kept
        return Subset([by_turn[key] for key in sorted(by_turn)])

    def _offer(self, sample: Sample, ranks_first: bool = False) -> _Ranked | None:
        """Keep the sample if there is room, or if its hash is lower than the highest one that is kept."""
        self.counts[sample.entry] += 1
        self.hidden[sample.entry] += ranks_first
        negated_hash = self.counts[sample.entry] if ranks_first else -self._hash(sample)
        heap = self._heaps[sample.entry]
        if len(heap) == self._capacity:
            if negated_hash <= heap[0].negated_hash:
                return None
            self._shelf.drop(heapq.heappop(heap).kept)
        self._arrivals += 1
        ranked = _Ranked(negated_hash, self._arrivals, self._shelf.keep(sample))
        heapq.heappush(heap, ranked)
        return ranked

    def _hash(self, sample: Sample) -> int:
        """A quick checksum of the inputs, mixed with the seed by a real hash."""
        checksum = 0
        for value in sample.arrays():
            # A network is then fitted to the same photos, whether its converter put their channels first or last.
            has_channels_first = value.ndim == 4 and value.shape[1] <= _MAX_COLOURS < value.shape[3]
            pixels = np.moveaxis(value, 1, 3) if has_channels_first else value
            checksum = zlib.crc32(np.ascontiguousarray(pixels).data, checksum)
        digest = hashlib.blake2s(f"{self._seed}:{checksum}".encode(), digest_size=8).digest()
        return int.from_bytes(digest)
