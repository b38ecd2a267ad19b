import json
from dataclasses import replace

import numpy as np
import pytest

import quantkit
from quantkit.cli.main import run as command
from quantkit.diagnosis import sensitivity
from quantkit.formats.exporter import model_bytes
from tests.builder import Net, load, normal, run, sqnr, worst_sqnr
from tests.diagnosis import planted

SAMPLES = planted.samples(32)


def diagnosis_of(model, quantized, data=SAMPLES):
    return quantkit.compare(model, quantized, data, layers=True).diagnosis


def by_name(diagnosis):
    return {layer.name: layer for layer in diagnosis.layers}


def int8(model, data=SAMPLES, **options):
    return quantkit.quantize(model, data, **{"effort": "fast", **options}).to_bytes()


@pytest.mark.usefixtures("every_sample_sets_ranges")
def test_error_builds_up_while_each_layers_own_stays_level():
    model = planted.chain(depth=8)
    quantized = int8(model)
    diagnosis = diagnosis_of(model, quantized)
    first, last = diagnosis.layers[1], diagnosis.layers[-1]
    assert [layer.type for layer in diagnosis.layers] == ["INPUT"] + ["FULLY_CONNECTED"] * 8
    assert last.sqnr_db == pytest.approx(worst_sqnr(model, quantized, SAMPLES), abs=0.1)
    assert last.sqnr_db < first.sqnr_db - 5
    assert last.own_sqnr_db == pytest.approx(first.own_sqnr_db, abs=2)
    assert (last.precision, last.clipped, diagnosis.unmatched) == ("int8", 0, 0)
    (values,) = run(model, SAMPLES)
    assert last.range_used == pytest.approx(100 * np.ptp(np.percentile(values, [0.1, 99.9])) / np.ptp(values), abs=1)
    assert np.abs(np.histogram(values, len(last.histogram.counts))[0] - last.histogram.counts).max() <= 1
    # The parts add up to the whole.
    total = -10 * np.log10(sum(10 ** (-group.sqnr_db / 10) for group in diagnosis.sensitivities))
    assert total == pytest.approx(last.sqnr_db, abs=1)


def test_the_share_clipped_is_counted():
    model = planted.chain(depth=2)
    first = diagnosis_of(model, int8(model), 2 * SAMPLES).layers[0]
    low, high = first.range
    assert first.clipped == pytest.approx(100 * np.mean((low > 2 * SAMPLES) | (high < 2 * SAMPLES)), rel=0.1)


def test_values_that_the_next_op_cannot_tell_apart_are_not_clipped():
    net = Net()
    model = net.build(net("TANH", planted.layer(net, net.input([1, 8, 16]), 5 * np.eye(16), "wide")))
    wide = by_name(diagnosis_of(model, int8(model)))["wide"]
    assert wide.range[1] < 4
    assert wide.clipped < 1
    assert wide.sqnr_db > 28


def test_a_fault_inside_a_loop_is_found():
    net = Net()

    def body(inner, x):
        return [planted.layer(inner, planted.uneven_channels(inner, x), planted.rotation(net.random), "healthy")]

    model = net.build(*net.loop(3, [net.dense(net.input([1, 8, 16]), 16)], body))
    diagnosis = diagnosis_of(model, int8(model))
    assert (diagnosis.sensitivities[0].name, diagnosis.sensitivities[0].cause) == ("planted", "uneven channels")
    healthy = by_name(diagnosis)["healthy"]
    assert healthy.sqnr_db < 10 < 30 < healthy.own_sqnr_db


def scaled_pair(factors, shifts):
    """The same function whatever the factors and shifts of its middle tensor."""
    net = Net()
    first, second = planted.rotation(net.random), planted.rotation(net.random)
    middle = planted.layer(net, net.input([1, 8, 16]), factors[:, None] * first, "middle", shifts)
    last = planted.layer(net, middle, second / factors, "last", -(second / factors) @ shifts)
    return net.build(planted.layer(net, last, planted.rotation(net.random), "output"))


def test_equalization_is_not_taken_for_error():
    model = scaled_pair(np.geomspace(1, 50, 16), np.linspace(-20, 20, 16))
    equalized = scaled_pair(np.ones(16), np.zeros(16))
    quantized = int8(equalized)
    found, plain = diagnosis_of(model, quantized), diagnosis_of(equalized, quantized)
    assert by_name(found)["middle"].sqnr_db > 34
    assert by_name(found)["last"].own_sqnr_db == pytest.approx(by_name(plain)["last"].own_sqnr_db, abs=1)
    assert by_name(found)["middle"].range_used == pytest.approx(by_name(plain)["middle"].range_used, abs=2)
    assert {group.name: group.sqnr_db for group in found.sensitivities} == pytest.approx(
        {group.name: group.sqnr_db for group in plain.sensitivities}, abs=1.5
    )


def test_a_wrong_gain_that_nothing_undoes_is_not_taken_for_equalization():
    model = planted.chain(depth=5)
    broken = load(int8(model))
    op = next(op for op in broken.ops() if op.name == "layer2")
    for tensor in op.inputs[1:]:
        tensor.quantization = replace(tensor.quantization, scales=tensor.quantization.scales / 2)
    diagnosis = diagnosis_of(model, model_bytes(broken))
    assert by_name(diagnosis)["layer2"].own_sqnr_db == pytest.approx(6, abs=0.5)
    assert by_name(diagnosis)["layer3"].own_sqnr_db > 28
    assert diagnosis.sensitivities[0].name == "layer2"
    assert diagnosis.sensitivities[0].cause == "wrong weights"


@pytest.mark.parametrize("rename", [lambda place: "", lambda place: f"t{place}"])
def test_a_model_whose_tensors_were_renamed_is_matched_by_its_graph(rename):
    model = planted.chain(planted.shared_scale, at=1, depth=3)
    quantized = int8(model)
    renamed = load(quantized)
    for place, tensor in enumerate(renamed.subgraphs[0].tensors()):
        tensor.name = rename(place)
    assert diagnosis_of(model, model_bytes(renamed)) == diagnosis_of(model, quantized)


@pytest.mark.parametrize("scheme", ["int16", "dynamic", "weight-only", "float16"])
def test_every_scheme_is_accounted_for(scheme):
    model = planted.chain(depth=3)
    quantized = int8(model, scheme=scheme)
    diagnosis = diagnosis_of(model, quantized)
    assert {layer.precision for layer in diagnosis.layers[1:]} == {scheme}
    total = -10 * np.log10(sum(10 ** (-group.sqnr_db / 10) for group in diagnosis.sensitivities))
    assert total == pytest.approx(sqnr(run(model, SAMPLES)[0], run(quantized, SAMPLES)[0]), abs=1.5)


def test_samples_of_changing_length():
    net = Net()
    x = net.input([1, -1, 16])
    for name in ("first", "second"):
        x = net.dense(x, 16, name=name)
        x.shape_signature = (1, -1, 16)
    model, data = net.build(x), [normal(1, length, 16, seed=length) for length in range(1, 20)]
    assert 30 < by_name(diagnosis_of(model, int8(model, data), data))["second"].own_sqnr_db < 50


def test_a_model_too_large_to_try_every_group_still_has_its_worst_found(monkeypatch):
    monkeypatch.setattr(sensitivity, "_WORK", 1)
    model = planted.chain(planted.uneven_channels)
    ranked = diagnosis_of(model, int8(model)).sensitivities
    assert ranked[0].name == "planted"
    assert len(ranked) < planted.DEPTH / 2


def test_the_command_prints_names_as_text_and_gives_json(tmp_path, capsys):
    net = Net()
    model = net.build(planted.layer(net, planted.outliers(net, net.input([1, 8, 16])), np.eye(16), "\x1b[31m[red]"))
    paths = [tmp_path / name for name in ("float.tflite", "int8.tflite", "x.npy")]
    paths[0].write_bytes(model), paths[1].write_bytes(int8(model)), np.save(paths[2], SAMPLES)
    arguments = ["compare", str(paths[0]), str(paths[1]), "--data", str(paths[2]), "--layers"]
    assert command(arguments) == 0
    text = capsys.readouterr().out
    assert "\\x1b[31m[red]" in text
    assert "1. FULLY_CONNECTED, outliers. Rare values stretch the range of planted" in text
    assert command([*arguments, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["diagnosis"]["sensitivities"][0]["cause"] == "outliers"


def test_a_model_against_itself_has_nothing_to_rank():
    model = planted.chain(depth=2)
    diagnosis = diagnosis_of(model, model)
    assert diagnosis.sensitivities == ()
    assert min(layer.sqnr_db for layer in diagnosis.layers) > 100


def test_with_two_samples_equalization_is_still_not_called_wrong_weights():
    def pair(gains):
        net = Net()
        first, second = net.normal(16, 16), net.normal(16, 16)
        middle = planted.layer(net, net.input([1, 16]), first * gains[:, None], "middle")
        return net.build(planted.layer(net, middle, second / gains, "last"))

    samples = planted.samples()[:, 0]
    quantized = quantkit.quantize(pair(np.ones(16)), samples, effort="fast")
    found = quantkit.compare(pair(np.geomspace(1, 50, 16)), quantized, samples[:2], layers=True).diagnosis
    assert all(group.cause != "wrong weights" for group in found.sensitivities)
    assert min(group.weights_sqnr_db or 200 for group in found.sensitivities) > 30
