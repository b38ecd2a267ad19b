"""Each output's figures in a comparison: its SQNR, and the measures of closeness that are shown beside it."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evaluator import Compared
from quantkit.evaluation.output_parts import Key
from quantkit.kernels import Array
from quantkit.kernels.measures import ErrorSums, decibels, sum_of_squares
from quantkit.results.comparison import OutputError, PartError


@dataclass
class Likeness:
    """Over the values that are finite in both models."""

    expected_energy: float = 0.0
    actual_energy: float = 0.0
    product: float = 0.0
    largest_error: float = 0.0
    identical: int | None = None
    """Counted only for indices and booleans."""

    def add(self, expected: Array, actual: Array) -> None:
        if expected.shape != actual.shape:
            return
        if expected.dtype.kind != "f":
            self.identical = (self.identical or 0) + int((expected == actual).sum())
        finite = np.isfinite(expected) & np.isfinite(actual)
        wanted = expected[finite].astype(np.float64)
        got = actual[finite].astype(np.float64)
        self.expected_energy += sum_of_squares(wanted)
        self.actual_energy += sum_of_squares(got)
        self.product += float((wanted * got).sum())
        self.largest_error = max(self.largest_error, float(np.abs(got - wanted).max(initial=0)))

    def cosine(self, sums: ErrorSums) -> float:
        if norms := math.sqrt(self.expected_energy * self.actual_energy):
            return min(self.product / norms, 1.0)
        return float(sums.noise_ratio == 0)


def _part(errors: Errors, part: int) -> PartError:
    found = errors.parts[part]
    return PartError(
        name=errors.parts.part_name(part),
        holds=found.holds,
        axis=found.axis or 0,
        columns=found.columns,
        sqnr_db=decibels(float(errors.measured_total.noise_ratio[part])),
        sqnr_low_db=errors.low_db([part]),
        variation_sqnr_db=errors.variation_db([part]),
        judged=bool(errors.parts.judged[part] and not errors.faint[part]),
    )


class OutputFigures:
    """A metric over every call of every sample."""

    def __init__(self) -> None:
        self._likeness: dict[Key, Likeness] = defaultdict(Likeness)

    def add(self, compared: Compared) -> None:
        for key, expected, actual in compared.pairs:
            self._likeness[key].add(expected, actual)

    def results(self, errors: Errors) -> tuple[OutputError, ...]:
        """For each numeric output that some sample reached."""
        found = []
        for key, likeness in sorted(self._likeness.items()):
            sums = errors.of(key)
            identical = (
                None if likeness.identical is None or not sums.values else 100 * likeness.identical / sums.values
            )
            parts = errors.parts.of_output[key]
            output = OutputError(
                name=errors.parts.name(key),
                sqnr_db=sums.sqnr_db,
                sqnr_low_db=errors.low_db(parts),
                cosine=likeness.cosine(sums),
                max_error=likeness.largest_error,
                identical=identical,
                variation_sqnr_db=errors.variation_db(parts),
                holds=errors.parts[parts[0]].holds if len(parts) == 1 else "",
                judged=bool(errors.parts.judged[parts].any()),
                parts=tuple(_part(errors, part) for part in parts if len(parts) > 1),
            )
            found.append(output)
        return tuple(found)

    @property
    def reached(self) -> list[Key]:
        """The numeric outputs that some sample reached."""
        return sorted(self._likeness)
