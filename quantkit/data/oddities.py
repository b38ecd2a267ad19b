"""Signs that samples were prepared wrongly."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from quantkit.errors import Kind, Notice, concerning
from quantkit.kernels import Array
from quantkit.runtime.program import Sample

# A smaller input may be a setting, such as a sample rate, which is rightly constant.
_MIN_VALUES = 4
# About where Pillow starts to warn. Such a photo takes seconds and a quarter of a gigabyte to decode.
HUGE_PIXELS = 89_000_000


class Oddities:
    """Watches the samples as they pass, and afterwards says what was odd about them."""

    def __init__(self) -> None:
        self._seen = 0
        self._first: list[Array] = []
        self._all_alike = True
        self._constant: list[str] = []
        self._huge: list[str] = []
        self._labelled_entries: set[int] = set()
        self._unlabelled: Counter[int] = Counter()
        """By entry point, since only some of a model's may have labels."""
        self._first_unlabelled: dict[int, str] = {}

    def see(self, sample: Sample) -> None:
        """Take note of one sample."""
        values = list(sample.arrays())
        if not self._seen:
            self._first = values
        elif self._all_alike:
            self._all_alike = len(self._first) == len(values) and all(map(np.array_equal, self._first, values))
        self._seen += 1
        large = [value for value in values if value.size >= _MIN_VALUES]
        if large and all(map(_is_constant, large)):
            self._constant.append(sample.name)
        if sample.label is not None or sample.transcript is not None:
            self._labelled_entries.add(sample.entry)
        if any(sample.missing_labels):
            self._unlabelled[sample.entry] += sum(sample.missing_labels)
            self._first_unlabelled.setdefault(sample.entry, sample.name)
        for photo in sample.photos:
            if math.prod(photo.placement.photo_size) > HUGE_PIXELS:
                self._huge.append(photo.path.name)

    def warnings(self) -> Iterator[Notice]:
        if self._constant:
            text = f"{len(self._constant)} of {self._seen} samples are constant. Check that they are real data."
            yield Notice(Kind.SAMPLES, text + concerning(self._constant))
        elif self._seen > 1 and self._all_alike and self._first:
            text = f"All {self._seen} samples are the same. Give varied ones, like those the model will meet."
            yield Notice(Kind.SAMPLES, text)
        if entries := sorted(self._labelled_entries & self._unlabelled.keys()):
            count = sum(self._unlabelled[entry] for entry in entries)
            text = f"{count} sample(s) have no label, and are left out of the scores against labels."
            yield Notice(Kind.LABELS, text + concerning([self._first_unlabelled[entries[0]]], count))
        if self._huge:
            size = f"{len(self._huge)} photo(s) have more than {HUGE_PIXELS // 10**6} million pixels."
            text = f"{size} They were used, but smaller copies would be far quicker to read."
            yield Notice(Kind.SAMPLES, text + concerning(self._huge))


def _is_constant(value: Array) -> bool:
    first = value.flat[0]
    return bool(first == value.flat[-1] and (value == first).all())  # The first test spares most samples the second.
