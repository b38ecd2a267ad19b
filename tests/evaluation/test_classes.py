import json

import numpy as np
import pytest

import quantkit
from quantkit.evaluation.classes import paired_change
from tests.builder import Net, normal, serialize
from tests.evaluation.pairs import chooser, compare_outputs, warned

SCORES = normal(60, 10)
NOISY = SCORES + normal(60, 10, seed=2) / 2
LABELS = (SCORES + normal(60, 10, seed=3)).argmax(1)


def top(scores, count):
    return 100 * (np.argsort(-scores)[:, :count] == LABELS[:, None]).any(1).mean()


@pytest.mark.parametrize("labels", [LABELS, np.eye(10)[LABELS], LABELS[:, None].astype(np.float32)])
def test_accuracy_from_indices_or_one_hot_rows(labels):
    found = compare_outputs(SCORES, NOISY, labels)
    figures = (found.float_top1, found.quantized_top1, found.float_top5, found.quantized_top5)
    assert figures == pytest.approx((top(SCORES, 1), top(NOISY, 1), top(SCORES, 5), top(NOISY, 5)))
    assert found.top1_agreement == pytest.approx(100 * (SCORES.argmax(1) == NOISY.argmax(1)).mean())
    before, after, change = SCORES.argmax(1) == LABELS, NOISY.argmax(1) == LABELS, found.top1_change
    assert (change.lost, change.gained) == ((before & ~after).sum(), (after & ~before).sum())
    assert change.low < change.points == pytest.approx(top(NOISY, 1) - top(SCORES, 1))
    json.dumps(found.to_dict(), allow_nan=False)


@pytest.mark.parametrize("shape", [(4, 10), (1, 1, 1, 10), (1, 10, 1, 1), (10,)])
def test_batches_and_idle_axes(shape):
    assert compare_outputs(SCORES, NOISY, LABELS, shape=shape).quantized_top1 == pytest.approx(top(NOISY, 1))


@pytest.mark.parametrize(("lose", "gain", "count"), [(0.02, 0.005, 200), (0.1, 0.1, 50), (0.004, 0, 800)])
def test_the_interval_covers_the_true_change(lose, gain, count):
    draws = np.random.default_rng(0).multinomial(count, [lose, gain, 1 - lose - gain], 2000)
    changes = [paired_change(lost, gained, count) for lost, gained, _ in draws]
    assert np.mean([change.low <= 100 * (gain - lose) <= change.high for change in changes]) >= 0.94
    width = 2 * 196 * np.sqrt((lose + gain) / count)
    assert np.mean([change.high - change.low for change in changes]) < 1.4 * width


@pytest.mark.parametrize("squash", [lambda x: x, lambda x: 1 / (1 + np.exp(-x))], ids=["logits", "probabilities"])
def test_one_score_is_a_binary_classifier(squash):
    labels = SCORES[:, 0] + SCORES[:, 1] > 0
    found = compare_outputs(squash(SCORES[:, :1]), squash(NOISY[:, :1]), labels)
    expected = [100 * ((scores[:, 0] > 0) == labels).mean() for scores in (SCORES, NOISY)]
    assert [found.float_top1, found.quantized_top1] == pytest.approx(expected)
    assert found.float_top5 is None


@pytest.mark.parametrize("labels", [None, SCORES[:, 1], LABELS])
def test_one_real_value_is_not_a_class(labels):
    found = compare_outputs(SCORES[:, :1], NOISY[:, :1], labels)
    assert found.top1_agreement is found.float_top1 is None
    assert bool(warned(found, "`metric=")) == (labels is not None)


def test_outputs_that_are_a_class_or_a_boolean():
    def index(net, scores):
        return net("ARG_MAX", scores, 1, shape=[1], dtype="int32", outputType=2)

    found = compare_outputs(SCORES, NOISY, LABELS, then=index)
    assert found.quantized_top1 == pytest.approx(top(NOISY, 1))
    assert found.outputs[0].identical == found.top1_agreement < 100

    def positive(net, score):
        return net("GREATER", score, 0.0, shape=[1, 1], dtype="bool")

    found = compare_outputs(SCORES[:, :1], NOISY[:, :1], SCORES[:, 0] > 0, then=positive)
    assert found.float_top1 == 100
    assert found.quantized_top1 == pytest.approx(100 * (SCORES[:, 0] * NOISY[:, 0] > 0).mean())


def test_labels_find_the_scores_among_several_outputs():
    net = Net()
    x = net.input([1, 10])
    model = net.build(net.dense(x, 16), net("MUL", x, 1.0))
    assert quantkit.compare(model, model, {"x0": SCORES, "labels": LABELS}).float_top1 == pytest.approx(top(SCORES, 1))
    assert quantkit.compare(model, model, SCORES).top1_agreement is None


def test_labels_that_look_wrong_are_named():
    assert warned(compare_outputs(SCORES, NOISY, SCORES.argmax(1) + 1), "one lower")
    assert warned(compare_outputs(SCORES, NOISY, np.r_[99, LABELS[1:]]), "1 label(s) are not among")


def test_a_sequence_is_classified_by_its_last_call():
    def summing(gain):
        net = Net()
        total = net("ADD", net.input([1, 10], "x"), net.input([1, 10], "state"), name="total")
        return net.build(total, net("MUL", total, np.float32(gain), name="scores"))

    steps, gain = np.stack([SCORES - NOISY, NOISY], 1), np.linspace(1, 3, 10)
    found = quantkit.compare(summing(1), summing(gain), {"x": steps, "labels": LABELS}, feedback={"total": "state"})
    assert (found.float_top1, found.quantized_top1) == pytest.approx((top(SCORES, 1), top(SCORES * gain, 1)))
    assert found.outputs[1].max_error == pytest.approx(np.abs(steps.cumsum(1) * (gain - 1)).max(), rel=1e-4)


def test_every_call_of_a_sequence_counts_against_the_float_model():
    """The two models agree only on the last of five calls."""
    expected = np.tile(np.eye(4, dtype=np.float32)[:, None], (6, 5, 1))
    actual = np.concatenate([np.roll(expected[:, :4], 1, axis=2), expected[:, 4:]], axis=1)
    data = [
        quantkit.Calls([("serving_default", {"first": a, "second": b}) for a, b in zip(first, second, strict=True)])
        for first, second in zip(expected, actual, strict=True)
    ]
    models = chooser([1, 4], 0), chooser([1, 4], 1)
    found = quantkit.compare(*models, data)
    assert found.top1_agreement == pytest.approx(20) and warned(found, '20.00% for "Same class')
    assert quantkit.compare(*models, data, metric="mae").metrics[0].quantized_value == pytest.approx(0.8 * 0.5)


def test_signatures_are_paired_by_name():
    def model(names, gain):
        nets = {name: Net(name) for name in names}
        factors = {"a": 1.0, "b": gain}
        return serialize(
            {n: net.graph(net("MUL", net.input([1, 10]), factors[n], name="y")) for n, net in nets.items()}
        )

    data = {"a": NOISY, "b": quantkit.Samples(SCORES, labels=LABELS)}
    found = quantkit.compare(model("ab", 1.0), model("ba", 1.1), data)
    assert {output.name: round(output.sqnr_db) for output in found.outputs} == {"a/y": 200, "b/y": 20}
    assert found.float_top1 == pytest.approx(top(SCORES, 1))
    with pytest.raises(quantkit.QuantkitError, match="different signatures"):
        quantkit.compare(model("ab", 1.0), chooser([1, 10], 0), data)


def test_budgets():
    drop = top(SCORES, 1) - top(NOISY, 1)
    assert drop > 0
    assert len(compare_outputs(SCORES, NOISY, LABELS, max_drop=drop - 0.1, min_sqnr=7).missed) == 2
    close = SCORES + (NOISY - SCORES) / 4
    just_met = compare_outputs(SCORES, close, LABELS, max_drop=top(SCORES, 1) - top(close, 1), min_sqnr=15)
    assert not just_met.missed
    assert warned(just_met, "too few to tell")
    with pytest.raises(quantkit.QuantkitError, match="needs labels"):
        compare_outputs(SCORES, NOISY, max_drop=1)
    with pytest.raises(quantkit.QuantkitError, match="finite"):
        compare_outputs(SCORES, NOISY, min_sqnr=float("nan"))
