"""Never green without grounds."""

import numpy as np
import pytest

import quantkit
from quantkit.report.findings import findings_of
from tests.builder import Net, normal, run, sqnr
from tests.evaluation.pairs import compare_outputs, warned

X = normal(100, 12)


def headline(result):
    verdict = findings_of(result).verdict
    assert verdict.tone != "good"
    return verdict.headline


def test_a_regression_that_is_lost_in_its_offset():
    net = Net()
    model = net.build(net.dense(net.input([1, 12]), weights=net.normal(1, 12, scale=0.15), bias=np.float32([1012])))
    made = quantkit.quantize(model, X, io="int8", effort="fast")
    found = quantkit.compare(model, made, X)
    (expected,), (actual,) = run(model, X), run(made.to_bytes(), X)
    centred = sqnr(expected - expected.mean(), actual - expected.mean())
    assert found.sqnr_db > 50
    assert found.outputs[0].variation_sqnr_db == pytest.approx(centred, abs=0.01)
    (warning,) = warned(found, "HIDES")
    assert f"{centred:.1f} dB against its variation, with {len(np.unique(actual))} distinct" in warning
    assert warned(made, "against its variation")
    assert "far from" in headline(found)


@pytest.mark.parametrize(
    "values",
    [100 + 10 * X[:, :1], 0.999 + 1e-4 * X[:, :1], 5 + 1e-6 * X[:, :1], np.full((100, 1), 7.0)],
    ids=["an offset", "a certain score", "nearly constant", "constant"],
)
def test_sound_outputs_that_vary_little(values):
    step = values.max() / 255
    assert not compare_outputs(values, np.round(values / step) * step).far


def rooted():
    net = Net()
    return net.build(net.dense(net("SQRT", net.input([1, 12])), 4))


def test_a_float_model_that_gives_only_nan():
    made = quantkit.quantize(rooted(), np.abs(X), scheme="dynamic", effort="fast")
    for verb in (
        lambda: quantkit.compare(rooted(), made, -np.abs(X), min_sqnr=30),
        lambda: quantkit.quantize(rooted(), -np.abs(X), scheme="dynamic", effort="fast"),
        lambda: quantkit.quantize(rooted(), -np.abs(X)),
        lambda: quantkit.tune(rooted(), -np.abs(X), min_sqnr=30, effort="fast"),
    ):
        with pytest.raises(quantkit.QuantkitError, match="float model gives NaN"):
            verb()
    some = np.abs(X) * np.where(np.arange(100) < 7, -1, 1)[:, None]
    assert warned(quantkit.compare(rooted(), made, some), "on 7 of 100 samples")


def test_a_float_model_at_chance():
    found = compare_outputs(X[:, ::-1], X[:, ::-1], X.argmax(1))
    (warning,) = found.warnings
    assert all(cause in warning for cause in ("chance", "normalization", "columns"))
    assert "No verdict" in headline(found)
    assert compare_outputs(X[:, ::-1], X[:, ::-1], X, metric="mae").float_at_chance
    assert not compare_outputs(X, X, X + normal(100, 12, seed=2), metric="mae").float_at_chance


@pytest.mark.parametrize(
    "labels", [(X + 1.5 * normal(100, 12, seed=2)).argmax(1), X.argmax(1)[:5]], ids=["a weak model", "few labels"]
)
def test_a_float_model_that_is_not_shown_to_guess(labels):
    assert not compare_outputs(X[: len(labels)], X[: len(labels)], labels).warnings


@pytest.mark.parametrize(("count", "effort"), [(1, "balanced"), (3, "balanced"), (1, "fast")])
def test_too_few_samples_to_hold_any_out(count, effort):
    net = Net()
    model = net.build(net.dense(net.input([1, 12]), 4))
    made = quantkit.quantize(model, X[:count], effort=effort)
    assert not made.comparison.held_out
    assert warned(made, "Nothing was held out")
    assert "No verdict" in headline(made)
    assert quantkit.quantize(model, X, effort=effort).comparison.held_out


def test_classes_that_disagree_at_a_high_sqnr():
    logits = 0.5 + X / 100, 0.5 + (X + normal(100, 12, seed=2)) / 100
    found = compare_outputs(*logits, then=lambda net, x: net("SOFTMAX", x, beta=1.0))
    assert found.sqnr_db > 30 and found.top1_agreement < 50
    assert warned(found, "Same class, near ties forgiven")
    assert "far from" in headline(found)
    # Without labels, logits could be an embedding, and a frame of a spectrum is no row of classes.
    unsure = compare_outputs(*logits)
    assert warned(unsure, "If the output holds class scores") and not unsure.far
    assert compare_outputs(*(one[:, None] for one in logits)).warnings == ()


def test_a_far_result_names_its_cause():
    noise = normal(100, 12, seed=2)
    (spread,) = warned(compare_outputs(X, X + noise), "FAR FROM")
    (few,) = warned(compare_outputs(X, X + 9 * noise * (np.arange(100) < 3)[:, None]), "FAR FROM")
    assert "before the output" in spread and "A tenth of the samples" in few
    assert "preprocessing" not in spread + few

    net = Net()
    model = net.build(net.dense(net.input([1, 12]), 4))
    made = quantkit.quantize(model, X, effort="fast")
    assert "preprocessing" in warned(quantkit.compare(model, made, X * 255), "FAR FROM")[0]

    net = Net()
    model = net.build(net("SOFTMAX", net.dense(net.input([1, 12]), 2000), beta=1.0))
    made = quantkit.quantize(model, X, io="int8", effort="fast")
    assert "steps of the integer output" in warned(made, "FAR FROM")[0]


def test_warnings_of_one_kind_are_merged():
    def model(power):
        net = Net()
        x = net("POW", net.input([1, 12]), power)
        return net.build(*(net("MUL", x, float(n + 1), name=f"y{n}") for n in range(25)))

    found = quantkit.compare(model(1.0), model(0.3), X)
    assert len(found.warnings) == 2
    assert all("and 21 more" in warning for warning in found.warnings)
