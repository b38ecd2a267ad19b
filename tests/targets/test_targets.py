"""Targets and their real runtimes, through the public interface."""

import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit import Calls, QuantkitError
from quantkit.cli.main import run
from tests.builder import Net, normal, serialize
from tests.networks import by_name, cnn, layers, quantize
from tests.ops.cases import add_case
from tests.runtimes import python_for


def case(kind):
    net = Net()
    outputs, samples = add_case(net, kind)
    return net.build(*outputs), samples


def ending_in(kind, version=1, **options):
    net = Net()
    output = net(
        kind,
        net.dense(net.input((1, 8)), 8),
        name="last",
        dtype="int32" if kind == "CAST" else "float32",
        shape=(1, 8),
        **options,
    )
    net.ops[-1].version = version
    return net.build(output), normal(8, 8)


@pytest.fixture
def no_extras(monkeypatch):
    find = importlib.util.find_spec
    hidden = ("tflite_micro", "tflite_runtime", "ethosu", "tensorflow")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name in hidden else find(name, *rest))


@pytest.mark.parametrize("runtime", ["tflite-runtime", "tensorflow", "micro"])
def test_compare_on_another_runtime_agrees_with_litert(runtime):
    python, (model, samples), result = python_for(runtime), cnn(), quantize(cnn, io="int8")
    there = quantkit.compare(model, result, samples, runtime=runtime, runtime_python=python, jobs=1)
    assert (there.runtime, there.warnings) == (runtime, ())
    assert there.sqnr_db == pytest.approx(quantkit.compare(model, result, samples).sqnr_db, abs=1.5)


def test_float_model_runs_on_litert_where_the_runtime_cannot():
    python_for("micro")
    halves = quantize(cnn, scheme="float16").to_bytes()
    comparison = quantkit.compare(halves, quantize((halves, cnn()[1]), target="micro"), cnn()[1], runtime="micro")
    assert comparison.sqnr_db > 28 and "ran on litert" in comparison.warnings[0]


def test_runtime_that_refuses_a_file_gives_its_reason():
    python_for("micro")
    model, samples = ending_in("GELU")
    with pytest.raises(QuantkitError, match=r"micro cannot run.*GELU"):
        quantkit.compare(model, quantize((model, samples)), samples, runtime="micro")


@pytest.mark.parametrize("target", ["tflite-runtime", "micro"])
@pytest.mark.parametrize("kind", ["READ_VARIABLE", "UNIDIRECTIONAL_SEQUENCE_LSTM"])
@pytest.mark.usefixtures("every_sample_sets_ranges")
def test_state_starts_afresh_for_each_sample(target, kind):
    model, samples = case(kind)
    sequences = [Calls(list(samples["x0"][start : start + 2])) for start in range(0, 8, 2)]
    result = quantize((model, sequences), target=target, runtime_python=python_for(target))
    assert result.comparison.runtime == target and result.comparison.sqnr_db > 30
    assert not result.warnings


def test_runtime_python_may_be_a_python_or_its_environment():
    for python in (sys.executable, sys.prefix):
        assert quantize(cnn, runtime_python=python).deployment.verified_on == "litert"


def test_wrong_runtime_python_fails_before_the_samples_are_read(tmp_path):
    def samples():
        raise AssertionError("read")

    with pytest.raises(QuantkitError, match="no Python at"):
        quantkit.quantize(cnn()[0], samples, runtime_python=tmp_path / "python")
    if not importlib.util.find_spec("tflite_runtime"):
        with pytest.raises(QuantkitError, match="pip install tflite-runtime"):
            quantkit.quantize(cnn()[0], samples, target="tflite-runtime", runtime_python=sys.executable)


@pytest.mark.parametrize(
    ("target", "hint"),
    [("tflite-runtime", "`runtime_python=...`"), ("micro", '".[micro]"'), ("ethos-u", '".[ethos-u]"')],
)
def test_missing_runtime_is_said_and_litert_stands_in(no_extras, target, hint):
    result = quantize(cnn, target=target)
    assert "NOT ON" in result.warnings[0] and hint in result.warnings[0]
    assert (result.deployment.verified_on, result.deployment.arena_bytes) == ("litert", None)
    assert result.comparison.sqnr_db > 28


def test_compare_gives_the_install_command(no_extras):
    with pytest.raises(QuantkitError, match=r'pip install "\.\[micro\]"'):
        quantkit.compare(cnn()[0], cnn()[0], cnn()[1], runtime="micro")


@pytest.mark.parametrize(
    ("target", "network", "message"),
    [
        ("micro", ending_in("SIGN"), "SIGN last: the target has no such op.*litert.* or .*tflite-runtime"),
        ("ethos-u", ending_in("SIGN"), "SIGN last"),
        ("tflite-runtime", ending_in("CAST", 6), "CAST last: it needs version 6.*up to 5"),
    ],
)
def test_op_that_the_target_lacks_is_refused_without_its_runtime(no_extras, target, network, message):
    with pytest.raises(QuantkitError, match=f"(?s){message}"):
        quantize(network, target=target)


def test_weights_that_came_in_a_form_the_target_lacks_are_refused(no_extras):
    dynamic = quantize(cnn, scheme="dynamic").to_bytes()
    with pytest.raises(QuantkitError, match=r"head/logits.*Give the float model"):
        quantize((dynamic, cnn()[1]), target="micro", keep_float="head/logits")


def test_dynamic_model_becomes_int8_for_an_older_runtime():
    network = quantize(cnn, scheme="dynamic").to_bytes(), cnn()[1]
    result = quantize(network, target="tflite-runtime", runtime_python=python_for("tflite-runtime"))
    assert result.comparison.sqnr_db > 27


def test_micro_refuses_a_second_signature():
    nets = {name: Net(name) for name in ("encode", "decode")}
    model = serialize({name: net.graph(net.dense(net.input((1, 4)), 4)) for name, net in nets.items()})
    with pytest.raises(QuantkitError, match=r"first signature.*encode, decode"):
        quantkit.quantize(model, scheme="weight-only", target="micro")


def test_tflite_runtime_gets_the_forms_that_it_runs():
    result = quantize(cnn, scheme="dynamic", target="tflite-runtime", runtime_python=python_for("tflite-runtime"))
    assert [len(x.weights.quantization.scales) for x in layers(result)] == [16, 16, 32, 1, 1]
    assert "tflite-runtime has no correct" in by_name(result, "reason")["head/logits"]
    assert result.comparison.sqnr_db > 30


def test_micro_keeps_in_integers_what_litert_would_leave_float():
    net = Net()
    network = net.build(net("TANH", net("CUMSUM", net.dense(net.input((1, 8)), 8), 1), name="last")), normal(8, 8)
    assert by_name(quantize(network), "precision")["last"] == "float"
    result = quantize(network, target="micro")
    assert by_name(result, "precision")["last"] == "int8"
    assert {port.dtype for port in (*result.inputs, *result.outputs)} == {"int8"}


def test_micro_runs_in_the_arena_that_is_reported():
    python_for("micro")
    from tflite_micro import runtime

    result = quantize(cnn, target="micro")
    assert result.deployment.ops_to_register == ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "RESHAPE")
    # The interpreter may spend up to 16 bytes on aligning the arena.
    runtime.Interpreter.from_bytes(result.to_bytes(), arena_size=result.deployment.arena_bytes + 16)
    with pytest.raises(RuntimeError):
        runtime.Interpreter.from_bytes(result.to_bytes(), arena_size=result.deployment.arena_bytes * 3 // 4)


def test_micro_takes_a_model_larger_than_the_first_arena():
    python_for("micro")
    net = Net()
    spread = net("BROADCAST_TO", net.input((1, 1024)), [4200, 1024], shape=(4200, 1024))
    net.ops[-1].version = 2
    network = net.build(net("SLICE", spread, [7, 0], [1, 8], shape=(1, 8))), normal(1, 1024)
    assert quantize(network, target="micro").deployment.arena_bytes > 4 << 20


def test_vela_names_the_ops_left_on_the_cpu():
    python_for("vela")
    deployment = quantize(ending_in("LOG_SOFTMAX"), target="ethos-u").deployment
    assert [(op.type, op.name, bool(op.reason)) for op in deployment.unaccelerated] == [("LOG_SOFTMAX", "last", True)]
    assert deployment.ops_to_register == ("LOG_SOFTMAX", "ethos-u")


def test_model_that_vela_cannot_compile_is_refused():
    python_for("vela")
    with pytest.raises(QuantkitError, match=r'Vela cannot compile.*`target="micro"`'):
        quantize(case("WHILE"), target="ethos-u")


def test_ops_outside_xnnpack_are_named():
    assert quantize(cnn).deployment.unaccelerated == ()
    assert [(op.type, op.name) for op in quantize(ending_in("HARD_SWISH"), io="int8").deployment.unaccelerated] == [
        ("HARD_SWISH", "last")
    ]
    assert quantize(case("READ_VARIABLE")).deployment.unaccelerated == ()


def test_command_line_for_micro(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("model.tflite").write_bytes(cnn()[0])
    np.save("samples.npy", cnn()[1])
    command = "quantize model.tflite --data samples.npy -o out.tflite --effort fast --target micro --c-array"
    assert run([*command.split(), "missing/kws.cc"]) == 2 and not Path("out.tflite").exists()
    assert run([*command.split(), "kws.cc"]) == 0
    assert "MicroMutableOpResolver<4> resolver;\n  resolver.AddConv2D();" in capsys.readouterr().out
    assert "kws_data[]" in Path("kws.h").read_text() and "0x54, 0x46, 0x4c, 0x33" in Path("kws.cc").read_text()
    python_for("micro")
    assert run(["compare", "model.tflite", "out.tflite", "--data", "samples.npy", "--runtime", "micro", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["runtime"] == "micro"
