"""The one evaluator, which every verb asks."""

import numpy as np
import pytest

import quantkit
from quantkit.api import running
from quantkit.evaluation import evaluator as evaluator_module
from quantkit.evaluation.evaluator import Evaluator
from quantkit.formats.source import open_source
from quantkit.kernels.measures import decibels, worst_db
from tests import stages
from tests.builder import Net, load, normal, run, sqnr


def scaled(factor):
    net = Net()
    return net.build(net("MUL", net.input([1, 4]), np.asarray(factor, np.float32), name="y"))


def nan_below(threshold):
    """The identity, except that an input below the threshold gives NaN."""
    net = Net()
    x = net.input([1, 4])
    return net.build(net("ADD", x, net("MUL", net("POW", net("SUB", x, float(threshold)), 0.3), 1e-20), name="y"))


@pytest.fixture
def start():
    source = open_source(scaled(1))
    with running(source, quantkit.Recipe(), {"jobs": 1}) as runner:
        yield stages.calibrated(source.content, normal(40, 4), runner)


def test_one_nan_scores_the_same_whoever_asks(start):
    samples = np.concatenate([sample.calls[0].inputs[0] for sample in start.samples.held])
    lowest, next_lowest = np.sort(samples.reshape(-1))[:2]
    broken = nan_below((lowest + next_lowest) / 2)
    errors = start.evaluator.evaluate(load(broken)).errors
    assert errors.total.not_finite.tolist() == [1]
    (in_a_batch,) = start.evaluator.evaluate_each([lambda: load(broken)])
    figures = {
        "a technique's error": decibels(errors.by_task.mean_ratio),
        "a budget": errors.sqnr_db,
        "a proxy evaluation": worst_db(errors.by_task.shares().sum(axis=0)),
        "a layer's sensitivity": worst_db(in_a_batch.errors.ratios),
        "compare": quantkit.compare(scaled(1), broken, samples).sqnr_db,
    }
    assert figures == dict.fromkeys(figures, -200)


@pytest.mark.parametrize(("cache_bytes", "runs"), [(1 << 20, 1), (0, 3)])
def test_the_reference_runs_once_unless_its_outputs_are_too_large(start, monkeypatch, cache_bytes, runs):
    monkeypatch.setattr(evaluator_module, "_CACHE_BYTES", cache_bytes)
    predict, asked = start.task.runner.predict, []
    monkeypatch.setattr(
        start.task.runner, "predict", lambda programs, s: asked.extend(programs) or predict(programs, s)
    )
    evaluator = Evaluator(start.task.runner, start.evaluator.reference, start.samples.kept)
    figures = [evaluator.evaluate(load(scaled(1 + error))).errors.sqnr_db for error in (0.1, 0.01, 0.001)]
    assert figures == pytest.approx([20, 40, 60], abs=0.01)
    assert asked.count(start.evaluator.reference) == runs


def test_the_figures_of_a_comparison_match_their_formulas():
    samples, other = normal(20, 4), scaled([1.1, 1, 0.9, 1])
    (expected,), (actual,) = run(scaled(1), samples), run(other, samples)
    (output,) = quantkit.compare(scaled(1), other, samples).outputs
    assert output.sqnr_db == pytest.approx(sqnr(expected, actual))
    assert output.cosine == pytest.approx((expected * actual).sum() / np.linalg.norm(expected) / np.linalg.norm(actual))
    assert output.max_error == pytest.approx(np.abs(actual - expected).max())
