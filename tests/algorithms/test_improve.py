from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import quantkit
from quantkit.algorithms.algorithm import Algorithm
from quantkit.algorithms.improve import _try, judge
from quantkit.api import running
from quantkit.calibration.ranges import METHODS
from quantkit.data import splits
from quantkit.formats.source import open_source
from quantkit.graph import codes
from tests import stages
from tests.builder import Net, load, normal, worst_sqnr


def smooth_images(count, seed=1):
    """Neighbouring pixels and channels are alike, as in photos."""
    coarse = normal(count, 4, 4, 1, seed=seed).repeat(3, 1).repeat(3, 2)
    return 1 + coarse + 0.1 * normal(count, 12, 12, 4, seed=seed + 100)


def cnn():
    net = Net()
    x = net.conv(net.input([1, 12, 12, 4]), 16, activation=codes.RELU)
    x = net("ADD", x, net.conv(net.depthwise(x, activation=codes.RELU), 16, 1))
    return net.build(net.conv(net.conv(x, 16, activation=codes.RELU, stride=2), 8))


def scores(model, samples, fresh, efforts=("fast", "balanced"), **options):
    return [
        worst_sqnr(model, quantkit.quantize(model, samples, effort=e, **options).to_bytes(), fresh) for e in efforts
    ]


@pytest.mark.parametrize(
    ("options", "gain"),
    [
        ({}, 1),
        ({"weight_bits": 4}, 8),
        ({"scheme": "int16"}, 6),
        ({"scheme": "dynamic"}, 1),
        ({"scheme": "weight-only"}, 6),
        ({"scheme": "weight-only", "weight_bits": 4}, 8),
        ({"scheme": "float16"}, 3),
    ],
)
def test_samples_improve_every_scheme_on_fresh_data(options, gain):
    fast, balanced = scores(cnn(), smooth_images(64), smooth_images(32, seed=2), **options)
    assert balanced > fast + gain


@pytest.mark.parametrize("seed", range(3))
def test_best_is_never_behind_balanced_on_the_held_out_samples(seed):
    net = Net(seed=seed)
    model = net.build(net.dense(net.dense(net.input([1, 16]), 32, codes.RELU), 8))
    samples = np.random.default_rng(seed).standard_t(3, (48, 16)).astype(np.float32)
    balanced, best = (quantkit.quantize(model, samples, effort=e, seed=seed).comparison for e in ("balanced", "best"))
    assert best.samples == balanced.samples
    assert best.sqnr_db >= balanced.sqnr_db


def test_best_is_no_worse_than_balanced():
    balanced, best = scores(cnn(), smooth_images(64), smooth_images(32, seed=2), ("balanced", "best"))
    assert best > balanced - 0.3


def test_steps_that_gain_are_kept_and_their_gains_add_up():
    model, samples = cnn(), smooth_images(64)
    result = quantkit.quantize(model, samples, weight_bits=4)
    assert all(step.kept == (step.gain_db > 0) for step in result.steps)
    fast = quantkit.quantize(model, samples, weight_bits=4, effort="fast")
    assert not fast.steps
    gained = sum(step.gain_db for step in result.steps if step.kept)
    assert result.comparison.sqnr_db - gained == pytest.approx(worst_sqnr(model, fast.to_bytes(), samples), abs=1.5)


def off_by(offset, ceiling=100.0):
    net = Net()
    return net.build(net("ADD", net("MINIMUM", net.input([1, 4]), ceiling), offset))


@pytest.mark.parametrize(
    ("proposed", "trusted", "outcome"),
    [
        (off_by(0.009, 1.94), True, "kept, as it usually helps"),
        (off_by(0.009, 1.94), False, "dropped"),
        (off_by(0.011), True, "dropped"),
        (off_by(0.009, 1.5), True, "dropped"),
    ],
    ids=["a little on one sample", "not trusted", "a little on every sample", "much on one sample"],
)
def test_a_trusted_step_is_dropped_only_for_a_loss_beyond_chance(proposed, trusted, outcome):
    with running(source := open_source(off_by(0.0)), quantkit.Recipe(), {}) as runner:
        start = stages.calibrated(source.content, np.ones((64, 4), np.float32), runner)
        start.samples.held.items[0].sample.calls[0].inputs[0][0, 0] = 2
        plain = stages.rounded_to_nearest(start)
        current = judge(start.evaluator, replace(plain, quantized=load(off_by(0.01))))
        algorithm = Algorithm("step", lambda *_: replace(plain, quantized=load(proposed)), trusted=lambda _: trusted)
        (step,) = _try(stages.context_of(start), current, algorithm).candidate.steps
    assert step.gain_db < 0
    assert step.outcome == outcome


def test_the_bytes_depend_on_neither_order_nor_workers_nor_reading_once():
    model, samples = cnn(), smooth_images(80)
    expected = quantkit.quantize(model, samples, jobs=1).to_bytes()
    assert quantkit.quantize(model, iter(samples[::-1]), jobs=3).to_bytes() == expected


@pytest.mark.slow
def test_a_hundred_times_more_heavy_tailed_samples_give_no_worse_a_model():
    net = Net()
    model = net.build(net.dense(net.dense(net.input([1, 16]), 32, codes.RELU), 8))
    values = np.random.default_rng(0).standard_t(3, (12_000, 16)).astype(np.float32)
    few, many = (quantkit.quantize(model, values[:count], samples=0).to_bytes() for count in (100, 10_000))
    assert worst_sqnr(model, many, values[10_000:]) > worst_sqnr(model, few, values[10_000:])


@pytest.mark.parametrize("method", METHODS)
def test_each_range_method_applies_to_saved_statistics(method):
    model, samples = cnn(), smooth_images(64)
    result = quantkit.quantize(model, stats=quantkit.calibrate(model, samples), ranges=method)
    with mock.patch.object(splits, "aside_count", lambda total: 0):
        assert result.to_bytes() == quantkit.quantize(model, samples, ranges=method, effort="fast").to_bytes()
    assert worst_sqnr(model, result.to_bytes(), smooth_images(32, seed=2)) > 22


def test_the_input_of_a_saturating_op_spends_its_steps_where_they_show():
    net = Net()
    model = net.build(net("TANH", net.dense(net.input([1, 16]), weights=net.normal(16, 16, scale=5))))
    dense = next(op for op in quantkit.quantize(model, normal(50, 16), effort="fast").ops if op.type != "TANH")
    assert dense.scale < 7 / 255


def test_shared_weights_are_rounded_together_and_stay_stored_once():
    net = Net()
    weights, x = net.constant(net.normal(16, 3, 3, 4)), net.input([1, 12, 12, 4])
    model = net.build(net.conv(x, weights=weights), net.conv(net("MUL", x, 3.0), weights=weights))
    result = quantkit.quantize(model, smooth_images(64), weight_bits=4)
    first, second = (op.input(1).values for op in load(result.to_bytes()).ops() if op.kind == "CONV_2D")
    assert np.shares_memory(first, second)
    fast, balanced = scores(model, smooth_images(64), smooth_images(32, seed=2), weight_bits=4)
    assert balanced > fast + 6


def test_a_stateful_model_gets_compensated_rounding_judged_on_whole_sequences():
    net = Net()
    x, state = net.input([1, 24], "x"), net.input([1, 16], "h")
    model = net.build(net("ADD", net("MUL", state, 0.5), net.dense(x, 16), name="next"))
    sequences = normal(40, 10, 1) + 0.1 * normal(40, 10, 24, seed=2)
    options = {"weight_bits": 4, "feedback": {"next": "h"}}
    fast, balanced = (
        quantkit.quantize(model, {"x": sequences[:30]}, effort=e, **options) for e in ("fast", "balanced")
    )
    before, after = (
        quantkit.compare(model, each, {"x": sequences[30:]}, feedback={"next": "h"}) for each in (fast, balanced)
    )
    assert after.sqnr_db > before.sqnr_db + 6


@pytest.mark.parametrize("count", [1, 3, 4, 7])
def test_very_few_samples_still_give_a_sound_model(count):
    model, samples = cnn(), smooth_images(count)
    assert worst_sqnr(model, quantkit.quantize(model, samples).to_bytes(), samples) > 25


def test_an_output_in_small_units_is_served_as_well_as_one_in_large_units():
    def small_outputs_sqnr(other_unit):
        net = Net()
        weights = net.normal(16, 16) * np.where(np.arange(16) < 8, 1, 0.1).astype(np.float32)[:, None]
        hidden = net.dense(net.input([1, 16]), weights=weights, bias=np.zeros(16, np.float32), activation=codes.RELU)
        parts = np.eye(16, dtype=np.float32)[:8] * other_unit, np.eye(16, dtype=np.float32)[8:]
        model = net.build(*(net.dense(hidden, weights=part, bias=np.zeros(8, np.float32)) for part in parts))
        return quantkit.compare(model, quantkit.quantize(model, normal(256, 16)), normal(256, 16)).outputs[1].sqnr_db

    assert small_outputs_sqnr(1024) == pytest.approx(small_outputs_sqnr(1), abs=0.2)
