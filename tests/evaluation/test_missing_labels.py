"""A sample without a label is left out of the score, and counted."""

import numpy as np
import pytest

import quantkit
from tests.builder import normal
from tests.evaluation.pairs import chooser, warned

SCORES = normal(12, 6)
# The float model is wrong on the last two samples, and the first has no label.
CLASSES = np.r_[np.nan, SCORES[1:10].argmax(1), SCORES[10:].argmin(1)]


def compared(labels, shape=(1, 6), values=SCORES, **options):
    data = quantkit.Samples({"first": values, "second": values + 0.5}, labels=labels)
    found = quantkit.compare(chooser(shape, 0), chooser(shape, 1), data, jobs=1, **options)
    assert warned(found, "1 sample(s) have no label")
    return found


def hit_rate(outputs, labels):
    return 100 * np.mean(np.concatenate([one["y"].argmax(1) for one in outputs]) == np.concatenate(labels))


@pytest.mark.parametrize("batch", [1, 4])
def test_top1_and_an_own_function(batch):
    found = compared(CLASSES, (batch, 6), metric=hit_rate)
    assert [found.float_top1, found.float_top5, found.metrics[0].float_value] == pytest.approx([100 * 9 / 11] * 3)
    assert found.metrics[0].left_out == 1


def test_a_budget_on_top1_when_the_first_sample_has_no_label():
    assert compared(CLASSES, max_drop=50).top1_change.points == 0


@pytest.mark.parametrize("batch", [1, 4])
def test_regression(batch):
    labels = SCORES - 1
    labels[5] = np.nan
    labels[7, 2] = np.nan
    (metric,) = compared(labels, (batch, 6), metric="mae").metrics
    assert (metric.float_value, metric.quantized_value, metric.left_out) == pytest.approx((1, 1.5, 1))


@pytest.mark.parametrize("batch", [1, 2])
def test_masks(batch):
    scores = normal(4, 8, 8, 3)
    labels = scores.argmax(-1).astype(float)
    labels[2] = np.nan
    (metric,) = compared(labels, (batch, 8, 8, 3), scores, metric="iou").metrics
    assert (metric.float_value, metric.samples, metric.left_out) == (100, 3, 1)
