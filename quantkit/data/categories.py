"""Which category of a set of labels each of a detector's classes stands for."""

from dataclasses import dataclass

import numpy as np

from quantkit.data.class_lookup import loose_name
from quantkit.errors import QuantkitError
from quantkit.kernels import Array

# COCO numbers its 80 categories from 1 to 90, with gaps for those that it never labelled.
_COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_COCO_COUNTS = {80: _COCO_IDS, 81: [-1, *_COCO_IDS], 90: list(range(1, 91)), 91: list(range(91))}
# More classes than any detector has, for when neither the model nor the labels tell their number.
_ANY_CLASS_COUNT = 1 << 16


@dataclass(frozen=True, eq=False)
class CategoryList:
    """The categories of one set of labels, beside the model's classes."""

    names: dict[int, str]
    """By category id. Empty if the labels only number them."""
    class_names: dict[int, str]
    """By the model's class index. Empty if they are not known."""
    source: str

    def numberings(self, count: int | None) -> list[Array]:
        """Each way to give a model's classes their category ids, or -1. `count` is None if the model hides it.

        There is one if the count settles it. Otherwise the likeliest comes first, and the model's answers must decide.
        """
        if not self.names:
            return [np.arange(count or _ANY_CLASS_COUNT)]
        if count and (settled := self._numbering(count)):
            return [np.array(settled)]
        ids = sorted(self.names)
        # Ids with gaps are a part of a larger set, such as COCO, which the model may have in full.
        has_gaps = ids[-1] - ids[0] >= len(ids)
        found = [] if count else [self._numbering(one) for one in (None, *self._likely_counts())]
        if has_gaps:
            found += [self._known(coco_ids) for size, coco_ids in _COCO_COUNTS.items() if count in (None, size)]
        if has_gaps and count and count > ids[-1]:
            found += [self._known(list(range(first, first + count))) for first in (1, 0)]
        if not any(found):
            raise QuantkitError(
                f"The model has {count} classes and {self.source} has {len(self.names)} categories, so they cannot "
                "be paired. Give --class-names with the categories' names in the order of the model's classes."
            )
        return [np.array(numbering) for numbering in dict.fromkeys(map(tuple, found)) if numbering]

    def _likely_counts(self) -> list[int]:
        """The numbers of classes that a model for these labels could have, with and without a background class."""
        listed = max(self.class_names, default=-1) + 1
        highest = max(self.names)
        counts = (listed, listed - 1, len(self.names), len(self.names) + 1, highest, highest + 1, *_COCO_COUNTS)
        return [count for count in counts if 0 < count <= _ANY_CLASS_COUNT]

    def _numbering(self, count: int | None) -> list[int]:
        """By the classes' names, or else by their number. Empty if neither fits."""
        by_name = self._by_name(count)
        count = count or len(by_name) or len(self.names)
        by_count = self._by_count(count)
        # Names such as "motorbike" and "motorcycle" differ between lists. Where all the names that do match agree
        # with the numbering, the numbering settles the rest.
        agree = len(by_name) == len(by_count) and all(a in (-1, b) for a, b in zip(by_name, by_count, strict=True))
        return self._known(by_name if max(by_name, default=-1) >= 0 and not agree else by_count)

    def _known(self, ids: list[int]) -> list[int]:
        return [category if category in self.names else -1 for category in ids]

    def _by_name(self, count: int | None) -> list[int]:
        """Empty if the model's classes have no names, or not as many as it has classes."""
        ids = {loose_name(name): category for category, name in self.names.items()}
        listed = max(self.class_names, default=-1) + 1
        found = [ids.get(loose_name(self.class_names.get(index, "")), -1) for index in range(listed)]
        if self.names == self.class_names:  # Two classes may have one name.
            found = self._known(list(range(listed)))
        # Label files often start with a background class, which the model's outputs leave out.
        if found[:1] == [-1] and (listed - 1 == count or (count is None and listed in (81, 91))):
            return found[1:]
        return found if count in (None, listed) else []

    def _by_count(self, count: int) -> list[int]:
        """The usual numbering that has this many classes. Empty if none has."""
        ids = sorted(self.names)
        if count == len(ids):
            return ids
        if count == ids[-1]:
            return list(range(1, count + 1))
        if count == ids[-1] + 1:
            return list(range(count))
        if count == len(ids) + 1:
            return [-1, *ids]  # The first class is the background.
        if count in _COCO_COUNTS and len(ids) == len(_COCO_IDS):
            # COCO's categories, renumbered without gaps as YOLO does, for a model that keeps the gaps.
            renumbered = dict(zip(_COCO_IDS, ids, strict=True))
            return [renumbered.get(category, -1) for category in _COCO_COUNTS[count]]
        if count in _COCO_COUNTS and set(ids) <= set(_COCO_IDS) and self.names.get(1) == "person":
            return _COCO_COUNTS[count]  # Some of COCO's categories, under their own ids.
        return []
