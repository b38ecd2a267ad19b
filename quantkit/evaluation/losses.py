"""The loss of each sample by each measure. The verdict, the techniques and the searches all go by one of these."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from quantkit.evaluation.measures import Gauge
from quantkit.kernels import Array
from quantkit.kernels.intervals import can_tell, sum_bounds
from quantkit.kernels.measures import WORST_RATIO, decibels, worst_db

# Chance excuses a figure only if it misses the mark by less than this, since those errors did occur. Among too few
# samples for an interval, a single hard one weighs more.
_BENEFIT_OF_DOUBT_DB = 3.0
_BENEFIT_IF_FEW_DB = 9.0


class Column(NamedTuple):
    task: str
    gauge: Gauge
    subject: str
    """The output or the part that is measured."""


@dataclass(frozen=True, eq=False)
class Losses:
    """The first columns are the SQNR of each part, by the parts' numbers. Any others are the task's."""

    columns: Sequence[Column]
    losses: Array
    """[sample, column]"""
    weights: Array
    """[sample, column]. A column's figure is its sum of losses over its sum of weights."""
    broken: Array
    """[sample, column]: whether the model gave nothing that could be measured, such as NaN."""
    counted: Array
    """Which columns decide anything."""

    def __len__(self) -> int:
        return len(self.losses)

    def with_column(self, column: Column, losses: Array, weights: Array) -> "Losses":
        """One more that counts, from a loss and a weight for each sample."""
        return Losses(
            [*self.columns, column],
            np.column_stack([self.losses, losses]),
            np.column_stack([self.weights, weights]),
            np.column_stack([self.broken, np.zeros(len(self), bool)]),
            np.append(self.counted, True),
        )

    @cached_property
    def _totals(self) -> Array:
        totals = self.weights.sum(axis=0)
        return np.where(totals > 0, totals, 1)

    def _means(self, sums: Array) -> Array:
        return np.where(self.broken.any(axis=0), WORST_RATIO, np.minimum(sums / self._totals, WORST_RATIO))

    def _ratios(self, means: Array) -> Array:
        ratios = [column.gauge.ratio(mean) for column, mean in zip(self.columns, means.tolist(), strict=True)]
        return np.minimum(ratios, WORST_RATIO) * self.counted

    @cached_property
    def means(self) -> Array:
        return self._means(self.losses.sum(axis=0))

    @cached_property
    def ratios(self) -> Array:
        """Each column as noise over signal; 0 for those that do not count."""
        return self._ratios(self.means)

    @property
    def db(self) -> float:
        """Of the worst column."""
        return worst_db(self.ratios)

    @property
    def worst(self) -> int:
        return int(np.where(self.counted, self.ratios, -1).argmax())

    @property
    def worst_smooth(self) -> int:
        return int(np.where(self.smooth, self.ratios, -1).argmax())

    @cached_property
    def _counts_events(self) -> Array:
        return np.array([column.gauge.counts_events for column in self.columns], bool)

    @cached_property
    def smooth(self) -> Array:
        """The columns to choose by. Those that count events serve only where there are no others."""
        smooth = self.counted & ~self._counts_events
        return smooth if smooth.any() else self.counted

    @property
    def mean_ratio(self) -> float:
        """Over the smooth columns that some sample reached. The worst counts most, and none is ignored."""
        ran = self.smooth & (self.weights.any(axis=0) | self.broken.any(axis=0))
        return float(self.ratios[ran].mean()) if ran.any() else 0.0

    def shares(self) -> Array:
        """[sample, column]: what each sample adds to the smooth columns' ratios."""
        sums = self.losses.sum(axis=0)
        shares = self.ratios * self.losses / np.where(sums > 0, sums, 1)
        return np.where(self.broken.any(axis=0), WORST_RATIO * self.broken, shares) * self.smooth

    def estimate(self, drawn: "Losses", chances: Array) -> Array:
        """The smooth ratios of another model on these samples, from its losses on a few that had these chances."""
        means = (drawn.losses / chances[:, None]).sum(axis=0) / self._totals
        smooth = self._ratios(np.minimum(means, WORST_RATIO)) * self.smooth
        return np.where(drawn.broken.any(axis=0) & drawn.counted, WORST_RATIO, smooth)

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        """The least and the most that each mean may be. They hold only for the columns that have `enough` samples."""
        # Where no event was seen, the next sample may still be all wrong.
        least, most = sum_bounds(self.losses, self.weights, self._counts_events * self._totals / max(len(self), 1))
        return self._means(least), self._means(most)

    @cached_property
    def enough(self) -> Array:
        """Which columns had enough samples for an interval."""
        counts = ((self.weights > 0) | self.broken).sum(axis=0)
        # No event can weigh more than its sample, so those have no tail.
        return can_tell(self.losses * ~self._counts_events, counts)

    @property
    def margin_db(self) -> float:
        """From `db` to the low end of its interval, however few the samples are."""
        return max(self.db - worst_db(self._ratios(self.bounds[1]) * self.smooth), 0.0)

    @property
    def low_db(self) -> float | None:
        """The low end for the worst column. None if any that was measured had too few samples."""
        measured = self.smooth & (self.weights.any(axis=0) | self.broken.any(axis=0))
        return (
            worst_db(self._ratios(self.bounds[1]) * self.smooth)
            if measured.any() and self.enough[measured].all()
            else None
        )

    def under(self, mark_db: float) -> list[int]:
        """The columns whose figure is under the mark."""
        return [column for column, ratio in enumerate(self.ratios) if decibels(ratio) < mark_db]

    def surely_under(self, mark_db: float) -> list[int]:
        """Those of them for which the choice of samples does not explain that."""
        at_best = self._ratios(self.bounds[0])
        benefit_db = np.where(self.enough, _BENEFIT_OF_DOUBT_DB, _BENEFIT_IF_FEW_DB)
        far_under = self.smooth & (self.ratios > 10 ** ((benefit_db - mark_db) / 10))
        return [column for column in self.under(mark_db) if decibels(at_best[column]) < mark_db or far_under[column]]
