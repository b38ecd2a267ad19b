import csv
import json
import re

import numpy as np
import pytest

import quantkit
from quantkit.cli.main import run as command
from quantkit.runtime.runner import Runner
from quantkit.tasks.task import SearchNeeds
from tests import stages
from tests.builder import Net, normal, run, worst_sqnr
from tests.diagnosis import planted
from tests.runtimes import python_for

FAULTY = planted.chain(planted.shared_scale, at=1, depth=3)
DATA = planted.samples(96)


def classifier():
    net = Net()
    x = planted.uneven_channels(net, net.dense(net.input([1, 16]), weights=planted.rotation(net.random)))
    return net.build(net.dense(x, 4))


def labelled(count, seed):
    """The float model is always right, so every changed answer is a loss."""
    x = normal(count, 16, seed=seed)
    return x, run(classifier(), x)[0].argmax(-1).reshape(-1)


def drop(content, x, labels):
    return 100 * np.mean(run(content, x)[0].argmax(-1).reshape(-1) != labels)


@pytest.mark.slow
def test_with_enough_labels_the_budget_holds_on_fresh_samples():
    fresh = labelled(4000, seed=2)
    result = quantkit.tune(classifier(), labelled(3000, seed=1), max_drop=3, effort="fast")
    assert (result.checks[0].verdict, result.checked_on) == ("met", "held-out")
    assert result.checked_samples > 1000
    assert drop(quantkit.quantize(classifier(), fresh, effort="fast").to_bytes(), *fresh) > 10
    assert 0 < drop(result.to_bytes(), *fresh) <= 3


def test_labels_on_the_validation_alone_are_enough():
    result = quantkit.tune(classifier(), normal(200, 16), validation=labelled(2000, seed=1), max_drop=3, effort="fast")
    assert result.met
    assert drop(result.to_bytes(), *labelled(4000, seed=2)) <= 3


def test_two_hundred_labels_are_too_few_to_tell_half_a_point():
    with pytest.warns(quantkit.QuantkitWarning, match="too few to tell.*at least 555"):
        result = quantkit.tune(classifier(), labelled(200, seed=1), max_drop=0.5, effort="fast")
    assert result.checks[0].verdict == "unsure"


def test_the_users_own_metric():
    (targets,) = run(FAULTY, DATA)

    def negated_error(outputs, labels):
        values = [next(iter(named.values())).reshape(-1) for named in outputs]
        return -np.mean(np.abs(np.stack(values) - np.stack(labels)))

    data = quantkit.Samples(DATA, labels=targets.reshape(len(DATA), -1))
    result = quantkit.tune(FAULTY, data, metric=negated_error, max_drop=0.05, effort="fast")
    fresh = planted.samples(seed=3)
    error = np.mean(np.abs(run(FAULTY, fresh)[0] - run(result.to_bytes(), fresh)[0]))
    assert result.checks[0].verdict == "met" and 0 < len(result.raised) < len(result.model.ops)
    assert result.checks[0].value == pytest.approx(error, rel=0.2) and error < 0.05


def one_shot():
    buffer = np.empty((1, 8, 16), np.float32)
    for sample in DATA:
        buffer[0] = sample
        yield [buffer]


@pytest.mark.parametrize(
    ("data", "options"),
    [(lambda: DATA, {"seed": 7}), (one_shot, {"effort": "fast"}), (lambda: DATA, {"effort": "fast", "samples": 30})],
)
def test_the_saved_recipe_gives_the_same_bytes(data, options, tmp_path):
    result = quantkit.tune(FAULTY, data(), min_sqnr=33, **options)
    result.recipe.save(tmp_path / "recipe.toml")
    assert result.raised and result.recipe.samples == options.get("samples", 96)
    assert quantkit.quantize(FAULTY, data(), recipe=tmp_path / "recipe.toml").to_bytes() == result.to_bytes()


def test_the_number_of_workers_changes_nothing():
    one, three = (quantkit.tune(FAULTY, DATA, min_sqnr=36, effort="fast", jobs=jobs) for jobs in (1, 3))
    assert (one.to_bytes(), one.tradeoff) == (three.to_bytes(), three.tradeoff)


def contents(samples):
    return {sample.calls[0].inputs[0].tobytes() for sample in samples}


def test_the_checked_samples_were_neither_calibrated_on_nor_searched_with():
    data = planted.samples(900)
    with Runner() as runner:
        parts = stages.calibrated(
            FAULTY, np.concatenate([data, data[:50]]), runner, search=SearchNeeds(None, False)
        ).samples
        check, search, fit = map(contents, (parts.tuning.check, parts.tuning.search, parts.fit))
    assert len(check) > 100 and len(search) > 100
    assert not (check & search or check & fit or search & fit)
    assert contents(parts.aside) <= check


def test_validation_samples_decide_the_verdict_and_repeats_are_left_out():
    result = quantkit.tune(
        FAULTY,
        DATA,
        validation=np.concatenate([DATA[:5], 3 * DATA[:40]]),
        min_sqnr=25,
        effort="fast",
        integer_only=True,
    )
    assert (result.met, result.checked_on, result.checked_samples, result.model.samples) == (
        False,
        "validation",
        40,
        96,
    )
    assert result.checks[0].value == pytest.approx(worst_sqnr(FAULTY, result.to_bytes(), 3 * DATA[:40]), abs=0.01)
    assert any("5 validation sample(s)" in warning for warning in result.warnings)


def test_the_budget_is_checked_on_the_targets_runtime():
    python_for("micro")
    net = Net()
    model = net.build(net("TANH", net.dense(net("TANH", net.dense(net.input([1, 16]), 16)), 8)))
    validation = normal(40, 16, seed=2)
    result = quantkit.tune(model, normal(60, 16), validation=validation, min_sqnr=10, target="micro", effort="fast")
    on_micro, on_litert = (quantkit.compare(model, result, validation, runtime=name) for name in ("micro", "litert"))
    assert result.checks[0].value == pytest.approx(on_micro.sqnr_db, abs=1e-3)
    assert on_micro.sqnr_db != pytest.approx(on_litert.sqnr_db, abs=1e-3)


@pytest.mark.parametrize("count", [1, 3])
def test_samples_that_alone_set_the_ranges_prove_nothing(count):
    result = quantkit.tune(planted.chain(depth=2), DATA[:count], min_sqnr=5, effort="fast")
    assert not result.met and "also set the ranges" in result.summary


def test_a_handful_of_samples_is_never_enough_to_be_sure():
    result = quantkit.tune(planted.chain(depth=2), DATA[:12], min_sqnr=5, effort="fast")
    assert result.checks[0].verdict == "unsure" and "too few to tell" in result.summary


def test_a_stream_is_cut_in_two():
    net = Net()
    net.initialize(last=np.zeros((1, 16), np.float32))
    x = planted.uneven_channels(net, net.input([1, 16]))
    total = net("ADD", x, net("MUL", net.read("last", (1, 16)), 0.5))
    net.assign("last", total)
    model, stream = net.build(net.dense(total, 4)), normal(800, 16)
    result = quantkit.tune(model, stream, min_sqnr=25, effort="fast")
    assert (result.recipe.samples, result.checked_samples) == (664, 9)
    assert worst_sqnr(model, result.to_bytes(), normal(200, 16, seed=5)) >= 25
    assert quantkit.quantize(model, stream, recipe=result.recipe).to_bytes() == result.to_bytes()


def test_samples_that_fill_fixed_batches_are_set_aside_by_the_batch():
    net = Net()
    model = net.build(net.dense(net.input([4, 16]), 8))
    single = quantkit.tune(model, normal(400, 16), min_sqnr=20, effort="fast")
    assert (single.checked_on, single.checked_samples, single.model.samples) == ("held-out", 33, 100)
    batched = quantkit.tune(model, normal(100, 4, 16), min_sqnr=20, effort="fast")
    assert (batched.checked_on, batched.checked_samples) == ("held-out", 33)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.tflite").write_bytes(FAULTY)
    np.save("x.npy", DATA)
    return ["model.tflite", "--data", "x.npy", "--effort", "fast"]


def test_the_command_writes_the_model_its_recipe_and_the_tradeoff(files, tmp_path, capsys):
    assert command(["tune", *files, "-o", "out.tflite", "--min-sqnr", "25", "--max-size", "1MB"]) == 0
    assert re.search("(Met|Within) --min-sqnr 25.* on 32 samples set aside", capsys.readouterr().out)
    assert command(["quantize", *files[:3], "--recipe", "out.recipe.toml", "-o", "again.tflite"]) == 0
    assert (tmp_path / "again.tflite").read_bytes() == (tmp_path / "out.tflite").read_bytes()
    trials = list(csv.DictReader((tmp_path / "out.tradeoff.csv").read_text().splitlines()))
    assert [int(t["size_bytes"]) for t in trials if t["chosen"] == "True"] == [(tmp_path / "out.tflite").stat().st_size]
    assert command(["tune", *files, "-o", "out.tflite", "--min-sqnr", "25", "--recipe", "out.recipe.toml"]) == 2


def test_the_command_exits_1_and_says_how_close_it_came(files, capsys):
    assert command(["tune", *files, "-o", "out.tflite", "--min-sqnr", "90", "--integer-only", "--json"]) == 1
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    assert not result["met"] and f"{result['checks'][0]['value']:.1f} dB" in printed.err


@pytest.mark.parametrize("flags", [["--max-size", "big"], ["--validation-labels", "y.npy"], ["-o", "model.tflite"]])
def test_the_command_refuses_bad_flags(files, flags, tmp_path):
    assert command(["tune", *files, "-o", "out.tflite", "--min-sqnr", "20", *flags]) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.tflite", "x.npy"]
