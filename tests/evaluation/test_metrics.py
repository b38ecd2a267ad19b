import json

import numpy as np
import pytest
from PIL import Image

import quantkit
from quantkit.evaluation.metrics.spec import GROUPS, Score, with_interval
from tests.builder import Net, normal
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
    with pytest.raises(quantkit.QuantkitError, match=r"cer, cosine, iou, mae, map, .*, recall, rmse, wer"):
        compare_outputs(scores, scores, metric="f1")


def hit_rate(outputs, labels):
    return 100 * np.mean([named["y"].argmax() == label[0] for named, label in zip(outputs, labels, strict=True)])


def test_the_users_own_function_with_a_paired_interval():
    truth = normal(400, 5)
    found = compare_outputs(*blurred(truth), truth.argmax(1), metric=hit_rate, max_drop=1)
    (metric,) = found.metrics
    assert (metric.name, *values(found)) == (
        "hit_rate",
        pytest.approx(found.float_top1),
        pytest.approx(found.quantized_top1),
    )
    # A spread that is taken from 20 groups is itself uncertain by a sixth.
    assert metric.high - metric.low == pytest.approx(found.top1_change.high - found.top1_change.low, rel=0.4)
    assert "hit_rate went from 70.75 to 66.75" in found.missed[0]


def test_the_interval_covers_the_true_change():
    def covers(seed):
        before = normal(100, seed=seed)
        after = before - 0.1 + normal(100, seed=seed + 1000) / 3

        def figures(groups):
            chosen = groups[np.arange(100) % GROUPS]
            return before[chosen].mean(), after[chosen].mean()

        metric = with_interval(Score(name="", title="", output="", against_labels=True, samples=100, figures=figures))
        return metric.low <= -0.1 <= metric.high

    assert 0.92 <= np.mean([covers(seed) for seed in range(400)]) <= 0.98


def test_an_error_that_grows_is_a_drop_and_nan_is_the_worst():
    truth = np.abs(normal(40, 3)) + 1
    assert compare_outputs(truth, truth + 0.2, truth, metric="mae", max_drop=0.1).missed == (
        "Missed `max_drop=0.1`: on 40 samples MAE went from 0 to 0.2, a change of +0.2 with a 95% interval of +0.2 "
        "to +0.2.",
    )
    assert not compare_outputs(truth + 0.2, truth, truth, metric="mae", max_drop=0.1).missed
    broken = truth.copy()
    broken[3, 0] = -1
    found = compare_outputs(truth, broken, then=lambda net, x: net("LOG", x), metric="rmse", max_drop=5)
    assert found.missed
    json.dumps(found.to_dict(), allow_nan=False)


def segmenter(channels, gains):
    """Takes the photo's colours as its scores."""
    net = Net()
    weights = np.diag(np.float32(gains))[:channels, None, None]
    return net.build(net.conv(net.input([1, 16, 16, 3]), weights=weights, bias=np.zeros(channels, np.float32)))


@pytest.mark.parametrize("channels", [3, 1], ids=["a palette of classes", "black and white"])
def test_masks_from_files_leave_out_photos_without_one(tmp_path, channels):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 16, 16, 3), np.uint8)
    gains = [1, 1, 1], [0.8, 1, 1]
    scores = [(pixels + 0.0) / 255 * gain for gain in gains]
    masks = [one.argmax(-1) if channels == 3 else one[..., 0] > 0.5 for one in scores]
    truth = np.where(np.arange(16) < 12, masks[0], 0)[:4]
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    for number, photo in enumerate(pixels):
        Image.fromarray(photo).save(tmp_path / "images" / f"{number}.png")
    for number, mask in enumerate(truth):
        image = Image.fromarray(np.kron(mask * (255 if channels == 1 else 1), np.ones((2, 2))).astype(np.uint8))
        if channels == 3:
            image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
        image.resize((16, 16), Image.NEAREST).save(tmp_path / "masks" / f"{number}.png")
    data = quantkit.Samples(tmp_path / "images", labels=tmp_path / "masks", mean=0, std=255)
    models = [segmenter(channels, gain) for gain in gains]
    found = quantkit.compare(*models, data, metric="iou", report=tmp_path / "a.html", report_samples=True)
    classes = range(3) if channels == 3 else [1]
    expected = [np.mean([iou(mask[:4] == n, truth == n) for n in classes]) for mask in masks]
    assert values(found) == pytest.approx(expected, abs=0.3)
    assert (found.metrics[0].samples, found.metrics[0].left_out) == (4, 1)
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "1 sample(s) without a label were left out" in page
    assert page.count("data:image/jpeg") == 15
