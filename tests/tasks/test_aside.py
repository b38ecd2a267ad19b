"""The samples that give the figures set no range and choose nothing."""

from dataclasses import replace

import numpy as np
import pytest

import quantkit
from quantkit.data.store import Subset
from quantkit.graph import codes
from quantkit.runtime.runner import Runner
from tests import stages
from tests.builder import Net, normal, worst_sqnr


def network():
    net = Net()
    return net.build(net.dense(net.dense(net.input([1, 8], "x"), 16, codes.RELU), 4))


def inputs(samples):
    return np.concatenate([call.inputs[0] for sample in samples for call in sample.calls])


def input_range(calibrated):
    return calibrated.observed[calibrated.model.subgraphs[0].inputs[0].key].range


@pytest.mark.parametrize("effort", ["fast", "balanced"])
@pytest.mark.parametrize(("count", "aside"), [(4, 1), (16, 2), (64, 8), (80, 26), (180, 60), (450, 64)])
def test_the_ranges_are_those_of_the_other_samples(effort, count, aside):
    # Each sample has a size of its own, and of several seeds one sets aside the largest.
    samples = np.arange(1, count + 1, dtype="f")[:, None] * np.ones(8, "f")
    with Runner(jobs=1) as runner:
        for seed in range(6):
            calibrated = stages.calibrated(network(), samples, runner, quantkit.Recipe(effort=effort, seed=seed))
            checked = set(inputs(calibrated.samples.checked)[:, 0])
            others = set(samples[:, 0]) - checked
            assert len(checked) == aside and checked.isdisjoint(inputs(calibrated.samples.kept)[:, 0])
            assert input_range(calibrated) == (min(others), max(others))


@pytest.mark.parametrize("effort", ["fast", "balanced", "best"])
def test_samples_that_wait_on_disk_give_the_same_model(effort, monkeypatch):
    options = {"effort": effort, "samples": 0, "jobs": 1}
    in_memory = quantkit.quantize(network(), normal(640, 8), **options)
    monkeypatch.setattr("quantkit.data.store._MEMORY_BYTES", 0)
    assert quantkit.quantize(network(), normal(640, 8), **options).to_bytes() == in_memory.to_bytes()


def test_the_model_is_the_same_without_them():
    with Runner(jobs=1) as runner:
        calibrated = stages.calibrated(network(), normal(100, 8), runner)
        without = replace(calibrated, samples=replace(calibrated.samples, aside=Subset()))
        first, second = (one.quantized(quantkit.Recipe()) for one in (calibrated, without))
        assert first.steps == second.steps and first.plan.written == second.plan.written
        checked = inputs(calibrated.samples.aside)
    result = quantkit.quantize(network(), normal(100, 8), jobs=1)
    assert result.comparison.sqnr_db == pytest.approx(worst_sqnr(network(), result.to_bytes(), checked), abs=0.01)


def test_a_stream_runs_through_the_pieces_that_are_set_aside_without_observing_them():
    net = Net()
    net.initialize(total=np.zeros((1, 1), np.float32))
    total = net("ADD", net.input([1, 1], "x"), net.read("total", (1, 1)), name="sum")
    net.assign("total", total)
    stream = np.ones((160, 1), "f")
    stream[100] = 50  # In the fourth piece of 32 calls.
    with Runner(jobs=1) as runner:
        calibrated = stages.calibrated(net.build(net.dense(total, 2)), stream, runner)
        assert inputs(calibrated.samples.aside).max() == 50 and input_range(calibrated) == (1, 1)
    assert max(seen.range.high for key, seen in calibrated.observed.items()) >= stream.sum()


def test_statistics_of_the_same_samples_give_no_verdict():
    samples = normal(100, 8)
    net = Net()
    x = net.input([1, 8])
    for _ in range(10):
        x = net.dense(x, 32, codes.RELU)
    model = net.build(x)
    stats = quantkit.calibrate(model, samples)
    same = quantkit.quantize(model, samples, stats=stats, jobs=1)
    assert not same.comparison.held_out and any("NO VERDICT" in warning for warning in same.warnings)
    assert quantkit.quantize(model, normal(100, 8, seed=2), stats=stats, jobs=1).comparison.held_out


def test_a_bright_patch_in_both_sets_does_not_make_them_the_same():
    def photos(seed):
        pixels = 0.1 * normal(100, 12, 12, 1, seed=seed)
        pixels[7, :5, :5] = 1
        return pixels

    net = Net()
    features = net.conv(net.input([1, 12, 12, 1]), 4)
    model = net.build(net.dense(net("RESHAPE", features, [1, 576], shape=[1, 576]), 4))
    stats = quantkit.calibrate(model, photos(1), jobs=1)
    assert quantkit.quantize(model, photos(2), stats=stats, jobs=1).comparison.held_out


@pytest.mark.slow
def test_the_lower_end_holds_on_fresh_samples():
    def samples(count, seed):
        return normal(count, 8, seed=seed) * np.exp(0.3 * normal(count, 1, seed=seed + 100))

    results = [quantkit.quantize(network(), samples(200, seed), jobs=1) for seed in range(1, 9)]
    truths = [worst_sqnr(network(), result.to_bytes(), samples(200, 50)) for result in results]
    assert sum(truth >= result.comparison.sqnr_low_db for truth, result in zip(truths, results, strict=True)) >= 6
