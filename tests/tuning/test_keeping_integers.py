"""The rescue takes what is nearly free, keeps the model quantized, and says what the user got."""

import re

import numpy as np
import pytest

import quantkit
from quantkit.cli.main import run as command
from quantkit.graph import codes
from tests.builder import Net, normal, worst_sqnr
from tests.tuning.test_rescue import body, normalized_inside, precisions, spectral_front_end

SAMPLES, FRESH = normal(128, 8, 8, 3), normal(64, 8, 8, 3, seed=2)


def decoded_at_the_end():
    """Two corners far from the origin, and the size between them. That is noisy in int8, but not ruined."""
    net = Net()
    features = net.conv(net.conv(net.input([1, 8, 8, 3]), 16, activation=codes.RELU, name="body/1"), 2, name="body/2")
    places = np.linspace(0, 40, 128, dtype="f").reshape(1, 8, 8, 2)
    return net.build(net("SUB", net("ADD", features, places, name="end/1"), net("SUB", places, features, name="end/2")))


def test_light_ops_that_make_much_of_the_error_are_raised_in_a_model_that_is_not_ruined():
    model = decoded_at_the_end()
    plain, result = (quantkit.quantize(model, SAMPLES, rescue=on) for on in (False, True))
    before, after = (worst_sqnr(model, one.to_bytes(), FRESH) for one in (plain, result))
    assert 15 < before < 25 and after > before + 6
    assert (precisions(result, "end"), result.int8_work) == ({"float"}, 100)
    assert quantkit.quantize(model, SAMPLES, recipe=result.recipe).to_bytes() == result.to_bytes()


def test_the_mixed_scheme_decodes_in_int16_with_no_search():
    model = decoded_at_the_end()
    result = quantkit.quantize(model, SAMPLES, scheme="mixed", effort="fast")
    assert (precisions(result, "end"), result.int8_work, result.rescue) == ({"int16"}, 100, None)
    assert worst_sqnr(model, result.to_bytes(), FRESH) > 30


def test_the_few_weights_of_a_layer_that_decodes_stay_exact():
    """It takes the mean of a distribution over 16 places, as a box head does."""
    net = Net()
    wide = net.conv(net.conv(net.input([1, 8, 8, 3]), 288, activation=codes.RELU), 288, 1, codes.RELU)
    features = net.conv(wide, 16, 1, name="body")
    mean = net.conv(
        net("SOFTMAX", features, beta=1.0), weights=np.arange(16, dtype="f").reshape(1, 1, 1, 16), name="end"
    )
    places = np.linspace(0, 600, 64, dtype="f").reshape(1, 8, 8, 1)
    result = quantkit.quantize(net.build(net("SUB", net("ADD", mean, places), net("SUB", places, mean))), SAMPLES)
    assert precisions(result, "end") == {"float"} and result.int8_work > 99.9


@pytest.mark.parametrize("options", [{"integer_only": True}, {"target": "micro"}])
def test_a_model_for_integers_that_is_not_ruined_stays_int8(options):
    assert precisions(quantkit.quantize(decoded_at_the_end(), SAMPLES, **options)) == {"int8"}


def test_an_end_that_does_no_harm_stays_int8():
    net = Net()
    model = net.build(net("TANH", body(net, net.input([1, 32]))))
    result = quantkit.quantize(model, normal(128, 32), weight_bits=4)
    assert 15 < result.comparison.sqnr_db < 25 and precisions(result) == {"int8"}


def test_few_bits_whose_interval_reaches_the_mark_get_some_more():
    net = Net(seed=2)
    hidden = net.dense(net.dense(net.input([1, 64]), 128, codes.RELU), 128, codes.RELU)
    model = net.build(net.dense(net.dense(hidden, 16), 16))
    plain, result = (quantkit.quantize(model, normal(200, 64), weight_bits=4, rescue=on) for on in (False, True))
    before, after = (worst_sqnr(model, one.to_bytes(), normal(400, 64, seed=9)) for one in (plain, result))
    assert 15 < before < after - 0.5 and result.size_bytes < 1.125 * plain.size_bytes


def test_raised_layers_keep_narrow_weights():
    model, samples = spectral_front_end()
    result = quantkit.quantize(model, samples(192, 1), io="int16")
    assert result.rescue.regions and {op.weight_bits for op in result.ops if op.name.startswith("body")} == {8}


def loud_and_quiet():
    """Each sample has a size of its own, over four decades, and only its direction matters."""
    net = Net()
    x = net.input([1, 64])
    for _ in range(4):
        x = net.dense(x, weights=net.normal(64, 64, scale=1 / 8), bias=np.zeros(64, "f"), activation=codes.RELU)
    model = net.build(net("L2_NORMALIZATION", x))
    return model, lambda count, seed: normal(count, 64, seed=seed) * np.geomspace(0.01, 100, count, dtype="f")[:, None]


def run_quantize(model, samples, tmp_path, capsys, *flags):
    (tmp_path / "model.tflite").write_bytes(model)
    np.save(tmp_path / "x.npy", samples)
    paths = [str(tmp_path / name) for name in ("model.tflite", "x.npy", "out.tflite")]
    code = command(["quantize", paths[0], "--data", paths[1], "-o", paths[2], *flags])
    return code, capsys.readouterr()


def test_the_dynamic_scheme_is_taken_where_it_is_the_better_file(tmp_path, capsys):
    model, samples = loud_and_quiet()
    code, printed = run_quantize(model, samples(128, 1), tmp_path, capsys, "--save-recipe", str(tmp_path / "r.toml"))
    assert code == 0 and printed.out.splitlines()[0].endswith("It is a dynamic-range model, not int8.")
    content = (tmp_path / "out.tflite").read_bytes()
    assert worst_sqnr(model, content, samples(64, 2)) > 25
    assert quantkit.quantize(model, samples(128, 1), recipe=tmp_path / "r.toml").to_bytes() == content


@pytest.mark.parametrize("options", [{"io": "int16"}, {"target": "micro"}, {"scheme": "mixed"}])
def test_but_not_where_the_user_needs_integer_activations(options):
    model, samples = loud_and_quiet()
    result = quantkit.quantize(model, samples(96, 1), **options)
    assert result.rescue.scheme == "" and result.recipe.scheme != "dynamic"


@pytest.mark.parametrize("flags", [["--no-rescue"], ["--effort", "fast"], ["--integer-only"]])
def test_a_damaged_model_is_written_with_exit_code_1_and_the_reason_for_no_rescue(flags, tmp_path, capsys):
    model, samples = normalized_inside()
    code, printed = run_quantize(model, samples(96, 1), tmp_path, capsys, *flags)
    assert code == 1 and (tmp_path / "out.tflite").stat().st_size
    assert f"The rescue was skipped: {' '.join(flags)}" in printed.out


def test_the_first_warning_names_an_input_that_is_rounded_away():
    model, samples = normalized_inside()
    result = quantkit.quantize(model, samples(96, 1), io="int8")
    assert result.damaged and f"input {result.inputs[0].name} " in result.warnings[0]


def test_one_run_prints_one_sqnr_for_the_result(tmp_path, capsys):
    model, samples = normalized_inside()
    _, printed = run_quantize(model, samples(96, 1), tmp_path, capsys, "--io", "int8")
    assert len(set(re.findall(r"(-?[\d.]+) dB", printed.out + printed.err))) == 1
    tuned = quantkit.tune(model, samples(200, 1), min_sqnr=25)
    comparison = tuned.model.comparison
    assert (tuned.checks[0].value, tuned.checked_samples) == (comparison.sqnr_db, comparison.samples)
    assert tuned.checks[0].value - tuned.checks[0].margin == pytest.approx(comparison.sqnr_low_db)


def test_long_work_shows_the_time_that_is_left(tmp_path, capsys):
    model, samples = spectral_front_end()
    _, printed = run_quantize(model, samples(96, 1), tmp_path, capsys, "--progress")
    assert all(re.search(rf"{title}: .* left", printed.err) for title in ("Improving", "Rescuing"))
