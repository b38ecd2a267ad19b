import numpy as np
import pytest

from quantkit.kernels.boxes import corners_of, overlaps
from quantkit.kernels.polygons import oriented_overlaps, turned


def boxes(count, seed):
    random = np.random.default_rng(seed)
    return corners_of(np.hstack([random.uniform(0, 6, (count, 2)), random.uniform(1, 6, (count, 2))]))


def test_upright_boxes_overlap_as_usual_whichever_way_their_corners_run():
    first, second = boxes(20, 0), boxes(30, 1)
    found = oriented_overlaps(turned(first, np.zeros(20))[:, ::-1], turned(second, np.full(30, np.pi)))
    np.testing.assert_allclose(found, overlaps(first, second), atol=1e-6)


def test_a_square_and_its_eighth_turn_share_an_octagon():
    squares = turned(np.array([[3, 3, 5, 5]] * 2), np.array([0.3, 0.3 + np.pi / 4]))
    assert oriented_overlaps(squares, squares).ravel() == pytest.approx([1, 0.5**0.5, 0.5**0.5, 1])


def test_boxes_with_no_area_and_empty_sets_overlap_nothing():
    some = turned(np.array([[0, 0, 4, 4], [2, 2, 2, 2]]), np.zeros(2))
    assert oriented_overlaps(some, some).tolist() == [[1, 0], [0, 0]]
    assert oriented_overlaps(some[:0], some).shape == (0, 2)
