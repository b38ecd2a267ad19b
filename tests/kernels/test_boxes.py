import numpy as np
import pytest

from quantkit.kernels.boxes import corners_of, overlaps, partners, suppress

BOXES = np.array([[0, 0, 10, 10], [0, 0, 10, 8], [5, 0, 15, 10], [20, 20, 20, 20]], np.float32)


def test_overlaps_whichever_corner_comes_first():
    expected = [1, 0.8, 1 / 3, 0]
    assert overlaps(BOXES[:1], BOXES)[0] == pytest.approx(expected)
    assert overlaps(BOXES[:1, [2, 3, 0, 1]], BOXES)[0] == pytest.approx(expected)
    assert overlaps(BOXES[3:], BOXES[3:]) == pytest.approx(1, abs=1e-3)
    assert corners_of(np.array([5, 4, 10, 8])).tolist() == BOXES[1].tolist()


def test_suppression_stays_within_a_class():
    assert suppress(BOXES, np.zeros(4), 0.6, most=10).tolist() == [0, 2, 3]
    assert suppress(BOXES, np.arange(4), 0.6, most=3).tolist() == [0, 1, 2]


def test_the_most_alike_are_paired_first():
    assert partners(np.array([[0.7, 0.6], [0.9, 0.1], [0.8, 0.2]]), 0.5).tolist() == [1, 0, -1]
