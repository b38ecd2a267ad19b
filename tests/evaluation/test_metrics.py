import numpy as np
import pytest

import quantkit
from tests.builder import normal
from tests.evaluation.pairs import compare_outputs, warned


def values(comparison):
    return [value for metric in comparison.metrics for value in (metric.float_value, metric.quantized_value)]


def blurred(truth):
    expected = truth + normal(*truth.shape, seed=2) / 2
    return expected, expected + normal(*truth.shape, seed=3) / 4


def iou(first, second):
    return 100 * (first & second).sum() / (first | second).sum()


@pytest.mark.parametrize("width", [1, 3])
def test_regression_against_labels_or_else_float(width):
    truth = normal(30, width)
    expected, actual = blurred(truth)
    found = compare_outputs(expected, actual, truth, metric=["mae", "rmse"])
    errors = [expected - truth, actual - truth]
    assert values(found) == pytest.approx(
        [*(np.abs(error).mean() for error in errors), *(np.sqrt((error**2).mean()) for error in errors)]
    )
    assert found.top1_agreement is None
    assert not warned(found, "labels")
    found = compare_outputs(expected, actual, metric="mae")
    assert values(found) == [None, pytest.approx(np.abs(actual - expected).mean())]


@pytest.mark.parametrize("squash", [lambda x: x, lambda x: 1 / (1 + np.exp(-x))], ids=["logits", "probabilities"])
def test_overlap_of_a_foreground(squash):
    truth = normal(6, 8, 8, 1)
    expected, actual = blurred(truth)
    found = compare_outputs(squash(expected), squash(actual), (truth > 0).astype(np.uint8) * 255, metric="iou")
    assert values(found) == pytest.approx([iou(expected > 0, truth > 0), iou(actual > 0, truth > 0)])
    found = compare_outputs(squash(expected), squash(actual), metric="iou")
    assert values(found) == [None, pytest.approx(iou(expected > 0, actual > 0))]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["NHWC", "NCHW"])
def test_overlap_is_the_mean_over_classes_without_void_pixels(axes):
    truth = normal(6, 8, 8, 3)
    labels, scores = truth.argmax(-1), blurred(truth)
    labels[:, 0] = 255
    found = compare_outputs(*(one.transpose(axes) for one in scores), labels, metric="iou")
    masks = [one.argmax(-1)[:, 1:] for one in scores]
    assert values(found) == pytest.approx([np.mean([iou(m == n, labels[:, 1:] == n) for n in range(3)]) for m in masks])


def test_a_metric_that_does_not_apply():
    scores = normal(10, 4)
    with pytest.raises(quantkit.QuantkitError, match="No output is a mask"):
        compare_outputs(scores, scores, scores.argmax(1), metric=["iou", "mae"])
    with pytest.raises(quantkit.QuantkitError, match="mAP makes no sense"):
        compare_outputs(scores, scores, metric="map")
    found = compare_outputs(scores, scores, scores.argmax(1), metric="mae")
    assert (found.float_top1, values(found)) == (100, [None, 0])
    with pytest.raises(quantkit.QuantkitError, match="mae, rmse, iou"):
        compare_outputs(scores, scores, metric="f1")
