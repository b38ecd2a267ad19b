import json

import numpy as np
import pytest

import quantkit
from quantkit.evaluation.changes import MAX_CHANGED
from tests.builder import Net, normal, run, sqnr
from tests.evaluation.pairs import compare_outputs, warned
from tests.formats.flat import flat, repacked

X = normal(40, 12)


def dense_model():
    net = Net()
    return net.build(net.dense(net.dense(net.input([1, 12]), 16, activation=1), 6))


@pytest.mark.parametrize("io", ["float", "int8", "uint8"])
def test_figures_match_an_independent_run(io):
    model = dense_model()
    quantized = quantkit.quantize(model, X, io=io, effort="fast").to_bytes()
    (expected,), (actual,) = run(model, X), run(quantized, X)
    found = quantkit.compare(model, quantized, X)
    cosine = (expected * actual).sum() / np.sqrt((expected**2).sum() * (actual**2).sum())
    (output,) = found.outputs
    assert (output.sqnr_db, output.cosine, output.max_error) == pytest.approx(
        (sqnr(expected, actual), cosine, np.abs(expected - actual).max()), rel=1e-4
    )
    assert (found.samples, found.float_bytes, found.quantized_bytes) == (40, len(model), len(quantized))
    assert found.quantized_latency_ms > 0
    assert not found.warnings


def test_stored_integers_mean_the_same_to_both_models():
    first, second = (quantkit.quantize(dense_model(), X, io=io, effort="fast") for io in ("uint8", "int8"))
    stored = np.random.default_rng(0).integers(0, 256, (20, 12), np.uint8)
    assert quantkit.compare(first.to_bytes(), second, stored).sqnr_db > 30


def two_way(inputs="ab", outputs="pq", rename=str, widths=(4, 4), signature="serving_default"):
    net = Net()
    given = {name: net.input([1, widths[name == "b"]], rename(name)) for name in inputs}
    made = {name: net("MUL", given[source], 2.0, name=rename(name)) for name, source in zip("pq", "ab", strict=True)}
    return net.build(*(made[name] for name in outputs), signature=signature)


@pytest.mark.parametrize(
    ("changes", "widths"),
    [
        ({}, (4, 4)),
        ({"signature": None}, (4, 4)),
        ({"rename": "{}_int8".format}, (4, 4)),
        ({"rename": str.upper}, (4, 5)),
    ],
    ids=["names", "no signature", "suffixes", "shapes"],
)
def test_reordered_and_renamed_ports(changes, widths):
    data = {"a": normal(5, widths[0]), "b": normal(5, widths[1], seed=2)}
    for order in (("ba", "pq"), ("ab", "qp")):
        found = quantkit.compare(two_way(widths=widths), two_way(*order, widths=widths, **changes), data)
        assert (found.sqnr_db, found.warnings) == (200, ())


def test_a_guess_at_the_pairing_is_admitted():
    found = quantkit.compare(two_way(), two_way(rename=str.upper), {"a": normal(5, 4), "b": normal(5, 4, seed=2)})
    assert found.sqnr_db == 200
    assert warned(found, "paired in order")


def test_unrelated_models_are_refused():
    with pytest.raises(quantkit.QuantkitError, match="1 inputs and the other 2"):
        quantkit.compare(dense_model(), two_way(), X)
    with pytest.raises(quantkit.QuantkitError, match=r"\[1, 4\] in one model and \[1, 5\]"):
        quantkit.compare(two_way(), two_way(widths=(4, 5)), {"a": normal(5, 4), "b": normal(5, 4)})


def test_one_nan_misses_any_budget():
    expected = np.abs(X) + 1
    actual = expected.copy()
    actual[7, 0] = -1
    found = compare_outputs(expected, actual, expected.argmax(1), then=lambda net, x: net("LOG", x), min_sqnr=0)
    assert found.missed
    assert warned(found, "In 1 call(s)")
    assert found.top1_change.lost == 1
    assert "7" in found.changed_most[0].name
    json.dumps(found.to_dict(), allow_nan=False)


def test_what_is_not_finite_in_the_float_model_is_left_out():
    found = compare_outputs(X, X * 1.01, then=lambda net, x: net("SQRT", x))
    assert found.sqnr_db == pytest.approx(46, abs=0.1)


def test_indices_do_not_decide_the_worst_output():
    def model(gain):
        net = Net()
        scores = net("MUL", net.input([1, 12]), np.float32(gain))
        return net.build(scores, net("ARG_MAX", scores, 1, shape=[1], dtype="int32", outputType=2))

    found = quantkit.compare(model(1), model(np.linspace(0.9, 1.1, 12)), X)
    assert found.sqnr_db == found.outputs[0].sqnr_db > found.outputs[1].sqnr_db


def test_a_far_result_is_announced():
    with pytest.warns(quantkit.QuantkitWarning, match="FAR FROM"):
        compare_outputs(X, X[::-1])


@pytest.mark.parametrize("step", [0.1, 0.02], ids=["many classes change", "few do"])
def test_the_samples_that_changed_most(step):
    sizes = np.random.default_rng(0).permutation(40) * step
    actual = X + sizes[:, None] * np.eye(12)[3]
    found = compare_outputs(X, actual, np.arange(40) % 12)
    rows = np.lexsort([-sizes, X.argmax(1) == actual.argmax(1)])[:MAX_CHANGED]
    assert [(one.label, one.float_class, one.quantized_class) for one in found.changed_most] == [
        (row % 12, X[row].argmax(), actual[row].argmax()) for row in rows
    ]
    assert str(rows[0]) in found.changed_most[0].name
    assert found.changed_most[0].sqnr_db == pytest.approx(
        10 * np.log10((X**2).sum() / 40 / sizes[rows[0]] ** 2), abs=1e-3
    )
    assert not compare_outputs(X, X).changed_most


@pytest.mark.parametrize("io", ["float", "int8"])
def test_wrong_preprocessing_is_named(io):
    model, unit = dense_model(), np.random.default_rng(0).random((40, 12), np.float32)
    for_unit, for_bytes = (quantkit.quantize(model, unit * top, io=io, effort="fast") for top in (1, 255))
    (warning,) = warned(quantkit.compare(model, for_unit, unit * 255), "x0 SATURATES")
    assert "255 times as wide" in warning
    assert f"{100 * (unit * 255 > unit.max()).mean():.3g}% of its values" in warning
    assert warned(quantkit.compare(model, for_unit, unit * 2 - 1), "SATURATES")
    assert warned(quantkit.compare(model, for_bytes, unit), "uses only 0.39% of its range")
    assert not quantkit.compare(model, for_unit, unit * 1.02).warnings


def test_an_attention_mask_is_meant_to_saturate():
    net = Net()
    model = net.build(net("SOFTMAX", net.input([1, 12]), beta=1.0))
    quantized = quantkit.quantize(model, X, io="int8", effort="fast")
    for lowest, expected in ((-1e9, False), (-np.inf, False), (-50, True)):
        masked = np.where(np.arange(12) < 8, X, lowest)
        assert bool(warned(quantkit.compare(model, quantized, masked), "SATURATES")) == expected


def test_a_signature_that_another_tool_left_before_its_cast():
    good = quantkit.quantize(dense_model(), X, effort="fast").to_bytes()
    stale = flat(good)
    stale.signatureDefs[0].outputs[0].tensorIndex = stale.subgraphs[0].operators[-1].inputs[0]
    stale.signatureDefs[0].inputs[0].tensorIndex = stale.subgraphs[0].operators[0].outputs[0]
    expected, found = (quantkit.compare(dense_model(), each, X) for each in (good, repacked(stale)))
    assert found.outputs == expected.outputs
