"""Pairs the detections that either of two models is confident of with what the other model gives for them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from quantkit.evaluation.detection.detections import Detections
from quantkit.evaluation.detection.detector import Detector
from quantkit.evaluation.detection.grids import Grid
from quantkit.evaluation.detection.lists import CONFIDENT, NO_PARTNER, SAME_OBJECT
from quantkit.kernels import Array
from quantkit.kernels.boxes import partners

# A list has many faint rows on each object, of which none should pass for a confident row's partner.
_FAINTEST_PARTNER = 0.05


class Matches(NamedTuple):
    """Of one photo. Each field has the float model's values, and then the other model's."""

    scores: tuple[Array, Array]
    """Where either is confident. A detection that a model lacks has a score of 0."""
    objects: tuple[Detections, Detections]
    """Row by row the same ones, where the float model is confident, the best first."""


def confident_matches(
    detector: Detector, expected: Sequence[Array], actual: Sequence[Array], input_size: tuple[int, int]
) -> Iterator[Matches]:
    """For each photo of one call's batch."""
    if isinstance(detector.form, Grid):
        first, second = detector.tables(expected), detector.tables(actual)
        for wanted, got in zip(first, second, strict=True) if first.shape == second.shape else ():
            yield _by_row(detector, detector.form, wanted, got, input_size)
    else:
        photos = (detector.candidates(outputs, _FAINTEST_PARTNER) for outputs in (expected, actual))
        for found in zip(*photos, strict=False):
            yield _by_object(*(detector.placed(one, input_size) for one in found))


def _by_row(detector: Detector, grid: Grid, wanted: Array, got: Array, input_size: tuple[int, int]) -> Matches:
    """A row is the same anchor in both models. Suppression would add only the chance of which neighbour wins."""
    if grid.has_objectness:
        likely = (wanted[:, 4] >= CONFIDENT) | (got[:, 4] >= CONFIDENT)
        wanted, got = wanted[likely], got[likely]
    first, second = grid.scores(wanted), grid.scores(got)
    confident = (first >= CONFIDENT) | (second >= CONFIDENT)
    best = first.max(axis=1)
    rows = np.flatnonzero((best >= CONFIDENT) & np.isfinite(wanted[:, :4]).all(axis=1))
    rows = rows[np.argsort(-best[rows], kind="stable")]
    wanted_rows, got_rows = (
        Detections(
            table[rows, :4], scores[rows].max(axis=1), first[rows].argmax(axis=1), table[rows, grid.first_extra :]
        )
        for table, scores in ((wanted, first), (got, second))
    )
    objects = (detector.placed(wanted_rows, input_size), detector.placed(got_rows, input_size))
    return Matches((first[confident], second[confident]), objects)


def _by_object(wanted: Detections, got: Detections) -> Matches:
    overlaps = wanted.overlaps(got)
    is_same = (overlaps >= SAME_OBJECT) & (wanted.classes[:, None] == got.classes)
    matters = (wanted.scores[:, None] >= CONFIDENT) | (got.scores >= CONFIDENT)
    # Of several rows on one object, the best pair up first.
    likeness = np.minimum(wanted.scores[:, None], got.scores) * (1 + overlaps)
    partner = partners(likeness * (is_same & matters), _FAINTEST_PARTNER)
    paired = partner != NO_PARTNER
    lost = wanted.scores[~paired & (wanted.scores >= CONFIDENT)]
    invented = np.delete(got.scores, partner[paired])
    invented = invented[invented >= CONFIDENT]
    scores = (
        np.concatenate([wanted.scores[paired], lost, np.zeros_like(invented)]),
        np.concatenate([got.scores[partner[paired]], np.zeros_like(lost), invented]),
    )
    kept = paired & (wanted.scores >= CONFIDENT)
    return Matches(scores, (wanted.where(kept), got.where(partner[kept])))
