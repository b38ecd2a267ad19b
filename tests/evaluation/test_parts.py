"""Outputs that join unlike things, and outputs that only look as if they did."""

import io

import numpy as np
import pytest

import quantkit
from quantkit.formats.exporter import write_model
from quantkit.passes.splitting import split_outputs
from tests.builder import Net, load, normal, run, serialize, sqnr
from tests.evaluation.pairs import compare_outputs, warned

X = normal(60, 12)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def boxes_beside_scores(score_bias=0.0):
    net = Net()
    x = net.input([1, 12])
    boxes = net("MUL", net("LOGISTIC", net.dense(x, 4)), 640.0)
    scores = net("LOGISTIC", net("ADD", net.dense(x, 3), score_bias))
    return net.build(net("CONCATENATION", boxes, scores, axis=1, shape=[1, 7], name="y"))


def test_dead_scores_beside_boxes_miss_the_budget_by_name():
    model = boxes_beside_scores()
    made = quantkit.quantize(model, X, io="int8", integer_only=True, effort="fast")
    found = quantkit.compare(model, made, X, min_sqnr=10)
    (expected,), (actual,) = run(model, X), run(made.to_bytes(), X)
    (output,) = found.outputs
    assert output.sqnr_db == pytest.approx(sqnr(expected, actual), abs=0.01)
    assert [(part.columns, part.holds) for part in output.parts] == [((0, 1, 2, 3), ""), ((4, 5, 6), "scores")]
    assert found.sqnr_db == output.parts[1].sqnr_db == pytest.approx(sqnr(expected[..., 4:], actual[..., 4:]), abs=0.01)
    assert "y[..., 4:7] (scores)" in found.missed[0]
    assert made.comparison.sqnr_db < 1
    assert warned(made, "FAR FROM")


def test_scores_that_are_always_near_zero_raise_no_alarm():
    model = boxes_beside_scores(score_bias=-12.0)
    found = quantkit.compare(model, quantkit.quantize(model, X, effort="fast"), X)
    assert [part.judged for part in found.outputs[0].parts] == [True, False]
    assert found.sqnr_db > 30
    assert not found.warnings


def test_a_model_with_split_outputs_compares_with_its_source():
    model = boxes_beside_scores()
    split = load(model)
    split_outputs(split)
    write_model(split, file := io.BytesIO())
    made = quantkit.quantize(file.getvalue(), X, io="int8", effort="fast")
    found = quantkit.compare(model, made, X, layers=True)
    assert [output.name for output in found.outputs] == ["y_part0", "y_part1"]
    assert (found.sqnr_db > 30, found.float_bytes) == (True, len(model))


def test_a_signature_that_is_called_late_still_has_parts():
    def model(gain):
        first, second = Net("a"), Net("b")
        x = second.input([1, 12])
        joined = second("CONCATENATION", second("MUL", x, 640.0), second("MUL", x, gain), axis=1, shape=[1, 24])
        return serialize({"a": first.graph(first("MUL", first.input([1, 12]), 2.0)), "b": second.graph(joined)})

    assert quantkit.compare(model(1.0), model(0.0), {"a": X, "b": X}).sqnr_db == 0


def key_points():
    values = 300 * sigmoid(normal(40, 51))
    values[:, 2::3] /= 300
    return values


UNLIKE = {
    "targets of a regression": (normal(40, 3) * [1000, 20, 0.01], [(0,), (1,), (2,)]),
    "offsets of their own": (normal(40, 2) + np.array([1010, 980]), [(0,), (1,)]),
    "boxes and scores": (sigmoid(normal(40, 9, 24)) * np.repeat([640, 1], [4, 20]), [range(4), range(4, 24)]),
    "channels first": (sigmoid(normal(40, 6, 50)) * np.repeat([640, 1], [4, 2])[:, None], [range(4), (4, 5)]),
    "key points": (key_points(), [[n for n in range(51) if n % 3 < 2], range(2, 51, 3)]),
}


@pytest.mark.parametrize("case", UNLIKE)
def test_the_values_show_parts_that_the_graph_does_not(case):
    values, columns = UNLIKE[case]
    (output,) = compare_outputs(values, values * 1.01).outputs
    assert [part.columns for part in output.parts] == list(map(tuple, columns))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


ALIKE = {
    "rare classes": softmax(normal(40, 10) - np.arange(10) * 3),
    "log probabilities": np.log(softmax(normal(40, 3) + np.array([12, 0, 0]))),
    "rare labels": sigmoid(normal(40, 6) - np.array([0, 0, 0, 9, 9, 9])),
    "logits": normal(40, 10) * np.linspace(1, 6, 10),
    "an embedding with huge channels": normal(40, 64) * np.where(np.isin(np.arange(64), [7, 30]), 60, 1),
    "an embedding with an unused channel": normal(40, 64) * np.where(np.arange(64) == 9, 1e-4, 1),
    "dead channels at even steps": normal(40, 64) * np.where(np.isin(np.arange(64), [15, 31, 47]), 1e-8, 1),
    "dead channels side by side": normal(40, 64) * np.where(np.isin(np.arange(64), [20, 21]), 1e-30, 1),
    "a column that seldom fires": np.maximum(normal(40, 4) * [9, 9, 9, 0.1] - [0, 0, 0, 0.17], 0),
    "a spectrum": np.abs(normal(40, 5, 128)) * np.logspace(2, -3, 128),
}


@pytest.mark.parametrize("case", ALIKE)
def test_like_things_stay_whole(case):
    assert compare_outputs(ALIKE[case], ALIKE[case] * 1.01).outputs[0].parts == ()
