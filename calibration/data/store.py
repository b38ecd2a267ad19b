"""A bounded subset of a stream of samples, kept on disk for the steps that read samples again."""

import hashlib
import heapq
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quantkit.calibration.runtime.sample import Call, Sample
from quantkit.calibration.runtime.worker import wire

# A stream is kept as sequences of this many calls, each of which then starts from the initial state.
_STREAM_PIECE = 32
_MEMORY_BYTES = 32 << 20


@dataclass(frozen=True)
class Kept:
    sample: Sample
    spilled_to: Path | None = None

    def load(self) -> Sample:
        if self.spilled_to is None:
            return self.sample
        with self.spilled_to.open("rb") as file:
            return replace(self.sample, calls=tuple(Call(*call) for call in wire.receive(file)))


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

    def of_entry(self, entry: int) -> "Subset":
        """The samples that call this entry point. They stay whole, since their other calls make its state."""
        return Subset([item for item in self.items if entry in item.sample.entries])


class Store:
    """Keeps the samples whose seeded content hashes are lowest, so that their order of arrival does not matter."""

    def __init__(self, capacity: int, seed: int, new_file: Callable[[], Path]) -> None:
        self._capacity, self._seed, self._new_file = capacity, seed, new_file
        self._heaps: dict[int, list[tuple[int, int, Kept]]] = defaultdict(list)
        self._arrivals = 0
        self._in_memory = 0

    def passing(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Hand every sample on, keeping some."""
        piece: Sample | None = None
        for sample in samples:
            if piece is not None and (piece.entry != sample.entry or len(piece.calls) >= _STREAM_PIECE):
                self._offer(piece)
                piece = None
            if sample.in_stream:
                calls = (*piece.calls, *sample.calls) if piece else sample.calls
                piece = replace(sample, calls=calls, in_stream=False, continues=False)
            else:
                self._offer(sample)
            yield sample
        if piece is not None:
            self._offer(piece)

    def _offer(self, sample: Sample) -> None:
        checksum = 0
        for value in sample.arrays():
            checksum = zlib.crc32(np.ascontiguousarray(value).data, checksum)
        rank = int.from_bytes(hashlib.blake2s(f"{self._seed}:{checksum}".encode(), digest_size=8).digest())
        heap = self._heaps[sample.entry]
        if len(heap) == self._capacity:
            if rank >= -heap[0][0]:
                return
            self._drop(heapq.heappop(heap)[2])
        self._arrivals += 1
        heapq.heappush(heap, (-rank, self._arrivals, self._keep(sample)))

    def _keep(self, sample: Sample) -> Kept:
        if self._in_memory + sample.nbytes <= _MEMORY_BYTES:
            self._in_memory += sample.nbytes
            return Kept(sample)
        path = self._new_file()
        with path.open("wb") as file:
            wire.send(file, sample.message["calls"])
        return Kept(replace(sample, calls=tuple(Call(call.entry, ()) for call in sample.calls)), path)

    def _drop(self, kept: Kept) -> None:
        self._in_memory -= kept.sample.nbytes
        if kept.spilled_to:
            kept.spilled_to.unlink()

    def subset(self) -> Subset:
        """What was kept, shuffled, with the entry points taking turns."""
        ranked = [
            (place, entry, kept)
            for entry, heap in self._heaps.items()
            for place, (_, _, kept) in enumerate(sorted(heap, reverse=True))
        ]
        return Subset([kept for _, _, kept in sorted(ranked, key=lambda item: item[:2])])
