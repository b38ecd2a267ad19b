"""No budget is met on figures that prove nothing, or by a damaged model. `compare` and `tune` agree on that."""

import numpy as np
import pytest

import quantkit
from quantkit.cli.main import run as command
from tests.builder import Net, normal, run
from tests.diagnosis import planted
from tests.evaluation.pairs import compare_outputs

X = normal(400, 16)


def classifier():
    net = Net()
    return net.build(net.dense(net.input([1, 16]), 5))


def dead():
    """Its RELU passes nothing on these samples."""
    net = Net()
    hidden = net("RELU", net.dense(net.input([1, 16]), weights=net.normal(8, 16), bias=np.full(8, -100, np.float32)))
    return net.build(net.dense(hidden, weights=net.normal(4, 8), bias=np.float32([1, 2, 3, 4])))


GROUNDLESS = {
    "chance": (classifier, {"x0": X, "labels": np.random.default_rng(3).integers(0, 5, 400)}, ["--max-drop", "5"]),
    "same outputs": (dead, {"x0": X}, ["--min-sqnr", "40"]),
}


@pytest.mark.parametrize("cause", GROUNDLESS)
def test_both_commands_exit_1_on_figures_that_prove_nothing(cause, tmp_path, monkeypatch, capsys):
    build, data, budget = GROUNDLESS[cause]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "float.tflite").write_bytes(build())
    np.savez("data.npz", **data)
    tune = ["tune", "float.tflite", "-o", "tuned.tflite", "--effort", "fast"]
    for verb in (tune, ["compare", "float.tflite", "tuned.tflite"]):
        assert command([*verb, "--data", "data.npz", *budget]) == 1
        printed = capsys.readouterr().err
        assert "The figures prove nothing, since" in printed and cause in printed


def test_indices_that_are_all_one_off_miss_any_sqnr():
    def shifted(net, scores):
        return net("ARG_MAX", scores, net.constant(np.int32(1)), shape=[1], dtype="int64", outputType=4)

    scores = np.eye(1000)[900:960]
    found = compare_outputs(scores, np.roll(scores, 1, axis=1), then=shifted, min_sqnr=30)
    assert found.sqnr_db > 30
    (missed,) = found.missed
    assert "damaged" in missed and '0.00% for "Same class' in missed


def test_a_variation_that_is_lost_in_an_offset_misses_any_sqnr():
    expected = 1000 + normal(60, 1)
    (missed,) = compare_outputs(expected, np.round(expected / 4) * 4, min_sqnr=40).missed
    assert "little variation is left" in missed


def test_a_kept_score_does_not_excuse_ruined_outputs_unless_their_sqnr_was_accepted():
    scores = normal(60, 10)
    labels = scores.argmax(axis=1)
    (missed,) = compare_outputs(scores, 2 * scores, labels, max_drop=1).missed
    assert "damaged" in missed and "KL divergence" in missed
    assert not compare_outputs(scores, 2 * scores, labels, max_drop=1, min_sqnr=-1).missed


def test_the_search_mends_damage_that_its_budget_would_let_pass():
    model, data = planted.chain(planted.shared_scale, at=1, depth=3), planted.samples(96)
    labelled = quantkit.Samples(data, labels=run(model, data)[0])
    loose = {"metric": "mae", "max_drop": 1e6}
    assert quantkit.compare(model, quantkit.quantize(model, data, effort="fast"), labelled, **loose).missed
    tuned = quantkit.tune(model, labelled, effort="fast", **loose)
    assert tuned.met and not quantkit.compare(model, tuned, labelled, **loose).missed


def test_a_damaged_model_does_not_meet_a_size():
    model, data = planted.chain(planted.shared_scale, at=1, depth=3), planted.samples(96)
    tuned = quantkit.tune(model, data, max_size=10**6, weight_bits=4, effort="fast")
    assert not tuned.met and "damaged" in tuned.checks[0].objection


@pytest.mark.parametrize("seed", range(4))
def test_a_figure_beyond_its_limit_is_always_a_miss(seed):
    """A few hard samples make the check's figure unsteady, which is when an excuse would be tempting."""
    data = X * np.where(np.random.default_rng(seed).random((400, 1)) < 0.03, 3, 1).astype(np.float32)
    options = {"integer_only": True, "effort": "fast", "samples": 40, "seed": seed}
    recipe = quantkit.Recipe(rules=(quantkit.Rule(op="FULLY_CONNECTED", precision="int8"),))
    reached = quantkit.tune(classifier(), data, min_sqnr=0, recipe=recipe, **options).checks[0].value
    assert not quantkit.tune(classifier(), data, min_sqnr=reached + 0.05, recipe=recipe, **options).met
