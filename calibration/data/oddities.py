"""Signs that samples were prepared wrongly."""

import numpy as np

from quantkit.calibration.runtime.sample import Sample
from quantkit.errors import listed

_FEWEST_VALUES = 4
_NAMES_SHOWN = 3


class Oddities:
    def __init__(self) -> None:
        self._seen = 0
        self._first: Sample | None = None
        self._all_alike = True
        self._constant = 0
        self._constant_names: list[str] = []

    def see(self, sample: Sample) -> None:
        self._seen += 1
        values = list(sample.arrays())
        if self._first is None:
            self._first = sample
        elif self._all_alike:
            first = list(self._first.arrays())
            self._all_alike = len(first) == len(values) and all(map(np.array_equal, first, values))
        large = [value for value in values if value.size >= _FEWEST_VALUES]
        if large and all(value.flat[0] == value.flat[-1] and (value == value.flat[0]).all() for value in large):
            self._constant += 1
            self._constant_names = [*self._constant_names, sample.name][:_NAMES_SHOWN]

    def warnings(self) -> list[str]:
        if self._constant:
            return [
                f"{self._constant} of {self._seen} samples are constant, such as {listed(self._constant_names)}. "
                "Check that they are real data."
            ]
        if self._seen > 1 and self._all_alike and self._first and self._first.calls[0].inputs:
            return [f"All {self._seen} samples are the same. Give varied ones, like those the model will meet."]
        return []
