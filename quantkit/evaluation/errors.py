"""The error of each output, over many samples."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from quantkit.calibration.runtime.program import Entry
from quantkit.calibration.runtime.runner import Outputs
from quantkit.kernels.measures import DECIBEL_LIMIT, ErrorSums
from quantkit.results.comparison import OutputError

Key = tuple[int, int]
"""An entry point, and a position among its outputs."""


class OutputErrors:
    """The error of each output, over every call of the samples seen so far."""

    def __init__(self, entries: tuple[Entry, ...]) -> None:
        self._entries = entries
        self.sums: dict[Key, ErrorSums] = defaultdict(ErrorSums)
        self._not_finite: Counter[Key] = Counter()
        self._identical: Counter[Key] = Counter()

    def add(self, entry: int, expected: Outputs, actual: Outputs) -> dict[int, float]:
        """Returns the squared error that the sample added to each output."""
        added: dict[int, float] = defaultdict(float)
        for wanted, got in zip(expected, actual, strict=True):
            for position, (first, second) in enumerate(zip(wanted, got, strict=True)):
                if first.dtype.kind not in "biuf" or second.dtype.kind not in "biuf":
                    continue
                sums = self.sums[entry, position]
                noise, unusable = sums.noise, sums.unusable
                sums.add(first, second)
                added[position] += sums.noise - noise
                if first.shape != second.shape:
                    continue
                if sums.unusable > unusable:
                    self._not_finite[entry, position] += 1
                    added[position] = np.inf
                if first.dtype.kind != "f":
                    self._identical[entry, position] += int((first == second).sum())
        return added

    def name(self, entry: int, position: int) -> str:
        prefix = f"{self._entries[entry].signature}/" if len(self._entries) > 1 else ""
        return prefix + self._entries[entry].outputs[position].name

    def by_output(self) -> tuple[OutputError, ...]:
        return tuple(map(self._error, sorted(self.sums)))

    def _error(self, key: Key) -> OutputError:
        sums = self.sums[key]
        # One NaN is an error without bound, however good the other samples are.
        sqnr_db = -DECIBEL_LIMIT if self._not_finite[key] else sums.sqnr_db
        identical = 100 * self._identical[key] / sums.count if key in self._identical and sums.count else None
        return OutputError(self.name(*key), sqnr_db, sums.cosine, sums.largest_error, identical)

    def judged(self) -> list[Key]:
        """The outputs whose SQNR says something: the real-valued ones, if there are any."""
        keys = [key for key, sums in sorted(self.sums.items()) if sums.count or sums.unusable]
        return [key for key in keys if key not in self._identical] or keys

    @property
    def worst_sqnr_db(self) -> float:
        return min((self._error(key).sqnr_db for key in self.judged()), default=DECIBEL_LIMIT)

    def warnings(self) -> Iterator[str]:
        for key, sums in sorted(self.sums.items()):
            name = self.name(*key)
            if count := self._not_finite[key]:
                yield f"In {count} call(s) the output {name} was NaN or infinite in the quantized model only."
            if count := sums.unusable - self._not_finite[key]:
                yield f"In {count} call(s) the output {name} had another shape, so those were not compared."
            if not sums.count and not sums.unusable:
                yield f"The float model's output {name} was always empty or not finite, so it was not compared."
