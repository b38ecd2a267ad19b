"""The error of each output on each sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from quantkit.calibration.runtime.program import Entry
from quantkit.calibration.runtime.runner import Outputs
from quantkit.calibration.runtime.sample import Sample
from quantkit.kernels import Array
from quantkit.kernels.measures import WORST_RATIO, ErrorSums, error_sums, worst_db

Key = tuple[int, int]
"""An entry point, and a position among its outputs."""


def is_numeric(value: Array) -> bool:
    return value.dtype.kind in "biuf"


class Columns:
    """The outputs of all entry points, numbered in one series."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries
        self.keys = [(number, place) for number, entry in enumerate(entries) for place in range(len(entry.outputs))]
        self.numbers = {key: column for column, key in enumerate(self.keys)}
        ports = [port for entry in entries for port in entry.outputs]
        real = np.array([bool(port.scale) or port.dtype.startswith("float") for port in ports], bool)
        # The distance between two indices means little, so those count only in a model that gives nothing else.
        self.judged: Array = real if real.any() else ~real

    def name(self, key: Key) -> str:
        entry = self._entries[key[0]]
        prefix = f"{entry.signature}/" if len(self._entries) > 1 else ""
        return prefix + entry.outputs[key[1]].name

    def measure(self, sample: Sample, expected: Outputs, actual: Outputs) -> Array:
        """The ErrorSums of one sample, over all its calls, as [field, column]."""
        sums = np.zeros((len(ErrorSums._fields), len(self.keys)))
        for call, wanted, got in zip(sample.calls, expected, actual, strict=True):
            for place, pair in enumerate(zip(wanted, got, strict=True)):
                if all(map(is_numeric, pair)):
                    sums[:, self.numbers[call.entry, place]] += error_sums(*pair)
        return sums


@dataclass(frozen=True, eq=False)
class Errors:
    """What one model did on some samples. Each sample keeps its row, since a few often make most of the error."""

    columns: Columns
    table: Array
    """[sample, field of ErrorSums, column]"""

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, samples: slice | Array) -> "Errors":
        return replace(self, table=self.table[samples])

    def joined(self, other: "Errors") -> "Errors":
        """With the rows of more samples."""
        return replace(self, table=np.concatenate([self.table, other.table]))

    @cached_property
    def by_sample(self) -> ErrorSums:
        """Each field is [sample, column]."""
        return ErrorSums(*self.table.swapaxes(0, 1))

    @cached_property
    def total(self) -> ErrorSums:
        """Each field is [column]."""
        return ErrorSums(*self.table.sum(axis=0))

    def of(self, key: Key) -> ErrorSums:
        return ErrorSums(*(float(field[self.columns.numbers[key]]) for field in self.total))

    @property
    def ratios(self) -> Array:
        """Noise over signal for each column; 0 for those that are not judged."""
        return self.total.noise_ratio * self.columns.judged

    def shares(self, scale: Array | None = None) -> Array:
        """[sample, column]: what each sample adds to `ratios`, or to ratios over another signal than its own."""
        noise = self.by_sample.noise / (self.total.scale if scale is None else scale)
        return np.where(self.by_sample.not_finite > 0, WORST_RATIO, noise) * self.columns.judged

    @property
    def sqnr_db(self) -> float:
        """Of the worst output."""
        return worst_db(self.ratios)

    @property
    def mean_ratio(self) -> float:
        """Noise over signal, averaged over the outputs that ran. The worst counts most, and none is ignored."""
        ran = self.columns.judged & (self.total.values + self.total.other_shape > 0)
        return float(self.ratios[ran].mean()) if ran.any() else 0.0
